"""Generated images of coloured shapes with masks, so that everything runs without a download."""

import colorsys
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ocl_data.convert.source import Job, Raw, Source, option
from ocl_data.errors import ConfigError, require_positive
from ocl_data.types import Array, Sample

_SHAPES = ("none", "circle", "square", "triangle")
_SLOTS = 4  # The background and up to three objects.


def _outline(shape: int, size: int, rng: np.random.Generator) -> Array:
    radius = rng.uniform(0.13, 0.2)
    centre_y, centre_x = rng.uniform(radius, 1 - radius, 2)
    turn = rng.uniform(0, 2 * np.pi)
    steps = (np.arange(size) + 0.5) / size
    y, x = steps[:, None] - centre_y, steps[None, :] - centre_x
    if _SHAPES[shape] == "circle":
        return np.asarray(x**2 + y**2 <= (0.85 * radius) ** 2)
    sides = 4 if _SHAPES[shape] == "square" else 3
    normals = turn + 2 * np.pi * np.arange(sides)[:, None, None] / sides
    distances = (x * np.cos(normals) + y * np.sin(normals)).max(axis=0)
    return np.asarray(distances <= radius * (0.75 if sides == 4 else 0.6))


@dataclass(frozen=True)
class GeneratedShapes(Source):
    """Generated coloured shapes with masks; needs no download."""

    name = "shapes"
    field_kinds: ClassVar[Mapping[str, str]] = {
        "image": "image",
        "mask": "planes:background",
        "shape": "label",
    }

    samples: int = option(8000, "Training samples. Validation and test get a 16th each.")
    size: int = option(64, "Height and width in pixels.")
    seed: int = option(0, "Another seed gives other images.")

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        require_positive(samples=self.samples)
        if self.size < 16 or self.seed < 0:
            raise ConfigError("--size must be 16 or more, and --seed 0 or more.")
        for split in splits:
            count = self.samples if split == "train" else max(self.samples // 16, 1)
            records, make = functools.partial(range, count), functools.partial(self._draw, split)
            yield Job.of(split, records, make, labels={"shape": _SHAPES}, kinds=self.field_kinds)

    def _draw(self, split: str, number: int) -> Sample:
        rng = np.random.default_rng([self.seed, self.splits.index(split), number])
        ids = np.zeros((self.size, self.size), np.uint8)
        shapes, colours = np.zeros(_SLOTS, np.uint8), np.zeros((_SLOTS, 3), np.uint8)
        hue, objects = rng.random(), rng.integers(2, _SLOTS)
        for slot in range(1, objects + 1):
            shapes[slot] = rng.integers(1, len(_SHAPES))
            while True:  # Objects may overlap, but only a little.
                outline = _outline(shapes[slot], self.size, rng)
                if np.count_nonzero(ids[outline]) <= 0.1 * outline.sum():
                    break
            ids[outline] = slot
            hue += rng.uniform(0.2, 0.4)
            colours[slot] = np.multiply(colorsys.hsv_to_rgb(hue % 1, rng.uniform(0.7, 1), 1), 255)
        planes = ids == np.arange(_SLOTS)[:, None, None]
        return {
            "__key__": f"{number:07d}",
            "__origin__": f"generated with seed {self.seed}",
            "image": colours[ids],
            "mask": planes[..., None] * np.uint8(255),
            "visibility": planes.any(axis=(1, 2)).astype(np.float32),
            "shape": shapes,
            "color": colours,
        }

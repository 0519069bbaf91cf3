"""Counts objects and classes, by the conventions of the datasets that ocl_data converts."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ocl_data.errors import DataError
from ocl_data.inspect.kinds import without_channels
from ocl_data.shards.codecs.base import unwrapped
from ocl_data.types import Array


class Rule(NamedTuple):
    """How a small field gives the number of objects in a sample."""

    count: Callable[[Any], int]
    text: str
    axes: tuple[int, ...] = (1,)  # The numbers of axes that such a field may have.

    def fits(self, value: Any) -> bool:
        if value is None or isinstance(value, str | bytes | dict):
            return False
        return (1 if isinstance(value, list) else np.ndim(value)) in self.axes


def _visible(flags: Any) -> int:
    return int(np.count_nonzero(np.asarray(flags)[1:] > 0))


def _things(flags: Any) -> int:
    return int(np.count_nonzero(flags))


def _boxes(value: Any) -> int:
    boxes = np.asarray(unwrapped(value))
    if not boxes.size:
        return 0
    if boxes.shape[-1] != 4:
        raise DataError(f"boxes have four numbers each, but its shape is {boxes.shape}")
    used = (boxes.reshape(-1, *np.atleast_2d(boxes).shape[-2:]) > 0).any(axis=(0, 2))
    return int(used.sum())


BOXES = Rule(_boxes, "its boxes; a row without a number above 0 is padding", (1, 2, 3))
_ENTRIES = Rule(len, "its entries, one per annotated object, crowds included")
RULES = {  # The first that a split has is used.
    "instance_category": _ENTRIES,
    "instance_class": _ENTRIES,
    "panoptic_isthing": Rule(_things, "its things, crowds included; stuff is not counted"),
    "objects.label": Rule(len, "its entries, one per annotated object, difficult ones included"),
    "metadata.num_instances": Rule(
        int, "its value, which includes objects that are out of view", (0,)
    ),
    "instances.category": Rule(len, "its entries, which include objects that are out of view"),
    "annotation.object_property": Rule(len, "its entries, one per object of the video"),
    "visibility": Rule(_visible, "its entries above 0, without the first, which is the background"),
}


def entry(sample: Mapping[str, Any], name: str) -> Any:
    """A field, or an entry of one, such as `objects.label`. None if the sample lacks it."""
    if name in sample:
        return sample[name]
    holder, _, rest = name.partition(".")
    return entry(sample[holder], rest) if isinstance(sample.get(holder), Mapping) else None


def classes_in(value: Any) -> list[int | str] | None:
    """The classes in a whole number, a text or a list of those. None for any other value."""
    value = unwrapped(value)
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    found: list[int | str] = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, int) or (isinstance(item, float) and item.is_integer()):
            found.append(int(item))
        elif isinstance(item, str):
            found.append(item.strip())
        elif item is not None and item == item:  # Null and NaN stand for no class.
            return None
    return found


class Classes:
    """How often each class occurs, and in how many samples."""

    def __init__(self) -> None:
        self.counts, self.samples = Counter[int | str](), Counter[int | str]()

    def add(self, counts: Mapping[Any, int]) -> None:
        self.counts.update(counts)
        self.samples.update(counts.keys())

    def merge(self, other: "Classes") -> None:
        self.counts.update(other.counts)
        self.samples.update(other.samples)

    def results(self, names: Mapping[int, str]) -> list[dict[str, Any]]:
        """The most frequent come first, and named classes that never occur come last."""
        found = sorted({*self.counts, *names}, key=lambda c: (-self.counts[c], type(c) is str, c))
        return [
            {
                "id": number if isinstance(number, int) else None,
                "name": names.get(number) if isinstance(number, int) else number,
                "count": self.counts[number],
                "samples": self.samples[number],
            }
            for number in found
        ]


def _whole_numbers(values: Array) -> Array:
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise DataError("it holds fractions, so it is a soft mask, whose objects cannot be counted")
    return values


class IdMaps:
    """Masks with an id per pixel. With `sparse`, `void` fills each frame that has no labels."""

    def __init__(self, void: int | None, sparse: bool) -> None:
        self.pixels, self._void, self._sparse = Classes(), void, sparse
        self.objects = Counter[int]()  # The samples by their number of objects.
        self.unlabelled = 0  # Videos without any labelled frame.
        self._frames = Counter[bool]()  # By whether they are labelled.

    def add(self, pieces: Iterable[Array]) -> None:
        pixels, frames = Counter[int](), Counter[bool]()
        for piece in map(without_channels, pieces):
            if self._sparse:
                labelled = (piece != self._void).any(axis=tuple(range(1, piece.ndim)))
                frames.update(labelled.tolist())
                piece = piece[labelled]
            ids = _whole_numbers(piece.ravel())
            starts = np.flatnonzero(np.r_[True, ids[1:] != ids[:-1]][: len(ids)])  # Of runs.
            found, inverse = np.unique(ids[starts], return_inverse=True)
            counts = np.bincount(inverse, np.diff(starts, append=len(ids)))
            pixels.update(dict(zip(map(int, found), map(int, counts), strict=True)))
        self._frames.update(frames)
        if frames and not frames[True]:
            self.unlabelled += 1
            return
        self.pixels.add(pixels)
        self.objects[sum(n > 0 and n != self._void for n in pixels)] += 1

    def merge(self, other: "IdMaps") -> None:
        self.pixels.merge(other.pixels)
        self.unlabelled += other.unlabelled
        self._frames.update(other._frames)
        self.objects.update(other.objects)

    @property
    def text(self) -> str:
        text = "its distinct ids above 0, so objects that share an id count once; "
        text += "it has no void id" if self._void is None else f"{self._void} is void"
        if self._sparse:
            text += f"; {self._frames[True]:,} of {self._frames.total():,} frames are labelled"
        if self.unlabelled:
            text += f"; {self.unlabelled:,} video(s) have no labelled frame and are left out"
        return text


class Planes:
    """Masks (T,)K,H,W with a plane per object, after `background` planes that are no objects."""

    unlabelled = 0

    def __init__(self, background: int) -> None:
        self._background, self.objects = background, Counter[int]()

    def add(self, pieces: Iterable[Array]) -> None:
        used: Any = np.zeros(1, bool)
        for piece in map(_whole_numbers, pieces):
            planes = piece[..., 0] if piece.shape[-1] == 1 else piece
            if planes.ndim < 3:
                raise DataError(f"an array of the shape {piece.shape} has no axis of planes")
            used = used | planes.any(axis=(*range(planes.ndim - 3), -2, -1))
        self.objects[int(used[self._background :].sum())] += 1

    def merge(self, other: "Planes") -> None:
        self.objects.update(other.objects)

    @property
    def text(self) -> str:
        first = {0: "none is", 1: "the first is"}.get(
            self._background, f"the first {self._background} are"
        )
        return f"its planes that are not empty; {first} the background"

"""Which pixels of a stored mask an evaluation mask shows, and painting objects on only those."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ocl_data.errors import require_choice, require_positive
from ocl_data.preprocessing import geometry
from ocl_data.preprocessing.geometry import LongSide, Offset
from ocl_data.types import Array

_BAND = 16  # Rows that are searched for an object at once. Single rows take six times as long.


@dataclass
class MaskGrid:
    """A nearest-neighbour resize and a centre crop, which make a mask `size` by `size`.

    Args:
        size: The side of the result.
        nearest: Whose pixels are picked: torch's `nearest-exact` ("exact"), "pillow" or "opencv".
        crop_first: "square" crops the largest central square first. None crops after resizing.
        offset: How the crop rounds half a pixel: to "even", or "floor".
        long_side: How the resize rounds the long side: "floor", or "round".
    """

    size: int
    nearest: Literal["exact", "pillow", "opencv"] = "exact"
    crop_first: Literal["square"] | None = None
    offset: Offset = "even"
    long_side: LongSide = "floor"

    def __post_init__(self) -> None:
        require_positive(size=self.size)
        require_choice("nearest", self.nearest, geometry.NEAREST)
        require_choice("crop_first", self.crop_first, (None, "square"))
        geometry.require_rounding(self.offset, self.long_side)

    def positions(self, shape: Sequence[int]) -> tuple[Array, Array]:
        """The stored rows and columns that are shown, in ascending order."""
        nearest = geometry.NEAREST[self.nearest]
        if self.crop_first:
            rows, columns = geometry.centred(shape, self.crop_first, self.offset)
            picked = nearest(min(shape), self.size)
            return rows.start + picked, columns.start + picked
        height, width = geometry.resized(shape, self.size, long_side=self.long_side)
        rows, columns = geometry.centred((height, width), self.size, self.offset)
        return nearest(shape[0], height)[rows], nearest(shape[1], width)[columns]


def positions(grid: MaskGrid | None, shape: Sequence[int]) -> tuple[Array, Array]:
    return grid.positions(shape) if grid else (np.arange(shape[0]), np.arange(shape[1]))


class Patch(NamedTuple):
    """An object's pixels within a box of the output. Most objects are small, so this is fast."""

    box: tuple[slice, slice]
    pixels: Array


def _span(pixels: Array) -> slice:
    """From the first uint8 above 0 to the last. On a line this short, NumPy is slower."""
    line = pixels.tobytes().rstrip(b"\0")
    return slice(len(line) - len(line.lstrip(b"\0")), len(line))


def patches_of(planes: Array, rows: Array, columns: Array) -> list[Patch]:
    """Those rows and columns of K,H,W planes, each of whose objects is where it is above 0."""
    if planes.dtype != np.uint8:
        planes = (planes > 0).view(np.uint8)
    count, height, width = planes.shape
    starts = np.arange(0, height * width, _BAND * width)
    bands = np.maximum.reduceat(planes.reshape(count, height * width), starts, axis=1)
    patches = []
    for plane, used in zip(planes, bands.take(rows // _BAND, axis=1), strict=True):
        tall = _span(used)
        lines = plane.take(rows[tall], axis=0)
        wide = _span(np.maximum.reduce(lines, initial=0).take(columns))
        patches.append(Patch((tall, wide), lines.take(columns[wide], axis=1) > 0))
    return patches


def paint(patches: Sequence[Patch], shape: tuple[int, int]) -> tuple[Array, Array]:
    """The number from 1 of the last patch on each pixel, and whether the pixel has several."""
    ids, covers = np.zeros((2, *shape), np.uint8 if len(patches) < 256 else np.int32)
    for number, (box, pixels) in enumerate(patches, 1):
        inside, below, cover = pixels.view(np.uint8), ids[box], covers[box]
        cover += inside
        np.maximum(below, inside * ids.dtype.type(number), out=below)  # A masked write is slower.
    return ids, covers > 1

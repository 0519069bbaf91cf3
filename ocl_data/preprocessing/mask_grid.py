"""Which pixels of a stored mask an evaluation mask shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ocl_data.errors import require_choice, require_count, require_positive
from ocl_data.preprocessing import geometry
from ocl_data.preprocessing.geometry import LongSide, Offset
from ocl_data.types import Array


@dataclass(frozen=True)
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
        require_count(size=self.size)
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

"""Paints objects from their runs onto the pixels that a resized and cropped mask shows."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ocl_data.errors import ConfigError
from ocl_data.preprocessing.mask_grid import MaskGrid, positions
from ocl_data.shards.codecs.runs import Runs
from ocl_data.types import Array

_AT_ONCE = 52  # Objects that get a bit each in one number. A float64 still holds that exactly.


class _Layout(NamedTuple):
    """Where stored pixels go. A row that is shown several times is painted once."""

    shape: tuple[int, int]  # Of what is painted.
    row_starts: Array  # For each stored row and the end: the painted pixels before it.
    columns_before: Array  # For each stored column and the end: the shown columns before it.
    repeats: Array | None  # The painted row for each row of the result, unless they are the same.


def _layout(grid: MaskGrid | None, height: int, width: int) -> _Layout:
    rows, columns = positions(grid, (height, width))
    if (np.diff(rows) < 0).any() or (np.diff(columns) < 0).any():
        raise ConfigError(
            f"The positions of {type(grid).__name__} must ascend. To mirror masks, add a step."
        )
    painted, repeats = np.unique(rows, return_inverse=True)
    return _Layout(
        (len(painted), len(columns)),
        painted.searchsorted(np.arange(height + 1)) * len(columns),
        columns.searchsorted(np.arange(width + 1)),
        None if len(painted) == len(rows) else repeats,
    )


_known_layout = functools.lru_cache(maxsize=1024)(_layout)


class Canvas:
    """The result, flattened and cut into stretches at every edge of an object.

    Attributes:
        count: The number of objects.
        lengths: Of the stretches. Some are 0.
    """

    def __init__(self, runs: Runs, grid: MaskGrid | None) -> None:
        self.count, height, width, _ = runs.shape
        self._objects = runs.objects
        is_plain = grid is None or type(grid) is MaskGrid  # A subclass may have further state.
        self._layout = (_known_layout if is_plain else _layout)(grid, height, width)
        shape, row_starts, columns_before, _ = self._layout
        y = runs.places // (width + 1)
        places = columns_before.take(runs.places - y * (width + 1)) + row_starts.take(y)
        # In a row that is not shown, all edges fall on the start of the next row.
        self._places = np.minimum(places, row_starts[1:].take(y))
        cuts = np.concatenate([(0,), self._places, (shape[0] * shape[1],)])
        self.lengths: Array = cuts[1:] - cuts[:-1]

    def paint(self, order: Sequence[int]) -> tuple[Array, Array]:
        """For each stretch: the number from 1 of the last of these objects, and if it has more."""
        top, is_shared = self._paint_few(order[:_AT_ONCE])
        for first in range(_AT_ONCE, len(order), _AT_ONCE):
            later, shares = self._paint_few(order[first : first + _AT_ONCE])
            is_shared |= shares | (later > 0) & (top > 0)
            top = np.where(later, later + first, top)
        return top, is_shared

    def _paint_few(self, order: Sequence[int]) -> tuple[Array, Array]:
        """Each edge flips its object's bit, so the highest bit is the object on top."""
        bits = [0] * self.count
        for bit, number in enumerate(order):
            bits[number] = 1 << bit
        inside = np.zeros(len(self.lengths), np.int64)
        np.bitwise_xor.accumulate(np.array(bits, np.int64).take(self._objects), out=inside[1:])
        return np.frexp(inside)[1], inside & inside - 1 > 0

    def pixels(self, values: Array) -> Array:
        """H,W, from a value for each stretch."""
        return self._all_rows(values.repeat(self.lengths).reshape(self._layout.shape))

    def visible(self) -> Array:
        """For each object, whether it has a pixel."""
        by_object = self._objects.argsort(kind="stable")
        starts, stops = self._places[by_object].reshape(-1, 2).T
        return np.bincount(self._objects[by_object[::2]], stops - starts, self.count) > 0

    def planes(self, chosen: Sequence[int], count: int) -> Array:
        """Boolean count,H,W: these objects, each with its overlaps, and then empty planes."""
        height, width = self._layout.shape
        starts = np.full(self.count, -1)
        starts[list(chosen)] = np.arange(len(chosen)) * height * width
        starts = starts.take(self._objects)
        places = np.sort((starts + self._places)[starts >= 0])
        lengths = np.diff(places, prepend=0, append=count * height * width)
        flat = (np.arange(len(lengths)) % 2 == 1).repeat(lengths)
        return self._all_rows(flat.reshape(count, height, width))

    def _all_rows(self, painted: Array) -> Array:
        repeats = self._layout.repeats
        return painted if repeats is None else painted.take(repeats, axis=-2)

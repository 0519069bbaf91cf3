"""Stored arrays that are read and finished only once all samples of their batch are made.

One picture is larger than a core's cache. If the steps and the copying took turns, the steps' code
and objects would have to be fetched anew for each sample, which costs more than the copying.
"""

from typing import Any

from ocl_data.shards.read.stored_array import StoredArray
from ocl_data.steps.halves import Drawn
from ocl_data.types import Array


class PendingArray:
    """Stands in a sample for what the second half of a function makes of a stored array."""

    __slots__ = ("_side", "_stored", "_write", "dtype", "shape")

    def __init__(self, stored: StoredArray, drawn: Drawn) -> None:
        self.shape, self.dtype, self._write = drawn.shape, drawn.dtype, drawn.write
        self._side: tuple[Any, ...] | None = None  # The index of a side, in each piece.
        if drawn.side is not None:
            axis, side = drawn.side
            if stored.depth == 1 and axis == -len(stored.shape):
                stored = stored[side]  # The other side is never read.
            else:
                self._side = (..., side, *[slice(None)] * (-axis - 1))
        self._stored = stored

    def into(self, row: Array) -> None:
        """Each piece is verified and used while it is in the cache."""
        stored = self._stored
        targets = (
            (row,)
            if not stored.depth
            else row.reshape(len(stored.pieces), *row.shape[stored.depth :])
        )
        for part, target in zip(stored.parts(), targets, strict=True):
            self._write(part if self._side is None else part[self._side], target)

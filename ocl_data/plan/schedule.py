"""Spreads groups evenly over an epoch, without a list of it.

Item k of a group of n has the time (k + 0.5) / n, as a float. Items come in the order of their
times, and those with the same time in the order of their groups.
"""

from collections.abc import Sequence

import numpy as np

from ocl_data.types import Array

_CELLS = 1 << 16  # Of the tables that are worked on at a time.


class Schedule:
    def __init__(self, counts: Sequence[int]) -> None:
        self._counts, self._size = np.array(counts, np.int64), sum(counts)
        # Groups of one length have the same times, so those are looked at once.
        self._lengths, self._alike = np.unique(self._counts[self._counts > 0], return_counts=True)
        # Up to the time t there are t * size items, give or take half an item for each group.
        self._slack = len(counts) / 2 + 1
        widths = np.ceil(self._lengths * 2 * self._slack / max(self._size, 1)).astype(np.int64) + 2
        self._columns = np.repeat(np.arange(len(widths)), widths)
        self._offsets = np.arange(widths.sum()) - (np.cumsum(widths) - widths)[self._columns]

    def at(self, positions: Array) -> tuple[Array, Array]:
        """Each position's group, and its number within the group."""
        groups, numbers = np.empty((2, len(positions)), np.int64)
        step = max(_CELLS // max(len(self._columns), len(self._counts)), 1)
        for start in range(0, len(positions), step):
            some = slice(start, start + step)
            times, ties_before = self._times(positions[some])
            nearest, own_times = self._nearest(times[:, None])
            tied = (own_times == times[:, None]).cumsum(axis=1)
            groups[some] = (tied > ties_before[:, None]).argmax(axis=1)
            numbers[some] = nearest[np.arange(len(times)), groups[some]]
        return groups, numbers

    def before(self, position: int) -> list[int]:
        """How many items of each group come before a position."""
        if position >= self._size:
            return list(self._counts.tolist())
        time, ties_before = self._times(np.array([position]))
        nearest, times = self._nearest(time)
        earlier = (times < time) | ((times == time) & ((times == time).cumsum() <= ties_before))
        return list((nearest + earlier).tolist())

    def _nearest(self, times: Array) -> tuple[Array, Array]:
        """The number and the time of each group's item that is nearest to a time."""
        numbers = (times * self._counts).astype(np.int64)
        own_times = (numbers + 0.5) / np.maximum(self._counts, 1)
        return numbers, np.where(self._counts > 0, own_times, np.inf)

    def _times(self, positions: Array) -> tuple[Array, Array]:
        """Each position's time, and how many items of that very time come before it."""
        earliest = (positions[:, None] + 0.5 - self._slack) / self._size
        passed = np.maximum(earliest * self._lengths - 0.5, 0).astype(np.int64)
        times = (passed[:, self._columns] + self._offsets + 0.5) / self._lengths[self._columns]
        left, alike = positions - passed @ self._alike, self._alike[self._columns]
        order, rows = times.argsort(axis=1), np.arange(len(positions))
        nth = (alike[order].cumsum(axis=1) > left[:, None]).argmax(axis=1)
        found = times[rows, order[rows, nth]]
        return found, left - (times < found[:, None]) @ alike

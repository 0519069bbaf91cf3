"""Small, scattered parts of a large mapped file, read without touching the map.

Linux maps up to 2 MB around each place that is touched. For a shuffled batch in an index of
gigabytes, that is hundreds of megabytes of a worker's resident memory, and slower than reading.
"""

import mmap
import os
import weakref
from collections.abc import Callable

import numpy as np

from ocl_data.types import Array

_NEAR_BYTES = 1 << 20  # A longer slice, or items closer than this, are taken from the map.
_MANY = 4096  # So are more items than this.


class Mapped:
    """Reads parts of arrays by indexing them."""

    def between(self, array: Array, start: int, stop: int) -> Array:
        return array[start:stop]

    def take(self, array: Array, numbers: Array) -> Array:
        return np.asarray(array[numbers])

    def parts(self, array: Array, starts: Array, stops: Array) -> list[bytes]:
        """The bytes of several slices."""
        data = array.data
        return [bytes(data[a:b]) for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]


class Scattered(Mapped):
    """The same for arrays that are views of `mapped`. `cut` gives the error for a short file."""

    def __init__(self, descriptor: int, mapped: mmap.mmap, cut: Callable[[], Exception]) -> None:
        self._descriptor, self._cut = os.dup(descriptor), cut
        self._address = np.frombuffer(mapped, np.uint8).ctypes.data
        weakref.finalize(self, os.close, self._descriptor)

    def _read(self, array: Array, starts: list[int], counts: list[int]) -> list[bytes]:
        first, size = array.ctypes.data - self._address, array.itemsize
        spans = zip(starts, counts, strict=True)
        pieces = [
            os.pread(self._descriptor, count * size, first + at * size) for at, count in spans
        ]
        if sum(map(len, pieces)) != sum(counts) * size:
            raise self._cut()
        return pieces

    def between(self, array: Array, start: int, stop: int) -> Array:
        span = range(len(array))[start:stop]
        if len(span) * array.itemsize > _NEAR_BYTES:
            return super().between(array, start, stop)
        return np.frombuffer(self._read(array, [span.start], [len(span)])[0], array.dtype)

    def take(self, array: Array, numbers: Array) -> Array:
        if not _are_scattered(array, numbers, numbers + 1):
            return super().take(array, numbers)
        pieces = self._read(array, numbers.tolist(), [1] * len(numbers))
        return np.frombuffer(bytearray().join(pieces), array.dtype)

    def parts(self, array: Array, starts: Array, stops: Array) -> list[bytes]:
        if not _are_scattered(array, starts, stops):
            return super().parts(array, starts, stops)
        return self._read(array, starts.tolist(), (stops - starts).tolist())


def _are_scattered(array: Array, starts: Array, stops: Array) -> bool:
    """False also for places outside the array, which the file would answer from its neighbours."""
    if not 1 < len(starts) <= _MANY:
        return False
    low, high = int(starts.min()), int(stops.max())
    return low >= 0 and high <= len(array) and (high - low) * array.itemsize > _NEAR_BYTES

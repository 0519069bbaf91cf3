"""A plain array of a precomputed column, whose bytes are read only when they are needed."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ocl_data.errors import DataError
from ocl_data.shards.codecs.npy import header_bytes
from ocl_data.types import Array, Bytes


class StoredArray:
    """Its entries along the first axis can be chosen before any is read, if it has a frame table.

    Attributes:
        pieces: The numbers by which `load` gives verified bytes. They fill the first `depth` axes.
        header: What each piece begins with: the `.npy` header if it is the whole file.
    """

    __slots__ = ("_load", "depth", "dtype", "header", "pieces", "shape")

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        load: Callable[[int], Bytes],
        pieces: list[int],
        depth: int,
        header: bytes = b"",
    ) -> None:
        self.shape, self.dtype, self._load = shape, dtype, load
        self.pieces, self.depth, self.header = pieces, depth, header

    @classmethod
    def whole(
        cls, shape: tuple[int, ...], dtype: np.dtype[Any], load: Callable[[int], Bytes], piece: int
    ) -> "StoredArray":
        return cls(shape, dtype, load, [piece], 0, header_bytes(dtype, shape))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "StoredArray":
        """Only with a `depth` of 1. The index is an integer, or an array of them."""
        assert self.depth == 1
        chosen = np.asarray(index)
        pieces = [self.pieces[number] for number in chosen.ravel().tolist()]
        shape = (*chosen.shape, *self.shape[1:])
        return StoredArray(shape, self.dtype, self._load, pieces, chosen.ndim)

    def parts(self) -> Iterator[Array]:
        """Reads the pieces one by one, as views of their bytes."""
        shape, start = self.shape[self.depth :], len(self.header)
        size = start + math.prod(shape) * self.dtype.itemsize
        for piece in self.pieces:
            data = self._load(piece)
            if len(data) != size or data[:start] != self.header:
                raise DataError(
                    f"A precomputed array is not the {self.dtype} {shape} that its index says. "
                    "Make the column anew, after `ocl-data precompute --drop`."
                )
            yield np.ndarray(shape, self.dtype, data, start)

    def read(self) -> Array:
        array = np.empty((len(self.pieces), *self.shape[self.depth :]), self.dtype)
        for number, part in enumerate(self.parts()):
            array[number] = part
        return array.reshape(self.shape)

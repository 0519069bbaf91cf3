"""A video file in the place of an array, for steps that take a few of its frames."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ocl_data.storage.on_disk import Data
from ocl_data.types import Array
from ocl_data.video.indexing import index_video


class LazyVideo:
    """Like uint8 T,H,W,3, but it decodes only the frames that are indexed."""

    ndim = 4

    def __init__(self, data: Data) -> None:
        self._data = data
        self._table, self._packets = index_video(data)
        self.shape = self._table.shape

    def __len__(self) -> int:
        return self.shape[0]

    def _pieces(self, numbers: Sequence[int]) -> Iterator[Any]:
        for start, size in (self._packets[packet] for packet in self._table.packets(numbers)):
            yield self._data[start : start + size]

    def __getitem__(self, index: Any) -> Array:
        first, *rest = index if isinstance(index, tuple) else (index,)
        numbers = np.arange(len(self))[first]
        distinct = np.unique(numbers)
        video = self._table.decode(distinct.tolist(), list(self._pieces(distinct.tolist())))
        chosen = video[distinct.searchsorted(numbers)]
        return chosen[(*[slice(None)] * numbers.ndim, *rest)]

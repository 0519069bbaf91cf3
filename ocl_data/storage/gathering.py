"""Few requests for many tiny ranges of a remote file, which are known before they are needed."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from ocl_data.types import Array

_WIDEST_GAP = 32 << 10  # Beyond this, another request is cheaper than the bytes in between.
_LARGEST_REQUEST = 512 << 10


class Gathered:
    """Joins ranges across the narrowest gaps, as long as all requests stay within `budget` bytes.

    A request is made when one of its ranges is first needed, and its gaps are not kept.
    """

    def __init__(self, offsets: Array, sizes: Array, budget: float) -> None:
        order = np.argsort(offsets)
        self._starts, self._stops = offsets[order], (offsets + sizes)[order]
        self._kept = np.concatenate([[0], np.cumsum(sizes[order])])
        gaps = self._starts[1:] - self._stops[:-1]
        narrowest = np.argsort(gaps, kind="stable")
        joined = np.empty(len(gaps), bool)
        joined[narrowest] = np.cumsum(gaps[narrowest]) <= budget - self._kept[-1]
        joined &= (gaps >= 0) & (gaps <= _WIDEST_GAP)
        joined &= np.diff(self._starts // _LARGEST_REQUEST) == 0
        self._firsts = np.flatnonzero(np.concatenate([[True], ~joined, [True]]))
        self._requests: dict[int, Future[bytes]] = {}

    def find(
        self, offset: int, size: int, request: Callable[[int, int], "Future[bytes]"]
    ) -> "tuple[Future[bytes], int] | None":
        """Bytes that hold a range, and where it is in them. None if it is joined with no other."""
        at = int(self._starts.searchsorted(offset))
        if at == len(self._starts) or (self._starts[at], self._stops[at]) != (
            offset,
            offset + size,
        ):
            return None
        span = int(self._firsts.searchsorted(at, "right")) - 1
        first, last = self._firsts[span : span + 2].tolist()
        if last - first == 1:
            return None
        if span not in self._requests:
            starts, stops = self._starts[first:last], self._stops[first:last]
            whole = request(int(starts[0]), int(stops[-1]))
            self._requests[span] = _without_gaps(whole, starts - starts[0], stops - starts[0])
        return self._requests[span], int(self._kept[at] - self._kept[first])


def _without_gaps(whole: "Future[bytes]", starts: Array, stops: Array) -> "Future[bytes]":
    kept: Future[bytes] = Future()

    def cut(done: "Future[bytes]") -> None:
        try:
            pieces = itertools.starmap(slice, zip(starts.tolist(), stops.tolist(), strict=True))
            kept.set_result(b"".join(map(done.result().__getitem__, pieces)))
        except BaseException as error:
            kept.set_exception(error)

    whole.add_done_callback(cut)
    return kept

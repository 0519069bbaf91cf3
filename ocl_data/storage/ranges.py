"""Many byte ranges at once, from local, cached or remote files."""

import functools
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from ocl_data.errors import OclDataError
from ocl_data.storage import urls
from ocl_data.storage.cache import Cache, File
from ocl_data.storage.gathering import Gathered
from ocl_data.storage.retry import retrying
from ocl_data.storage.space import Claim
from ocl_data.storage.store import Store
from ocl_data.types import Array, Bytes

if TYPE_CHECKING:
    from ocl_data.storage.remote import Remote

Range = tuple[File, int, int]  # File, offset, size.
_OPEN_FILES = 48
_MAX_MERGED = 8 << 20
_TAR_GAP = 1024  # The header and padding between two neighbours in a tar.
_JOINED_GAP = 256 << 10
_GATHERED_BYTES = 64 << 20
# What gathered requests may fetch, as a multiple of their samples' share of the file. A cache is
# there to save traffic, so it gets less.
_GATHERING_COST, _GATHERING_COST_WITH_CACHE = 3.0, 1.25
# The Hub limits requests, so its shards are cached unasked, but not for a look at a few samples.
_HUB_RANGES_UNCACHED = 16
_fadvise = getattr(os, "posix_fadvise", None)


def merge(
    ranges: Sequence[Range], chosen: Iterable[int], joined: Collection[int] = ()
) -> list[tuple[int, int, list[int]]]:
    """Group ranges into requests (start, stop, positions) that waste few bytes between them."""
    requests: list[tuple[int, int, list[int]]] = []
    previous = None
    for position in sorted(chosen, key=ranges.__getitem__):
        file, offset, size = ranges[position]
        if file == previous:
            start, stop, members = requests[-1]
            gap = max(_JOINED_GAP if position in joined else _TAR_GAP, size // 8)
            if offset - stop <= gap and offset + size - start <= _MAX_MERGED:
                members.append(position)
                requests[-1] = start, max(stop, offset + size), members
                continue
        requests.append((offset, offset + size, [position]))
        previous = file
    return requests


class RangeReader:
    """Reads byte ranges, and keeps a few files open. A forked or unpickled copy opens its own."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._expected: set[str] = set()
        self._pid = -1

    def __reduce__(self) -> tuple[Any, ...]:
        return RangeReader, (self.store,)

    def _set_up_process(self) -> None:
        if self._pid != -1:
            _close_all(self._open)  # Inherited from the parent.
        self._pid = os.getpid()
        self._open: OrderedDict[str, int] = OrderedDict()
        self._cache = Cache(self.store)
        self._asked = 0  # How many ranges.
        self._claims: list[Claim | None] = []
        self._claimed = 0  # How many of the expected files.
        self._caching: dict[str, Future[bool]] = {}
        self._cache_threads: ThreadPoolExecutor | None = None
        self._gathered: dict[str, Gathered] = {}
        self._remote: Remote | None = None
        weakref.finalize(self, _close_all, self._open)

    def close(self) -> None:
        if self._pid == os.getpid():
            _close_all(self._open)
            if self._cache_threads is not None:
                self._cache_threads.shutdown(wait=False, cancel_futures=True)
            self._cache_threads, self._caching, self._gathered = None, {}, {}
            for claim in filter(None, self._claims):
                claim.release()
            self._claims, self._claimed = [], 0

    def expect(self, files: Iterable[File]) -> None:
        """From the first read until `close`, no job evicts these files from the cache."""
        self._expected.update(file.checksum for file in files if self.store.may_cache(file.url))

    def gather(self, wanted: Iterable[tuple[File, Array, Array, float]]) -> None:
        """Announce tiny ranges that `submit` will get, in place of those announced before.

        Each file comes with offsets, sizes, and the share of its samples that these belong to.
        """
        if self._pid != os.getpid():
            self._set_up_process()
        cost = _GATHERING_COST_WITH_CACHE if self.store.caches_shards else _GATHERING_COST
        self._gathered, room = {}, _GATHERED_BYTES
        for file, offsets, sizes, share in wanted:
            if (size := int(sizes.sum())) <= room and (offsets + sizes).max() <= file.size:
                self._gathered[file.url] = Gathered(offsets, sizes, cost * share * file.size)
                room -= size

    def submit(
        self, ranges: Sequence[Range], joined: Collection[int] = ()
    ) -> Callable[[int], Bytes]:
        """Start reading. The result gives the bytes of a range by position, waiting if need be.

        The positions in `joined` are requested with the range before them, across a wider gap.
        """
        if self._pid != os.getpid():
            self._set_up_process()
        self._asked += len(ranges)
        remote = []
        cached: dict[str, bool] = {}
        requested: dict[int, tuple[Future[bytes], int]] = {}  # With the range's place in them.
        for position, (file, offset, size) in enumerate(ranges):
            if file.url in self._open or urls.is_local(file.url):
                self._prefetch(file, offset, size)
            elif size and offset + size <= file.size:
                if file.url not in cached:
                    cached[file.url] = self._start_caching(file)
                if cached[file.url]:
                    continue
                if found := self._find_gathered(file, offset, size):
                    requested[position] = found
                else:
                    remote.append(position)
        for start, stop, members in merge(ranges, remote, joined):
            future = self._request(ranges[members[0]][0], start, stop)
            requested.update((n, (future, ranges[n][1] - start)) for n in members)

        def result(position: int) -> Bytes:
            file, offset, size = ranges[position]
            if position not in requested:
                return self._read(file, offset, size)
            future, start = requested[position]
            return memoryview(future.result())[start : start + size]

        return result

    def read_again(self, file: File, offset: int, size: int) -> Bytes:
        """Read from the source itself, after a cached or transferred copy proved damaged."""
        if urls.is_local(file.url):
            return self._read(file, offset, size)
        if file.url in self._open:
            self._cache.drop(file)
            os.close(self._open.pop(file.url))
            self._caching.pop(file.url, None)
        return self._request(file, offset, offset + size).result()

    def _prefetch(self, file: File, offset: int, size: int) -> None:
        """Let the kernel fetch a range from a cold disk while earlier samples are decoded."""
        try:
            descriptor = self._descriptor(file)
        except OclDataError:
            return  # Raised again for the sample that needs the file.
        if _fadvise and size and descriptor is not None:
            _fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)

    def _find_gathered(
        self, file: File, offset: int, size: int
    ) -> "tuple[Future[bytes], int] | None":
        if (gathered := self._gathered.get(file.url)) is None:
            return None
        return gathered.find(offset, size, functools.partial(self._request, file))

    def _request(self, file: File, start: int, stop: int) -> "Future[bytes]":
        if self._remote is None:
            from ocl_data.storage.remote import Remote

            self._remote = Remote(self.store)
        try:
            return self._remote.submit(file, start, stop)
        except OclDataError as error:
            failed: Future[bytes] = Future()
            failed.set_exception(error)
            return failed

    def _start_caching(self, file: File) -> bool:
        """Start copying a file into the cache. False if it will have to be read by range.

        Until `close`, a file gets one try. A later copy would fetch again what was read by range.
        """
        cache, store = self._cache, self.store
        is_a_look = not store.caches_shards and self._asked <= _HUB_RANGES_UNCACHED
        if is_a_look or not store.may_cache(file.url):
            return False
        if self._claimed < len(self._expected):
            self._claims.append(cache.claim(self._expected))
            self._claimed = len(self._expected)

        def copy() -> bool:
            descriptor = cache.open(file)
            if descriptor is not None:
                os.close(descriptor)
            return descriptor is not None

        if file.url not in self._caching:
            self._cache_threads = self._cache_threads or ThreadPoolExecutor(4, "ocl_data-cache")
            self._caching[file.url] = self._cache_threads.submit(copy)
        caching = self._caching[file.url]
        if not caching.done() or caching.exception() is not None:
            return True
        return cache.has(file)  # Another process may have found room for it, or deleted it.

    def _descriptor(self, file: File) -> int | None:
        descriptor = self._open.get(file.url)
        if descriptor is not None:
            self._open.move_to_end(file.url)
            return descriptor
        if urls.is_local(file.url):
            descriptor = retrying(file.url, lambda: os.open(file.url, os.O_RDONLY))
            size = os.fstat(descriptor).st_size
            if size != file.size:
                os.close(descriptor)
                file.check_size(size)
        elif self._start_caching(file):
            self._caching[file.url].result()
            descriptor = self._cache.find(file)
        if descriptor is not None:
            self._open[file.url] = descriptor
            if len(self._open) > _OPEN_FILES:
                os.close(self._open.popitem(last=False)[1])
        return descriptor

    def _read(self, file: File, offset: int, size: int) -> Bytes:
        if not size:
            return b""
        descriptor = self._descriptor(file)
        if offset + size > file.size:
            raise file.changed(f"ends before byte {offset + size}")
        if descriptor is None:
            if found := self._find_gathered(file, offset, size):
                return memoryview(found[0].result())[found[1] : found[1] + size]
            return self._request(file, offset, offset + size).result()
        try:
            data = os.pread(descriptor, size, offset)
        except OSError:
            if urls.is_local(file.url):
                raise
            return self.read_again(file, offset, size)  # Another machine has evicted the copy.
        while len(data) < size:  # One call gives at most 2 GiB.
            if not (more := os.pread(descriptor, size - len(data), offset + len(data))):
                raise file.changed(f"ends before byte {offset + size}")
            data += more
        return data


def _close_all(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])

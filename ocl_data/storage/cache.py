"""A size-limited folder of whole remote files, shared by all processes of a machine.

An entry is named by its content, so it cannot be stale, and it appears by a rename, so it cannot
be partial. An entry that is in use is never evicted: if there is no room, a file is not kept.
"""

import logging
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from ocl_data.errors import DataError, OclDataError
from ocl_data.storage import urls
from ocl_data.storage.space import Claim, Space, hold
from ocl_data.storage.store import Store

log = logging.getLogger(__name__)


class File(NamedTuple):
    """A stored file as its manifest describes it."""

    url: str
    size: int
    checksum: str  # XXH3-128, in hexadecimal.

    def __repr__(self) -> str:
        return f"File({urls.redact(self.url)!r}, {self.size}, {self.checksum!r})"

    def changed(self, how: str) -> DataError:
        return DataError(
            f"{urls.redact(self.url)} {how}: it was cut, damaged or replaced since it was indexed. "
            "If the split was compacted or converted meanwhile, open it again; else restore the "
            "file. `ocl-data verify` names all that is damaged."
        )

    def check_size(self, size: int | None) -> None:
        if size is not None and size != self.size:
            raise self.changed(f"has {size} bytes instead of {self.size}")


class Cache:
    """The cache of a store. A descriptor that it gives keeps its entry from eviction."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._space = Space.of(store.cache_dir)
        self._failed = False

    def claim(self, checksums: Collection[str]) -> Claim | None:
        """Keep the shards that a reader will need. None if the folder cannot be written."""
        try:
            return self._space.claim(checksums)
        except OSError:
            return None  # Reported when a file has to be fetched.

    def has(self, file: File) -> bool:
        return os.path.exists(self._space.shards / file.checksum)

    def find(self, file: File) -> int | None:
        """A descriptor of the local copy, if there is one."""
        return _open_entry(self._space.shards / file.checksum, file.size)

    def open(self, file: File, *, verify: bool = True) -> int | None:
        """A descriptor of the local copy, fetched if need be. None if it cannot be kept."""
        return self._open(file, self._space.shards / file.checksum, verify)

    def _index_path(self, file: File) -> Path:
        return self._space.indexes / f"{file.checksum}.npz"

    def open_index(self, file: File) -> int | None:
        """As `open`, for an index."""
        return self._open(file, self._index_path(file), True)

    def drop(self, file: File) -> None:
        for path in self._space.shards / file.checksum, self._index_path(file):
            self._space.remove(path)

    def _open(self, file: File, path: Path, verify: bool) -> int | None:
        descriptor = _open_entry(path, file.size)
        if descriptor is not None or self._failed or file.size > self._store.cache_size:
            return descriptor
        try:
            with self._space.fetching(file.checksum):
                descriptor = _open_entry(path, file.size)
                return self._fetch(file, path, verify) if descriptor is None else descriptor
        except OclDataError:
            raise
        except FileNotFoundError:
            return None  # Another machine took a stalled download for dead, and deleted it.
        except OSError as error:
            self._failed = True
            log.warning(
                "Cannot write to the cache %s (%s); reading without it. `cache_dir` or "
                "OCL_DATA_CACHE moves it.",
                *(self._store.cache_dir, error),
            )
            return None

    def _fetch(self, file: File, path: Path, verify: bool) -> int | None:
        space = self._space
        partial = space.partial_path(file.checksum)
        # A command that only opens a split may not know the size that jobs give the cache.
        shrink = path.parent == space.shards
        try:
            if not space.reserve(partial, file.size, self._store.cache_size, shrink=shrink):
                return None
            digest = xxhash.xxh3_128()
            with partial.open("r+b") as out:
                size = 0
                for data in self._store.chunks(file.url):
                    if (size := size + len(data)) <= file.size:
                        digest.update(data)
                        out.write(data)
                file.check_size(size)
            if verify and digest.hexdigest() != file.checksum:
                return None  # Reading by range then names the damaged samples and serves the rest.
            with partial.open("rb") as held:
                hold(held.fileno())
                space.publish(partial, path)
                return os.dup(held.fileno())
        finally:
            if os.path.exists(partial):
                space.remove(partial)


def _open_entry(path: Path, size: int) -> int | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    hold(descriptor)
    found = os.fstat(descriptor)
    if found.st_size != size or not found.st_nlink:  # Cut, or evicted just now.
        os.close(descriptor)
        return None
    with suppress(OSError):
        os.utime(descriptor)  # The least recently opened entry is evicted first.
    return descriptor

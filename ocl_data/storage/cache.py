"""A size-limited folder of whole remote files, shared by all processes of a machine.

An entry is named by its content, so it cannot be stale, and it appears by a rename, so it cannot
be partial. An evicted entry stays readable for those who have it open.
"""

import logging
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from ocl_data.errors import DataError, OclDataError
from ocl_data.storage import local, urls
from ocl_data.storage.store import Store

log = logging.getLogger(__name__)


class File(NamedTuple):
    """A stored file as its manifest describes it."""

    url: str
    size: int
    checksum: str  # XXH3-128, in hexadecimal.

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
    """The cache of a store. Without `evict`, a full cache keeps its files and takes no more."""

    def __init__(self, store: Store, *, evict: bool = True) -> None:
        self._store = store
        self._folder = store.cache_dir / "shards"
        self._evict = evict
        self._failed = False

    def open(self, file: File, *, verify: bool = True) -> int | None:
        """A descriptor of the local copy, fetched if need be. None if it cannot be kept."""
        path = self._folder / file.checksum
        descriptor = _open_entry(path, file.size)
        if descriptor is not None or self._failed or file.size > self._store.cache_size:
            return descriptor
        try:
            (self._folder / "locks").mkdir(parents=True, exist_ok=True)
            with local.locked(self._lock(file.checksum)):
                descriptor = _open_entry(path, file.size)
                return self._fetch(file, path, verify) if descriptor is None else descriptor
        except OclDataError:
            raise
        except OSError as error:
            self._failed = True
            log.warning(
                "Cannot write to the cache %s (%s); reading without it.", self._folder, error
            )
            return None

    def drop(self, file: File) -> None:
        (self._folder / file.checksum).unlink(missing_ok=True)

    def _lock(self, checksum: str) -> Path:
        return self._folder / "locks" / checksum[:3]  # At most 4,096: they are never deleted.

    def _fetch(self, file: File, path: Path, verify: bool) -> int | None:
        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
        try:
            with local.locked(self._folder / "locks" / "space"):
                if not self._make_room(file):
                    return None
                with partial.open("wb") as out:
                    out.truncate(file.size)  # So that other processes count its full size.
            digest = xxhash.xxh3_128()
            with partial.open("r+b") as out:
                for data in self._store.chunks(file.url):
                    digest.update(data)
                    out.write(data)
                file.check_size(out.tell())
            if verify and digest.hexdigest() != file.checksum:
                return None  # Reading by range then names the damaged samples and serves the rest.
            descriptor = os.open(partial, os.O_RDONLY)
            with local.locked(self._folder / "locks" / "space"):  # Or `_make_room` could miss it.
                partial.replace(path)
            return descriptor
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self, file: File) -> bool:
        used, entries = file.size, []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                if path.is_dir() or (path.suffix and self._clear_abandoned(path, file)):
                    continue
                found = path.stat()
                used += found.st_size
                if not path.suffix:
                    entries.append((found.st_mtime_ns, found.st_size, path))
        for _, size, path in sorted(entries) if self._evict else ():
            if used <= self._store.cache_size:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used <= self._store.cache_size

    def _clear_abandoned(self, partial: Path, file: File) -> bool:
        """Delete a partial file if no other process holds its lock: its writer was killed."""
        with local.locked(self._lock(partial.name), wait=False) as free:
            if free or self._lock(partial.name) == self._lock(file.checksum):
                partial.unlink()
                return True
        return False


def _open_entry(path: Path, size: int) -> int | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    if os.fstat(descriptor).st_size != size:
        os.close(descriptor)
        return None
    with suppress(OSError):
        os.utime(descriptor)  # The least recently opened entry is evicted first.
    return descriptor

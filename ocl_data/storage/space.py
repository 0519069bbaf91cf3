"""Counts what a cache folder holds, and makes room in it by evicting what no job uses.

An entry is in use while a process has it open or mapped, which a shared lock on it shows, and
while a locked file in `claims` lists it. Locks end with their process, so a kill leaves none.
Where locks do not work, the size may overshoot and an entry may be fetched twice, but no entry is
ever wrong: each download has a file of its own, and is checked before it gets its name.
"""

import fcntl
import functools
import math
import os
import time
import uuid
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from ocl_data.storage import local, processes

_RECOUNT_SECONDS = 60  # Users and older versions change the folder without keeping the count.
_IDLE_SECONDS = 600  # After this long without a write, another machine's download counts as dead.
_LOOKS_PER_REQUEST = 16  # The entries that may be listed for each request for room, on average.


def hold(descriptor: int) -> None:
    """Keep a file from eviction until this descriptor, its copies and its maps are closed."""
    with suppress(OSError):  # The filesystem has no locks.
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def _remove_unless_held(path: Path) -> bool:
    # NFS gives an exclusive lock only on a file that is open for writing.
    descriptor = os.open(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
    try:
        if free := local.flock(descriptor, wait=False):
            path.unlink()
        return free
    finally:
        os.close(descriptor)


class Claim:
    """Keeps entries from eviction, present and future ones, until it is released or collected."""

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        hold(descriptor)


class Space:
    """One process's view of a cache folder. The count of bytes is in a file that all share."""

    def __init__(self, root: Path) -> None:
        self.shards, self.indexes = root / "shards", root / "indexes"
        self._locks, self._claims = self.shards / "locks", self.shards / "claims"
        self._listed = -math.inf
        self._victims: list[Path] = []  # From the last listing. The least recently opened is last.
        self._credit = 0  # Listing spends it and requests earn it, which keeps the cost linear.
        self._claimed: dict[str, frozenset[str]] = {}

    @staticmethod
    def of(root: Path) -> "Space":
        return _space(os.getpid(), root)

    @contextmanager
    def fetching(self, name: str) -> Iterator[None]:
        """Be the only one who fetches an entry."""
        self._make(self._locks)
        with local.locked(self._lock(name)):
            yield

    def _make(self, folder: Path) -> None:
        root = self.shards.parent
        local.private_folder(root, *folder.relative_to(root).parts)

    def partial_path(self, name: str) -> Path:
        """Where this process may download an entry."""
        return self.shards / f"{name}.{processes.own_name()}-{uuid.uuid4().hex[:8]}"

    def _lock(self, name: str) -> Path:
        return self._locks / name[:3]  # At most 4,096: they are never deleted.

    def claim(self, names: Collection[str]) -> Claim:
        """All who claim the same names share one file."""
        text = "\n".join(sorted(names)).encode()
        path = self._claims / xxhash.xxh3_128_hexdigest(text)
        for folder in self._locks, self._claims:
            self._make(folder)
        with local.locked(self._locks / "space"):
            if not path.exists():
                with local.atomic(path, private=True) as temporary:
                    temporary.write_bytes(text)
            return Claim(path)

    def reserve(self, partial: Path, size: int, limit: int, *, shrink: bool) -> bool:
        """Create `partial` with its full size if there is room, from within `fetching`.

        Without `shrink`, a folder that is above the limit only has to stay as large as it is.
        """
        with local.locked(self._locks / "space"):
            self._credit += _LOOKS_PER_REQUEST
            used = self._read_count()
            if used is None or time.monotonic() - self._listed > _RECOUNT_SECONDS:
                used = self._recount()
            most = (limit if shrink else max(limit, used)) - size
            if used > most:
                ended = self._read_claims()
                used = self._evict(used, most)
                if used > most and (ended or self._credit >= 0):
                    used = self._evict(self._recount(), most)
            self._write_count(used + size if used <= most else used)
            if used <= most:
                partial.touch(local.cache_file_mode())
                os.truncate(partial, size)
            return used <= most

    def publish(self, partial: Path, path: Path) -> None:
        self._make(path.parent)
        with local.locked(self._locks / "space"):  # Or a recount could miss it.
            partial.replace(path)

    def remove(self, path: Path) -> None:
        """Delete a damaged entry or an unfinished one, where the folder allows it."""
        with suppress(OSError), local.locked(self._locks / "space"):
            size, used = path.stat().st_size, self._read_count()
            path.unlink()
            if used is not None:
                self._write_count(max(used - size, 0))

    def _read_count(self) -> int | None:
        try:
            return int((self._locks / "space").read_bytes())
        except ValueError:
            return None

    def _write_count(self, used: int) -> None:
        with (self._locks / "space").open("r+b") as file:
            file.write(b"%20d" % used)

    def _read_claims(self) -> bool:
        """Find the claims that are still held. True if one has ended since the last look."""
        known, self._claimed = self._claimed, {}
        for path in _listing(self._claims):
            with suppress(FileNotFoundError, PermissionError):
                if not _remove_unless_held(path):
                    names = known.get(path.name) or frozenset(path.read_text().split())
                    self._claimed[path.name] = names
        return not known.keys() <= self._claimed.keys()

    def _evict(self, used: int, most: int) -> int:
        while used > most and self._victims:
            path = self._victims.pop()
            if not any(path.name in names for names in self._claimed.values()):
                with suppress(FileNotFoundError, PermissionError):
                    size = path.stat().st_size
                    used -= size if _remove_unless_held(path) else 0
        return used

    def _recount(self) -> int:
        self._read_claims()
        copies = [path for path in _listing(self.indexes) if path.suffix == ".npz"]
        used, entries = 0, []
        for path in *_listing(self.shards), *copies:
            is_partial = path.suffix not in ("", ".npz")
            with suppress(FileNotFoundError):
                if path.is_dir() or (is_partial and self._clear_abandoned(path)):
                    continue
                found = path.stat()
                used += found.st_size
                if not is_partial:
                    entries.append((found.st_mtime_ns, path))
        self._victims = [path for _, path in sorted(entries, reverse=True)]
        self._listed, self._credit = time.monotonic(), -len(entries)
        return used

    def _clear_abandoned(self, partial: Path) -> bool:
        """Delete a partial file whose writer was killed."""
        is_idle = time.time() - partial.stat().st_mtime > _IDLE_SECONDS
        if is_abandoned := is_idle or processes.has_ended(partial.suffix[1:]):
            partial.unlink()
        return is_abandoned


@functools.lru_cache(maxsize=16)
def _space(pid: int, root: Path) -> Space:
    return Space(root)


def _listing(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except FileNotFoundError:
        return []

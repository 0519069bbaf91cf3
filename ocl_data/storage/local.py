"""Atomic writes, locks and private files on a local disk."""

import fcntl
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TEMPORARY = ".tmp-"
_held: set[int] = set()


def _drop_inherited_locks() -> None:
    # A lock lasts until every copy of its descriptor is closed, a forked worker's too.
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


def files_below(folder: str) -> Iterator[tuple[str, int]]:
    """The relative path and size of each file. Other writers may add and delete some meanwhile."""
    try:
        with os.scandir(folder) as listing:
            entries = list(listing)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    for entry in entries:
        with suppress(FileNotFoundError):
            if entry.is_dir(follow_symlinks=False):
                yield from ((f"{entry.name}/{p}", size) for p, size in files_below(entry.path))
            elif entry.is_file():
                yield entry.name, entry.stat().st_size


def in_folder(path: Path, create: Callable[[], object]) -> None:
    """Make the folder of `path`, and call `create`, which puts a file there.

    Another writer may remove the folder while it is empty, so this is tried a few times.
    """
    for _ in range(5):
        with suppress(FileNotFoundError, FileExistsError):
            path.parent.mkdir(parents=True, exist_ok=True)
            create()
            return
    path.parent.mkdir(parents=True, exist_ok=True)
    create()


def _cache_is_shared() -> bool:
    return os.environ.get("OCL_DATA_CACHE_SHARED", "").lower() in ("1", "true", "yes")


def cache_file_mode() -> int:
    """For a new file in a cache, which may hold a copy of what only its owner may read."""
    return 0o666 if _cache_is_shared() else 0o600


def private_folder(root: Path, *names: str) -> Path:
    """Make `root/names...` in a cache, for its owner alone unless OCL_DATA_CACHE_SHARED is set.

    A `root` that exists is the user's, and keeps its mode. The folders below it are ours.
    """
    mode = 0o777 if _cache_is_shared() else 0o700
    root.mkdir(mode, parents=True, exist_ok=True)
    for name in names:
        (root := root / name).mkdir(mode, exist_ok=True)
        if mode == 0o700 and root.stat().st_mode & 0o077:
            with suppress(OSError):  # Another user's, or the filesystem has no modes.
                root.chmod(mode)
    return root


@contextmanager
def atomic(path: str | Path, *, private: bool = False) -> Iterator[Path]:
    """Give an empty temporary file, which becomes `path` in one step if the block succeeds.

    `private` is for files in a cache.
    """
    target = Path(path)
    temporary = target.with_name(TEMPORARY + uuid.uuid4().hex)
    try:
        in_folder(temporary, lambda: temporary.touch(cache_file_mode() if private else 0o666))
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        with suppress(FileNotFoundError):
            temporary.unlink()


def flock(descriptor: int, wait: bool | float) -> bool:
    """Lock an open file, as `locked` does."""
    deadline = time.monotonic() + wait
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait is True else fcntl.LOCK_NB))
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
            continue
        except OSError:
            pass  # The filesystem has no locks.
        return True


@contextmanager
def locked(path: str | Path, *, wait: bool | float = True) -> Iterator[bool]:
    """Lock a folder or a lock file. Gives False if it is still taken after `wait` seconds.

    `wait=True` has no limit. The lock ends with its process, so a kill leaves none behind. Some
    cluster filesystems have no locks, and NFS and Lustre do not share a folder's between machines.
    So a lock may only save work: what keeps data safe is a rename.
    """
    flags = os.O_RDONLY if os.path.isdir(path) else os.O_RDWR | os.O_CREAT
    descriptor = os.open(path, flags, cache_file_mode())
    _held.add(descriptor)
    try:
        yield flock(descriptor, wait)
    finally:
        if descriptor in _held:
            _held.discard(descriptor)
            os.close(descriptor)

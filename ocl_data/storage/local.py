"""Atomic writes and locks on a local disk."""

import errno
import fcntl
import os
import shutil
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


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Give an empty temporary file, which becomes `path` in one step if the block succeeds."""
    target = Path(path)
    temporary = target.with_name(TEMPORARY + uuid.uuid4().hex)
    try:
        in_folder(temporary, temporary.touch)
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        with suppress(FileNotFoundError):
            temporary.unlink()


def replace(source: str, target: str) -> None:
    """As `os.replace`, but a target on another disk gets a copy, and `source` then stays."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with atomic(target) as path:
            shutil.copyfile(source, path)
            os.stat(source)  # Fail, as a rename would, if it has been deleted meanwhile.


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
    cluster filesystems have no locks; there the block runs unlocked, and callers rely on atomic
    renames alone.
    """
    flags = os.O_RDONLY if os.path.isdir(path) else os.O_RDWR | os.O_CREAT
    descriptor = os.open(path, flags, 0o666)
    _held.add(descriptor)
    try:
        yield flock(descriptor, wait)
    finally:
        if descriptor in _held:
            _held.discard(descriptor)
            os.close(descriptor)

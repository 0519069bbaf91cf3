"""Atomic writes and locks on a local disk."""

import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TEMPORARY = ".tmp-"
_held: set[int] = set()


def _drop_inherited_locks() -> None:
    # A lock lasts until every copy of its descriptor is closed, a forked worker's too.
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


@contextmanager
def atomic(path: str | Path, *, exclusive: bool = False) -> Iterator[Path]:
    """Give a temporary path, which becomes `path` in one step if the block succeeds."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(TEMPORARY + uuid.uuid4().hex)
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        (os.link if exclusive else os.replace)(temporary, target)
    finally:
        with suppress(FileNotFoundError):
            temporary.unlink()


@contextmanager
def locked(path: str | Path, *, wait: bool = True) -> Iterator[bool]:
    """Lock a folder or a lock file. Gives False if it is taken and `wait` is off.

    The lock ends with its process, so a kill leaves none behind. Some cluster filesystems have
    no locks; there the block runs unlocked, and callers rely on atomic renames alone.
    """
    flags = os.O_RDONLY if os.path.isdir(path) else os.O_RDWR | os.O_CREAT
    descriptor = os.open(path, flags, 0o666)
    _held.add(descriptor)
    try:
        taken = False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            taken = isinstance(error, BlockingIOError)
        yield not taken
    finally:
        if descriptor in _held:
            _held.discard(descriptor)
            os.close(descriptor)

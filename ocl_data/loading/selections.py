"""Keeps what filters have selected in the cache folder, for other ranks and later runs."""

import functools
import io
import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import xxhash

from ocl_data.storage import local
from ocl_data.types import Array

log = logging.getLogger(__name__)
MAX_BYTES = 1 << 30  # Of all results. Those that were used longest ago go first.
_CHECKSUM_BYTES = 16

Arrays = list[Array]


@functools.cache
def _software() -> str:
    """Stands for all code that decodes a field: the versions of Python and of every package."""
    folders = {Path(np.__file__).parents[1], Path(__file__).parents[2]}  # NumPy's, and our own.
    installed = sorted(path.name for folder in folders for path in folder.glob("*.dist-info"))
    return f"{sys.version} {np.__version__} {installed}"


def once(folder: Path, key: str, compute: Callable[[], tuple[Arrays, bool]]) -> Arrays:
    """The result that is kept for `key`, or else a new one. `compute` also says if it may be kept.

    A process that finds another one computing it waits. A folder that cannot be used keeps nothing.
    """
    path = folder / xxhash.xxh3_128_hexdigest(f"{_software()} {key}".encode())
    if (found := _read(path)) is not None:
        return found
    with ExitStack() as stack:
        with suppress(OSError):
            local.private_folder(folder.parent, folder.name, "locks")
            # Keys share 256 lock files, since none can be deleted safely.
            stack.enter_context(local.locked(folder / "locks" / path.name[:2]))
        if (found := _read(path)) is not None:
            return found
        found, lasting = compute()
        if lasting:
            try:
                _write(path, found)
            except OSError as error:
                log.info("A selection is not kept in %s: %s", folder, error)
        return found


def _checksum(path: Path, content: bytes | memoryview) -> bytes:
    digest = xxhash.xxh3_128(path.name.encode())
    digest.update(content)
    return digest.digest()


def _read(path: Path) -> Arrays | None:
    """None if it is absent or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    if content[-_CHECKSUM_BYTES:] != _checksum(path, memoryview(content)[:-_CHECKSUM_BYTES]):
        return None
    with suppress(OSError):
        os.utime(path)
    arrays, file = [], io.BytesIO(content)
    while file.tell() < len(content) - _CHECKSUM_BYTES:
        arrays.append(np.load(file))
    return arrays


def _write(path: Path, arrays: Arrays) -> None:
    content = io.BytesIO()
    for array in arrays:
        np.save(content, array)
    content.write(_checksum(path, content.getvalue()))
    if (room := MAX_BYTES - content.tell()) < 0:
        return
    with local.locked(path.parent):
        others = [(other.stat(), other) for other in path.parent.iterdir() if other.is_file()]
        for status, other in sorted(others, key=lambda pair: -pair[0].st_mtime_ns):
            if (room := room - status.st_size) < 0:
                other.unlink(missing_ok=True)
        with local.atomic(path, private=True) as temporary:
            temporary.write_bytes(content.getbuffer())

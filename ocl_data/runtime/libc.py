"""Two calls to the C library that save page faults. Where they do not exist, they do nothing."""

import ctypes
import sys

from ocl_data.types import Array

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_POPULATE_READ, _POPULATE_WRITE = 22, 23


def keep_freed_memory() -> None:
    """Stop glibc from returning image-sized blocks to the kernel, only to fault them in again."""
    if _libc is not None and hasattr(_libc, "mallopt"):
        _libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_TRIM_THRESHOLD, 512 << 20)


def map_pages(memory: Array, *, writing: bool) -> None:
    """Map a page-aligned array in one call, instead of in one fault per page."""
    if _libc is not None:
        advice = _POPULATE_WRITE if writing else _POPULATE_READ
        _libc.madvise(ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.nbytes), advice)

"""gzip, which any member may be wrapped in."""

import io
import zlib
from collections.abc import Iterator
from typing import Any

from isal import igzip, isal_zlib

from ocl_data.shards.limits import Limits
from ocl_data.types import Bytes

BROKEN: Any = (EOFError, zlib.error, isal_zlib.IsalError, igzip.BadGzipFile)  # On damaged data.


def compress(data: Bytes) -> bytes:
    return igzip.compress(data, compresslevel=1, mtime=0)


def inflated_blocks(data: Bytes) -> Iterator[bytes]:
    with igzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while block := file.read(1 << 20):
            yield block


def inflate(data: Bytes, limits: Limits) -> bytearray:
    """Past 64 MiB, the output is first only counted, so that too large a one fills no memory."""
    total, kept = 0, bytearray()
    for block in inflated_blocks(data):
        total += len(block)
        limits.check("member_bytes", total)
        if total <= 64 << 20:
            kept += block
    if total > len(kept):
        kept.clear()
        for block in inflated_blocks(data):
            kept += block
    return kept

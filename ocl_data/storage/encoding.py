"""Files that are sent with a `Content-Encoding`, although none was asked for."""

import zlib
from collections.abc import AsyncIterator

from ocl_data.errors import StorageError
from ocl_data.storage import urls

_GZIP = 16 + zlib.MAX_WBITS
_PIECE = 1 << 20


def is_gzipped(url: str, content_encoding: str | None) -> bool:
    """Whether gzip must be undone to get the file. Some servers label a `.gz` file itself so."""
    name = (content_encoding or "").strip().lower()
    if name in ("gzip", "x-gzip"):
        return not urls.name(url).lower().endswith((".gz", ".tgz"))
    if name in ("br", "compress", "deflate", "zstd") or "gzip" in name:
        raise unreadable(url, name)
    return False  # Uploads are often mislabelled, with `utf-8` or `aws-chunked`.


def unreadable(url: str, name: str) -> StorageError:
    return StorageError(
        f"{urls.redact(url)} is compressed by its storage (Content-Encoding: {name}), which cannot "
        "be read here. Upload it again without compression."
    )


async def gunzip(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Decompress in pieces of a bounded size. A body that is cut or damaged is an error."""
    member = zlib.decompressobj(_GZIP)
    async for data in body:
        while data:
            if member.eof:
                member = zlib.decompressobj(_GZIP)
            try:
                piece = member.decompress(data, _PIECE)
            except zlib.error as error:
                raise ConnectionError(f"the answer's gzip encoding is damaged: {error}") from None
            data = member.unused_data if member.eof else member.unconsumed_tail
            yield piece
    if not member.eof:
        raise ConnectionError("the answer's gzip encoding ended early")

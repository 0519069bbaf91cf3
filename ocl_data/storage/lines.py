"""Reads the lines of a text file, which may be gzipped and in any encoding."""

import io
import json
from collections.abc import Iterator
from typing import Any, BinaryIO

from isal import igzip, isal_zlib

from ocl_data.errors import ConfigError, DataError

_BROKEN_GZIP: Any = (EOFError, igzip.BadGzipFile, isal_zlib.IsalError)


def read_lines(file: BinaryIO, where: str, encoding: str | None = None) -> Iterator[str]:
    """Lines without their ends. Gzip, a byte order mark and UTF-16 are recognised."""
    with file:
        stream: Any = file
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = igzip.open(stream)
        number = 0
        try:
            encoding = encoding or json.detect_encoding(stream.peek(4)[:4])
            for line in io.TextIOWrapper(stream, encoding):
                number += 1
                yield line.removesuffix("\n")
        except LookupError as error:
            raise ConfigError(f"{where} cannot be read: {error}. Check `encoding`.") from None
        except _BROKEN_GZIP as error:
            raise DataError(
                f"{where} is cut or damaged after line {number} ({error}). Fetch it again."
            ) from None
        except UnicodeError as error:
            raise DataError(
                f"{where} cannot be read as {encoding} after line {number} ({error}). Save it as "
                "UTF-8, or pass its `encoding`."
            ) from None

"""Reads JSON, XML and list files in any Unicode encoding, with errors that name the place."""

import json
import re
from collections import Counter
from typing import Any, TypeVar
from xml.etree import ElementTree

import msgspec

from ocl_data.errors import DataError

T = TypeVar("T")
_NOT_A_NUMBER = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")|NaN|-?Infinity')  # Or a whole string.


def decode_text(data: bytes, where: str, encoding: str | None = None) -> str:
    """By default UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        return data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{where}, line {line}: the byte {data[error.start]:#x} is not valid "
            f"{error.encoding.upper()}. Save the file as UTF-8."
        ) from None


def read_lines(data: bytes, where: str) -> list[str]:
    """Without spaces at their ends, or the marks that editors and `copy` leave in a file."""
    text = decode_text(data, where).replace("\ufeff", "").replace("\x1a", "")
    return [line.strip() for line in re.split("\r*\n|\r", text)]


def read_list(data: bytes, where: str) -> list[str]:
    """One name a line. Blank lines, and spaces or quotes around a name, do not count."""
    found = [name for line in read_lines(data, where) if (name := line.strip("\"'"))]
    if not found:
        raise DataError(f"{where} lists nothing. Restore it, or choose other --splits.")
    if twice := [name for name, count in Counter(found).items() if count > 1]:
        raise DataError(f"{where} lists {twice[0]!r} twice. Remove one.")
    return found


def read_json(text: str, where: str, shape: type[T] | Any = Any) -> T:
    """Parse JSON into `shape`, a msgspec type. Numbers may be written as `3.0` or `"3"`.

    NaN and Infinity, which Python writes although JSON lacks them, are read as null.
    """
    if "NaN" in text or "Infinity" in text:
        text = _NOT_A_NUMBER.sub(lambda match: match[1] or "null", text)
    try:
        parsed: T = msgspec.json.decode(text, type=shape, strict=False)
        return parsed
    except msgspec.ValidationError as error:
        raise DataError(f"{where} is not in the expected format: {error}. Correct it.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        data = text.encode()
        at = int(match[1]) if (match := re.search(r"byte (\d+)", str(error))) else len(data)
        line, near = data.count(b"\n", 0, at) + 1, data[max(at - 20, 0) : at + 20]
        raise DataError(
            f"{where}, line {line}, is not valid JSON near {near.decode(errors='replace')!r}: "
            f"{error}. Correct it, or fetch the file again."
        ) from None


def read_xml(data: bytes, where: str) -> ElementTree.Element:
    """Not from bytes, in which the parser refuses GBK, or a blank line before the declaration."""
    declared = re.match(rb"(?i)\s*<\?xml[^>]*encoding=[\"'](?!utf)([\w-]+)", data)
    try:
        text = decode_text(data, where, declared[1].decode() if declared else None)
        return ElementTree.fromstring(text.strip().removesuffix("\x1a"))
    except (ElementTree.ParseError, LookupError) as error:
        raise DataError(f"{where} is not valid XML: {error}. Correct it.") from None


def as_utf8_json(data: bytes, where: str) -> bytes:
    """A JSON file in UTF-8, checked by the parser that will read it, which takes NaN too."""
    try:
        json.loads(text := decode_text(data, where))
    except (json.JSONDecodeError, RecursionError) as error:
        raise DataError(f"{where} is not valid JSON: {error}. Correct it.") from None
    return text.encode()

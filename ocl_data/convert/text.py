"""Reads JSON, XML and list files in any Unicode encoding, with errors that name the place."""

import json
import re
from collections import Counter
from typing import Any, TypeVar
from xml.etree import ElementTree

import msgspec

from ocl_data.errors import DataError

T = TypeVar("T")


def decode_text(data: bytes, where: str) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{where}, line {line}: the byte {data[error.start]:#x} is not valid "
            f"{error.encoding.upper()}. Save the file as UTF-8."
        ) from None


def read_list(data: bytes, where: str) -> list[str]:
    """One name a line. Blank lines, and spaces or quotes around a name, do not count."""
    lines = decode_text(data, where).replace("\ufeff", "").replace("\x1a", "").splitlines()
    found = [name for line in lines if (name := line.strip().strip("\"'"))]
    if not found:
        raise DataError(f"{where} lists nothing. Restore it, or choose other --splits.")
    for name in (name for name, count in Counter(found).items() if count > 1):
        raise DataError(f"{where} lists {name!r} twice. Remove one.")
    return found


def read_json(data: bytes, where: str, shape: type[T] | Any = Any) -> T:
    """Parse JSON into `shape`, a msgspec type. Numbers may be written as `3.0` or `"3"`."""
    if json.detect_encoding(data) != "utf-8":
        data = decode_text(data, where).encode()
    try:
        parsed: T = msgspec.json.decode(data, type=shape, strict=False)
        return parsed
    except msgspec.ValidationError as error:
        raise DataError(f"{where} is not in the expected format: {error}. Correct it.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        decode_text(data, where)
        at = int(match[1]) if (match := re.search(r"byte (\d+)", str(error))) else len(data)
        line, near = data.count(b"\n", 0, at) + 1, data[max(at - 20, 0) : at + 20]
        raise DataError(
            f"{where}, line {line}, is not valid JSON near {near.decode(errors='replace')!r}: "
            f"{error}. Correct it, or fetch the file again."
        ) from None


def read_xml(data: bytes, where: str) -> ElementTree.Element:
    declared = re.match(rb"\s*<\?xml[^>]*encoding=[\"']([\w-]+)", data)
    try:
        if declared and not declared[1].lower().startswith(b"utf"):
            text = data.decode(declared[1].decode())
        else:
            text = decode_text(data, where)
        return ElementTree.fromstring(text.strip().removesuffix("\x1a"))
    except (ElementTree.ParseError, LookupError, UnicodeDecodeError) as error:
        raise DataError(f"{where} is not valid XML: {error}. Correct it.") from None


def as_utf8_json(data: bytes, where: str) -> bytes:
    """A JSON file's own bytes, checked, and in UTF-8 without a byte order mark."""
    read_json(data, where)
    return decode_text(data, where).encode()

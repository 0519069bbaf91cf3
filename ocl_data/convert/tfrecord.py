"""TFRecord files and the `tf.train.Example` messages in them, read without TensorFlow."""

import itertools
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import crc32c
import numpy as np
from isal import igzip, isal_zlib

from ocl_data.errors import DataError
from ocl_data.shards.codecs.compression import BROKEN
from ocl_data.storage import Store, urls
from ocl_data.storage.store import as_file
from ocl_data.types import Array

_HEADER, _FOOTER = 12, 4
_MAX_RECORD = 1 << 31  # Protobuf's own limit.
_BYTES, _FLOATS, _INTS = 1, 2, 3


def masked_crc(data: bytes | memoryview) -> bytes:
    crc = crc32c.crc32c(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def damaged(where: str, number: int, problem: object) -> DataError:
    return DataError(
        f"{urls.redact(where)}, record {number}: {problem}. Fetch the file again, and run "
        "the same command."
    )


def _length(header: bytes, where: str, number: int, offset: int) -> int:
    if len(header) < _HEADER:
        raise damaged(where, number, f"the file ends at byte {offset + len(header)}")
    length = int.from_bytes(header[:8], "little")
    if masked_crc(header[:8]) != header[8:] or length > _MAX_RECORD:
        raise damaged(where, number, f"its length at byte {offset} is corrupt")
    return length


def _payload(data: bytes, length: int, where: str, number: int, offset: int) -> memoryview:
    payload = memoryview(data)[:length]
    if len(data) < length + _FOOTER:
        end = offset + _HEADER + len(data)
        raise damaged(where, number, f"the file ends inside it, at byte {end}")
    if masked_crc(payload) != data[length : length + _FOOTER]:
        raise damaged(where, number, f"its data from byte {offset} is corrupt")
    return payload


def _inflate_zlib(file: IO[bytes]) -> Generator[bytes, None, None]:
    inflater = isal_zlib.decompressobj()
    while not inflater.eof:
        source = inflater.unconsumed_tail or file.read(1 << 16)
        if data := inflater.decompress(source, 1 << 16):
            yield data
        elif not source and not inflater.eof:
            raise EOFError("the compressed stream is cut")


def read_records(path: Path) -> Iterator[memoryview]:
    """The verified records of a plain, gzip or zlib file. Offsets in errors are uncompressed."""
    offset = 0
    with path.open("rb") as file:
        start = file.peek(_HEADER)[:_HEADER]
        stream: IO[bytes] = file
        if start and masked_crc(start[:8]) != start[8:]:
            stream = igzip.open(file) if start[:2] == b"\x1f\x8b" else as_file(_inflate_zlib(file))
        for number in itertools.count():
            try:
                if not (header := stream.read(_HEADER)):
                    return
                length = _length(header, str(path), number, offset)
                data = stream.read(length + _FOOTER)
            except BROKEN as error:
                raise damaged(str(path), number, f"at byte {offset}, {error}") from None
            yield _payload(data, length, str(path), number, offset)
            offset += _HEADER + length + _FOOTER


class RecordFile:
    """An uncompressed file of `count` records at any URL, which are read singly, by range."""

    def __init__(self, store: Store, url: str, count: int) -> None:
        self._store, self.url, self.count = store, url, count
        self._offsets = [0]

    def _find_next_offset(self) -> None:
        number, offset = len(self._offsets) - 1, self._offsets[-1]
        header = self._store.read_range(self.url, offset, offset + _HEADER)
        if not header:
            problem = f"the file ends at byte {offset}, short of {self.count} records"
            raise damaged(self.url, number, problem)
        length = _length(header, self.url, number, offset)
        self._offsets[number + 1 : number + 2] = [offset + _HEADER + length + _FOOTER]

    def read(self, number: int) -> memoryview:
        while len(self._offsets) < number + 2:
            self._find_next_offset()
        offset, stop = self._offsets[number : number + 2]
        last = number == self.count - 1
        data = self._store.read_range(self.url, offset + _HEADER, stop + last)
        if len(data) > stop - offset - _HEADER:
            problem = f"data goes on at byte {stop}, past {self.count} records"
            raise damaged(self.url, self.count, problem)
        return _payload(data, stop - offset - _HEADER - _FOOTER, self.url, number, offset)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """A message's fields by number. A lone number is given as its bytes, like a packed one."""
    at = 0
    while at < len(data):
        tag, start = _varint(data, at)
        if tag & 7 == 2:
            length, start = _varint(data, start)
            at = start + length
        else:
            at = _varint(data, start)[1] if tag & 7 == 0 else start + {1: 8, 5: 4}[tag & 7]
        if at > len(data):
            raise ValueError("a field runs past the end of its message")
        yield tag >> 3, data[start:at]


def decode_varints(data: bytes | memoryview) -> Array:
    """Packed varints as unsigned integers, with no Python work per value."""
    raw = np.frombuffer(bytes(data) + bytes(3), np.uint8)
    ends = np.flatnonzero(raw[:-3] < 0x80) + 1
    if not len(ends) or ends[-1] != len(data):
        if len(data):
            raise ValueError("a list of integers is cut")
        return np.zeros(0, np.uint64)
    lengths = np.diff(ends, prepend=0)
    starts = ends - lengths
    if lengths.max() > 3:
        shifts = (7 * (np.arange(len(data)) - np.repeat(starts, lengths))).astype(np.uint64)
        return np.add.reduceat((raw[:-3] & 0x7F).astype(np.uint64) << shifts, starts)
    words = np.ndarray(len(data), "<u4", raw, strides=(1,))[starts]  # Four bytes from each start.
    stops = ~words & 0x808080
    words &= stops ^ (stops - 1)  # Clears all that follows the value's last byte.
    return np.asarray(words & 0x7F | words >> 1 & 0x3F80 | words >> 2 & 0x1FC000)


class Feature(NamedTuple):
    kind: int
    content: memoryview

    def _values(self, kind: int) -> list[memoryview]:
        if self.content and self.kind != kind:
            raise ValueError("it is another kind of list than its definition says")
        return [value for _, value in _fields(self.content)]

    def strings(self) -> list[memoryview]:
        return self._values(_BYTES)

    def floats(self) -> Array:
        return np.frombuffer(b"".join(self._values(_FLOATS)), "<f4")

    def ints(self, dtype: Any) -> Array:
        return decode_varints(b"".join(self._values(_INTS))).astype(dtype)

    def pixels(self) -> Array:
        """uint8 values, which are stored as one string, or as a list of one-byte strings."""
        count = len(self.content) // 3
        if count and len(self.content) == 3 * count:
            tags = np.ndarray(count, "<u2", self.content, strides=(3,))
            if (tags == 0x010A).all():
                return np.frombuffer(self.content, np.uint8)[2::3].copy()
        return np.frombuffer(b"".join(self.strings()), np.uint8)


def parse_example(payload: memoryview) -> dict[str, Feature]:
    """An Example's features by key. Their values are decoded only when asked for."""
    features = {}
    for _, content in _fields(payload):
        for _, entry in _fields(content):
            parts = dict(_fields(entry))
            lists = list(_fields(parts.get(2, memoryview(b""))))
            features[str(parts[1], "utf-8")] = Feature(*lists[0] if lists else (0, memoryview(b"")))
    return features


def decoded(
    payload: memoryview, decode: Callable[[dict[str, Feature]], Any], where: str, number: int
) -> Any:
    """Call `decode` on a record's features. If that fails, the error names the record."""
    try:
        return decode(parse_example(payload))
    except (ValueError, KeyError, IndexError) as error:
        problem = f"it does not hold this dataset's fields ({type(error).__name__}: {error})"
        raise damaged(where, number, problem) from error

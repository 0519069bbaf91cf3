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
from ocl_data.shards.limits import LimitError, Limits
from ocl_data.storage import Store, urls
from ocl_data.storage.store import as_file
from ocl_data.types import Array

_HEADER, _FOOTER = 12, 4
_MAX_RECORD = 1 << 31  # Protobuf's own limit.
_READ_AT_ONCE = 64 << 20
_BYTES, _FLOATS, _INTS = 1, 2, 3
_VARINT, _DELIMITED, _FIXED32 = 0, 2, 5  # Protobuf's wire types.
_LONGEST_VARINT = 10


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
    try:
        Limits().check("member_bytes", length)
    except LimitError as error:
        raise LimitError(f"{urls.redact(where)}, record {number}: {error}") from None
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


def _read(stream: IO[bytes], size: int) -> bytes:
    """In pieces, so that a wrong length allocates no more than the file holds."""
    pieces = []
    while size and (piece := stream.read(min(size, _READ_AT_ONCE))):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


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
                data = _read(stream, length + _FOOTER)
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
        if shift == 7 * _LONGEST_VARINT:
            raise ValueError("an integer has more than 64 bits")
    return value | data[at] << shift, at + 1


def _fields(
    data: memoryview, highest: int = 1, lone: int = _DELIMITED
) -> Iterator[tuple[int, memoryview]]:
    """A message's fields, which are numbered from 1 to `highest`.

    `lone` is the wire type of a number that is not packed. It is given as its bytes too.
    """
    at = 0
    while at < len(data):
        tag, start = _varint(data, at)
        if not 1 <= tag >> 3 <= highest or tag & 7 not in (_DELIMITED, lone):
            raise ValueError(f"an Example has no field with the tag {tag}")
        if tag & 7 == _DELIMITED:
            length, start = _varint(data, start)
            at = start + length
        else:
            at = _varint(data, start)[1] if lone == _VARINT else start + 4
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
    if (longest := lengths.max()) > _LONGEST_VARINT:
        raise ValueError("an integer has more than 64 bits")
    if longest > 3:
        shifts = (7 * (np.arange(len(data)) - np.repeat(starts, lengths))).astype(np.uint64)
        return np.add.reduceat((raw[:-3] & 0x7F).astype(np.uint64) << shifts, starts)
    words = np.ndarray(len(data), "<u4", raw, strides=(1,))[starts]  # Four bytes from each start.
    stops = ~words & 0x808080
    words &= stops ^ (stops - 1)  # Clears all that follows the value's last byte.
    return np.asarray(words & 0x7F | words >> 1 & 0x3F80 | words >> 2 & 0x1FC000)


class Feature(NamedTuple):
    kind: int
    content: memoryview

    def _values(self, kind: int, lone: int = _DELIMITED) -> list[memoryview]:
        if self.content and self.kind != kind:
            raise ValueError("it is another kind of list than its definition says")
        return [value for _, value in _fields(self.content, lone=lone)]

    def strings(self) -> list[memoryview]:
        return self._values(_BYTES)

    def floats(self) -> Array:
        runs = self._values(_FLOATS, _FIXED32)
        if any(len(run) % 4 for run in runs):
            raise ValueError("a list of floats is cut")
        return np.frombuffer(b"".join(runs), "<f4")

    def ints(self, dtype: Any) -> Array:
        runs = self._values(_INTS, _VARINT)
        if any(run[-1] & 0x80 for run in runs if run):
            raise ValueError("a list of integers is cut")
        stored = decode_varints(b"".join(runs))
        values = stored.astype(dtype)
        # A negative number is stored as its 64 bits, which casting it back gives again.
        if (values.astype(stored.dtype) != stored).any():
            raise ValueError(f"it holds an integer that does not fit {values.dtype}")
        return values

    def pixels(self) -> Array:
        """uint8 values, which are stored as one string, or as a list of one-byte strings."""
        count = len(self.content) // 3
        if self.kind == _BYTES and count and len(self.content) == 3 * count:
            tags = np.ndarray(count, "<u2", self.content, strides=(3,))
            if (tags == 0x010A).all():
                return np.frombuffer(self.content, np.uint8)[2::3].copy()
        return np.frombuffer(b"".join(self.strings()), np.uint8)


def parse_example(payload: memoryview) -> dict[str, Feature]:
    """An Example's features by key. Their values are decoded only when asked for."""
    features = {}
    for _, content in _fields(payload):
        for _, entry in _fields(content):
            parts = dict(pairs := list(_fields(entry, 2)))
            lists = list(_fields(parts.get(2, memoryview(b"")), _INTS))
            if len(parts) < len(pairs) or len(lists) > 1:
                raise ValueError("a feature has more than one name or list")
            features[str(parts[1], "utf-8")] = Feature(*lists[0] if lists else (0, memoryview(b"")))
    return features


def decoded(
    payload: memoryview, decode: Callable[[dict[str, Feature]], Any], where: str, number: int
) -> Any:
    """Call `decode` on a record's features. If that fails, the error names the record."""
    try:
        return decode(parse_example(payload))
    except LimitError as error:
        raise LimitError(f"{urls.redact(where)}, record {number}: {error}") from None
    except (ValueError, KeyError, IndexError) as error:
        problem = f"it does not hold this dataset's fields ({type(error).__name__}: {error})"
        raise damaged(where, number, problem) from error

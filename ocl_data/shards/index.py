"""The index: an address, a checksum and a layout for every member and frame of a split.

It is an uncompressed `.npz` that is memory-mapped in place. `docs/format.md` lists its arrays.
"""

import mmap
import struct
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import xxhash

from ocl_data.shards.codecs import codec_of, npy
from ocl_data.storage.retry import retrying
from ocl_data.types import Array

FRAME = np.dtype([("offset", "<u8"), ("size", "<u8"), ("checksum", "<u8")])
MEMBER = np.dtype([*FRAME.descr, ("name", "<u4"), ("layout", "<u4")])
_RESIDENT_BYTES = 32 << 20

checksum = xxhash.xxh3_64_intdigest


class Member(msgspec.Struct, array_like=True):
    name: str
    offset: int
    size: int
    checksum: int
    layout: str = ""
    frames: list[tuple[int, int, int]] = []  # Offset, size and checksum.
    inline: bytes = b""  # With frames, the codec's `setup`. Otherwise a copy, for metadata.

    def files(self) -> list[tuple[int, int, int]]:
        """The offset, size and checksum of each of its files in the tar."""
        whole = [(self.offset, self.size, self.checksum)]
        return self.frames if codec_of(self.name).file_per_frame else whole


class Row(msgspec.Struct, array_like=True):
    key: str
    members: list[Member]
    origin: str = ""
    inputs: int = 0
    stale: bool = False


def text_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _starts(sizes: Iterable[int]) -> Array:
    return np.cumsum([0, *sizes], dtype="<i8")


def ragged(name: str, items: Sequence[bytes]) -> dict[str, Array]:
    """Byte strings as two arrays: item i is `name[name_starts[i] : name_starts[i + 1]]`."""
    joined = np.frombuffer(b"".join(items), np.uint8)
    return {name: joined, f"{name}_starts": _starts(map(len, items))}


class Index:
    """Row i describes sample i of a split, counted through its shards in order."""

    def __init__(self, content: Mapping[str, Array]) -> None:
        self.arrays = content
        self._path: str | None = None
        self._map: mmap.mmap | None = None
        self._layouts: dict[int, str] = {}

    @classmethod
    def from_rows(cls, rows: Sequence[Row]) -> "Index":
        members = [member for row in rows for member in row.members]
        names: dict[str, int] = {}
        layouts: dict[str, int] = {}
        table = []
        for member in members:
            name = names.setdefault(member.name, len(names))
            layout = layouts.setdefault(member.layout, len(layouts))
            table.append((member.offset, member.size, member.checksum, name, layout))
        keys = [text_bytes(row.key) for row in rows]
        return cls(
            {
                **ragged("keys", keys),
                **ragged("origins", [text_bytes(row.origin) for row in rows]),
                **ragged("names", list(map(text_bytes, names))),
                **ragged("layouts", list(map(text_bytes, layouts))),
                **ragged("inline", [member.inline for member in members]),
                "key_hashes": np.array([checksum(key) for key in keys], "<u8"),
                "inputs": np.array([row.inputs for row in rows], "<u8"),
                "stale": np.array([row.stale for row in rows], bool),
                "members": np.array(table, MEMBER),
                "members_starts": _starts(len(row.members) for row in rows),
                "frames": np.array([frame for m in members for frame in m.frames], FRAME),
                "frames_starts": _starts(len(member.frames) for member in members),
            }
        )

    @classmethod
    def open(cls, path: str) -> "Index":
        """Map a local file whose checksum the caller has verified."""
        content: dict[str, Array] = {}
        file = retrying(path, lambda: open(path, "rb"))  # noqa: SIM115
        with file, zipfile.ZipFile(file) as archive:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            for entry in archive.infolist():
                lengths = struct.unpack_from("<HH", mapped, entry.header_offset + 26)
                start = entry.header_offset + 30 + sum(lengths)
                header = npy.read_header(mapped[start : start + 1024])
                array = np.frombuffer(mapped, header.dtype, header.shape[0], start + header.size)
                content[entry.filename.removesuffix(".npy")] = array
        index = cls(content)
        index._path, index._map = path, mapped
        return index

    def __reduce__(self) -> tuple[Any, ...]:
        return (Index.open, (self._path,)) if self._path else (Index, (self.arrays,))

    def __len__(self) -> int:
        return len(self.arrays["stale"])

    def release(self) -> None:
        """Hand the pages of a large index back to the page cache, which all processes share."""
        if self._map is not None and len(self._map) > _RESIDENT_BYTES:
            self._map.madvise(mmap.MADV_DONTNEED)

    def part(self, name: str, number: int) -> Array:
        """Item `number` of a ragged array."""
        starts = self.arrays[f"{name}_starts"]
        return self.arrays[name][starts[number] : starts[number + 1]]

    def bounds(self, name: str, numbers: Array) -> tuple[Array, Array]:
        """Where some items of a ragged array start and stop."""
        starts = self.arrays[f"{name}_starts"]
        return starts[numbers], starts[numbers + 1]

    def parts(self, name: str, numbers: Array) -> list[bytes]:
        data, (starts, stops) = self.arrays[name].data, self.bounds(name, numbers)
        return [bytes(data[a:b]) for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]

    def text(self, name: str, number: int) -> str:
        return self.part(name, number).tobytes().decode("utf-8", "surrogateescape")

    @cached_property
    def names(self) -> list[str]:
        """The distinct member names, which `members["name"]` points into."""
        count = len(self.arrays["names_starts"]) - 1
        return [self.text("names", number) for number in range(count)]

    def layout(self, number: int) -> str:
        if number not in self._layouts:
            self._layouts[number] = self.text("layouts", number)
        return self._layouts[number]

    def find(self, key: str) -> list[int]:
        """The rows with this key, by binary search."""
        hashes, wanted = self.arrays["lookup_hashes"], np.uint64(checksum(text_bytes(key)))
        span = slice(hashes.searchsorted(wanted), hashes.searchsorted(wanted, "right"))
        rows = self.arrays["lookup_rows"][span].tolist()
        return [row for row in rows if self.text("keys", row) == key]

    def row(self, number: int) -> Row:
        members = []
        first = int(self.arrays["members_starts"][number])
        for at, entry in enumerate(self.part("members", number).tolist(), first):
            offset, size, digest, name, layout = entry
            frames, inline = self.part("frames", at).tolist(), self.part("inline", at).tobytes()
            described = (self.names[name], offset, size, digest, self.layout(layout))
            members.append(Member(*described, frames, inline))
        inputs, stale = int(self.arrays["inputs"][number]), bool(self.arrays["stale"][number])
        return Row(self.text("keys", number), members, self.text("origins", number), inputs, stale)

"""The index: an address, a checksum and a layout for every member and frame of a split.

It is an uncompressed `.npz` that is memory-mapped in place. `docs/format.md` lists its arrays.
A small index is checked when it is opened. A large one is checked a block of rows at a time, when
they are first read, so that opening it does not touch its pages.
"""

import mmap
import struct
import tokenize
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import IO, Any

import msgspec
import numpy as np
import xxhash

from ocl_data.errors import DataError
from ocl_data.shards.codecs import codec_of, npy, parse_layout, video_codec
from ocl_data.shards.scattered import Mapped, Scattered
from ocl_data.storage.retry import retrying
from ocl_data.types import Array

FRAME = np.dtype([("offset", "<u8"), ("size", "<u8"), ("checksum", "<u8")])
MEMBER = np.dtype([*FRAME.descr, ("name", "<u4"), ("layout", "<u4")])
_RESIDENT_BYTES = 32 << 20
_BLOCK = 512  # Rows that are checked together.
_FRAMES_AT_ONCE = 1 << 20
_LARGEST_FILE = 1 << 60
RAGGED_BY_ROW = ("keys", "origins", "members")
RAGGED_BY_MEMBER = ("frames", "inline", "runs")
RUNS = ("runs", "runs_starts")  # A file has these arrays only if some member has runs.
_RAGGED = (*RAGGED_BY_ROW, *RAGGED_BY_MEMBER, "names", "layouts")
_BY_ROW = {
    **dict.fromkeys(("key_hashes", "lookup_hashes", "inputs"), "<u8"),
    "lookup_rows": "<i8",
    "stale": "?",
}
_DTYPES: dict[str, Any] = {
    **dict.fromkeys(_RAGGED, "u1"),
    **{f"{name}_starts": "<i8" for name in _RAGGED},
    **_BY_ROW,
    "members": MEMBER,
    "frames": FRAME,
}
# What zipfile and NumPy raise for headers and dtypes that they cannot parse.
_MALFORMED = (
    *(zipfile.BadZipFile, NotImplementedError, struct.error, tokenize.TokenError),
    *(ValueError, TypeError, IndexError, OverflowError, SyntaxError),
)

checksum = xxhash.xxh3_64_intdigest


class Member(msgspec.Struct, array_like=True):
    name: str
    offset: int
    size: int
    checksum: int
    layout: str = ""
    frames: list[tuple[int, int, int]] = []  # Offset, size and checksum.
    inline: bytes = b""  # With frames, the codec's `setup`. Otherwise a copy, for metadata.
    runs: bytes = b""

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


def _damaged(path: str | None, problem: object) -> DataError:
    return DataError(
        f"{path} is damaged: {problem}. Restore it, or convert or index the split again."
    )


def _runs_or_empty(arrays: Mapping[str, Array]) -> dict[str, Array]:
    starts = np.broadcast_to(np.zeros((), "<i8"), len(arrays["members"]) + 1)
    return {"runs": np.zeros(0, np.uint8), "runs_starts": starts, **arrays}


def _map_arrays(archive: zipfile.ZipFile, mapped: mmap.mmap) -> dict[str, Array]:
    """The arrays of an index file, if they have the right dtypes and lengths."""
    found = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
    arrays = {}
    for name, dtype in _DTYPES.items():
        if name in RUNS and found.keys().isdisjoint(RUNS):
            continue
        if (entry := found.get(name)) is None:
            raise ValueError(f"it lacks the array {name!r}")
        lengths = struct.unpack_from("<HH", mapped, entry.header_offset + 26)
        start = entry.header_offset + 30 + sum(lengths)
        header = npy.read_header(mapped[start : start + 1024])
        if header.dtype != dtype or len(header.shape) != 1 or header.total != entry.file_size:
            raise ValueError(f"its array {name!r} has the wrong dtype or shape")
        arrays[name] = np.frombuffer(mapped, dtype, header.shape[0], start + header.size)
    arrays = _runs_or_empty(arrays)
    rows, members = len(arrays["stale"]), len(arrays["members"])
    wanted = dict.fromkeys(_BY_ROW, rows) | {f"{name}_starts": rows + 1 for name in RAGGED_BY_ROW}
    wanted |= {f"{name}_starts": members + 1 for name in RAGGED_BY_MEMBER}
    for name, length in wanted.items():
        if len(arrays[name]) != length:
            raise ValueError(f"its array {name!r} has {len(arrays[name])} items, not {length}")
    for name in _RAGGED:
        starts = arrays[f"{name}_starts"]
        if not len(starts) or starts[0] != 0 or starts[-1] != len(arrays[name]):
            raise ValueError(f"'{name}_starts' does not cover {name!r}")
    return arrays


class Index:
    """Row i describes sample i of a split, counted through its shards in order."""

    def __init__(self, content: Mapping[str, Array]) -> None:
        self.arrays = _runs_or_empty(content)
        self._path: str | None = None
        self._map: mmap.mmap | None = None
        self._reads = Mapped()
        self._layouts: dict[int, str] = {}
        self._unchecked: set[int] = set()  # Blocks of rows.
        self._reopen: Callable[[], Index] | None = None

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
                **ragged("runs", [member.runs for member in members]),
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
        with retrying(path, lambda: open(path, "rb")) as file:
            return cls.of_file(file, path)

    @classmethod
    def of_file(
        cls, file: IO[bytes], path: str, reopen: Callable[[], "Index"] | None = None
    ) -> "Index":
        """Map an open file. With `reopen`, a pickle calls that, and `path` is only for errors."""
        try:
            with zipfile.ZipFile(file) as archive:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                index = cls(_map_arrays(archive, mapped))
        except _MALFORMED as error:
            raise _damaged(path, error) from error
        index._path, index._map, index._reopen = path, mapped, reopen
        index._unchecked = set(range(-(-len(index) // _BLOCK)))
        if len(mapped) <= _RESIDENT_BYTES:
            index.check()
        else:
            cut = partial(_damaged, path, "it became shorter while it was open")
            index._reads = Scattered(file.fileno(), mapped, cut)
        return index

    def check(self, start: int = 0, stop: int | None = None) -> None:
        """Raise if these rows point outside their arrays. Call it before using `arrays` itself."""
        stop = len(self) if stop is None else stop
        blocks = range(start // _BLOCK, -(-stop // _BLOCK))
        if self._unchecked.isdisjoint(blocks):
            return
        rows = blocks.start * _BLOCK, blocks.stop * _BLOCK
        starts = {name: self._checked_starts(name, *rows) for name in RAGGED_BY_ROW}
        first, last = starts["members"][[0, -1]]
        stored = (name for name in RAGGED_BY_MEMBER if name != "runs" or self.has_runs)
        starts |= {name: self._checked_starts(name, first, last) for name in stored}
        members = self.between("members", first, last)
        self._check_places(members)
        frames = range(starts["frames"][0], starts["frames"][-1])
        for at in frames[::_FRAMES_AT_ONCE]:
            self._check_places(self.between("frames", at, min(at + _FRAMES_AT_ONCE, frames.stop)))
            if len(frames) > _FRAMES_AT_ONCE:
                self.release()
        for name in ("name", "layout"):
            if (members[name] >= len(self.arrays[f"{name}s_starts"]) - 1).any():
                raise _damaged(self._path, f"a member's {name} is not among its {name}s")
        if len(frames):
            videos = [number for number, name in enumerate(self.names) if video_codec(name)]
            counts = np.where(np.isin(members["name"], videos), 0, np.diff(starts["frames"]))
            arrays = [number for number, name in enumerate(self.names) if name.endswith(".npy")]
            in_blocks = np.isin(members["name"], arrays) & (np.diff(starts["inline"]) > 0)
            self._check_frames(members["layout"], np.where(in_blocks, 0, counts), True)
            self._check_frames(members["layout"], np.where(in_blocks, counts, 0), False)
        self._unchecked.difference_update(blocks)

    def _check_places(self, table: Array) -> None:
        if (table["offset"] | table["size"]).max(initial=0) >= _LARGEST_FILE:
            raise _damaged(self._path, "an offset or a size is larger than any file")

    def _checked_starts(self, name: str, first: int, last: int) -> Array:
        starts = self.between(f"{name}_starts", first, last + 1)
        if starts[0] < 0 or starts[-1] > len(self.arrays[name]) or (starts[1:] < starts[:-1]).any():
            raise _damaged(self._path, f"'{name}_starts' is out of order")
        return starts

    def _check_frames(self, layouts: Array, counts: Array, one_per_frame: bool) -> None:
        """Frames are decoded by their member's layout alone, so it has to fit them."""
        framed = counts > 0
        pairs = zip(layouts[framed].tolist(), counts[framed].tolist(), strict=True)
        for number, count in set(pairs):
            if layout := self.layout(number):
                dtype, shape = parse_layout(layout)
                fits = shape[:1] == (count,) if one_per_frame else shape[:1] >= (count,)
                if not fits or np.dtype(dtype).hasobject:
                    raise _damaged(self._path, f"{count} frames have the layout {layout!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        if self._reopen:
            return self._reopen, ()
        return (Index.open, (self._path,)) if self._path else (Index, (self.arrays,))

    def __len__(self) -> int:
        return len(self.arrays["stale"])

    @property
    def has_runs(self) -> bool:
        return len(self.arrays["runs"]) > 0

    def release(self) -> None:
        """Hand the pages of a large index back to the page cache, which all processes share."""
        if self._map is not None and len(self._map) > _RESIDENT_BYTES:
            self._map.madvise(mmap.MADV_DONTNEED)

    def between(self, name: str, start: int, stop: int) -> Array:
        return self._reads.between(self.arrays[name], start, stop)

    def take(self, name: str, numbers: Array) -> Array:
        return self._reads.take(self.arrays[name], numbers)

    def part(self, name: str, number: int) -> Array:
        """Item `number` of a ragged array."""
        starts, data = self.arrays[f"{name}_starts"], self.arrays[name]
        if 0 <= number < len(starts) - 1:
            start, stop = starts[number : number + 2].tolist()
            if 0 <= start <= stop <= len(data):
                return data[start:stop]
        raise _damaged(self._path, f"its array {name!r} has no item {number}")

    def bounds(self, name: str, numbers: Array) -> tuple[Array, Array]:
        """Where some items of a ragged array start and stop."""
        if self._unchecked and name in RAGGED_BY_ROW:
            for block in self._unchecked.intersection((numbers // _BLOCK).tolist()):
                self.check(block * _BLOCK, (block + 1) * _BLOCK)
        return self.take(f"{name}_starts", numbers), self.take(f"{name}_starts", numbers + 1)

    def parts(self, name: str, numbers: Array) -> list[bytes]:
        return self._reads.parts(self.arrays[name], *self.bounds(name, numbers))

    def text(self, name: str, number: int) -> str:
        return self.part(name, number).tobytes().decode("utf-8", "surrogateescape")

    @cached_property
    def names(self) -> list[str]:
        """The distinct member names, which `members["name"]` points into."""
        count = len(self.arrays["names_starts"]) - 1
        return [self.text("names", number) for number in range(count)]

    def layout(self, number: int) -> str:
        if number not in self._layouts:
            layout = self.text("layouts", number)
            try:
                dtype, shape = parse_layout(layout)
                if layout and (np.dtype(dtype).str != dtype or min(shape, default=0) < 0):
                    raise ValueError(layout)
            except _MALFORMED:
                raise _damaged(self._path, f"{layout!r} is not a dtype and a shape") from None
            self._layouts[number] = layout
        return self._layouts[number]

    def find(self, key: str) -> list[int]:
        """The rows with this key, by binary search."""
        hashes, wanted = self.arrays["lookup_hashes"], np.uint64(checksum(text_bytes(key)))
        span = slice(hashes.searchsorted(wanted), hashes.searchsorted(wanted, "right"))
        rows = self.arrays["lookup_rows"][span].tolist()
        return [row for row in rows if self.text("keys", row) == key]

    def row(self, number: int) -> Row:
        members = []
        self.check(number, number + 1)
        first = int(self.arrays["members_starts"][number])
        for at, entry in enumerate(self.part("members", number).tolist(), first):
            offset, size, digest, name, layout = entry
            frames, inline = self.part("frames", at).tolist(), self.part("inline", at).tobytes()
            described = (self.names[name], offset, size, digest, self.layout(layout))
            members.append(Member(*described, frames, inline, self.part("runs", at).tobytes()))
        inputs, stale = int(self.arrays["inputs"][number]), bool(self.arrays["stale"][number])
        return Row(self.text("keys", number), members, self.text("origins", number), inputs, stale)

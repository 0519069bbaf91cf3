"""A split's fields and their kinds, with its values in parts for workers and in small pieces."""

import contextlib
import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ocl_data.errors import DataError
from ocl_data.inspect.kinds import PICTURE_FIELDS, Shape, default_kinds, is_video_file
from ocl_data.inspect.layouts import common_entries
from ocl_data.runtime.progress import progress_bar
from ocl_data.shards.codecs import codec_of, parse_layout
from ocl_data.shards.codecs.base import join_frames, unwrapped
from ocl_data.shards.limits import Limits
from ocl_data.shards.read.catalog import Catalog, missing_field
from ocl_data.shards.read.reader import Reader
from ocl_data.shards.read.selection import Selection
from ocl_data.shards.read.stream import Members, StreamReader
from ocl_data.shards.view import read_rows
from ocl_data.storage import RangeReader, Store, urls
from ocl_data.types import Array, Bytes, Kind, Sample

_PIECE_VALUES = 16 << 20  # The most that is read or decoded at once, where the format allows it.
_PART_ROWS, _PART_VALUES = 1024, 1 << 27  # The most that a worker takes on at once.
_VIDEO_BYTES = 256 << 20  # Likewise for video files, as each piece is decoded from a keyframe on.


@dataclass
class FieldSummary:
    """What is known of a field before any of it is decoded."""

    members: list[str] = field(default_factory=list)
    samples: int = 0
    shapes: Counter[Shape] = field(default_factory=Counter)
    per_frame: bool = False
    in_index: bool = False  # The index has a copy of all its values.

    @property
    def axes(self) -> int:
        return max(map(len, self.shapes), default=0)


class RowRange(NamedTuple):
    rows: range
    drawn: Array  # Those of the rows whose pictures and masks are read.
    url: str = ""  # Without an index: the tar that holds just these rows.


class FieldPieces(NamedTuple):
    """One field of one sample. A video may come as several runs of frames."""

    field: str
    key: str
    pieces: Iterable[Array]


def _has_palette(data: Bytes) -> bool:
    return data[:4] == b"\x89PNG" and data[25:26] == b"\x03"


def _played(data: bytes) -> Iterator[Array]:
    from ocl_data.video.decoding import pixels_of

    return (frame[None] for frame in pixels_of(data))


class StoredSplit(ABC):
    samples: int
    fields: dict[str, FieldSummary]
    limits: Limits
    source: Mapping[str, Any] = {}  # Of the manifest.
    declared: Mapping[str, Kind] = {}

    @abstractmethod
    def first(self, name: str) -> Any:
        """The first value of a small field."""

    @abstractmethod
    def first_files(self, name: str) -> list[Bytes]:
        """The bytes of a field's first value, or of that one's first frame."""

    @abstractmethod
    def parts(self, drawn: Array, large: Collection[str]) -> list[RowRange]: ...

    @abstractmethod
    def read(
        self, part: RowRange, small: Collection[str], large: Mapping[str, Kind]
    ) -> Iterator[Sample | FieldPieces]:
        """Every row as a sample of its `small` fields, and the `large` ones of the drawn rows."""

    def kinds(self, given: Mapping[str, Kind], open_files: Collection[str]) -> dict[str, Kind]:
        """The `given` ones win. A PNG among `open_files` is looked at for a palette."""
        if unknown := [name for name in given if name not in self.fields]:
            raise missing_field(unknown[0], list(self.fields), "The split")
        axes = {name: one.axes for name, one in self.fields.items() if one.shapes}
        members = (member for one in self.fields.values() for member in one.members)
        found, declared = default_kinds(axes, members, self.source), {**self.declared, **given}
        for name in (set(open_files) & set(axes)) - set(declared):
            is_png = any(member.lower().endswith("png") for member in self.fields[name].members)
            is_open = found.get(name) == Kind("image") and name not in PICTURE_FIELDS
            if is_png and is_open and any(map(_has_palette, self.first_files(name))):
                found[name] = Kind("ids")
        return found | declared

    def _arrays(self, name: str, value: Any) -> Iterator[Array]:
        """Also decodes the video and image files that readers leave as bytes."""
        if not isinstance(value, bytes):
            yield np.asarray(unwrapped(value))
        elif is_video_file(name):
            yield from _played(value)
        else:
            yield codec_of("png").decode(value, self.limits)


class IndexedSplit(StoredSplit):
    def __init__(self, catalog: Catalog, store: Store, limits: Limits) -> None:
        self.catalog, self.ranges, self.limits = catalog, RangeReader(store), limits
        self.samples, self.declared, self.fields = len(catalog), catalog.kinds, {}
        sources = [table.manifest.source for table in catalog.tables]
        labels = common_entries([source.get("labels", {}) for source in sources])
        self.source = common_entries(sources) | {"labels": labels}
        self._codecs = Selection(catalog.naming, None).codecs
        self._first: dict[str, int] = {}
        self.shapes = {name: catalog.shapes(name) for name in catalog.fields}
        for name, shapes in self.shapes.items():
            members = [member for member, codec in self._codecs.items() if codec.field == name]
            if not (rows := self._presence(members)).any():  # Only other shards have it.
                continue
            found = FieldSummary(members, int(np.count_nonzero(rows)), in_index=1 not in rows)
            counts = np.bincount(shapes.of_row + 1)[1:].tolist()
            for shape, count in zip(shapes.distinct, counts, strict=False):
                found.shapes += {shape: count}
            found.per_frame = shapes.framed and bool(found.shapes)
            self.fields[name], self._first[name] = found, int((rows > 0).argmax())

    def _presence(self, names: Collection[str]) -> Array:
        """For each row: 0 without these members, 1 with one, 2 with a copy in the index."""
        states = {}
        for table in self.catalog.tables:
            state = states[table] = np.zeros(table.starts[-1], np.uint8)
            for index in table.indexes.values():
                named = [n for n, member in enumerate(index.names) if member in names]
                at = np.flatnonzero(np.isin(index.arrays["members"]["name"], named))
                copied = np.less(*index.bounds("inline", at))
                copied &= np.equal(*index.bounds("frames", at))
                state[index.arrays["members_starts"].searchsorted(at, "right") - 1] = 1 + copied
                index.release()
        return np.concatenate(
            [states[t][slice(*t.starts[n : n + 2])] for t, n in self.catalog.shards]
        )

    def reader(self, fields: Iterable[str], **options: Any) -> Reader:
        """It asks by member where it can, since `depth` would also match `depth.info.json`."""
        codecs = (self._codecs[member] for name in fields for member in self.fields[name].members)
        names = [codec.field if codec.bytes_in_format_1 else codec.name for codec in codecs]
        return Reader(self.catalog, names, self.ranges, self.limits, **options)

    def first(self, name: str) -> Any:
        return (
            self.reader([name], metadata=True).fetch(np.array([self._first[name]])).sample(0)[name]
        )

    def first_files(self, name: str) -> list[Bytes]:
        cut = [name] if self.fields[name].per_frame else []
        fetch = self.reader([name]).fetch(np.array([self._first[name]]), [range(1)], cut)
        return [data for files in fetch.read(0) for data in files]

    def parts(self, drawn: Array, large: Collection[str]) -> list[RowRange]:
        shapes = (self.fields[name].shapes for name in large)
        values = sum(max(map(math.prod, some), default=_PART_VALUES // 16) for some in shapes)
        starts = {*range(0, self.samples, _PART_ROWS), self.samples}
        starts.update(drawn[:: max(_PART_VALUES // max(values, 1), 1)].tolist())
        edges = sorted(starts)
        shares = np.split(drawn, drawn.searchsorted(edges[1:-1]))
        return list(map(RowRange, map(range, edges, edges[1:]), shares))

    def read(
        self, part: RowRange, small: Collection[str], large: Mapping[str, Kind]
    ) -> Iterator[Sample | FieldPieces]:
        if small:
            yield from read_rows(self.reader(small, metadata=True), np.asarray(part.rows))
        for name in large:
            reader, shapes = self.reader([name], kinds=large), self.shapes[name]
            step = min(max(_PIECE_VALUES // max(shapes.largest, 1), 1), 256)
            step = 1 if self.fields[name].per_frame else step
            for start in range(0, len(part.drawn), step):
                rows = part.drawn[start : start + step]
                shape = shapes.distinct[n] if (n := shapes.of_row[rows[0]]) >= 0 else (0,)
                if self.fields[name].per_frame and shape[0]:
                    [key] = self.catalog.keys(rows)
                    yield FieldPieces(name, key, self._frames(reader, name, rows, shape))
                    continue
                for sample in read_rows(reader, rows):  # It reports a stale or damaged row.
                    if name in sample:
                        yield FieldPieces(name, sample["__key__"], self._arrays(name, sample[name]))

    def _frames(self, reader: Reader, name: str, row: Array, shape: Shape) -> Iterator[Array]:
        files = [member for member in self.fields[name].members if self._codecs[member].has_packets]
        is_picture = files and files[0] not in reader.catalog.naming.ids
        if is_picture and self.shapes[name].largest <= _VIDEO_BYTES:  # No frame is decoded twice.
            sample = Reader(self.catalog, files, self.ranges, self.limits).fetch(row).sample(0)
            if data := next((sample[file] for file in files if file in sample), None):
                yield from _played(data)
                return
        step = max((_VIDEO_BYTES if files else _PIECE_VALUES) // max(math.prod(shape[1:]), 1), 1)
        for start in range(0, shape[0], step):
            frames = range(start, min(start + step, shape[0]))
            yield reader.fetch(row, [frames], [name]).sample(0)[name]


class StreamedSplit(StoredSplit):
    """Tars without an index. A first pass, which decodes nothing, stands in for one."""

    def __init__(
        self, tars: Sequence[str], store: Store, limits: Limits, most: int | None = None
    ) -> None:
        """With `most`, it ends after that many samples."""
        self._reader, self._store, self.limits = StreamReader(None, store, limits), store, limits
        self.samples, self.fields = 0, {}
        self._tars: list[tuple[str, range]] = []
        self._first: dict[str, tuple[str, str, Members]] = {}
        with progress_bar("Listing shards", len(tars)) as advance:
            for url in tars:
                start, left = self.samples, None if most is None else most - self.samples
                for key, members in itertools.islice(self._reader.undecoded(url), left):
                    self.samples += 1
                    for member, files in members.items():
                        self._note(member, files)
                        first = url, key, {member: files[:1]}
                        self._first.setdefault(codec_of(member).field, first)
                self._tars.append((url, range(start, self.samples)))
                advance(1)
        self.fields = dict(sorted(self.fields.items()))

    def _note(self, member: str, files: Sequence[bytes]) -> None:
        codec, layout = codec_of(member), ""
        found = self.fields.setdefault(codec.field, FieldSummary(per_frame=codec.file_per_frame))
        found.members = sorted({*found.members, member})
        found.samples += 1
        with contextlib.suppress(Exception):  # As with an index, only decoding it raises an error.
            layout = codec.describe(files[0]).layout
        if layout:
            layout = join_frames(member, files, layout).layout if codec.file_per_frame else layout
            found.shapes[parse_layout(layout)[1]] += 1

    def first(self, name: str) -> Any:
        return self._reader.decode(*self._first[name])[name]

    def first_files(self, name: str) -> list[Bytes]:
        return [files[0] for files in self._first[name][2].values()]

    def parts(self, drawn: Array, large: Collection[str]) -> list[RowRange]:
        return [
            RowRange(rows, drawn[slice(*drawn.searchsorted([rows.start, rows.stop]))], url)
            for url, rows in self._tars
        ]

    def read(
        self, part: RowRange, small: Collection[str], large: Mapping[str, Kind]
    ) -> Iterator[Sample | FieldPieces]:
        drawn = set(part.drawn.tolist()) if large else set()
        if not (small or drawn):
            return
        reader, row = StreamReader(None, self._store, self.limits, large), part.rows.start

        def pieces(name: str, key: str, member: str, files: Sequence[bytes]) -> Iterator[Array]:
            for file in files:
                yield from self._arrays(name, reader.decode(part.url, key, {member: [file]})[name])

        for key, members in reader.undecoded(part.url):
            chosen = {m: files for m, files in members.items() if codec_of(m).field in small}
            yield reader.decode(part.url, key, chosen)
            for member, files in members.items() if row in drawn else ():
                if (name := codec_of(member).field) in large:
                    yield FieldPieces(name, key, pieces(name, key, member, files))
            row += 1
        if row != part.rows.stop:
            raise DataError(f"{urls.redact(part.url)} changed while it was read. Run this again.")

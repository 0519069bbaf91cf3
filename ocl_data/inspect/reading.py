"""Reads shards for statistics, in parts that workers share and in pieces that keep memory flat."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ocl_data.errors import DataError
from ocl_data.inspect.kinds import Shape
from ocl_data.inspect.names import labels_of
from ocl_data.runtime.progress import progress_bar
from ocl_data.shards.codecs import codec_of, image, parse_layout, video_codec
from ocl_data.shards.codecs.base import join_frames, unwrapped
from ocl_data.shards.limits import Limits
from ocl_data.shards.read.catalog import Catalog, field_of
from ocl_data.shards.read.reader import Reader
from ocl_data.shards.read.stream import Members, StreamReader
from ocl_data.shards.view import read_rows
from ocl_data.storage import RangeReader, Store, urls
from ocl_data.types import Array, Sample

_PIECE_BYTES = 16 << 20  # The most that is read or decoded at once, where the format allows it.
_PART_ROWS, _PART_VALUES = 1024, 1 << 27  # The most that a worker takes on at once.
_VIDEO_BYTES = 256 << 20  # Likewise for video files, as each piece is decoded from a keyframe on.


@dataclass
class Stored:
    """What is known of a field before any of it is decoded."""

    members: list[str] = field(default_factory=list)
    samples: int = 0
    shapes: Counter[Shape] = field(default_factory=Counter)
    dtype: str = ""  # Empty if no header gives it.
    in_index: bool = False  # The index has a copy of all its values.


class Part(NamedTuple):
    rows: range
    drawn: Array  # Those of the rows whose pictures and masks are read.
    url: str = ""  # Without an index: the tar that holds just these rows.


class Pixels(NamedTuple):
    """One field of one sample. A video may come as several runs of frames."""

    field: str
    key: str
    pieces: Iterable[Array]


def is_video_file(name: str) -> bool:
    """Without a packet table, a GIF is a picture, and `.ts` may well be something else."""
    return video_codec(name) is not None and not name.lower().endswith(("gif", ".ts"))


def is_image_file(name: str) -> bool:
    return name.rpartition(".")[2].lower() in image.EXTENSIONS


def _played(data: bytes) -> Iterator[Array]:
    from ocl_data.video.decoding import pixels_of

    return (frame[None] for frame in pixels_of(data))


def _arrays(name: str, value: Any, limits: Limits) -> Iterator[Array]:
    """Also decodes the video and image files that readers leave as bytes."""
    if not isinstance(value, bytes):
        yield np.asarray(unwrapped(value))
        return
    try:
        if is_video_file(name):
            yield from _played(value)
        else:
            yield codec_of("png").decode(value, limits)
    except Exception as error:
        raise DataError(f"it cannot be decoded ({error})") from error


class Split(ABC):
    samples: int
    stored: dict[str, Stored]
    labels: Mapping[str, Any] = {}
    commands: Sequence[str] = ()  # Those that wrote it.

    @abstractmethod
    def example(self, name: str) -> Any:
        """The first value of a field. Of a video with a file or an address per frame, one frame."""

    @abstractmethod
    def parts(self, drawn: Array, large: Collection[str]) -> list[Part]: ...

    @abstractmethod
    def read(
        self, part: Part, small: Collection[str], large: Collection[str]
    ) -> Iterator[Sample | Pixels]:
        """Every row as a sample of its `small` fields, and the `large` ones of the drawn rows."""


class IndexedSplit(Split):
    def __init__(self, catalog: Catalog, store: Store, limits: Limits) -> None:
        self._catalog, self._ranges, self._limits = catalog, RangeReader(store), limits
        self.samples, self.labels, self.stored = len(catalog), labels_of(catalog), {}
        self.commands = [table.manifest.source.get("command", "") for table in catalog.tables]
        self._first: dict[str, int] = {}
        self._shapes: dict[str, Any] = {}
        self._videos = {m: catalog.naming.decoder(m).field for m in catalog.naming.videos}
        fields = {member: field_of(member) for member in catalog.names} | self._videos
        for name in sorted(set(fields.values())):
            self._survey(name, Stored([member for member in fields if fields[member] == name]))

    def _survey(self, name: str, found: Stored) -> None:
        catalog = self._catalog
        states = {}  # For each row: 0 without the field, 1 with it, 2 with a copy in the index.
        for table in catalog.tables:
            state = states[table] = np.zeros(table.starts[-1], np.uint8)
            for index in table.indexes.values():
                named = [n for n, member in enumerate(index.names) if member in found.members]
                members = index.arrays["members"]
                at = np.flatnonzero(np.isin(members["name"], named))
                copied = np.less(*index.bounds("inline", at))
                copied &= np.equal(*index.bounds("frames", at))
                state[index.arrays["members_starts"].searchsorted(at, "right") - 1] = 1 + copied
                layouts = filter(None, map(index.layout, np.unique(members["layout"][at]).tolist()))
                found.dtype = found.dtype or parse_layout(next(layouts, ""))[0]
                index.release()
        rows = np.concatenate([states[t][slice(*t.starts[n : n + 2])] for t, n in catalog.shards])
        found.samples, found.in_index = int(np.count_nonzero(rows)), not (rows == 1).any()
        if not found.samples:  # Only shards that were not named have it.
            return
        shapes = catalog.shapes(name)
        counts = np.bincount(shapes.of_row + 1)[1:].tolist()
        for shape, count in zip(shapes.distinct, counts, strict=False):
            found.shapes += {shape: count}
        self.stored[name], self._first[name] = found, int((rows > 0).argmax())
        if any(len(shape) > 1 for shape in found.shapes) or not found.in_index:
            self._shapes[name] = shapes

    def _reader(self, fields: Iterable[str]) -> Reader:
        members = [self._videos.get(m, m) for name in fields for m in self.stored[name].members]
        return Reader(self._catalog, members, self._ranges, self._limits, metadata=True)

    def _is_framed(self, name: str) -> bool:
        return name in self._shapes and self._shapes[name].framed and bool(self.stored[name].shapes)

    def example(self, name: str) -> Any:
        cut = ([range(1)], [name]) if self._is_framed(name) else ()
        return self._reader([name]).fetch(np.array([self._first[name]]), *cut).sample(0)[name]

    def parts(self, drawn: Array, large: Collection[str]) -> list[Part]:
        shapes = (self.stored[name].shapes for name in large)
        values = sum(max(map(math.prod, some), default=_PART_VALUES // 16) for some in shapes)
        starts = {*range(0, self.samples, _PART_ROWS), self.samples}
        starts.update(drawn[:: max(_PART_VALUES // max(values, 1), 1)].tolist())
        edges = sorted(starts)
        shares = np.split(drawn, drawn.searchsorted(edges[1:-1]))
        return list(map(Part, map(range, edges, edges[1:]), shares))

    def read(
        self, part: Part, small: Collection[str], large: Collection[str]
    ) -> Iterator[Sample | Pixels]:
        if small:
            yield from read_rows(self._reader(small), np.asarray(part.rows))
        for name in large:
            yield from self._pixels(name, part.drawn)

    def _pixels(self, name: str, rows: Array) -> Iterator[Pixels]:
        reader, shapes = self._reader([name]), self._shapes.get(name)
        if shapes and self._is_framed(name):
            for row, key in zip(rows.tolist(), self._catalog.keys(rows), strict=True):
                if (number := shapes.of_row[row]) >= 0 and shapes.distinct[number][0]:
                    yield Pixels(
                        name, key, self._frames(reader, name, row, shapes.distinct[number])
                    )
                else:  # It lacks the field, or is stale or damaged, which reading it reports.
                    yield from self._whole(reader, name, np.array([row]))
            return
        step = min(max(_PIECE_BYTES // max(shapes.largest if shapes else 1, 1), 1), 256)
        for start in range(0, len(rows), step):
            yield from self._whole(reader, name, rows[start : start + step])

    def _whole(self, reader: Reader, name: str, rows: Array) -> Iterator[Pixels]:
        fetch = reader.fetch(rows)
        for number, key in enumerate(fetch.keys):
            if (value := fetch.sample(number).get(name)) is not None:
                yield Pixels(name, key, _arrays(name, value, self._limits))

    def _frames(self, reader: Reader, name: str, row: int, shape: Shape) -> Iterator[Array]:
        size = math.prod(shape[1:]) * np.dtype(self.stored[name].dtype).itemsize
        files = [member for member in self.stored[name].members if member in self._videos]
        if files and self._shapes[name].largest <= _VIDEO_BYTES:  # No frame is decoded twice.
            undecoded = Reader(self._catalog, files, self._ranges, self._limits)
            sample = undecoded.fetch(np.array([row])).sample(0)
            if data := next((sample[file] for file in files if file in sample), None):
                yield from _played(data)
                return
        step = max((_VIDEO_BYTES if files else _PIECE_BYTES) // max(size, 1), 1)
        for start in range(0, shape[0], step):
            frames = range(start, min(start + step, shape[0]))
            yield reader.fetch(np.array([row]), [frames], [name]).sample(0)[name]


class StreamedSplit(Split):
    """Tars without an index. A first pass, which decodes nothing, stands in for one."""

    def __init__(self, tars: Sequence[str], store: Store, limits: Limits) -> None:
        self._reader, self._limits = StreamReader(None, store, limits), limits
        self.samples, self.stored = 0, {}
        self._tars: list[tuple[str, range]] = []
        self._first: dict[str, tuple[str, str, Members]] = {}
        with progress_bar("Listing shards", len(tars)) as advance:
            for url in tars:
                start = self.samples
                for key, members in self._reader.undecoded(url):
                    self.samples += 1
                    for member, files in members.items():
                        self._note(member, files)
                        self._first.setdefault(field_of(member), (url, key, {member: files[:1]}))
                self._tars.append((url, range(start, self.samples)))
                advance(1)
        self.stored = dict(sorted(self.stored.items()))

    def _note(self, member: str, files: Sequence[bytes]) -> None:
        codec, layout = codec_of(member), ""
        found = self.stored.setdefault(codec.field, Stored())
        found.members = sorted({*found.members, member})
        found.samples += 1
        with contextlib.suppress(Exception):  # As with an index, only decoding it raises an error.
            layout = codec.describe(files[0]).layout
        if layout:
            layout = join_frames(member, files, layout).layout if codec.file_per_frame else layout
            found.dtype, shape = parse_layout(layout)
            found.shapes[shape] += 1

    def example(self, name: str) -> Any:
        return self._reader.decode(*self._first[name])[name]

    def parts(self, drawn: Array, large: Collection[str]) -> list[Part]:
        spans = (
            (url, rows, drawn.searchsorted([rows.start, rows.stop])) for url, rows in self._tars
        )
        return [Part(rows, drawn[slice(*span)], url) for url, rows, span in spans]

    def read(
        self, part: Part, small: Collection[str], large: Collection[str]
    ) -> Iterator[Sample | Pixels]:
        drawn = set(part.drawn.tolist()) if large else set()
        if not (small or drawn):
            return
        row = part.rows.start
        for key, members in self._reader.undecoded(part.url):
            if small:
                chosen = {name: files for name, files in members.items() if field_of(name) in small}
                yield self._reader.decode(part.url, key, chosen)
            for member, files in members.items() if row in drawn else ():
                if field_of(member) in large:
                    yield Pixels(field_of(member), key, self._files(part.url, key, member, files))
            row += 1
        if row != part.rows.stop:
            raise DataError(f"{urls.redact(part.url)} changed while it was read. Run this again.")

    def _files(self, url: str, key: str, member: str, files: Sequence[bytes]) -> Iterator[Array]:
        name = field_of(member)
        for file in files:
            value = self._reader.decode(url, key, {member: [file]})[name]
            yield from _arrays(name, value, self._limits)

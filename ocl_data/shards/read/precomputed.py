"""Reads precomputed columns in place of the fields that they were made from."""

import copy
import functools
import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ocl_data.errors import ConfigError, DataError, NotFoundError
from ocl_data.shards.codecs import Codec, codec_of, decoder_of
from ocl_data.shards.codecs.base import parse_layout
from ocl_data.shards.codecs.ids import id_shape
from ocl_data.shards.codecs.shape import Shape
from ocl_data.shards.index import Index
from ocl_data.shards.limits import Limits
from ocl_data.shards.manifest import Layer
from ocl_data.shards.read.catalog import Catalog, Table, open_index
from ocl_data.shards.read.reader import Cut, Fetch, Reader, _Layer, _wanted_members
from ocl_data.shards.read.selection import Selection
from ocl_data.shards.read.stored import read_stored
from ocl_data.shards.read.stored_array import StoredArray
from ocl_data.storage import File, Store, urls
from ocl_data.types import Array, Bytes, Sample

FAILED = "failed.txt"  # The only member of a row that could not be computed. It holds the error.
RESULTS = "__precomputed__"  # The entry of a sample that has its results, by their `result_name`.


def member_field(number: int) -> str:
    """What a column calls the n-th of a function's results."""
    return f"out{number}"


def result_name(place: int, field: str) -> str:
    """What a reader calls a `member_field` of the n-th of its columns."""
    return f"{RESULTS}{place}/{field}"


class Unread:
    """Stands for a stored value that was not read. Steps can rename it and choose its frames.

    Attributes:
        shape: That of the stored value, or of the frames that were chosen.
        results: What was read of the sample's precomputed columns.
        frames: The positions that steps chose among the frames that were read. None for all.
    """

    __slots__ = ("frames", "results", "shape")

    def __init__(self, shape: tuple[int, ...], results: Sample, frames: Any = None) -> None:
        self.shape, self.results, self.frames = shape, results, frames

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Unread":
        before = np.arange(self.shape[0]) if self.frames is None else self.frames
        frames = before[index]
        return Unread((*frames.shape, *self.shape[before.ndim :]), self.results, frames)

    def copy(self) -> "Unread":
        return self

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            "This field was not read, since its result is precomputed and the step's `effect` does "
            "not list it in `uses`. Add it there, or set use_precomputed=false."
        )

    def chosen(self, result: Any) -> Any:
        """The same frames of a result that has an entry for each frame that was read."""
        frames = self.frames
        if frames is None or frames.tolist() == list(range(len(result))):
            return result
        return result[frames]


class _ShapeOrNothing(Shape):
    """Also for a member that is no array, whose shape is ()."""

    def decode(self, data: Bytes, limits: Limits) -> tuple[int, ...]:
        return tuple(getattr(decoder_of(self.name).decode(data, limits), "shape", ()))


class OpenColumn(NamedTuple):
    """A precomputed column, as each table of a catalog has it."""

    name: str
    indexes: list[Index]
    files: list[list[File]]
    follows: str | None  # The stored field whose frames it has, if it has frames.
    late: bool = False  # Whether what takes its result also takes a `StoredArray`.


def has_files(store: Store, folder: str, layer: Layer) -> bool:
    """Users may delete a precomputed column's folder. On remote storage, its index tells."""
    if not urls.is_local(folder):
        return store.exists(urls.join(folder, layer.index.path))
    try:
        files = layer.index, *layer.shards
        return all(os.path.getsize(urls.join(folder, f.path)) == f.size for f in files)
    except (FileNotFoundError, NotADirectoryError):
        return False


def require_same_tars(reader: Reader, name: str) -> None:
    """Another program may have written its tars anew, which reading only a column would hide.

    It checks their sizes on a disk, and the first sample of each that is newer than the column.
    """
    for table in reader.catalog.tables:
        if "indexed" not in table.manifest.source or not urls.is_local(table.folder):
            continue
        made = os.stat(urls.join(table.folder, table.manifest.precomputed[name].index.path))
        for file, start, stop in zip(table.files[""], table.starts, table.starts[1:], strict=False):
            if not os.path.exists(file.url):
                continue
            file.check_size((now := os.stat(file.url)).st_size)
            if now.st_mtime_ns >= made.st_mtime_ns and start < stop:
                next(read_stored(reader.ranges, file, [table.indexes[""].row(int(start))]))


def open_column(reader: Reader, name: str, follows: str | None) -> OpenColumn:
    """Every table must have the column. Raises if its files are not all there."""
    store, column = reader.ranges.store, OpenColumn(name, [], [], follows)
    for table in reader.catalog.tables:
        layer, folder = table.manifest.precomputed[name], table.folder
        if urls.is_local(folder) and not has_files(store, folder, layer):
            raise NotFoundError(f"Some of its files in {folder} are missing or cut short.")
        column.indexes.append(index := open_index(store, folder, layer.index))
        if len(index) != table.starts[-1]:
            raise DataError(f"It has {len(index)} rows for {table.starts[-1]} samples.")
        files = (File(urls.join(folder, s.path), s.size, s.checksum) for s in layer.shards)
        column.files.append(list(files))
    return column


def failed_rows(index: Index) -> Array:
    if FAILED not in index.names:
        return np.zeros(0, np.int64)
    index.check()
    members = np.flatnonzero(index.arrays["members"]["name"] == index.names.index(FAILED))
    return index.arrays["members_starts"].searchsorted(members, "right") - 1


def column_bytes(layer: Layer) -> int:
    """What a loader reads of it, which is less than its tars take."""
    return sum(entry["bytes"] for entry in layer.fields.values())


def stored_bytes(tables: Sequence[Table], fields: Collection[str]) -> int:
    layers = (layer for table in tables for layer in table.manifest.layers.values())
    return sum(
        entry["bytes"]
        for layer in layers
        for name, entry in layer.fields.items()
        if name in fields or not set(entry["members"]).isdisjoint(fields)
    )


def is_too_large(reader: Reader, size: int, inputs: Collection[str]) -> bool:
    """Whether a column of this size would be fetched in every epoch, and outweighs its inputs."""
    store, tables = reader.ranges.store, reader.catalog.tables
    remote = [table.folder for table in tables if not urls.is_local(table.folder)]
    if all(map(store.may_cache, remote)) and (not remote or size <= store.cache_size):
        return False
    members = [name for name, codec in reader.selection.codecs.items() if codec.field in inputs]
    return size > stored_bytes(tables, {*inputs, *members})


class PrecomputedReader(Reader):
    """Reads as another reader does, but gives `Unread` for some fields, with results of columns.

    With `keeps_results`, each sample also has those as its entry `RESULTS`.
    """

    def __init__(
        self,
        reader: Reader,
        unread: Collection[str],
        columns: Sequence[OpenColumn] = (),
        keeps_results: bool = False,
    ) -> None:
        vars(self).update(vars(reader))
        self.unread, self.keeps_results = tuple(unread), keeps_results
        self.selection = selection = copy.copy(reader.selection)
        replaced = {n: codec for n, codec in selection.codecs.items() if codec.field in unread}
        self.id_files = {c.field for name, c in replaced.items() if name in selection.naming.ids}
        shapes = {name: _ShapeOrNothing(*codec) for name, codec in replaced.items()}
        selection.readings = (selection.codecs | shapes, *selection.readings[1:])
        self.layers = [self._layers_of(table) for table in self.catalog.tables]
        self.follows: dict[str, str | None] = {}  # For each result.
        self._failed = [np.zeros(0, np.int64) for _ in self.layers]
        self._may_be_late: set[str] = set()
        self.late: Collection[str] = ()  # The results that come as a `StoredArray`.
        for place, column in enumerate(columns):
            self._add(place, column)

    def _add(self, place: int, column: OpenColumn) -> None:
        for table, (index, files) in enumerate(zip(column.indexes, column.files, strict=True)):
            wanted: dict[int, Codec] = {
                number: codec._replace(field=result_name(place, codec.field))
                for number, codec in enumerate(map(codec_of, index.names))
                if codec.name != FAILED
            }
            is_wanted = np.isin(np.arange(len(index.names)), list(wanted))
            self.layers[table].append(_Layer(column.name, index, files, wanted, is_wanted))
            self.follows |= {codec.field: column.follows for codec in wanted.values()}
            self._failed[table] = np.union1d(self._failed[table], failed_rows(index))
            self.ranges.expect(files)
        names = {name for index in column.indexes for name in index.names} - {FAILED}
        if column.late and names == {f"{member_field(0)}.npy"}:
            self._may_be_late.add(result_name(place, member_field(0)))

    def reading_late(self) -> "PrecomputedReader":
        """The same, but it gives a `StoredArray` for each plain array of a `late` column."""
        other = copy.copy(self)
        other.late = self._may_be_late
        return other

    @property
    def has_failed_rows(self) -> bool:
        return any(map(len, self._failed))

    def lacks(self, rows: Array) -> Array:
        """For each row, whether a column has no result for it. Such a row must not be fetched."""
        tables, _, own = self.catalog.places(np.asarray(rows, np.int64))
        lacking = np.zeros(len(own), bool)
        for number, failed in enumerate(self._failed):
            if len(failed):
                nearest = failed.take(failed.searchsorted(own), mode="clip")
                lacking |= (tables == number) & (nearest == own)
        return lacking

    def fetch(
        self, rows: Array, frames: Sequence[Cut] = (), frame_fields: Collection[str] = ()
    ) -> Fetch:
        cut = {result: of for result, of in self.follows.items() if of and of in frame_fields}
        frames = [
            {**one, **{result: one[of] for result, of in cut.items()}}
            if isinstance(one, Mapping)
            else one
            for one in frames
        ]
        return _PrecomputedFetch(self, rows, frames, {*frame_fields, *cut})


class _PrecomputedFetch(Fetch):
    _reader: PrecomputedReader

    def __init__(self, reader: Reader, rows: Array, *frames: Any) -> None:
        # For each sample's results: the codec, layout and ranges, and whether those are frames.
        self._late: list[list[tuple[Codec, str, list[int], bool]]] = [[] for _ in range(len(rows))]
        self._checksums: dict[int, int] = {}
        super().__init__(reader, rows, *frames)

    def _locate(self, layer: _Layer, numbers: Array, rows: Array) -> None:
        codec = next(iter(layer.wanted.values()), None)
        if codec is None or codec.field not in self._reader.late:
            return super()._locate(layer, numbers, rows)
        index, ranges = layer.index, self._ranges
        members, positions, of_rows = _wanted_members(layer, rows)
        bounds = (bound.tolist() for bound in index.bounds("frames", positions))
        entries = zip(numbers[of_rows].tolist(), members.tolist(), *bounds, strict=True)
        for number, member, start, stop in entries:
            pieces, first = [member[:3]], len(ranges)
            if start < stop:
                table = index.between("frames", start, stop)
                if codec.field in self._frame_fields:
                    cut = self._frames[number]
                    table = table[list(cut[codec.field] if isinstance(cut, Mapping) else cut)]
                pieces = table.tolist()
            for offset, size, digest in pieces:
                self._checksums[len(ranges)] = digest
                ranges.append((layer.files[self._places[number][1]], offset, size))
            own = list(range(first, len(ranges)))
            self._late[number].append((codec, index.layout(member[4]), own, start < stop))

    def _piece(self, number: int, codec: Codec, position: int) -> Bytes:
        return self._verified(number, codec, position, self._checksums[position])

    def _stored_array(
        self, number: int, codec: Codec, layout: str, pieces: list[int], are_frames: bool
    ) -> StoredArray:
        name, shape = parse_layout(layout)
        dtype, load = np.dtype(name), functools.partial(self._piece, number, codec)
        shape = (len(pieces), *shape[1:]) if are_frames else shape
        try:
            self._reader.limits.check("member_bytes", math.prod(shape) * dtype.itemsize)
            if are_frames:
                return StoredArray(shape, dtype, load, pieces, 1)
            return StoredArray.whole(shape, dtype, load, pieces[0])
        except DataError as error:
            raise codec.undecodable(self._where(number), error) from error

    def decode(self, number: int, members: list[list[Bytes]]) -> Sample:
        sample, reader = super().decode(number, members), self._reader
        results = {name: sample.pop(name) for name in reader.follows if name in sample}
        for late in self._late[number]:
            results[late[0].field] = self._stored_array(number, *late)
        for field in reader.unread:
            if (shape := sample.get(field)) is None:
                continue
            if field in self._frame_fields:
                frames = self._frames[number]
                shape = len(frames[field] if isinstance(frames, Mapping) else frames), *shape[1:]
            sample[field] = Unread(id_shape(shape) if field in reader.id_files else shape, results)
        if reader.keeps_results:
            sample[RESULTS] = results
        return sample


def reader_of_table(reader: Reader, table: Table, fields: Collection[str]) -> Reader:
    """Reads just these fields of all rows of one table, and decodes them as `reader` does."""
    own = copy.copy(reader)
    own.catalog = Catalog([(table, number) for number in range(len(table.starts) - 1)])
    own.as_runs, own.selection = (), Selection(reader.selection.naming, ())
    own.selection.codecs = {n: c for n, c in reader.selection.codecs.items() if c.field in fields}
    own.selection.readings = own.selection.codecs, {}, {}
    own.layers = [own._layers_of(table)]
    return own

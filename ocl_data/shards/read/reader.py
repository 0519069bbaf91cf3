"""Reads chosen fields and frames of indexed samples, verifying every byte that it decodes."""

import itertools
import logging
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ocl_data.errors import DataError, NotFoundError
from ocl_data.shards.codecs.base import Codec, Numbers, as_index, parse_layout
from ocl_data.shards.codecs.runs import StoredRuns
from ocl_data.shards.codecs.shape import Shape
from ocl_data.shards.index import Index, checksum
from ocl_data.shards.limits import Limits
from ocl_data.shards.read.catalog import Catalog, Table, missing_field
from ocl_data.shards.read.selection import Selection, stored_twice
from ocl_data.storage import File, RangeReader, urls
from ocl_data.storage.ranges import Range
from ocl_data.types import Array, Bytes, Kind, Sample

# The frames of one row: the same range of each frame field, or each field's own numbers, which
# may repeat and be in any order.
Cut = range | Mapping[str, Sequence[int]]
log = logging.getLogger(__name__)
_TINY = 16 << 10  # The bytes that a sample takes in its tar, up to which requests cost the most.
_AHEAD = 128 << 20  # The bytes of tar whose tiny samples are announced at a time.


@dataclass(frozen=True)
class _Layer:
    name: str
    index: Index
    files: list[File]
    wanted: dict[int, Codec]  # By the index's name number.
    is_wanted: Array


class _MemberRead(NamedTuple):
    """One member of one sample."""

    codec: Codec
    first: int  # The position of its first range among those of the `Fetch`.
    checksums: Sequence[int]  # One per range. Without ranges, `inline` is the member.
    layout: str | None  # Set if the ranges are frames, or only the shape is wanted.
    frames: Numbers | None  # The frames to decode, or None for all.
    inline: bytes
    order: list[int] | None = None  # Positions among `frames`, if others are to be returned.


class Reader:
    """With `metadata`, members that the index has a copy of are not read from the shards.

    A field in `as_runs` comes as `Runs` where the index has them, and else as its planes.
    `kinds` are for fields that the split gives none.
    """

    def __init__(
        self,
        catalog: Catalog,
        fields: Collection[str] | None,
        ranges: RangeReader,
        limits: Limits,
        *,
        metadata: bool = False,
        kinds: Mapping[str, Kind] | None = None,
    ) -> None:
        catalog = catalog.with_kinds(kinds or {})
        self.catalog, self.ranges, self.limits = catalog, ranges, limits
        self.fields, self.metadata = fields, metadata
        self.as_runs: Collection[str] = ()
        self.selection = Selection(catalog.naming, fields)
        self.layers = [self._layers_of(table) for table in catalog.tables]
        ranges.expect(f for layers in self.layers for layer in layers for f in layer.files)

    def _layers_of(self, table: Table) -> list[_Layer]:
        layers = []
        choices = self.selection.readings
        for (name, index), chosen in itertools.product(table.indexes.items(), choices):
            wanted = {n: chosen[member] for n, member in enumerate(index.names) if member in chosen}
            if wanted:
                is_wanted = np.isin(np.arange(len(index.names)), list(wanted))
                layers.append(_Layer(name, index, table.files[name], wanted, is_wanted))
        return layers

    def expect_random_access(self) -> None:
        """Warn if the cache is too small, since each sample outside it then costs a request."""
        store = self.ranges.store
        files = {f for ls in self.layers for layer in ls for f in layer.files}
        if not store.caches_shards:
            return
        if (size := sum(f.size for f in files if not urls.is_local(f.url))) > store.cache_size:
            log.warning(
                "The shards (%.4g GB) do not fit the cache (%.4g GB), so the rest are read by "
                "range. Raise its size or, for tiny samples, set shuffle='window'.",
                *(size / 1e9, store.cache_size / 1e9),
            )

    def rows_ahead(self) -> int:
        """How many rows to give `announce` at a time. 0 unless samples are tiny and remote."""
        layers = (layer for layers in self.layers for layer in layers if _is_tiny_remote(layer))
        size = sum(file.size for layer in layers for file in layer.files)
        return size and _AHEAD * sum(len(t.indexes[""]) for t in self.catalog.tables) // size

    def announce(self, rows: Array) -> None:
        """Name the rows that will be fetched next, so that neighbours can share a request."""
        self.ranges.gather(self._tiny_ranges(np.unique(rows).astype(np.int64)))

    def _tiny_ranges(self, rows: Array) -> Iterator[tuple[File, Array, Array, float]]:
        catalog = self.catalog
        places, firsts = np.unique(catalog.shard_of(rows), return_index=True)
        tiny = {
            table: list(filter(_is_tiny_remote, layers))
            for table, layers in zip(catalog.tables, self.layers, strict=True)
        }
        for place, chosen in zip(places.tolist(), np.split(rows, firsts[1:]), strict=False):
            table, shard = catalog.shards[place]
            own = chosen - catalog.starts[place] + table.starts[shard]
            share = len(own) / table.manifest.base.shards[shard].samples
            for layer in tiny[table]:
                members, positions, _ = _wanted_members(layer, own)
                starts, stops = layer.index.bounds("frames", positions)
                members = members[members["size"] > 0]
                if len(members) and (starts == stops).all():  # Frames may be read singly.
                    offsets, sizes = (members[n].astype(np.int64) for n in ("offset", "size"))
                    yield layer.files[shard], offsets, sizes, share

    def missing(self, fields: Collection[str]) -> dict[str, Exception]:
        """Those of the reader's `fields` that no sample has, each with its error."""
        absent = [f for f in self.selection.unmatched if f in fields and len(self.catalog)]
        where = absent and urls.redact(urls.parent(self.catalog.files[0].url))
        return {field: missing_field(field, self.catalog.fields, str(where)) for field in absent}

    def fetch(
        self, rows: Array, frames: Sequence[Cut] = (), frame_fields: Collection[str] = ()
    ) -> "Fetch":
        """Start reading rows. Of the `frame_fields`, read only each row's `frames`."""
        return Fetch(self, rows, frames, frame_fields)


def _is_tiny_remote(layer: _Layer) -> bool:
    files = layer.files
    if not files or urls.is_local(files[0].url):
        return False
    return sum(file.size for file in files) <= _TINY * len(layer.index)


def _wanted_members(layer: _Layer, rows: Array) -> tuple[Array, Array, Array]:
    """The wanted members of some rows, their positions in the index, and those of their rows."""
    starts, stops = layer.index.bounds("members", rows)
    counts = stops - starts
    positions = np.repeat(stops - np.cumsum(counts), counts) + np.arange(counts.sum())
    members = layer.index.take("members", positions)
    wanted = layer.is_wanted[members["name"]]
    return members[wanted], positions[wanted], np.repeat(np.arange(len(rows)), counts)[wanted]


def _distinct(cut: Cut, field: str) -> tuple[Numbers | None, list[int] | None]:
    """The frames of a field to decode, and the position among those of each that is asked for."""
    if isinstance(cut, range):
        return cut, None
    asked = list(cut[field])
    if (distinct := sorted(set(asked))) == asked:
        return distinct, None
    places = {frame: place for place, frame in enumerate(distinct)}
    return distinct, [places[frame] for frame in asked]


class Fetch:
    """Samples that are being read. Each is decoded separately, so an error affects only it."""

    def __init__(
        self, reader: Reader, rows: Array, frames: Sequence[Cut], frame_fields: Collection[str]
    ) -> None:
        self._reader, self._frames, self._frame_fields = reader, frames, frame_fields
        self._places = reader.catalog.addresses(np.asarray(rows, np.int64))
        self._ranges: list[Range] = []
        self._joined: set[int] = set()  # Packets, between which a file has only its sound.
        self._reads: list[list[_MemberRead]] = [[] for _ in self._places]
        self._stale: dict[int, str] = {}
        self.keys = [""] * len(self._places)
        places = np.array(self._places, np.int64).reshape(-1, 3)
        for table in np.unique(places[:, 0]).tolist():
            numbers = np.flatnonzero(places[:, 0] == table)
            indexes = reader.catalog.tables[table].indexes
            keys = indexes[""].parts("keys", places[numbers, 2])
            for number, key in zip(numbers.tolist(), keys, strict=True):
                self.keys[number] = key.decode("utf-8", "surrogateescape")
            for layer in reader.layers[table]:
                self._locate(layer, numbers, places[numbers, 2])
            for index in indexes.values():
                index.release()
        self._bytes: Callable[[int], Bytes] = reader.ranges.submit(self._ranges, self._joined)

    def _locate(self, layer: _Layer, numbers: Array, rows: Array) -> None:
        """List the byte ranges that some rows need of one layer: the base, or a column."""
        index, ranges = layer.index, self._ranges
        if layer.name:
            stale = index.take("stale", rows)
            self._stale |= dict.fromkeys(numbers[stale].tolist(), layer.name)
            numbers, rows = numbers[~stale], rows[~stale]
        found, positions, of_rows = _wanted_members(layer, rows)
        owners, members = numbers[of_rows].tolist(), found.tolist()
        spans = zip(*(bound.tolist() for bound in index.bounds("frames", positions)), strict=True)
        metadata, frames, frame_fields = self._reader.metadata, self._frames, self._frame_fields
        uses_inline = metadata or frame_fields or self._reader.selection.naming.videos
        as_runs, nothing = self._reader.as_runs, [b""] * len(owners)
        inline = index.parts("inline", positions) if uses_inline else nothing
        all_runs = index.parts("runs", positions) if as_runs and index.has_runs else nothing
        entries = zip(owners, members, spans, inline, all_runs, strict=True)
        for number, member, span, copy, runs in entries:
            offset, size, digest, named, layout = member
            codec, first, count = layer.wanted[named], len(ranges), span[1] - span[0]
            file = layer.files[self._places[number][1]]
            cut, order = None, None
            if codec.field in frame_fields:
                cut, order = _distinct(frames[number], codec.field)
            if isinstance(codec, Shape) and index.layout(layout):
                read = _MemberRead(codec, first, (), index.layout(layout), None, b"")
            elif runs and codec.field in as_runs:
                read = _MemberRead(StoredRuns(*codec), first, (), None, None, runs)
            elif count and (cut is not None or codec.file_per_frame or codec.has_packets):
                table = index.between("frames", *span)
                if codec.has_packets and cut is None:
                    cut = range(parse_layout(index.layout(layout))[1][0])
                cut = range(count) if cut is None else cut
                chosen = codec.ranges(table, cut, copy).tolist()
                ranges += [(file, offset, size) for offset, size, _ in chosen]
                if codec.has_packets:
                    self._joined.update(range(first + 1, len(ranges)))
                digests = [frame[2] for frame in chosen]
                read = _MemberRead(codec, first, digests, index.layout(layout), cut, copy, order)
            elif metadata and copy and not count:
                read = _MemberRead(codec, first, (), None, cut, copy, order)
            else:
                ranges.append((file, offset, size))
                read = _MemberRead(codec, first, (digest,), None, cut, b"", order)
            self._reads[number].append(read)

    def shard(self, number: int) -> str:
        table, shard, _ = self._places[number]
        return self._reader.catalog.tables[table].files[""][shard].url

    def _where(self, number: int) -> str:
        return f"{urls.redact(self.shard(number))}, sample {self.keys[number]!r}"

    def sample(self, number: int) -> Sample:
        return self.decode(number, self.read(number))

    def read(self, number: int) -> list[list[Bytes]]:
        """The verified bytes of each of the sample's members."""
        if number in self._stale:
            raise self._stale_error(number)
        members = []
        for read in self._reads[number]:
            pieces: list[Bytes] = []
            for position, digest in enumerate(read.checksums, read.first):
                pieces.append(self._verified(number, read.codec, position, digest))
            members.append(pieces)
        return members

    def _verified(self, number: int, codec: Codec, position: int, digest: int) -> Bytes:
        try:
            data = self._bytes(position)
        except NotFoundError:
            raise NotFoundError(
                f"{urls.redact(self._ranges[position][0].url)} is missing. Restore it or, if the "
                "split was compacted or converted meanwhile, open it again."
            ) from None
        if checksum(data) != digest:
            data = self._reader.ranges.read_again(*self._ranges[position])
            if checksum(data) != digest:
                raise self._ranges[position][0].changed(
                    f"fails the checksum of {codec.name!r} in sample {self.keys[number]!r}"
                )
        return data

    def decode(self, number: int, members: list[list[Bytes]]) -> Sample:
        sample: Sample = {"__key__": self.keys[number]}
        limits = self._reader.limits
        for read, pieces in zip(self._reads[number], members, strict=True):
            codec, _, _, layout, frames, inline, order = read
            try:
                if layout is not None and frames is not None:
                    value = codec.decode_frames(pieces, layout, frames, inline, limits)
                elif layout is not None and isinstance(codec, Shape):
                    value = codec.of_layout(layout)
                else:
                    value = codec.decode(inline or pieces[0], limits)
            except Exception as error:
                raise codec.undecodable(self._where(number), error) from error
            if codec.field in sample:
                raise stored_twice(self._where(number), codec.field)
            if layout is None and frames is not None:  # The frames could not be read singly.
                value = value[as_index(frames)].copy()
            sample[codec.field] = value if order is None else value[order]
        return self._reader.selection.finish(sample)

    def _stale_error(self, number: int) -> DataError:
        table, column = self._reader.catalog.tables[self._places[number][0]], self._stale[number]
        derived = table.manifest.columns[column].derived
        transform = derived.get("transform") or "MODULE:FUNCTION"
        command = ["ocl-data", "derive", urls.redact(table.folder), column, transform]
        message = (
            f"{self._where(number)}: its row of the column {column!r} is stale, since what it was "
            f"derived from has changed. Renew it with `{shlex.join(command)} --refresh`, or "
            "`ocl_data.derive(..., refresh=True)`."
        )
        if derived.get("version"):
            message += " Add the `version` that it was derived with to keep the other rows."
        return DataError(message)

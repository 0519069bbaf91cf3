"""Reads chosen fields and frames of indexed samples, verifying every byte that it decodes."""

import logging
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ocl_data.errors import DataError, NotFoundError
from ocl_data.shards import codecs
from ocl_data.shards.catalog import Catalog, Table, field_of, missing_field
from ocl_data.shards.codecs import Codec
from ocl_data.shards.index import Index, checksum
from ocl_data.shards.limits import Limits
from ocl_data.shards.selection import Selection, stored_twice
from ocl_data.storage import urls
from ocl_data.storage.cache import File
from ocl_data.storage.ranges import Bytes, Range, RangeReader
from ocl_data.types import Array, Sample

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Layer:
    name: str
    index: Index
    files: list[File]
    wanted: dict[int, Codec]  # By the index's name number.
    is_wanted: Array


class _Read(NamedTuple):
    """One member of one sample."""

    name: str
    codec: Codec
    first: int  # Position of its first range.
    checksums: Sequence[int]
    frames_layout: str | None  # Set if the ranges are frames.
    cut: range | None  # Frames to keep after decoding, if they have no addresses.
    inline: bytes | None


def _as_slice(frames: range) -> slice:
    """A range that runs backwards to frame 0 has a negative stop, which a slice must not have."""
    return slice(frames.start, frames.stop if frames.stop >= 0 else None, frames.step)


class Reader:
    """With `metadata`, members that the index has a copy of are not read from the shards."""

    def __init__(
        self,
        catalog: Catalog,
        fields: Collection[str] | None,
        ranges: RangeReader,
        limits: Limits,
        *,
        metadata: bool = False,
    ) -> None:
        self.catalog, self.ranges, self.limits = catalog, ranges, limits
        self.fields, self.metadata = fields, metadata
        self.selection = Selection(catalog.names, fields)
        self.layers = [self._layers_of(table) for table in catalog.tables]

    def _layers_of(self, table: Table) -> list[_Layer]:
        layers = []
        for name, index in table.indexes.items():
            chosen = self.selection.codecs
            wanted = {n: chosen[member] for n, member in enumerate(index.names) if member in chosen}
            if wanted:
                is_wanted = np.isin(np.arange(len(index.names)), list(wanted))
                layers.append(_Layer(name, index, table.files[name], wanted, is_wanted))
        return layers

    def expect_random_access(self) -> None:
        """If the cache is too small, stop evicting, or every sample would fetch a whole shard."""
        store = self.ranges.store
        files = (f for ls in self.layers for layer in ls for f in layer.files)
        if not store.caches_shards:
            return
        if (size := sum(f.size for f in files if not urls.is_local(f.url))) > store.cache_size:
            self.ranges.evict = False
            log.warning(
                "The shards (%.1f GB) do not fit the cache (%.1f GB), so the rest are read by "
                "range. Raise its size or, in training, set shuffle='window'.",
                *(size / 1e9, store.cache_size / 1e9),
            )

    def missing(self, fields: Collection[str]) -> dict[str, Exception]:
        """Those of the reader's `fields` that no sample has, each with its error."""
        absent = [f for f in self.selection.unmatched if f in fields and len(self.catalog)]
        where = absent and urls.redact(urls.parent(self.catalog.files[0].url))
        present = sorted(set(map(field_of, self.catalog.names)))
        return {field: missing_field(field, present, str(where)) for field in absent}

    def fetch(
        self,
        rows: Array,
        frames: Sequence[range | None] | None = None,
        frame_fields: Collection[str] = (),
    ) -> "Fetch":
        """Start reading rows; of `frame_fields`, only each row's `frames`."""
        return Fetch(self, rows, frames or [None] * len(rows), frame_fields)


class Fetch:
    """Samples whose bytes are on their way. Each is decoded, and can fail, on its own."""

    def __init__(
        self,
        reader: Reader,
        rows: Array,
        frames: Sequence[range | None],
        frame_fields: Collection[str],
    ) -> None:
        self._reader = reader
        self._places = reader.catalog.addresses(np.asarray(rows, np.int64))
        self._ranges: list[Range] = []
        self._reads: list[list[_Read]] = [[] for _ in self._places]
        self._stale: dict[int, str] = {}
        self.keys = [""] * len(self._places)
        places = np.array(self._places, np.int64).reshape(-1, 3)
        for table in np.unique(places[:, 0]).tolist():
            numbers = np.flatnonzero(places[:, 0] == table)
            indexes = reader.catalog.tables[table].indexes
            for number, key in zip(
                numbers.tolist(), indexes[""].texts("keys", places[numbers, 2]), strict=True
            ):
                self.keys[number] = key
            for layer in reader.layers[table]:
                self._locate(layer, numbers, places[numbers, 2], frames, frame_fields)
            for index in indexes.values():
                index.release()
        self._bytes: Callable[[int], Bytes] = reader.ranges.submit(self._ranges)

    def _locate(
        self,
        layer: _Layer,
        numbers: Array,
        rows: Array,
        frames: Sequence[range | None],
        frame_fields: Collection[str],
    ) -> None:
        """Note what to read of one layer. Python sees only the members that are wanted."""
        index, ranges = layer.index, self._ranges
        if layer.name:
            stale = index.arrays["stale"][rows]
            self._stale |= dict.fromkeys(numbers[stale].tolist(), layer.name)
            numbers, rows = numbers[~stale], rows[~stale]
        starts, stops = index.bounds("members", rows)
        counts = stops - starts
        positions = np.repeat(stops - np.cumsum(counts), counts) + np.arange(counts.sum())
        wanted = layer.is_wanted[index.arrays["members"]["name"][positions]]
        positions, owners = positions[wanted], np.repeat(numbers, counts)[wanted].tolist()
        members = index.arrays["members"][positions].tolist()
        spans = zip(*(bound.tolist() for bound in index.bounds("frames", positions)), strict=True)
        copies = index.parts("inline", positions) if self._reader.metadata else [b""] * len(owners)
        for number, member, span, copy in zip(owners, members, spans, copies, strict=True):
            offset, size, digest, named, layout = member
            name, codec, first = index.names[named], layer.wanted[named], len(ranges)
            file = layer.files[self._places[number][1]]
            cut = frames[number] if codec.field in frame_fields else None
            if copy:
                read = _Read(name, codec, first, (), None, cut, copy)
            elif span[0] < span[1] and (cut is not None or codecs.FRAME in name):
                own = index.arrays["frames"][span[0] : span[1]]
                chosen = (own if cut is None else own[_as_slice(cut)]).tolist()
                ranges += [(file, offset, size) for offset, size, _ in chosen]
                digests = [frame[2] for frame in chosen]
                read = _Read(name, codec, first, digests, index.layout(layout), None, None)
            else:
                ranges.append((file, offset, size))
                read = _Read(name, codec, first, (digest,), None, cut, None)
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
            pieces: list[Bytes] = [] if read.inline is None else [read.inline]
            for position, digest in enumerate(read.checksums, read.first):
                try:
                    data = self._bytes(position)
                except NotFoundError:
                    raise NotFoundError(
                        f"{urls.redact(self._ranges[position][0].url)} is missing. Restore it or, "
                        "if the split was compacted or converted meanwhile, open it again."
                    ) from None
                if checksum(data) != digest:
                    data = self._reader.ranges.read_again(*self._ranges[position])
                    if checksum(data) != digest:
                        raise self._ranges[position][0].changed(
                            f"fails the checksum of {read.name!r} in sample {self.keys[number]!r}"
                        )
                pieces.append(data)
            members.append(pieces)
        return members

    def decode(self, number: int, members: list[list[Bytes]]) -> Sample:
        sample: Sample = {"__key__": self.keys[number]}
        limits = self._reader.limits
        for read, pieces in zip(self._reads[number], members, strict=True):
            value: Any
            try:
                if read.frames_layout is None:
                    value = codecs.decode(read.codec, pieces[0], limits)
                else:
                    value = codecs.decode_frames(read.codec, pieces, read.frames_layout, limits)
            except Exception as error:
                raise codecs.undecodable(self._where(number), read.name, error) from error
            if read.codec.field in sample:
                raise stored_twice(self._where(number), read.codec.field)
            if read.cut is not None:
                value = value[_as_slice(read.cut)].copy()
            sample[read.codec.field] = value
        return self._reader.selection.finish(sample)

    def _stale_error(self, number: int) -> DataError:
        table, column = self._reader.catalog.tables[self._places[number][0]], self._stale[number]
        transform = table.manifest.columns[column].derived.get("transform")
        command = [
            "ocl-data",
            "derive",
            urls.redact(table.folder),
            column,
            transform or "MODULE:FUNCTION",
        ]
        return DataError(
            f"{self._where(number)}: its row of the column {column!r} is stale, since what it was "
            f"derived from has changed. Recompute just the stale rows with "
            f"`{shlex.join(command)} --refresh`, or `ocl_data.derive(..., refresh=True)`."
        )

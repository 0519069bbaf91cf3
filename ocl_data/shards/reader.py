"""Reads chosen fields and frames of indexed samples, verifying every byte that it decodes."""

import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ocl_data.errors import DataError, NotFoundError
from ocl_data.shards import codecs
from ocl_data.shards.catalog import Catalog, Table
from ocl_data.shards.codecs import Codec
from ocl_data.shards.index import Index, checksum
from ocl_data.shards.limits import Limits
from ocl_data.shards.selection import Selection, stored_twice
from ocl_data.storage import urls
from ocl_data.storage.cache import File
from ocl_data.storage.ranges import Bytes, Range, RangeReader
from ocl_data.types import Array, Sample


@dataclass(frozen=True)
class _Layer:
    name: str
    index: Index
    files: list[File]
    wanted: list[Codec | None]  # By the index's name number.


class _Read(NamedTuple):
    """One member of one sample."""

    name: str
    codec: Codec
    first: int  # Position of its first range.
    checksums: list[int]
    frames_layout: str | None  # Set if the ranges are frames.
    cut: range | None  # Frames to keep after decoding, if they have no addresses.
    inline: bytes | None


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
        self.metadata = metadata
        self.selection = Selection(catalog.names, fields)
        self.layers = [self._layers_of(table) for table in catalog.tables]

    def _layers_of(self, table: Table) -> list[_Layer]:
        layers = []
        for name, index in table.indexes.items():
            wanted = [self.selection.codecs.get(member) for member in index.names]
            if any(wanted):
                layers.append(_Layer(name, index, table.files[name], wanted))
        return layers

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
        self._reads: list[list[_Read]] = []
        self._stale: dict[int, str] = {}
        self.keys: list[str] = []
        tables = reader.catalog.tables
        for (table, shard, row), chosen in zip(self._places, frames, strict=True):
            reads: list[_Read] = []
            for layer in reader.layers[table]:
                if layer.name and layer.index.arrays["stale"][row]:
                    self._stale[len(self.keys)] = layer.name
                else:
                    self._locate(layer, shard, row, chosen, frame_fields, reads)
            self._reads.append(reads)
            self.keys.append(tables[table].indexes[""].text("keys", row))
        for table in {place[0] for place in self._places}:
            for index in tables[table].indexes.values():
                index.release()
        self._bytes: Callable[[int], Bytes] = reader.ranges.submit(self._ranges)

    def _locate(
        self,
        layer: _Layer,
        shard: int,
        row: int,
        chosen: range | None,
        frame_fields: Collection[str],
        reads: list[_Read],
    ) -> None:
        index, file, ranges = layer.index, layer.files[shard], self._ranges
        start, stop = index.arrays["members_starts"][row : row + 2].tolist()
        for at, entry in enumerate(index.arrays["members"][start:stop].tolist(), start):
            offset, size, digest, number, layout = entry
            if (codec := layer.wanted[number]) is None:
                continue
            name, first = index.names[number], len(ranges)
            cut = chosen if codec.field in frame_fields else None
            if self._reader.metadata and len(copy := index.part("inline", at)):
                reads.append(_Read(name, codec, first, [], None, cut, copy.tobytes()))
                continue
            frames = index.part("frames", at).tolist() if index.has_frames else ()
            if frames and (cut is not None or codecs.FRAME in name):
                frames = frames if cut is None else frames[cut.start : cut.stop]
                ranges += [(file, offset, size) for offset, size, _ in frames]
                digests = [frame[2] for frame in frames]
                reads.append(_Read(name, codec, first, digests, index.layout(layout), None, None))
            else:
                ranges.append((file, offset, size))
                reads.append(_Read(name, codec, first, [digest], None, cut, None))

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
                value = value[read.cut.start : read.cut.stop].copy()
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

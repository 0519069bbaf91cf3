"""Samples as they are stored, undecoded: for copying them, and for tracing them to their source."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ocl_data.shards.codecs import codec_of
from ocl_data.shards.codecs.base import Blob, back_to_back
from ocl_data.shards.index import Member, Row, checksum
from ocl_data.shards.read.catalog import Catalog
from ocl_data.shards.write.encoding import Encoded, in_order
from ocl_data.storage import File, RangeReader
from ocl_data.types import Array

_READ_AHEAD = 16


def read_stored(ranges: RangeReader, file: File, rows: Sequence[Row]) -> Iterator[Encoded]:
    """The verified members of some rows of one shard."""
    for start in range(0, len(rows), _READ_AHEAD):
        some = rows[start : start + _READ_AHEAD]
        places = (place for row in some for member in row.members for place in member.files())
        result = ranges.submit([(file, offset, size) for offset, size, _ in places])
        positions = itertools.count()
        for row in some:
            blobs = []
            for member in row.members:
                found = [result(next(positions)) for _ in member.files()]
                if list(map(checksum, found)) != [digest for _, _, digest in member.files()]:
                    raise file.changed(
                        f"fails the checksum of {member.name!r} in sample {row.key!r}"
                    )
                blobs.append(_blob(member, b"".join(found)))
            yield Encoded(row.key, blobs, row.origin, row.inputs)


def read_layer(ranges: RangeReader, rows: Iterable[tuple[File, Row]]) -> Iterator[Encoded]:
    """Likewise for rows of any shards, each with its own."""
    for file, group in itertools.groupby(rows, key=lambda pair: pair[0]):
        yield from read_stored(ranges, file, [row for _, row in group])


def read_joined(
    catalog: Catalog, rows: Array, members: Collection[str], ranges: RangeReader
) -> Iterator[Encoded]:
    """Some members of some samples, with those of columns among those of the base."""
    for start in range(0, len(rows), _READ_AHEAD):
        places = catalog.addresses(rows[start : start + _READ_AHEAD])
        for (number, shard), group in itertools.groupby(places, key=lambda place: place[:2]):
            table, positions, layers = catalog.tables[number], [place[2] for place in group], []
            for layer, index in table.indexes.items():
                chosen = list(map(index.row, positions))
                for row in chosen:
                    row.members = [member for member in row.members if member.name in members]
                layers.append(read_stored(ranges, table.files[layer][shard], chosen))
            for parts in zip(*layers, strict=True):
                blobs = in_order(blob for part in parts for blob in part.blobs)
                yield Encoded(parts[0].key, blobs, parts[0].origin)


def _blob(member: Member, data: bytes) -> Blob:
    frames = [(offset - member.offset, size) for offset, size, _ in member.frames]
    if codec_of(member.name).file_per_frame:  # `data` lacks the tar's headers between the files.
        frames = back_to_back([size for _, size in frames])
    setup = member.inline if frames else b""
    return Blob(member.name, data, member.layout, frames, setup, member.runs)


class Traced(NamedTuple):
    key: str
    shard: str
    origin: str
    source: str  # The command that wrote the split.
    files: dict[str, bytes]
    stale: list[str]  # Columns that were left out.


def trace(catalog: Catalog, key: str, ranges: RangeReader) -> Iterator[Traced]:
    """The samples with a key, which may be one that slicing made. No shard is scanned."""
    for number, shard, position in catalog.addresses(np.array(catalog.find_source(key))):
        table = catalog.tables[number]
        rows = {layer: index.row(position) for layer, index in table.indexes.items()}
        files = {
            f"{row.key}.{name}": bytes(data[:])
            for layer, row in rows.items()
            if not row.stale
            for sample in read_stored(ranges, table.files[layer][shard], [row])
            for blob in sample.blobs
            for name, data in blob.files()
        }
        stale = [name for name in rows if rows[name].stale]
        command = table.manifest.source.get("command", "")
        base, url = rows[""], table.files[""][shard].url
        yield Traced(base.key, url, base.origin, command, files, stale)

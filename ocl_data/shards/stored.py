"""Samples as they are stored, undecoded: for copying them, and for tracing them to their source."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ocl_data.shards import codecs
from ocl_data.shards.catalog import Catalog
from ocl_data.shards.encoding import Blob, Encoded
from ocl_data.shards.index import Row, checksum
from ocl_data.storage.cache import File
from ocl_data.storage.ranges import RangeReader

_READ_AHEAD = 16


def read_stored(ranges: RangeReader, file: File, rows: Sequence[Row]) -> Iterator[Encoded]:
    """The verified members of some rows of one shard."""
    for start in range(0, len(rows), _READ_AHEAD):
        some = rows[start : start + _READ_AHEAD]
        pieces = [
            member.frames
            if codecs.FRAME in member.name
            else [(member.offset, member.size, member.checksum)]
            for row in some
            for member in row.members
        ]
        result = ranges.submit([(file, at, size) for member in pieces for at, size, _ in member])
        positions, members = itertools.count(), iter(pieces)
        for row in some:
            blobs = []
            for member, own in zip(row.members, members, strict=False):
                found = [result(next(positions)) for _ in own]
                if list(map(checksum, found)) != [digest for _, _, digest in own]:
                    raise file.changed(
                        f"fails the checksum of {member.name!r} in sample {row.key!r}"
                    )
                sizes = [size for _, size, _ in member.frames]
                blobs.append(Blob(member.name, b"".join(found), member.layout, sizes))
            yield Encoded(row.key, blobs, row.origin, row.inputs)


def files_of(blob: Blob) -> dict[str, bytes]:
    """The tar members that a blob stands for, by the name after the key."""
    if codecs.FRAME not in blob.name:
        return {blob.name: blob.data}
    ends = list(itertools.accumulate(blob.frame_sizes, initial=0))
    return {
        blob.name.replace(codecs.FRAME, f".{number:06d}."): blob.data[start:stop]
        for number, (start, stop) in enumerate(itertools.pairwise(ends))
    }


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
            f"{row.key}.{name}": data
            for layer, row in rows.items()
            if not row.stale
            for sample in read_stored(ranges, table.files[layer][shard], [row])
            for blob in sample.blobs
            for name, data in files_of(blob).items()
        }
        stale = [name for name in rows if rows[name].stale]
        command = table.manifest.source.get("command", "")
        yield Traced(
            rows[""].key, table.files[""][shard].url, rows[""].origin, command, files, stale
        )

"""`copy`: a part of a split as a split of its own, made of the stored bytes."""

import dataclasses
import functools
import json
import os
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from msgspec.structs import replace

from ocl_data.columns.change import digest
from ocl_data.convert.output import Output
from ocl_data.convert.replacing import OVERWRITE
from ocl_data.errors import ConfigError, MissingFieldError, require_positive
from ocl_data.runtime.progress import progress_bar
from ocl_data.shards import manifest
from ocl_data.shards.index import Index, Row
from ocl_data.shards.limits import Limits
from ocl_data.shards.manifest import Layer, Manifest, Shard
from ocl_data.shards.read.catalog import Catalog, Table
from ocl_data.shards.read.precomputed import has_files
from ocl_data.shards.read.reader import Reader
from ocl_data.shards.read.selection import Selection
from ocl_data.shards.read.stored import read_layer
from ocl_data.shards.view import Shards, checked_reader, open_catalog
from ocl_data.shards.write import writer
from ocl_data.shards.write.encoding import Encoded, key_text
from ocl_data.storage import RangeReader, Store, urls
from ocl_data.types import Array, Kind, Location, Url, names


def _rows_of(catalog: Catalog, among: Array, keys: Iterable[str]) -> Array:
    rows = []
    for key in dict.fromkeys(map(key_text, keys)):
        if not (found := catalog.find(key)):
            whole = catalog.keys(np.array(catalog.find_source(key)))[0]
            raise MissingFieldError(
                f"No sample has the key {key!r}. For a frame or a clip of {whole!r}, name that."
            )
        rows += found
    if len(outside := np.setdiff1d(rows, among)):
        raise MissingFieldError(f"{catalog.keys(outside[:1])[0]!r} is not in the given subset.")
    return np.array(rows, np.int64)


class _Part:
    """Some rows and members of a catalog, by layer."""

    def __init__(self, reader: Reader, rows: Array) -> None:
        self.catalog, self.rows, self._ranges = reader.catalog, rows, reader.ranges
        self.members = reader.selection.members if reader.fields else set(self.catalog.names)
        first, *others = (table.manifest for table in self.catalog.tables)
        if any(self._columns(other.columns) != self._columns(first.columns) for other in others):
            raise ConfigError("These splits have different columns. Copy one at a time.")
        self.layers = {"": first.base} | {n: first.columns[n] for n in self._columns(first.columns)}
        self.precomputed = [name for name in first.precomputed if self._serves(name)]
        self.layers |= {name: first.precomputed[name] for name in self.precomputed}
        self._tables = [
            Table(self._ranges.store, table.folder, table.manifest, precomputed=self.precomputed)
            if self.precomputed
            else table
            for table in self.catalog.tables
        ]

    def _columns(self, columns: Mapping[str, Layer]) -> dict[str, Any]:
        """How each column that has a chosen field was derived."""
        return {
            name: column.derived
            for name, column in columns.items()
            if any(self.members.intersection(entry["members"]) for entry in column.fields.values())
        }

    def _serves(self, name: str) -> bool:
        """Whether a precomputed column is whole, and made of fields that are copied."""
        for table in self.catalog.tables:
            layer = table.manifest.precomputed.get(name)
            if layer is None or not has_files(self._ranges.store, table.folder, layer):
                return False
        return Selection(self.catalog.naming, layer.derived["fields"]).members <= self.members  # type: ignore[union-attr]

    def _entries(self, layer: str, rows: Array) -> Iterator[tuple[Table, int, Row]]:
        for number, shard, position in self.catalog.addresses(rows):
            row = (table := self._tables[number]).indexes[layer].row(position)
            if layer not in self.precomputed:
                row.members = [member for member in row.members if member.name in self.members]
            yield table, shard, row

    def index_rows(self, layer: str, rows: Array) -> list[Row]:
        return [row for _, _, row in self._entries(layer, rows)]

    def samples(self, layer: str, rows: Array) -> Iterator[Encoded]:
        entries = self._entries(layer, rows)
        return read_layer(self._ranges, ((t.files[layer][n], row) for t, n, row in entries))

    def described(self, layer: str) -> dict[str, Any]:
        """What the manifest says of a layer, without the fields that are left out."""
        layers = [table.layers[layer] for table in self._tables]
        entries = (
            item
            for table in self._tables
            for one in table.manifest.layers.values()
            for item in one.fields.items()
        )
        kept = {field for field, entry in entries if self.members.intersection(entry["members"])}
        kinds = {
            field: kind if kind.of in kept else dataclasses.replace(kind, of=None)
            for field, kind in self.catalog.kinds.items()
        }
        frames = dict.fromkeys(field for one in layers for field in one.frame_fields)
        is_data = layer not in self.precomputed
        return {
            "frame_fields": [field for field in frames if field in kept or not is_data],
            "metadata_fields": layers[0].metadata_fields,
            "kinds": kinds if is_data else {f: Kind.parse(k) for f, k in layers[0].kinds.items()},
        }


def _write_column(part: _Part, name: str, pieces: Sequence[Array], output: Output) -> Layer:
    store, folder, old = output.store, output.folder, part.layers[name]
    tag, shards = f"v1-{uuid.uuid4().hex[:12]}", list[Shard]()
    reads = [read for read in old.derived["reads"] if read in part.layers] or [""]

    def indexes() -> Iterator[tuple[Index, int, int]]:
        for number, rows in enumerate(pieces):
            path, samples = f"columns/{name}/shard-{number:06d}.{tag}.tar", part.samples(name, rows)
            shard, made = writer.write_shard(store, folder, path, samples, old.metadata_fields)
            shards.append(shard)
            inputs = (part.index_rows(layer, rows) for layer in reads)
            for row, before, *read in zip(made, part.index_rows(name, rows), *inputs, strict=True):
                row.stale = before.stale
                if not row.stale:  # The copy may lack some of what the row was derived from.
                    row.inputs = digest(read, old.derived["fields"])
            yield Index.from_rows(made), 0, len(made)

    described = part.described(name)
    described["derived"] = old.derived | {"reads": reads}
    prefix = f"columns/{name}/{tag}-"
    return writer.write_layer(store, folder, prefix, shards, indexes(), **described)


def _source(part: _Part) -> dict[str, Any]:
    """It keeps what the original says of its converter, which explains its fields."""
    original = part.catalog.tables[0].manifest.source
    if any(t.manifest.source.get("labels") != original.get("labels") for t in part.catalog.tables):
        raise ConfigError("These splits have different class names. Copy one at a time.")
    indexes = [layer.index.checksum for layer in part.layers.values()]
    basis = [part.catalog.fingerprint, sorted(part.members), indexes, part.catalog.kinds]
    signature = xxhash.xxh3_128(json.dumps(basis, default=str).encode())
    signature.update(part.rows.astype("<i8").tobytes())
    kept = {name: value for name, value in original.items() if name not in ("indexed", "raw")}
    return kept | {"copied_from": part.catalog.fingerprint, "signature": signature.hexdigest()}


def _write(part: _Part, output: Output) -> Manifest:
    size = max(shard.samples for t in part.catalog.tables for shard in t.manifest.base.shards)
    pieces = [part.rows[start : start + size] for start in range(0, len(part.rows), size)]
    base = part.described("")
    metadata = None if base["metadata_fields"] is None else tuple(base["metadata_fields"])
    with output.writing(), progress_bar("Copying", len(part.rows) * len(part.layers)) as advance:
        for number, rows in enumerate(pieces):
            if not output.is_finished(number):
                output.task(number, functools.partial(part.samples, "", rows), metadata)()
            advance(len(rows))
        made, columns = output.index(len(pieces), **base), {}
        for name in filter(None, part.layers):
            columns[name] = _write_column(part, name, pieces, output)
            advance(len(part.rows))
        precomputed = {name: columns.pop(name) for name in part.precomputed}
        return output.publish(
            replace(made, columns=columns, precomputed=precomputed, change="copy")
        )


def _is_same(folder: str, other: str) -> bool:
    if urls.is_local(folder) and urls.is_local(other):
        return os.path.realpath(folder) == os.path.realpath(other)
    return folder.rstrip("/") == other.rstrip("/")


def copy(
    shards: Location | Shards,
    out: Url,
    *,
    keys: Iterable[str] | None = None,
    fields: Collection[str] | None = None,
    take: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> str:
    """Copy a part of a split without decoding it, and return the copy's fingerprint.

    Kinds, class names, columns and frame tables come along. Only the copied bytes are read.

    Args:
        shards: A location as for `open_shards`, or what that gave, such as a subset from `where`.
        out: The new split's folder.
        keys: Only these samples, in this order.
        fields: Only these fields. A field inside a JSON or `.npz` member brings that member.
        take: Only the first so many samples.
        storage_options: Passed to fsspec, for both places.
        overwrite: Replace whatever split or shards are in `out`.
    """
    store = Store(storage_options)
    if isinstance(shards, Shards):
        own, rows = shards._reader, shards._rows
        reader = checked_reader(own.catalog, fields or own.fields, own.ranges, own.limits)
    else:
        store.caches_shards = False  # A few samples are not worth whole shards.
        catalog = open_catalog(shards, store, Limits())
        reader = checked_reader(catalog, fields or None, RangeReader(store), Limits())
        rows = np.arange(len(catalog))
    if keys is not None:
        rows = _rows_of(reader.catalog, rows, names(keys))
    if take is not None:
        require_positive(take=take)
        rows = rows[:take]
    if not len(rows):
        raise ConfigError("No sample is chosen, so there is nothing to copy.")
    part, folder = _Part(reader, rows), urls.normalise(out)
    if any(_is_same(table.folder, folder) for table in part.catalog.tables):
        raise ConfigError(
            f"{urls.redact(folder)} is the split that is copied, and all that is not chosen would "
            "be lost. Choose another folder."
        )
    source, old = _source(part), None if overwrite else manifest.load(store, folder)
    if old and old.source.get("signature") != source["signature"]:
        raise ConfigError(
            f"{urls.redact(folder)} holds another split, of {old.samples:,} samples. Choose "
            f"another folder, or replace it with {OVERWRITE}."
        )
    output = Output(store, folder, source, overwrite)
    return (output.finished() or _write(part, output)).fingerprint

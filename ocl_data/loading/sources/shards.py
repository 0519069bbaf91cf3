"""Shards with an index: at a location, or as `open_shards` gave them."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ocl_data.loading.monitor import Monitor
from ocl_data.loading.sources.base import IndexedSource, Load, ReadOptions
from ocl_data.loading.sources.tars import TarSource
from ocl_data.plan.items import Items
from ocl_data.shards.manifest import Layer, Manifest
from ocl_data.shards.manifest import fingerprint as combined
from ocl_data.shards.read import locations, marks
from ocl_data.shards.read.catalog import Catalog, Shapes, field_of
from ocl_data.shards.read.reader import Cut, Fetch, Reader
from ocl_data.shards.read.selection import Selection
from ocl_data.shards.read.summary import summarise
from ocl_data.shards.view import Shards
from ocl_data.storage import RangeReader, urls
from ocl_data.types import Array, Kind, Sample


class ShardSource(IndexedSource):
    def __init__(self, catalog: Catalog, fields: Collection[str] | None, options: ReadOptions):
        catalog = catalog.with_kinds(options.kinds)
        self._catalog, self.fingerprint = catalog, catalog.fingerprint
        self.name = urls.redact(urls.parent(catalog.files[0].url)) if catalog.files else "no shard"
        self.rows: Array | None = None  # If the split is only some of the catalog's.
        self._reader = Reader(catalog, fields, RangeReader(options.store), options.limits)
        # The base, and the columns that hold the fields as they were asked for. A column that is
        # later read in place of a field, only to save work, does not belong here.
        self._layers_asked = {
            table: sorted({"", *(layer.name for layer in layers)})
            for table, layers in zip(catalog.tables, self._reader.layers, strict=True)
        }
        if options.scattered:
            self._reader.expect_random_access()

    def __len__(self) -> int:
        return len(self._catalog)

    @property
    def read_fingerprint(self) -> str:
        """The fingerprint that the split would have without the columns that are not read."""
        digests = (
            ",".join(
                f"{name}={table.manifest.layers[name].shards[number].checksum}"
                for name in self._layers_asked[table]
            )
            for table, number in self._catalog.shards
        )
        whole = combined(digests)
        if self.rows is None:
            return whole
        return combined([whole, self.rows.astype("<i8").tobytes().hex()])

    def items(self, part: int) -> Items:
        return super().items(part) if self.rows is None else super().items(part).select(self.rows)

    def fetch(self, rows: Array) -> Load:
        return functools.partial(_load, self._reader.fetch(rows))

    def reader(self) -> Reader:
        return self._reader

    def with_reader(self, reader: Reader) -> "ShardSource":
        other = copy.copy(self)
        other._reader = reader
        return other

    def rows_ahead(self) -> int:
        return self._reader.rows_ahead()

    def announce(self, rows: Array) -> None:
        self._reader.announce(rows)

    def fetch_frames(self, rows: Array, fields: Collection[str], frames: Sequence[Cut]) -> Load:
        return functools.partial(_load, self._reader.fetch(rows, frames, fields))

    def allow_runs(self, fields: Collection[str]) -> None:
        self._reader.as_runs = fields

    def fetch_metadata(self, fields: Collection[str]) -> Callable[[Array], Load]:
        own = self._reader
        reader = Reader(self._catalog, fields, own.ranges, own.limits, metadata=True)
        return lambda rows: functools.partial(_load, reader.fetch(rows))

    def value_marks(self, rows: Array, fields: Collection[str]) -> Array:
        if "__key__" in fields:
            return rows
        return marks.value_marks(self._catalog, Selection(self._catalog.naming, fields), rows)

    def lasting_identity(self) -> tuple[Path, str] | None:
        catalog, limits = self._catalog, self._reader.limits
        if limits.allow_pickle:  # Unpickling runs code of which nothing is known.
            return None
        layers = [  # An index also says which rows are stale, and its layer how names are read.
            (name, layer.index.checksum, layer.fields, layer.frame_fields)
            for table in catalog.tables
            for name, layer in table.manifest.layers.items()
        ]
        identity = catalog.fingerprint, layers, sorted(catalog.kinds.items()), limits
        return self._reader.ranges.store.cache_dir, ascii(identity)

    def shapes(self, field: str) -> Shapes:
        return self._catalog.shapes(field)

    def keys(self, rows: Array) -> list[str]:
        return self._catalog.keys(rows)

    def shard_starts(self, items: Items) -> Array:
        if (starts := items.count_before(self._catalog.starts)) is not None:
            return np.unique(starts)
        return np.flatnonzero(np.diff(self._catalog.shard_of(items.rows()), prepend=-1, append=-1))

    def missing(self, fields: Collection[str]) -> dict[str, Exception]:
        return self._reader.missing(fields)

    def known_fields(self) -> set[str]:
        return self._reader.selection.fields

    def kinds(self) -> dict[str, Kind]:
        return self._catalog.kinds

    def layers(self) -> list[tuple[str, Layer]]:
        return [pair for table in self._catalog.tables for pair in table.manifest.layers.items()]

    def split_names(self) -> set[str]:
        tables = self._catalog.tables
        converted = {t.manifest.source["split"] for t in tables if "split" in t.manifest.source}
        return {os.path.basename(table.folder.rstrip("/")) for table in tables} | converted

    def aligned_fields(self) -> Iterator[tuple[str, str, set[str]]]:
        codecs = self._reader.selection.codecs
        read = {codec.field for codec in codecs.values()}
        for manifest in (table.manifest for table in self._catalog.tables):
            for name, column in manifest.columns.items():
                image = column.derived.get("aligned_with")
                if image and read & (features := _with_derived(set(column.fields), manifest)):
                    stored = Selection(self._catalog.naming, [image]).codecs.values()
                    members = {codec.name for codec in stored if codec.field == image}
                    images = {codecs[n].field for n in members & codecs.keys()}  # By any name.
                    yield name, image, read & (features | images | _with_derived({image}, manifest))

    def summary(self) -> dict[str, Any]:
        return summarise(self._catalog)

    def close(self) -> None:
        self._reader.ranges.close()


def _load(fetch: Fetch, number: int, monitor: Monitor) -> Sample:
    monitor.origins.note_reading(fetch.keys[number], fetch.shard(number))
    members = fetch.read(number)
    monitor.timings.lap("read")
    monitor.origins.activity.note("decoding")
    sample = fetch.decode(number, members)
    monitor.timings.lap("decode")
    return sample


def _with_derived(fields: set[str], manifest: Manifest) -> set[str]:
    """With the arrays of two or more axes that were derived from them, such as resized copies."""
    found = set(fields)
    for column in manifest.columns.values():
        if fields & set(map(field_of, column.derived.get("fields") or manifest.base.fields)):
            shapes = {name: entry.get("shape", ()) for name, entry in column.fields.items()}
            found |= {name for name, shape in shapes.items() if shape is None or len(shape) > 1}
    return found if found == fields else _with_derived(found, manifest)


def opened(
    data: Any, fields: Collection[str] | None, options: ReadOptions, fingerprint: str | None
) -> ShardSource | TarSource | None:
    if type(data) is Shards:  # It keeps its own storage, limits, fields and rows.
        own = data._reader
        options = dataclasses.replace(options, store=own.ranges.store, limits=own.limits)
        source = ShardSource(own.catalog, [*(own.fields or ()), *(fields or ())] or None, options)
        source.rows, source.fingerprint = data._subset, data.fingerprint
        return source
    listed = isinstance(data, list | tuple) or type(data).__name__ == "ListConfig"
    if not all(isinstance(entry, str | os.PathLike) for entry in (data if listed else [data])):
        return None
    found = locations.resolve(data, options.store, options.limits, fingerprint)
    kind: Any = ShardSource if isinstance(found, Catalog) else TarSource
    return kind(found, fields, options)  # type: ignore[no-any-return]

"""Keeps columns in line with the base, and knows which of their rows are stale.

A column's index has one row for each row of the base, so readers join by position. Each row holds
a digest of the members that it was derived from, and is stale when theirs has become another.
"""

import functools
import graphlib
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from ocl_data.errors import ConfigError, ConflictError, DataError, NotFoundError
from ocl_data.shards import manifest, writer
from ocl_data.shards.catalog import Table
from ocl_data.shards.index import Index, Member, Row, checksum, text_bytes
from ocl_data.shards.manifest import Layer, Shard
from ocl_data.shards.selection import Selection
from ocl_data.shards.stored import read_stored
from ocl_data.storage import urls
from ocl_data.storage.ranges import RangeReader
from ocl_data.storage.store import Store


@functools.lru_cache(maxsize=1024)
def _chosen(names: tuple[str, ...], fields: tuple[str, ...] | None) -> Collection[str]:
    return Selection(names, fields).codecs


def inputs_of(rows: Sequence[Row], fields: Sequence[str] | None) -> list[list[Member]]:
    """Of one sample's row in each layer that a column reads, the members that it is given."""
    names = tuple(member.name for row in rows for member in row.members)
    chosen = _chosen(names, None if fields is None else tuple(fields))
    return [[member for member in row.members if member.name in chosen] for row in rows]


def digest(rows: Sequence[Row], fields: Sequence[str] | None) -> int:
    found = sorted((m.name, m.checksum) for members in inputs_of(rows, fields) for m in members)
    return checksum(text_bytes(repr((rows[0].key, found))))


def in_order(columns: Mapping[str, Layer]) -> dict[str, Layer]:
    """Columns after those that they read."""
    reads = {name: [r for r in column.derived["reads"] if r] for name, column in columns.items()}
    return {name: columns[name] for name in graphlib.TopologicalSorter(reads).static_order()}


def open_for_change(store: Store, folder: str, *, compacting: bool = False) -> Table:
    found = manifest.load(store, folder)
    if found is None:
        raise NotFoundError(
            f"{urls.redact(folder)} has no {manifest.NAME}. Name one split's folder; give another "
            "program's shards an index with `ocl-data index` first."
        )
    if found.compacting and not compacting:
        raise ConflictError(
            f"{urls.redact(folder)} is being compacted. Wait for that or, if it was stopped, "
            "finish it with `ocl-data compact`."
        )
    return Table(store, folder, found)


def _refuse_repeats_within_shards(table: Table) -> None:
    """Rows are matched by key within their shard. Only another program's tars can repeat one."""
    index = table.indexes[""]
    hashes, rows = index.arrays["lookup_hashes"], index.arrays["lookup_rows"]
    shards = table.starts.searchsorted(rows, "right")
    for row in rows[1:][(hashes[1:] == hashes[:-1]) & (shards[1:] == shards[:-1])][:1]:
        raise DataError(
            f"{urls.redact(table.folder)} has the key {index.text('keys', row)!r} twice in one "
            "shard. Repack it with `ocl-data convert webdataset`, which makes keys distinct."
        )


class Change:
    """The next version of a split, while its files are written. Nothing shows until `commit`."""

    def __init__(self, store: Store, table: Table) -> None:
        _refuse_repeats_within_shards(table)
        self.store, self.table, self.folder = store, table, table.folder
        self.layers = dict(table.manifest.layers)
        self.version = f"v{table.manifest.version + 1}"
        self._token = uuid.uuid4().hex[:8]  # So that two writers never share a file.
        self._changed: dict[str, set[int]] = {}

    def __enter__(self) -> "Change":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        """A file that vanished or changed is most likely another writer's doing."""
        if (
            isinstance(error, OSError | DataError)
            and manifest.load(self.store, self.folder) != self.table.manifest
        ):
            raise manifest.conflict(self.folder) from error

    def _subfolder(self, layer: str) -> str:
        return f"columns/{layer}" if layer else "changes"

    def path(self, layer: str, number: int) -> str:
        return f"{self._subfolder(layer)}/shard-{number:06d}.{self.version}-{self._token}.tar"

    def _current(self) -> Table:
        base, *columns = self.layers.items()
        state = msgspec.structs.replace(self.table.manifest, base=base[1], columns=dict(columns))
        return Table(self.store, self.folder, state)

    def replace(
        self,
        layer: str,
        made: Iterator[tuple[int, Shard, Sequence[Row]]],
        count: int,
        **described: Any,
    ) -> None:
        """Give a layer `count` shards: those in `made`, in ascending order, and its old others."""
        old, shards = self.table.manifest.layers.get(layer), list[Shard]()
        changed = self._changed.setdefault(layer, set())

        def pieces() -> Iterator[tuple[Index, int, int]]:
            waiting = next(made, None)
            for number in range(count):
                if waiting and waiting[0] == number:
                    shards.append(waiting[1])
                    changed.add(number)
                    yield Index.from_rows(waiting[2]), 0, len(waiting[2])
                    waiting = next(made, None)
                else:
                    assert old is not None
                    shards.append(old.shards[number])
                    yield self.table.indexes[layer], *self.table.starts[number : number + 2]  # type: ignore[misc]

        if old is not None:
            kept = {"frame_fields": old.frame_fields, "metadata_fields": old.metadata_fields}
            described = {**kept, "derived": old.derived, **described}
        prefix = f"{self._subfolder(layer)}/{self.version}-"
        self.layers[layer] = writer.write_layer(
            self.store, self.folder, prefix, shards, pieces(), unique_keys=False, **described
        )

    def _realigned(
        self, name: str, numbers: Collection[int]
    ) -> Iterator[tuple[int, Shard, list[Row]]]:
        now, column = self._current(), self.layers[name]
        for number in sorted(numbers):
            known = number < len(column.shards)
            old = {row.key: row for row in self.table.rows(name, number)} if known else {}
            bases = now.rows("", number)
            kept = [old[row.key] for row in bases if row.key in old and old[row.key].members]
            if known and len(kept) == sum(bool(row.members) for row in old.values()):
                shard = column.shards[number]
            else:  # Samples were removed, or the shard is new.
                file = self.table.files[name][number] if known else None
                samples = read_stored(RangeReader(self.store), file, kept) if file else ()
                path = self.path(name, number)
                shard, kept = writer.write_shard(
                    self.store, self.folder, path, samples, column.metadata_fields
                )
                old |= {row.key: row for row in kept}
            rows = []
            for base, *read in zip(
                bases, *(now.rows(r, number) for r in column.derived["reads"]), strict=True
            ):
                row = old.get(base.key) or Row(base.key, [])
                row.stale = any(r.stale for r in read) or row.inputs != digest(
                    read, column.derived["fields"]
                )
                rows.append(row)
            yield number, shard, rows

    def _follow(self) -> None:
        """Bring every column that was not itself replaced in line with what it reads."""
        base, *columns = self.layers.items()
        try:
            self.layers = dict([base]) | in_order(dict(columns))
        except graphlib.CycleError as error:
            raise ConfigError(
                f"The columns {error.args[1]} would be derived from each other."
            ) from None
        for name, column in list(self.layers.items())[1:]:
            numbers = {
                n for read in ("", *column.derived["reads"]) for n in self._changed.get(read, ())
            }
            if numbers and name not in self._changed:
                self.replace(name, self._realigned(name, numbers), len(base[1].shards))

    def commit(self, description: str) -> str:
        """Publish, and return the fingerprint. A change to other columns meanwhile is kept."""
        self._follow()
        before = self.table.manifest
        mine = {n: self.layers.get(n) for n in {*self.layers, *before.layers}}
        mine = {name: layer for name, layer in mine.items() if layer != before.layers.get(name)}
        used = {
            *mine,
            "",
            *(r for layer in mine.values() if layer for r in layer.derived.get("reads", ())),
        }
        latest = before
        while True:
            base, *columns = ((n, layer) for n, layer in (latest.layers | mine).items() if layer)
            try:
                changed = {"base": base[1], "columns": in_order(dict(columns))}
                return manifest.commit(
                    self.store, self.folder, latest, description, **changed
                ).fingerprint
            except ConflictError:
                found = manifest.load(self.store, self.folder)
                if found is None or found == latest or found.oldest != before.oldest:
                    raise
                others = (c for n, c in found.columns.items() if c != before.columns.get(n))
                if any(found.layers.get(n) != before.layers.get(n) for n in used) or any(
                    {"", *column.derived["reads"]} & set(mine) for column in others
                ):
                    raise
                latest = found

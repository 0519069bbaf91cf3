"""Writes or drops a column. Each shard is a task, whose receipt lets a stopped run go on."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from ocl_data.columns.change import Change, Written, digest, inputs_of, open_for_change
from ocl_data.convert.executors import Executor
from ocl_data.convert.receipts import ShardTask, finished_shard, read_receipt
from ocl_data.errors import ConfigError, DataError, suggest
from ocl_data.runtime.progress import progress_bar
from ocl_data.shards import manifest
from ocl_data.shards.codecs import field_of_blob, video_codec
from ocl_data.shards.index import Row
from ocl_data.shards.limits import Limits
from ocl_data.shards.manifest import UNFINISHED, Shard
from ocl_data.shards.read.catalog import Table, missing_field
from ocl_data.shards.read.selection import Selection
from ocl_data.shards.read.stored import read_stored
from ocl_data.shards.read.stream import decode_members
from ocl_data.shards.write import ownership, writer
from ocl_data.shards.write.encoding import Encoded, encode_sample
from ocl_data.shards.write.turn import Turn, in_turn, pending_deletions
from ocl_data.storage import File, RangeReader, urls
from ocl_data.storage.store import Store
from ocl_data.types import Sample, Url


@dataclass(frozen=True)
class Derivation:
    """`compute` turns the samples of the shard at a URL into their new fields, in order."""

    compute: Callable[[Iterable[Sample], str], Iterable[Sample]]
    fields: Sequence[str] | None
    signature: str  # Work of a stopped run is used only if this is still the same.
    frame_fields: Sequence[str]
    metadata_fields: tuple[str, ...] | None
    record: Mapping[str, Any]  # What the manifest keeps of how the column was made.
    limits: Limits
    undecoded: Sequence[str] = ()  # Fields that `compute` gets as a `Blob`, to read frame by frame.


@dataclass(frozen=True)
class _ColumnShard:
    """The samples of one shard of a column. Rows in `fresh` are copied, not computed."""

    store: Store
    derivation: Derivation
    selection: Selection
    inputs: Sequence[tuple[File, list[Row]]]
    fresh: tuple[File, list[Row]] | None
    taken: Mapping[str, str]  # For each field that exists already, where it is stored.

    def __call__(self) -> Iterator[Encoded]:
        ranges, fields = RangeReader(self.store), self.derivation.fields
        kept = {row.key for row in self.fresh[1]} if self.fresh else set()
        copied = read_stored(ranges, *self.fresh) if self.fresh else iter(())
        samples = list(zip(*(rows for _, rows in self.inputs), strict=True))
        stale = (rows for rows in samples if rows[0].key not in kept)
        wanted = [[Row(rows[0].key, read) for read in inputs_of(rows, fields)] for rows in stale]
        layers = (
            read_stored(ranges, file, [rows[n] for rows in wanted])
            for n, (file, _) in enumerate(self.inputs)
        )
        url = self.inputs[0][0].url

        def decoded(parts: Sequence[Encoded]) -> Sample:
            blobs = {blob.name: blob for part in parts for blob in part.blobs}
            key = parts[0].key
            where = f"{urls.redact(url)}, sample {key!r}"
            stored: Sample = {}
            for name in [name for name in blobs if name in self.selection.codecs]:
                field = (video_codec(name) or self.selection.codecs[name]).field
                if field in self.derivation.undecoded:
                    stored[field] = blobs.pop(name)
            limits = self.derivation.limits
            return decode_members(where, key, blobs, self.selection, limits) | stored

        computed = iter(self.derivation.compute(map(decoded, zip(*layers, strict=True)), url))
        for rows in samples:
            if rows[0].key in kept:
                yield next(copied)
                continue
            sample = {**next(computed), "__key__": rows[0].key}
            made = encode_sample(sample, self.derivation.frame_fields)
            for name in set(map(field_of_blob, made.blobs)) & set(self.taken):
                raise ConfigError(
                    f"The new field {name!r} is already in {self.taken[name]}. Give it another "
                    "name, and rename it in a chain when you read it."
                )
            yield made._replace(inputs=digest(rows, fields))


def open_column(store: Store, folder: str, name: str) -> Table:
    """The newest version of a split that must have this column."""
    table = open_for_change(store, folder)
    if name not in (known := table.manifest.columns):
        raise ConfigError(
            f"{urls.redact(folder)} has no column {name!r}, only {list(known)}."
            + suggest(name, known)
        )
    return table


def _layers_read(table: Table, name: str, fields: Sequence[str] | None) -> list[str]:
    others = {layer: index for layer, index in table.indexes.items() if layer != name}
    selection = Selection(table.naming(others), fields)
    for unknown in selection.unmatched:
        present = Selection(selection.naming, None).fields
        raise missing_field(unknown, sorted(present), urls.redact(table.folder))
    wanted = selection.members if fields else set()
    used = [layer for layer, index in others.items() if layer and wanted & set(index.names)]
    for layer in used:
        if table.indexes[layer].arrays["stale"].any():
            raise DataError(
                f"{name!r} reads the column {layer!r}, which has stale rows. Refresh that first."
            )
    return ["", *used]


def _finished_work(store: Store, table: Table, name: str, work: str) -> dict[str, Shard]:
    """The shards that a stopped run of this work finished, by receipt.

    Any other files that earlier runs left of this column are deleted, to make room.
    """
    folder, deleting = table.folder, pending_deletions(store, table.folder)
    files = {path: size for path, size in store.sizes(folder).items() if path not in deleting}
    receipts = [path for path in files if path.startswith(work) and path.endswith(".receipt")]
    done = {r: shard for r in receipts if (shard := finished_shard(store, folder, r, files))}
    places = f"columns/{name}/", f"{UNFINISHED}/{name}."
    left = {path for path in ownership.own_files(files) if path.startswith(places)}
    left -= {*done, *(shard.path for shard in done.values()), *table.manifest.paths()}
    if left := manifest.unnamed(store, folder, table.manifest, left):

        def discard(turn: Turn) -> None:
            if turn.newest == table.manifest:
                turn.remove(sorted(left))

        in_turn(store, folder, discard)
    return done


def derive_column(
    store: Store, folder: str, name: str, derivation: Derivation, executor: Executor, refresh: bool
) -> str:
    if not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
        raise ConfigError(f"A column's name is made of letters, digits, _ and -, unlike {name!r}.")
    table = open_for_change(store, folder)
    change = Change(store, table)
    found = table.manifest
    place = urls.join(folder, "columns", name)
    if name not in found.columns and store.exists(urls.join(place, manifest.NAME)):
        raise ConfigError(
            f"{urls.redact(place)} holds another split, whose shards the column {name!r} would "
            "replace. Give the column another name, or move that split."
        )
    reads = _layers_read(table, name, derivation.fields)
    others = [layer for layer in table.indexes if layer != name] if derivation.fields else [""]
    selection = Selection(table.naming(others), derivation.fields)
    numbers = list(range(len(found.base.shards)))
    if refresh:
        column = found.columns.get(name)  # It may have changed since its settings were read.
        if column is None or column.derived.get("identity") != derivation.record.get("identity"):
            raise manifest.conflict(folder)
        stale = table.indexes[name].arrays["stale"]
        numbers = [n for n in numbers if stale[table.starts[n] : table.starts[n + 1]].any()]
        if not numbers:
            return found.fingerprint
    basis = json.dumps([name, derivation.signature, found.fingerprint, refresh]).encode()
    work = f"{UNFINISHED}/{name}.{change.version}-{xxhash.xxh3_64_hexdigest(basis)}/"
    receipts = {number: f"{work}{number:06d}.receipt" for number in numbers}
    taken = {
        stored: f"the column {layer!r}" if layer else "the split"
        for layer, other in found.layers.items()
        for stored in other.fields
        if layer != name
    }
    image = derivation.record.get("aligned_with")
    if image and image not in {*taken, *selection.fields}:
        raise missing_field(image, list(taken), urls.redact(table.folder))
    metadata, frames = derivation.metadata_fields, list(derivation.frame_fields)
    kinds: dict[str, Any] = {"frame_fields": frames, "metadata_fields": metadata and list(metadata)}

    def task(number: int) -> ShardTask:
        inputs = [(table.files[layer][number], table.rows(layer, number)) for layer in reads]
        kept = [row for row in table.rows(name, number) if not row.stale] if refresh else []
        fresh = (table.files[name][number], kept) if refresh else None
        samples = _ColumnShard(store, derivation, selection, inputs, fresh, taken)
        path = change.path(name, number, resumable=True)
        return ShardTask(store, folder, path, receipts[number], metadata, samples)

    def written(number: int) -> Written:
        receipt = read_receipt(store, urls.join(folder, receipts[number]))
        return receipt.shard, receipt.rows

    with change:
        done = _finished_work(store, table, name, work)
        with progress_bar(name, sum(found.base.shards[n].samples for n in numbers)) as advance:
            advance(sum(shard.samples for shard in done.values()))
            for shard in executor.run(task(n) for n in numbers if receipts[n] not in done):
                advance(shard.samples)
        fields = derivation.fields and list(derivation.fields)
        derived = {**derivation.record, "fields": fields, "reads": reads}
        change.replace(name, numbers, written, derived=derived, **kinds)
        fingerprint = change.commit(f"{'refresh' if refresh else 'derive'} {name}")
    with contextlib.suppress(OSError):  # Else `compact` deletes them.
        store.remove(folder, list(receipts.values()))
    if not refresh:
        where = f"{urls.redact(folder)}, column {name!r}"
        writer.warn_of_unknown_fields(change.layers[name], where, **kinds)
    return fingerprint


def drop_column(url: Url, name: str, *, storage_options: Mapping[str, Any] | None = None) -> str:
    """Remove a column from a split, and return the new fingerprint. `compact` frees its files."""
    store = Store(storage_options)
    table = open_column(store, urls.normalise(url), name)
    for other, column in table.manifest.columns.items():
        if name in column.derived["reads"]:
            raise ConfigError(f"The column {other!r} is derived from {name!r}. Drop that first.")
    with Change(store, table) as change:
        del change.layers[name]
        return change.commit(f"drop {name}")

"""Writes or drops a column. Each shard is a task, whose receipt lets a stopped run go on."""

import contextlib
import json
import logging
import re
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import xxhash

from ocl_data.columns.change import Change, Written, digest, inputs_of, open_for_change
from ocl_data.columns.late_tars import late_tars, not_indexed
from ocl_data.convert.executors import Executor
from ocl_data.convert.receipts import ShardTask, finished_shard, read_receipt
from ocl_data.errors import ConfigError, DataError, require_known, suggest
from ocl_data.runtime.progress import progress_bar
from ocl_data.shards import manifest
from ocl_data.shards.codecs import field_of_blob, video_codec
from ocl_data.shards.index import Row
from ocl_data.shards.limits import Limits
from ocl_data.shards.manifest import UNFINISHED, Layer, Manifest, Shard
from ocl_data.shards.read.catalog import Table, missing_field
from ocl_data.shards.read.selection import Selection
from ocl_data.shards.read.stored import read_stored
from ocl_data.shards.read.stream import decode_members
from ocl_data.shards.write import ownership, writer
from ocl_data.shards.write.encoding import Encoded, encode_sample
from ocl_data.shards.write.kinds import all_fields, check_kinds, check_rows, declare_kinds
from ocl_data.shards.write.turn import Turn, in_turn, pending_deletions
from ocl_data.storage import File, RangeReader, urls
from ocl_data.storage.store import Store
from ocl_data.types import Kind, Sample, Url

log = logging.getLogger(__name__)
_GIVE_A_VERSION = (
    'To reuse rows, give it a version (version="v1", or --version v1), and change that whenever '
    "its code, settings, weights or files change."
)


@dataclass(frozen=True)
class Derivation:
    """How a column is made.

    Attributes:
        compute: Turns the samples of the shard at a URL into their new fields, in order.
        fields: What it reads. None stands for all fields of the base.
        identity: Rows of an earlier run are reused only if it had the same. With None, never.
        undecoded: Fields that `compute` gets as a `Blob`, to read frame by frame.
        record: What else the manifest keeps of how the column was made.
    """

    compute: Callable[[Iterable[Sample], str], Iterable[Sample]]
    fields: Sequence[str] | None
    identity: str | None
    _: KW_ONLY
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    frame_fields: Sequence[str] = ()
    metadata_fields: tuple[str, ...] | None = None
    undecoded: Sequence[str] = ()
    record: Mapping[str, Any] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)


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
                codec = video_codec(name) or self.selection.codecs[name]
                if codec.field in self.derivation.undecoded:
                    stored[codec.field] = blobs.pop(name)
            limits = self.derivation.limits
            return decode_members(where, key, blobs, self.selection, limits) | stored

        computed = iter(self.derivation.compute(map(decoded, zip(*layers, strict=True)), url))
        for rows in samples:
            if rows[0].key in kept:
                yield next(copied)
                continue
            sample = {**next(computed), "__key__": rows[0].key}
            made = encode_sample(sample, self.derivation.frame_fields, self.derivation.kinds)
            if taken := sorted(set(map(field_of_blob, made.blobs)) & set(self.taken)):
                raise ConfigError(
                    f"The new field {taken[0]!r} is already in {self.taken[taken[0]]}. Give it "
                    "another name, and rename it in a chain when you read it."
                )
            yield made._replace(inputs=digest(rows, fields))


def require_column(split: Manifest, folder: str, name: str) -> Layer:
    if name not in split.columns:
        raise ConfigError(
            f"{urls.redact(folder)} has no column {name!r}, only {list(split.columns)}."
            + suggest(name, split.columns)
        )
    return split.columns[name]


def layers_read(
    table: Table, name: str, fields: Sequence[str] | None, must_exist: bool = True
) -> list[str]:
    """The base, and the columns that hold some of the fields which the column `name` reads."""
    others = {layer: table.indexes[layer] for layer in table.manifest.layers if layer != name}
    selection = Selection(table.naming(others), fields)
    if selection.unmatched and must_exist:
        present = Selection(selection.naming, None).fields
        raise missing_field(selection.unmatched[0], sorted(present), urls.redact(table.folder))
    wanted = selection.members if fields else set()
    used = [layer for layer, index in others.items() if layer and wanted & set(index.names)]
    for layer in used:
        if table.indexes[layer].arrays["stale"].any():
            raise DataError(
                f"{name!r} reads the column {layer!r}, which has stale rows. Refresh that first."
            )
    return ["", *used]


def _live_files(store: Store, folder: str, name: str) -> dict[str, int]:
    """A column's folder is listed by itself, since it may lie behind a link."""
    place, deleting = f"columns/{name}", pending_deletions(store, folder)
    own = {f"{place}/{path}": size for path, size in store.sizes(urls.join(folder, place)).items()}
    return {
        path: size for path, size in (store.sizes(folder) | own).items() if path not in deleting
    }


def finished_shards(store: Store, folder: str, name: str, work: str) -> dict[str, Shard]:
    """The shards that a stopped run of this work finished, by receipt."""
    files = _live_files(store, folder, name)
    receipts = [path for path in files if path.startswith(work) and path.endswith(".receipt")]
    return {r: shard for r in receipts if (shard := finished_shard(store, folder, r, files))}


def _delete_leftovers(store: Store, table: Table, name: str, done: Mapping[str, Shard]) -> None:
    """Make room: delete what earlier runs left of this column, other than the `done` shards."""
    folder = table.folder
    files = store.sizes(folder).keys() - pending_deletions(store, folder)
    places = f"columns/{name}/", f"{UNFINISHED}/{name}."
    left = {path for path in ownership.own_files(files) if path.startswith(places)}
    left -= {*done, *(shard.path for shard in done.values()), *table.manifest.paths()}
    if left := manifest.unnamed(store, folder, table.manifest, left):
        if any(path.endswith(".receipt") for path in left):
            log.warning(
                "The shards that a stopped run made of %r are deleted. A run goes on only under "
                "the same `version`, on a split that has not changed.",
                name,
            )

        def discard(turn: Turn) -> None:
            if turn.newest == table.manifest:
                turn.remove(sorted(left))

        in_turn(store, folder, discard)


@dataclass(frozen=True)
class ColumnRun:
    """Writes the shards `numbers` of a column. Their receipts lie in the folder `work`."""

    change: Change
    name: str
    work: str
    numbers: Sequence[int]
    metadata: tuple[str, ...] | None

    @staticmethod
    def receipt(work: str, number: int) -> str:
        return f"{work}{number:06d}.receipt"

    def write(
        self,
        samples: Callable[[int], Callable[[], Iterable[Encoded]]],
        executor: Executor,
        title: str,
    ) -> Generator[int, None, None]:
        """Write those that no stopped run finished, and give the number of each when it is done."""
        store, table = self.change.store, self.change.table
        done = finished_shards(store, table.folder, self.name, self.work)
        _delete_leftovers(store, table, self.name, done)
        missing = [number for number in self.numbers if self.receipt(self.work, number) not in done]

        def task(number: int) -> ShardTask:
            path = self.change.path(self.name, number, resumable=True)
            receipt = self.receipt(self.work, number)
            return ShardTask(store, table.folder, path, receipt, self.metadata, samples(number))

        shards = table.manifest.base.shards
        with progress_bar(title, sum(shards[number].samples for number in self.numbers)) as advance:
            advance(sum(shard.samples for shard in done.values()))
            for count, shard in enumerate(executor.run(map(task, missing))):
                advance(shard.samples)
                yield missing[count]

    def written(self, number: int) -> Written:
        url = urls.join(self.change.folder, self.receipt(self.work, number))
        receipt = read_receipt(self.change.store, url)
        return receipt.shard, receipt.rows

    def remove_receipts(self) -> None:
        receipts = [self.receipt(self.work, number) for number in self.numbers]
        with contextlib.suppress(OSError):  # Else `compact` deletes them.
            self.change.store.remove(self.change.folder, receipts)


def _check_place(store: Store, table: Table, name: str) -> None:
    if not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
        raise ConfigError(f"A column's name is made of letters, digits, _ and -, unlike {name!r}.")
    if name in table.manifest.precomputed:
        raise ConfigError(f"{name!r} is a precomputed column. Give yours another name.")
    place = urls.join(table.folder, "columns", name)
    if name not in table.manifest.columns and store.exists(urls.join(place, manifest.NAME)):
        raise ConfigError(
            f"{urls.redact(place)} holds another split, whose shards the column {name!r} would "
            "replace. Give the column another name, or move that split."
        )
    if late := late_tars(store, table):
        raise not_indexed(late[0], f"its samples would lack the column {name!r}")


def _stale_shards(table: Table, name: str, identity: str | None) -> list[int] | None:
    """The shards that a refresh has to write. None if it may keep no row."""
    old = require_column(table.manifest, table.folder, name).derived
    stale, starts = table.indexes[name].arrays["stale"], table.starts
    numbers = [n for n in range(len(starts) - 1) if stale[starts[n] : starts[n + 1]].any()]
    if identity is None:
        log.warning(
            "Computing all rows of %r, not only the stale ones, since the transform has no "
            "version and may have changed. %s",
            *(name, _GIVE_A_VERSION),
        )
        return None
    if identity != old.get("identity"):
        log.warning(
            "Computing all rows of %r, not only the stale ones, since it was derived under "
            "another version, with other settings, or without a version.",
            name,
        )
        return None
    return numbers


def _refuse_lost_fields(old: Layer, new: Layer, where: str) -> None:
    if lost := sorted(old.fields.keys() - new.fields.keys()):
        raise ConfigError(
            f"{where} has the fields {lost}, which this transform does not give. Refresh it with "
            "the one that it was derived with, or derive it whole by leaving out `refresh`."
        )


def derive_column(
    store: Store,
    folder: str,
    name: str,
    derivation: Derivation,
    executor: Executor,
    refresh: bool = False,
) -> str:
    """Write the column `name`, and return the split's new fingerprint."""
    table = open_for_change(store, folder)
    _check_place(store, table, name)
    change, found, identity = Change(store, table), table.manifest, derivation.identity
    where = f"{urls.redact(folder)}, column {name!r}"
    reads = layers_read(table, name, derivation.fields)
    others = [layer for layer in found.layers if layer != name] if derivation.fields else [""]
    selection = Selection(table.naming(others), derivation.fields)
    taken = {
        stored: f"the column {layer!r}" if layer else "the split"
        for layer, other in found.layers.items()
        for stored in other.fields
        if layer != name
    }
    image = derivation.record.get("aligned_with")
    if image and image not in {*taken, *selection.fields}:
        raise missing_field(image, list(taken), urls.redact(folder))
    if foreign := sorted(derivation.kinds.keys() & taken.keys()):
        raise ConfigError(
            f"`kinds` is for the new fields, and {foreign[0]!r} is in {taken[foreign[0]]}. "
            "Declare its kind with `ocl-data index --kind`."
        )
    if identity and (as_ids := sorted(selection.naming.ids & selection.members)):
        # Before the kind `ids` was declared for these files, the transform got them as colours.
        identity = xxhash.xxh3_64_hexdigest(json.dumps([identity, as_ids]).encode())
    stale = _stale_shards(table, name, identity) if refresh else None
    if stale == []:
        return declare_kinds(store, folder, derivation.kinds).fingerprint
    keeps_rows = stale is not None
    numbers = list(range(len(found.base.shards))) if stale is None else stale
    if identity is None and not refresh:
        log.info("If this run stops, %r is computed from the start. %s", name, _GIVE_A_VERSION)
    basis = json.dumps([name, identity or uuid.uuid4().hex, found.fingerprint, keeps_rows])
    work = f"{UNFINISHED}/{name}.{change.version}-{xxhash.xxh3_64_hexdigest(basis.encode())}/"
    metadata = derivation.metadata_fields
    options: dict[str, Any] = {
        "frame_fields": list(derivation.frame_fields),
        "metadata_fields": None if metadata is None else list(metadata),
    }

    def samples(number: int) -> _ColumnShard:
        inputs = [(table.files[layer][number], table.rows(layer, number)) for layer in reads]
        fresh = None
        if keeps_rows:
            fresh = table.files[name][number], [r for r in table.rows(name, number) if not r.stale]
        return _ColumnShard(store, derivation, selection, inputs, fresh, taken)

    run = ColumnRun(change, name, work, numbers, metadata)
    with change:
        with contextlib.closing(run.write(samples, executor, name)) as written:
            for count, number in enumerate(written):
                if derivation.kinds and not count:  # Refuse a wrong one now, not after hours.
                    check_rows(derivation.kinds, run.written(number)[1], where)
        fields = derivation.fields and list(derivation.fields)
        derived = {**derivation.record, "identity": identity, "fields": fields, "reads": reads}
        change.replace(
            name, numbers, run.written, derived=derived, kinds=derivation.kinds, **options
        )
        old, column = found.columns[name] if refresh else None, change.layers[name]
        if old and not keeps_rows:
            _refuse_lost_fields(old, column, where)
        # A refresh may take the last sample from a field that only some have.
        gone = old.fields.keys() - column.fields.keys() if old else set()
        if found.samples:
            framed = set(derivation.frame_fields) - set(old.frame_fields if old else ())
            require_known("`frame_fields`", sorted(framed), column.fields)
            kinds = {key: kind for key, kind in derivation.kinds.items() if key not in gone}
            check_kinds(kinds, all_fields(change.layers.values()), where)
        fingerprint = change.commit(f"{'refresh' if refresh else 'derive'} {name}")
    run.remove_receipts()
    if not refresh:
        writer.warn_of_unknown_fields(column, where, metadata_fields=metadata)
    return fingerprint


def drop_column(url: Url, name: str, *, storage_options: Mapping[str, Any] | None = None) -> str:
    """Remove a column from a split, and return the new fingerprint. `compact` frees its files."""
    store = Store(storage_options)
    table = open_for_change(store, urls.normalise(url))
    if name in table.manifest.precomputed:
        return drop_precomputed(store, table.folder, name)
    require_column(table.manifest, table.folder, name)
    for other, column in table.manifest.columns.items():
        if name in column.derived["reads"]:
            raise ConfigError(f"The column {other!r} is derived from {name!r}. Drop that first.")
    with Change(store, table) as change:
        del change.layers[name]
        for other, column in table.manifest.precomputed.items():
            if name in column.derived["reads"]:
                change.layers.pop(other, None)
        return change.commit(f"drop {name}")


def drop_precomputed(store: Store, folder: str, name: str) -> str:
    """Its files go at once, since no version of the data needs them."""
    table = open_for_change(store, folder)
    with Change(store, table) as change:
        change.layers.pop(name, None)
        fingerprint = change.commit(f"drop {name}")

    def delete(turn: Turn) -> None:
        if turn.newest and name not in turn.newest.all_layers:
            places = f"columns/{name}/", f"{UNFINISHED}/{name}."
            named = table.manifest.precomputed[name]
            files = {*turn.files, named.index.path, *(shard.path for shard in named.shards)}
            turn.remove(sorted(path for path in files if path.startswith(places)))

    in_turn(store, folder, delete)
    return fingerprint

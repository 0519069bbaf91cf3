"""One change to a split: writes its next version, and marks the rows of columns that go stale.

A layer is the base (named "") or a column. A column's index has one row for each row of the base,
so readers join them by position. Each row holds a digest of the members that it was derived from,
and is stale when those members no longer have that digest.
"""

import contextlib
import functools
import graphlib
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from ocl_data.errors import ConfigError, DataError
from ocl_data.shards import manifest
from ocl_data.shards.index import Index, Member, Row, checksum, text_bytes
from ocl_data.shards.manifest import Layer, Manifest, Shard
from ocl_data.shards.read.catalog import Table
from ocl_data.shards.read.precomputed import has_files
from ocl_data.shards.read.selection import select
from ocl_data.shards.read.stored import read_stored
from ocl_data.shards.write import writer
from ocl_data.shards.write.compaction import finish_compaction
from ocl_data.shards.write.encoding import Encoded
from ocl_data.shards.write.kinds import carried_kinds
from ocl_data.shards.write.turn import Turn, in_turn
from ocl_data.storage import RangeReader, urls
from ocl_data.storage.store import Store

Written = tuple[Shard, Sequence[Row]]


def inputs_of(rows: Sequence[Row], fields: Sequence[str] | None) -> list[list[Member]]:
    """Of one sample's row in each layer that a column reads, the members that it is given."""
    names = tuple(member.name for row in rows for member in row.members)
    chosen = select(names, None if fields is None else tuple(fields)).members
    return [[member for member in row.members if member.name in chosen] for row in rows]


def digest(rows: Sequence[Row], fields: Sequence[str] | None) -> int:
    found = sorted((m.name, m.checksum) for members in inputs_of(rows, fields) for m in members)
    return checksum(text_bytes(repr((rows[0].key, found))))


def _columns_in_order(layers: Mapping[str, Layer]) -> dict[str, Layer]:
    """The columns among `layers`, each after those that it reads."""
    reads = {n: list(filter(None, layer.derived["reads"])) for n, layer in layers.items() if n}
    return {name: layers[name] for name in graphlib.TopologicalSorter(reads).static_order()}


def open_for_change(store: Store, folder: str) -> Table:
    """The newest version of a split, after finishing a compaction that was stopped.

    A precomputed column whose files were deleted is left out, so that a change removes it.
    """
    found = manifest.require(store, folder)
    if found.compacting:
        in_turn(store, folder, finish_compaction)
        if (found := manifest.require(store, folder)).compacting:
            raise manifest.conflict(folder)
    try:
        whole = [n for n, layer in found.precomputed.items() if has_files(store, folder, layer)]
        return Table(store, folder, found, precomputed=whole)
    except (OSError, DataError) as error:
        _raise_if_conflict(error, store, folder, found)
        raise


def _raise_if_conflict(error: Exception, store: Store, folder: str, opened: Manifest) -> None:
    """Report `error` as a conflict if a file vanished or changed because of another writer."""
    if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
        return
    newest = manifest.load(store, folder)
    if newest is None or not opened.paths() <= newest.paths() or newest.oldest != opened.oldest:
        conflict = True
    elif isinstance(error, DataError):
        conflict = _without_kinds(newest.base) != _without_kinds(opened.base)
    else:  # If the split lacks nothing, the file was this writer's own, and another deleted it.
        conflict = opened.paths() <= store.sizes(folder).keys()
    if conflict:
        raise manifest.conflict(folder) from error


def _refuse_repeats_within_shards(table: Table) -> None:
    """Rows are matched by key within their shard. Only another program's tars can repeat one."""
    index = table.indexes[""]
    hashes, rows = index.arrays["lookup_hashes"], index.arrays["lookup_rows"]
    shards = table.starts.searchsorted(rows, "right")
    repeats = rows[1:][(hashes[1:] == hashes[:-1]) & (shards[1:] == shards[:-1])]
    if len(repeats):
        raise DataError(
            f"{urls.redact(table.folder)} has the key {index.text('keys', repeats[0])!r} twice in "
            "one shard. Repack it with `ocl-data convert webdataset`, which makes keys distinct."
        )


class Change:
    """The next version of a split, while its files are written. Nothing shows until `commit`.

    Its files have names that no other writer uses, so it needs a turn only to commit.
    """

    def __init__(self, store: Store, table: Table) -> None:
        _refuse_repeats_within_shards(table)
        self.store, self.table, self.folder = store, table, table.folder
        self.layers, self.source = dict(table.layers), table.manifest.source
        self.version = f"v{table.manifest.version + 1}"
        self._tag = f"{self.version}-{uuid.uuid4().hex[:12]}"
        self._ranges = RangeReader(store)
        self._changed: dict[str, set[int]] = {}
        self._resumable: set[str] = set()
        self._turns: list[Turn] = []

    def __enter__(self) -> "Change":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is None or any(turn.may_have_committed for turn in self._turns):
            return
        with contextlib.suppress(OSError):  # The space may be needed for the next try.
            own = {path for path in self.store.sizes(self.folder) if self._tag in path}
            self.store.remove(self.folder, sorted(own - self._resumable))
        if isinstance(error, OSError | DataError):
            _raise_if_conflict(error, self.store, self.folder, self.table.manifest)

    def _subfolder(self, layer: str) -> str:
        return f"columns/{layer}" if layer else "changes"

    def path(self, layer: str, number: int, *, resumable: bool = False) -> str:
        """Where to write a shard. It is deleted if the change fails, unless it is `resumable`."""
        path = f"{self._subfolder(layer)}/shard-{number:06d}.{self._tag}.tar"
        if resumable:
            self._resumable.add(path)
        return path

    def replace(
        self, layer: str, numbers: Collection[int], make: Callable[[int], Written], **described: Any
    ) -> None:
        """Give a layer the shard `make(number)` for each of `numbers`, and keep its other ones."""
        old, shards = self.table.layers.get(layer), list[Shard]()
        changed = self._changed[layer] = set(numbers)
        count = max(len(self.layers[""].shards), max(changed, default=-1) + 1)

        def pieces() -> Iterator[tuple[Index, int, int]]:
            for number in range(count):
                if number in changed:
                    shard, rows = make(number)
                    shards.append(shard)
                    yield Index.from_rows(rows), 0, len(rows)
                else:
                    assert old is not None
                    shards.append(old.shards[number])
                    yield self.table.indexes[layer], *self.table.starts[number : number + 2]  # type: ignore[misc]

        if old is not None:
            kept = {"frame_fields": old.frame_fields, "metadata_fields": old.metadata_fields}
            described = {**kept, "derived": old.derived, **described}
        prefix = f"{self._subfolder(layer)}/{self._tag}-"
        made = writer.write_layer(
            self.store, self.folder, prefix, shards, pieces(), unique_keys=False, **described
        )
        if old is not None and "kinds" not in described:
            made = msgspec.structs.replace(made, kinds=carried_kinds(old, made.fields))
        self.layers[layer] = made

    def rewrite(self, layer: str, number: int, samples: Iterable[Encoded]) -> Written:
        """Write a new version of one shard of an existing layer."""
        path, metadata = self.path(layer, number), self.layers[layer].metadata_fields
        return writer.write_shard(self.store, self.folder, path, samples, metadata)

    def stored(self, layer: str, number: int, rows: Sequence[Row]) -> Iterable[Encoded]:
        """Some rows of a shard as they were before this change, undecoded."""
        return read_stored(self._ranges, self.table.files[layer][number], rows) if rows else ()

    def _realigned(self, name: str, now: Table, number: int) -> Written:
        """A shard of a column, with one row for each row that the base has `now`."""
        column, bases = self.layers[name], now.rows("", number)
        known = number < len(column.shards)
        old = {row.key: row for row in self.table.rows(name, number)} if known else {}
        kept = [old[row.key] for row in bases if row.key in old and old[row.key].members]
        if known and len(kept) == sum(bool(row.members) for row in old.values()):
            shard = column.shards[number]
        else:  # Samples were removed, or the shard is new.
            shard, written = self.rewrite(name, number, self.stored(name, number, kept))
            old |= {row.key: row for row in written}
        rows = [old.get(base.key) or Row(base.key, []) for base in bases]
        inputs = (now.rows(layer, number) for layer in column.derived["reads"])
        for row, *read in zip(rows, *inputs, strict=True):
            outdated = row.inputs != digest(read, column.derived["fields"])
            row.stale = outdated or any(one.stale for one in read)
        return shard, rows

    def _realign_columns(self) -> None:
        """Bring every column that was not itself replaced in line with what it reads."""
        try:
            self.layers = {"": self.layers[""]} | _columns_in_order(self.layers)
        except graphlib.CycleError as error:
            raise ConfigError(
                f"The columns {error.args[1]} would be derived from each other."
            ) from None
        for name, column in list(self.layers.items())[1:]:
            reads = "", *column.derived["reads"]
            numbers = {number for read in reads for number in self._changed.get(read, ())}
            if numbers and name not in self._changed:
                base, columns = self.layers[""], _columns_in_order(self.layers)
                state = msgspec.structs.replace(self.table.manifest, base=base, columns=columns)
                now = Table(self.store, self.folder, state)
                self.replace(name, numbers, functools.partial(self._realigned, name, now))

    def _applied_to(self, newest: Manifest | None) -> dict[str, Layer]:
        """The layers of `newest` with this change, if only unrelated columns changed meanwhile."""
        before = self.table.manifest
        if newest is None or newest.compacting or newest.oldest != before.oldest:
            raise manifest.conflict(self.folder)
        mine, theirs = _differences(before, self.layers), _differences(before, newest.all_layers)
        # Kinds that were declared meanwhile are kept, and only matter in a layer that this writes.
        theirs = {
            name: layer
            for name, layer in theirs.items()
            if name in mine or _without_kinds(layer) != _without_kinds(before.all_layers.get(name))
        }
        if _depends_on(mine, theirs) or _depends_on(theirs, mine):
            raise manifest.conflict(self.folder)
        return {name: layer for name, layer in (newest.all_layers | mine).items() if layer}

    def _commit(self, description: str, turn: Turn) -> Manifest:
        self._turns.append(turn)
        layers = self._applied_to(turn.newest)
        assert turn.newest is not None
        columns = _columns_in_order(layers)
        precomputed = {
            name: columns.pop(name) for name in list(columns) if _is_precomputed(layers[name])
        }
        changed: dict[str, Any] = {"base": layers[""], "columns": columns}
        if self.source != self.table.manifest.source:
            changed["source"] = self.source
        after = manifest.successor(turn.newest, description, precomputed=precomputed, **changed)
        same_data = (after.layers, after.source) == (turn.newest.layers, turn.newest.source)
        if same_data and turn.newest.is_as_written and precomputed != turn.newest.precomputed:
            # It stays as written, and can still be indexed or converted again.
            after = msgspec.structs.replace(turn.newest, precomputed=precomputed)
        new = after.paths() - turn.newest.paths()
        unlisted = (urls.join(self.folder, path) for path in new - turn.files.keys())
        # Another writer may have deleted our files. A listing leaves out linked folders, so ask.
        if new & turn.doomed or not all(map(self.store.exists, unlisted)):
            raise manifest.conflict(self.folder)
        return turn.commit(after)

    def commit(self, description: str) -> str:
        """Publish, and return the fingerprint. A change to other columns meanwhile is kept."""
        self._realign_columns()
        # Look for a conflict before taking the turn, which would stop other writers.
        self._applied_to(manifest.load(self.store, self.folder))
        commit = functools.partial(self._commit, description)
        return in_turn(self.store, self.folder, commit).fingerprint


def _is_precomputed(layer: Layer) -> bool:
    return "precomputed" in layer.derived


def _without_kinds(layer: Layer | None) -> Layer | None:
    return layer and msgspec.structs.replace(layer, kinds={})


def _differences(before: Manifest, layers: Mapping[str, Layer]) -> dict[str, Layer | None]:
    """The layers that are not as `before` has them, with None for those that are gone."""
    old = before.all_layers
    return {
        name: layers.get(name) for name in {**layers, **old} if layers.get(name) != old.get(name)
    }


def _depends_on(one: Mapping[str, Layer | None], other: Mapping[str, Layer | None]) -> bool:
    """Whether `other` changed a layer that `one` changed or read, or took a field name of it."""
    written = [layer for layer in one.values() if layer]
    used = {*one, *(name for layer in written for name in layer.derived.get("reads", ()))}
    fields = {field for layer in written if not _is_precomputed(layer) for field in layer.fields}
    return bool(one) and any(
        name == "" or name in used or (layer and fields & layer.fields.keys())
        for name, layer in other.items()
    )

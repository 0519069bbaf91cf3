"""`precompute`: stores what a config's steps make of each sample before they draw anything."""

import copy
import functools
import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from rich.filesize import decimal as size_text

from ocl_data.columns.change import Change, digest, open_for_change
from ocl_data.columns.model_rows import ModelRowMaker, ModelRows
from ocl_data.columns.precomputed_rows import (
    NOT_THE_SAMPLES_FAULT,
    ModelError,
    RowMaker,
    ShardRows,
    WantedRow,
)
from ocl_data.columns.writing import ColumnRun, drop_precomputed, finished_shards, layers_read
from ocl_data.config.compose import from_config
from ocl_data.convert.executors import Executor
from ocl_data.datasets.splits import SPLITS, SplitOpener
from ocl_data.errors import (
    ConfigError,
    MissingFieldError,
    NotFoundError,
    StorageError,
    printable,
)
from ocl_data.loading.dataflow import Call, replaceable
from ocl_data.loading.pipeline import Pipeline
from ocl_data.loading.precomputed import calls_of
from ocl_data.shards import manifest
from ocl_data.shards.codecs import codec_of
from ocl_data.shards.codecs.npy import Npy
from ocl_data.shards.manifest import UNFINISHED
from ocl_data.shards.read.catalog import Catalog, Table
from ocl_data.shards.read.precomputed import column_bytes, failed_rows, is_too_large, stored_bytes
from ocl_data.shards.read.reader import Reader
from ocl_data.shards.read.stored import read_stored
from ocl_data.storage import Store, urls
from ocl_data.types import Array

_PROBED_ROWS = 24
_MARGIN = 1.05  # Sizes are estimated from a few rows.


def _say(text: str) -> None:
    print(printable(urls.redact(text)), file=sys.stderr, flush=True)


@dataclass
class _Column:
    """One call's results for one split's folder."""

    reader: Reader  # As the loader has it.
    table: Table
    call: Call
    with_model: bool  # A sample cannot be loaded without it, since it or another has a model.
    device: str | None  # Of its model.

    @property
    def store(self) -> Store:
        return self.reader.ranges.store

    @property
    def inputs(self) -> list[str]:
        return sorted({one.value.name for one in self.call.sources() if not one.shape_only})

    @functools.cached_property
    def fields(self) -> list[str]:
        """What makes a row stale: also members, as the field of a bare `0.jpg` may vary."""
        fields = {one.value.name for one in self.call.sources()}
        members = {n for n, codec in self.reader.selection.codecs.items() if codec.field in fields}
        return sorted(fields | members)

    @functools.cached_property
    def maker(self) -> RowMaker:
        if self.call.halves.model:
            return ModelRowMaker(self.reader, self.table, self.call, self.device)
        return RowMaker(self.reader, self.table, self.call)

    def __str__(self) -> str:
        made = f"{self.call.field} of " if self.call.halves.model else ""
        return f"{self.table.folder}, {made}{' and '.join(self.inputs)}"

    def _weights(self) -> Array:
        """For each row, its frames or 1."""
        if self.call.follows is None:
            return np.ones(self.table.starts[-1], np.int64)
        shards = [(self.table, number) for number in range(len(self.table.starts) - 1)]
        shapes = Catalog(shards).shapes(self.call.follows)
        lengths: Array = np.array([*(shape[0] if shape else 0 for shape in shapes.distinct), 0])
        return lengths.take(shapes.of_row)

    @functools.cached_property
    def shard_sizes(self) -> Array:
        """Estimates. If none of the probed rows can be computed, it raises their error."""
        weights, sizes, problem = self._weights(), list[float](), ""
        rows = np.flatnonzero(weights)
        places = np.linspace(0, len(rows) - 1, min(len(rows), _PROBED_ROWS)).astype(int)
        for row in rows[places].tolist():
            try:
                sizes.append(self.maker.probe(row))
            except NOT_THE_SAMPLES_FAULT:
                raise
            except Exception as error:
                problem = str(error)
        if not sizes:
            raise ConfigError(problem or "No sample has it.")
        by_shard: Array = np.diff(np.cumsum([0, *weights])[self.table.starts]) * np.mean(sizes)
        return by_shard

    def objection(self, always: bool) -> str | None:
        """Why a loader would be no faster with this column."""
        if layer := self.table.manifest.precomputed.get(self.call.column):
            size = column_bytes(layer)
        else:
            try:
                size = int(self.shard_sizes.sum())
            except ConfigError as error:
                if self.call.halves.model:
                    raise ConfigError(f"{self}: {error}") from error
                return str(error)
        if self.with_model:
            return None
        codecs = self.reader.selection.codecs.values()
        files = [codec_of(codec.name) for codec in codecs if codec.field in self.inputs]
        is_raw = all(isinstance(file, Npy) and not file.zipped for file in files)
        before = stored_bytes([self.table], self.inputs)
        if is_raw and before <= size <= before + 1024 * self.table.starts[-1]:
            return "It is stored uncompressed, at the size that the steps give it."
        if not always and is_too_large(self.reader, size, self.inputs):
            return (
                f"The column would take {size_text(size)} in place of {size_text(before)}, and be "
                "fetched in every epoch. Give it room in `dataset.cache_dir`, or set "
                "dataset.use_precomputed=true if the network is fast."
            )
        return None

    def newest(self) -> Table:
        table = open_for_change(self.store, self.table.folder)
        if table.manifest.fingerprint != self.table.manifest.fingerprint:
            raise manifest.conflict(table.folder)
        return table

    def _to_renew(self, table: Table) -> Array:
        """A flag for each row. Failed ones are tried again if no loader could do without them."""
        index = table.indexes[self.call.column]
        flags: Array = index.arrays["stale"].astype(bool)
        if self.with_model:
            flags[failed_rows(index)] = True
        return flags

    def require_same_model(self) -> None:
        """A version is only the user's word, so one stored row is computed again."""
        name, table = self.call.column, self.newest()
        if not (self.call.halves.model_may_change and name in table.layers):
            return
        assert isinstance(self.maker, ModelRowMaker)
        for row in np.flatnonzero(~self._to_renew(table)).tolist():
            if members := table.indexes[name].row(row).members:
                file = table.files[name][int(table.starts.searchsorted(row, "right")) - 1]
                try:
                    return self.maker.require_same_model(row, file, members[0])
                except ModelError as error:
                    raise ConfigError(f"{self}: {error}") from error

    def work(self, table: Table) -> tuple[str, list[int]]:
        """The folder of its receipts, and the shards that it has to write."""
        name, starts = self.call.column, table.starts
        numbers, old = list(range(len(starts) - 1)), table.layers.get(name)
        if old:
            stale = self._to_renew(table)
            numbers = [n for n in numbers if stale[starts[n] : starts[n + 1]].any()]
        basis = json.dumps([table.manifest.fingerprint, old and old.index.checksum, self.fields])
        return f"{UNFINISHED}/{name}.v0-{xxhash.xxh3_64_hexdigest(basis.encode())}/", numbers

    def room(self) -> list[int] | None:
        """The sizes of the shards that are left to write. None if it is up to date."""
        work, numbers = self.work(table := self.newest())
        if not numbers:
            return None
        done = finished_shards(self.store, table.folder, self.call.column, work)
        left = (n for n in numbers if ColumnRun.receipt(work, n) not in done)
        if old := table.layers.get(self.call.column):  # Or the mean, for a shard that was added.
            sizes = [shard.size for shard in old.shards]
            return [max(sizes[number], sum(sizes) // len(sizes)) for number in left]
        return [int(self.shard_sizes[number]) for number in left]

    def write(self, executor: Executor) -> None:
        table, name = self.newest(), self.call.column
        (work, numbers), old = self.work(table), table.layers.get(name)
        reads = layers_read(table, name, self.fields, must_exist=False)
        renewed = self._to_renew(table) if old else np.zeros(0, bool)
        maker, make_rows = self.maker, ShardRows
        if self.call.halves.model:  # One model fills a device. It is freed with this copy.
            maker, make_rows = copy.copy(maker), ModelRows
            executor = Executor(0, executor.scheduler)

        def samples(number: int) -> ShardRows:
            inputs = zip(*(table.rows(layer, number) for layer in reads), strict=True)
            stored = enumerate(table.rows(name, number) if old else (), int(table.starts[number]))
            kept = {row.key: row for at, row in stored if not renewed[at]}
            rows = [
                WantedRow(row, read[0].key, digest(read, self.fields), kept.get(read[0].key))
                for row, read in enumerate(inputs, int(table.starts[number]))
            ]
            return make_rows(maker, rows, table.files[name][number] if old else None)

        derived = {"precomputed": self.call.keys(), "fields": self.fields, "reads": reads}
        with Change(self.store, table) as change:
            run = ColumnRun(change, name, work, numbers, metadata=())
            for _ in run.write(samples, executor, urls.redact(str(self))):
                pass
            change.replace(name, numbers, run.written, derived=derived, metadata_fields=[])
            change.commit(f"precompute {name}")
        run.remove_receipts()
        index = (table := self.newest()).indexes[name]
        if len(failed := failed_rows(index)):
            file = table.files[name][int(table.starts.searchsorted(failed[0], "right")) - 1]
            [first] = read_stored(self.maker.ranges, file, [index.row(failed[0])])
            loaded = "as bad samples" if self.with_model else "without the column"
            _say(
                f"{self}: {len(failed)} sample(s) could not be precomputed, and are loaded "
                f"{loaded}. The first is {first.key!r}: "
                f"{bytes(first.blobs[0].data[:]).decode(errors='replace')}"
            )


def _pipelines(data: SplitOpener) -> Iterator[Pipeline]:
    """A split that was not converted is passed over, unless none was."""
    names = [name for split in SPLITS for name in data._sets(split)]
    errors: list[Exception] = []
    for name in names:
        try:
            yield data._open(name, finished=True)
        except (NotFoundError, MissingFieldError) as error:
            errors.append(error)
            if len(errors) == len(names):
                raise errors[0] from None
            _say(f"The {name} split is left out: {error}")


def _why_fixed(store: Store, table: Table) -> str | None:
    """Why no column can be added to a table."""
    if table.folder.startswith(f"{store.cache_dir}/indexes/"):
        return "Its tars have no index beside them. Make one with `ocl-data index`."
    if manifest.require(store, table.folder).fingerprint != table.manifest.fingerprint:
        return f"An earlier version of {table.folder} is pinned, and columns are for the newest."
    return None


def _columns_of(
    pipeline: Pipeline, helps: Callable[[_Column], bool], device: str | None
) -> Iterator[_Column]:
    split = f"The {pipeline.options.name} split"
    for one in pipeline.inputs:
        if (reader := one.source.reader()) is None:
            _say(f"{split} has samples without an index, for which nothing can be stored.")
            continue
        tables = reader.catalog.tables
        if reason := next(filter(None, (_why_fixed(reader.ranges.store, t) for t in tables)), None):
            _say(f"{split} is left out. {reason}")
            continue
        calls = calls_of(pipeline, one, reader)
        with_model = any(call.halves.model for call in calls)
        columns = {
            call: [_Column(reader, table, call, with_model, device) for table in tables]
            for call in calls
        }
        if not replaceable(calls, lambda _: True).stored:
            streamed = "" if pipeline.planned else f" It is streamed: {pipeline.streamed_because}."
            _say(f"{split} does not begin with steps whose results can be stored.{streamed}")
        replaced = replaceable(calls, lambda call, of=columns: all(map(helps, of[call])))  # type: ignore[misc]
        yield from (column for call in replaced.stored for column in columns[call])


def _disk_of(folder: str) -> str:
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return folder


def _require_room(sizes: Sequence[tuple[_Column, list[int]]], executor: Executor) -> None:
    """An object store's room is unknown. Its shards are first written to the temporary folder."""
    needed, folders = Counter[int](), dict[int, str]()

    def device(folder: str) -> int:
        folders.setdefault(number := os.stat(folder).st_dev, folder)
        return number

    at_once = 0
    for column, shards in sizes:
        if urls.is_local(folder := column.table.folder):
            needed[device(_disk_of(f"{folder}/columns/{column.call.column}"))] += sum(shards)
        elif not executor.scheduler:
            at_once = max(at_once, sum(sorted(shards)[-max(executor.workers, 1) :]))
    if at_once:
        needed[device(tempfile.gettempdir())] += at_once
    for number, size in needed.items():
        if size * _MARGIN > (free := shutil.disk_usage(folders[number]).free):
            raise StorageError(
                f"This needs about {size_text(int(size * _MARGIN))} on the disk of "
                f"{folders[number]}, which has {size_text(free)} free. Nothing was written. Make "
                "room, or make the split's folder `columns` a link to a larger disk."
            )


def _distinct(
    data: SplitOpener, helps: Callable[[_Column], bool], device: str | None = None
) -> list[_Column]:
    """Splits may share a folder, and then a column."""
    found = (
        column for pipeline in _pipelines(data) for column in _columns_of(pipeline, helps, device)
    )
    return list({(column.table.folder, column.call.column): column for column in found}.values())


def _by_folder(columns: Sequence[_Column]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for column in columns:
        found.setdefault(urls.redact(column.table.folder), []).append(column.call.column)
    return found


def _drop(data: SplitOpener) -> dict[str, list[str]]:
    columns = _distinct(data, lambda one: one.call.column in one.table.manifest.precomputed)
    for column in columns:
        drop_precomputed(column.store, column.table.folder, column.call.column)
        _say(f"{column}: deleted {column.call.column}")
    return _by_folder(columns)


def precompute(
    *overrides: Any,
    workers: int = 0,
    scheduler: str | None = None,
    device: str | None = None,
    dry_run: bool = False,
    drop: bool = False,
) -> dict[str, list[str]]:
    """Store what a config's steps make of each picture and mask before they draw anything.

    Loaders with the same steps then read these columns, and give the same batches as before. It
    goes on where a stopped run ended, and after an `update` it computes only the stale rows.

    Args:
        overrides: As for `from_config`, or one DataModule.
        workers: Processes. With 0, it runs in this one.
        scheduler: The address of a Dask cluster to run on instead.
        device: Where an `encoder` runs, such as "cuda:1". By default on a GPU, if there is one.
        dry_run: Only say how much room it needs.
        drop: Delete the config's columns instead.

    Returns:
        The names of the columns, by the folders of their splits.
    """
    executor, is_module = (
        Executor(workers, scheduler),
        not all(isinstance(o, str) for o in overrides),
    )
    if is_module and not (len(overrides) == 1 and isinstance(overrides[0], SplitOpener)):
        raise ConfigError('Give overrides, as in precompute("dataset=coco"), or one DataModule.')
    if drop and dry_run:
        raise ConfigError("A dry run only says how much room is needed. Leave it out to drop.")
    data = copy.copy(overrides[0]) if is_module else from_config(*overrides)
    always, data.use_precomputed = bool(data.use_precomputed), False
    if drop:
        return _drop(data)
    objections: dict[tuple[str, str], str | None] = {}

    def helps(column: _Column) -> bool:
        if (key := (column.table.folder, column.call.column)) not in objections:
            objections[key] = column.objection(always)
            if objections[key]:
                _say(f"{column}: not stored. {objections[key]}")
        return not objections[key]

    columns, sizes = _distinct(data, helps, device), []
    for column in columns:
        column.require_same_model()
        if (shards := column.room()) is None:
            _say(f"{column}: {column.call.column} is up to date")
        else:
            _say(f"{column}: {column.call.column} needs about {size_text(sum(shards))}")
            sizes.append((column, shards))
    if len(sizes) > 1:
        _say(f"In all, about {size_text(sum(sum(shards) for _, shards in sizes))}")
    _require_room(sizes, executor)
    if not dry_run:
        for column, _ in sizes:
            column.write(executor)
    return _by_folder(columns)

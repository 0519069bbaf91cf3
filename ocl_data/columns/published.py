"""Adds the columns that a source makes from raw files to its converted splits."""

import functools
from collections.abc import Callable, Iterable, Iterator

from ocl_data.columns.change import open_for_change
from ocl_data.columns.writing import Derivation, derive_column
from ocl_data.convert import registry
from ocl_data.convert.conversion import Conversion
from ocl_data.convert.executors import Executor
from ocl_data.errors import NotFoundError
from ocl_data.shards import manifest
from ocl_data.shards.limits import Limits
from ocl_data.storage import urls
from ocl_data.types import Sample


def _each(make: Callable[[Sample], Sample], samples: Iterable[Sample], _: str) -> Iterator[Sample]:
    return map(make, samples)


def add_columns(conversion: Conversion, executor: Executor, overwrite: bool) -> Iterator[str]:
    """Give a line for each split. A column that is up to date is kept, and so are the base tars."""
    store, source = conversion.raw.store, conversion.source
    for column in source._columns(conversion.raw):
        inputs = f"{source.revision} {column.inputs}"
        record = {"transform": f"convert {source.name}", "identity": None, "inputs": inputs}
        compute = functools.partial(_each, column.make)
        how = Derivation(compute, column.reads, inputs, column.frame_fields, None, record, Limits())
        for folder in map(conversion.folder, conversion.splits):
            if manifest.load(store, folder) is None:
                raise NotFoundError(
                    f"{urls.redact(folder)} has no split to add the column {column.name!r} to. "
                    f"Run `{urls.redact(str(registry.command_for(folder)))}` first, or for "
                    "another program's shards `ocl-data index`."
                )
            table = open_for_change(store, folder)
            old = None if overwrite else table.manifest.columns.get(column.name)
            is_same = old is not None and old.derived.get("inputs") == inputs
            if not is_same or table.indexes[column.name].arrays["stale"].any():
                derive_column(store, folder, column.name, how, executor, False)
            yield f"{folder}: the column {column.name!r}, for {table.manifest.samples} samples"

"""Parquet files, read a row group at a time, and Arrow's columns as arrays and files."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ocl_data.convert.episodes.tree import RawTree, naming
from ocl_data.errors import DataError, import_extra
from ocl_data.shards.limits import Limits
from ocl_data.types import Array


def pyarrow() -> Any:
    return import_extra("pyarrow", "parquet")


class RowGroups:
    """Reads row groups, and keeps the last one, since the next sample is likely in it too."""

    def __init__(self, tree: RawTree) -> None:
        self._tree = tree
        self._footer: tuple[str, Any, Any] | None = None
        self._group: tuple[Any, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RowGroups, (self._tree,)

    def _opened(self, file: Any, footer: Any = None) -> Any:
        pyarrow()
        parquet = import_extra("pyarrow.parquet", "parquet")
        return parquet.ParquetFile(
            file, metadata=footer, pre_buffer=False, page_checksum_verification=True
        )

    def footer(self, path: str) -> tuple[Any, Any]:
        """A file's Parquet metadata, and its Arrow schema."""
        if self._footer is None or self._footer[0] != path:
            with self._tree.open(path) as file, naming(self._tree.where(path)):
                opened = self._opened(file)
                self._footer = path, opened.metadata, opened.schema_arrow
        return self._footer[1:]

    def sizes(self, path: str) -> list[int]:
        """The rows of each row group."""
        footer = self.footer(path)[0]
        return [footer.row_group(number).num_rows for number in range(footer.num_row_groups)]

    def read(self, path: str, number: int, columns: Sequence[str]) -> Any:
        """A table of these columns. A column past `member_bytes` is refused before it is read."""
        if self._group is None or self._group[0] != (path, number, tuple(columns)):
            self._group, footer = None, self.footer(path)[0]
            with self._tree.open(path) as file, naming(self._tree.where(path)):
                group, starts = footer.row_group(number), tuple(f"{name}." for name in columns)
                for column in map(group.column, range(group.num_columns)):
                    if f"{column.path_in_schema}.".startswith(starts):
                        size = max(column.total_uncompressed_size, 4 * column.num_values)
                        Limits().check("member_bytes", size)
                table = self._opened(file, footer).read_row_group(number, columns, False)
                if len(table) != group.num_rows:
                    raise DataError(f"a row group has {len(table)} of its {group.num_rows} rows.")
                table.validate(full=True)
            self._group = (path, number, tuple(columns)), table.select(list(columns))
        return self._group[1]

    def tables(self, path: str, columns: Sequence[str]) -> Iterator[Any]:
        """Every row group of a file that must have these columns."""
        names = self.footer(path)[1].names
        if absent := [name for name in columns if name not in names]:
            raise DataError(f"{self._tree.where(path)} has no column {absent[0]!r}. Restore it.")
        return (self.read(path, number, columns) for number in range(len(self.sizes(path))))


def plain(column: Any) -> Any:
    """One array of a plain type: without chunks, a dictionary or an extension around it."""
    if hasattr(column, "chunks"):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    column = getattr(column, "storage", column)
    return column.dictionary_decode() if hasattr(column, "dictionary_decode") else column


def is_list(kind: Any) -> bool:
    types = pyarrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_number(kind: Any) -> bool:
    types = pyarrow().types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "string_view")


def is_binary(kind: Any) -> bool:
    return str(kind).startswith(("binary", "large_binary", "fixed_size_binary"))


def is_file(kind: Any) -> bool:
    """Whether it is Hugging Face's struct for a picture, a video or a sound."""
    return pyarrow().types.is_struct(kind) and {entry.name for entry in kind} == {"bytes", "path"}


def list_size(column: Any, declared: int = 0) -> int | None:
    """The size that all of a column's lists have. None if they differ, or one is null."""
    if column.null_count:
        return None
    if hasattr(column.type, "list_size"):
        return int(column.type.list_size)
    sizes = np.diff(column.offsets.to_numpy()) if len(column) else np.array([declared])
    return int(sizes[0]) if (sizes == sizes[0]).all() else None


def numbers(column: Any, shape: Sequence[int]) -> Array:
    values: Array = column.to_numpy(zero_copy_only=False)
    return values.reshape(shape)


def file_bytes(tree: RawTree, cell: Any) -> bytes:
    """A cell's own bytes or, without them, the file at its path."""
    if isinstance(cell, bytes):
        return cell
    if cell and cell["bytes"] is not None:
        return bytes(cell["bytes"])
    if not cell or not cell["path"]:
        raise DataError("a cell has neither bytes nor a path. Restore it, or --ignore the field.")
    return tree.read(cell["path"].removeprefix("./"))

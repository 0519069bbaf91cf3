"""The cells of a Parquet row as fields, by Arrow's types and Hugging Face's descriptions."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ocl_data.convert.episodes import arrow
from ocl_data.convert.episodes.values import ArrayRows, FieldValue, Single
from ocl_data.convert.formats.text import read_json
from ocl_data.errors import DataError

_LISTS = ("List", "LargeList", "Sequence")


class Cell(NamedTuple):
    """The innermost values under one name. `shape` is that of the lists around them."""

    name: str
    values: Any
    shape: tuple[int, ...]
    feature: Mapping[str, Any]  # Its description, which may be empty.

    @property
    def type(self) -> str:
        return str(self.feature.get("_type", ""))

    @property
    def holds_files(self) -> bool:
        return arrow.is_file(self.values.type) or arrow.is_binary(self.values.type)

    @property
    def is_label(self) -> bool:
        return self.type == "ClassLabel" and arrow.pyarrow().types.is_integer(self.values.type)


def descriptions(schema: Any, where: str) -> Mapping[str, Any]:
    """Of each column, from the file's own metadata."""
    text = (schema.metadata or {}).get(b"huggingface", b"{}").decode(errors="replace")
    found: dict[str, Any] = read_json(text, f"The metadata of {where}", dict[str, Any])
    return _mapping(_mapping(found.get("info")).get("features"))


def _mapping(feature: Any) -> Mapping[str, Any]:
    if isinstance(feature, list) and len(feature) == 1:  # An older way to write a list.
        return {"_type": "List", "feature": feature[0]}
    return feature if isinstance(feature, dict) else {}


def _of_entry(feature: Mapping[str, Any], name: str) -> Any:
    """The older Sequence of a struct is stored as a struct of lists."""
    if feature.get("_type") in _LISTS:
        return {**feature, "feature": _mapping(feature.get("feature")).get(name)}
    return feature.get(name)


def _of_items(feature: Mapping[str, Any]) -> tuple[Any, int]:
    """The description of a list's items, and their number if it is fixed."""
    if isinstance(shape := feature.get("shape"), list) and shape:  # Array2D and so on.
        return {"shape": shape[1:]}, shape[0] if isinstance(shape[0], int) else 0
    length = feature.get("length")
    return feature.get("feature"), max(length, 0) if isinstance(length, int) else 0


def cells(name: str, values: Any, described: Any, shape: tuple[int, ...] = ()) -> Iterator[Cell]:
    """Those of one row of a column. For no rows, the cells that the column can have."""
    values, feature = arrow.plain(values), _mapping(described)
    if not shape and values.null_count:
        return
    if arrow.pyarrow().types.is_struct(values.type) and not arrow.is_file(values.type):
        for entry, inner in zip(values.type, values.flatten(), strict=True):
            yield from cells(f"{name}.{entry.name}", inner, _of_entry(feature, entry.name), shape)
        return
    if arrow.is_list(values.type):
        items, length = _of_items(feature)
        if (size := arrow.list_size(values, length)) is not None:
            yield from cells(name, values.flatten(), items, (*shape, size))
            return
    yield Cell(name, values, shape, feature)


def _nested(items: Sequence[Any], shape: Sequence[int]) -> Any:
    if not shape:
        return items[0]
    step = len(items) // max(shape[0], 1)
    return [_nested(items[n * step : (n + 1) * step], shape[1:]) for n in range(shape[0])]


def _as_text(value: Any) -> str:
    """For dates, times and decimals, which JSON lacks."""
    if isinstance(value, bytes):
        raise DataError("it has bytes in a map or in lists of varying size. --ignore it.")
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


def plain_value(cell: Cell) -> FieldValue:
    """Numbers of a regular shape are an array, a string is text, and all else is JSON."""
    values, shape = cell.values, cell.shape
    if arrow.is_number(values.type) and not values.null_count:
        array = arrow.numbers(values, shape)
        if not shape and (cell.is_label or array.dtype == np.int64):
            return Single("cls", array)
        return ArrayRows(array, whole=True)
    if arrow.is_text(values.type) and not shape:
        return Single("txt", values[0].as_py())
    return Single("json", json.dumps(_nested(values.to_pylist(), shape), default=_as_text).encode())

"""Tells from the index alone which samples store the same in some fields."""

import numpy as np

from ocl_data.plan.seeds import derive_seed, scramble
from ocl_data.shards.codecs.shape import Shape
from ocl_data.shards.index import Index
from ocl_data.shards.read.catalog import Catalog
from ocl_data.shards.read.selection import Selection
from ocl_data.types import Array


def value_marks(catalog: Catalog, selection: Selection, rows: Array) -> Array:
    """64 bits for each row, made of its members' checksums. Rows with one mark decode alike.

    A row that is stale, or has to be read from its shard and so may be damaged, has its own mark.
    """
    marks, own = np.zeros(len(rows), np.uint64), np.zeros(len(rows), bool)
    tables, _, places = catalog.places(rows)
    for number, table in enumerate(catalog.tables):
        if not len(chosen := np.flatnonzero(tables == number)):
            continue
        for layer, index in table.indexes.items():
            if selection.members.isdisjoint(index.names):
                continue
            found, unsure = _in_index(index, selection, places[chosen])
            marks[chosen] += scramble(found, derive_seed(number, layer))
            own[chosen] |= unsure | index.arrays["stale"][places[chosen]]
            index.release()
    marks[own] = scramble(rows[own], derive_seed("row"))
    return marks


def _in_index(index: Index, selection: Selection, rows: Array) -> tuple[Array, Array]:
    """The rows' marks in one index, and which rows it does not hold the values of."""
    marks, unsure = np.zeros(len(rows), np.uint64), np.zeros(len(rows), bool)
    starts, stops = index.bounds("members", rows)
    counts, members = stops - starts, index.arrays["members"]
    positions = np.repeat(stops - np.cumsum(counts), counts) + np.arange(counts.sum())
    owners, names = np.repeat(np.arange(len(rows)), counts), members["name"][positions]
    for number, name in enumerate(index.names):
        for codec in (codecs[name] for codecs in selection.readings if name in codecs):
            at, of = positions[names == number], owners[names == number]
            if isinstance(codec, Shape):
                content = members["layout"][at]
                held = np.not_equal(*index.bounds("layouts", content))
            else:
                content = members["checksum"][at]
                held = np.not_equal(*index.bounds("inline", at))
                held &= np.equal(*index.bounds("frames", at))
            np.add.at(marks, of, scramble(content, derive_seed(number, codec.field)))
            unsure[of[~held]] = True
    return marks, unsure

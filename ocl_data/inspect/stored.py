"""Stored samples, made ready for `ocl-data preview`. Of a long video, only an excerpt is read."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ocl_data.inspect.cards import Card, Hints, card, frames_shown
from ocl_data.inspect.kinds import LABELLED, Shape, kind_of
from ocl_data.inspect.names import class_names
from ocl_data.shards.limits import Limits
from ocl_data.shards.read import locations
from ocl_data.shards.read.catalog import Catalog, Shapes
from ocl_data.shards.read.reader import Reader
from ocl_data.shards.view import checked_reader
from ocl_data.storage import RangeReader, Store

_BYTES = np.dtype(np.uint8)


def _first_labelled(reader: Reader, row: int) -> int:
    flags = Reader(reader.catalog, [LABELLED], reader.ranges, reader.limits, metadata=True)
    found = np.ravel(flags.fetch(np.array([row])).sample(0).get(LABELLED, ()))
    return int(found.argmax()) if found.dtype == bool and found.size else 0


def _card(reader: Reader, known: Mapping[str, Shapes], row: int) -> Card:
    shapes: dict[str, Shape] = {
        name: found.distinct[found.of_row[row]]
        for name, found in known.items()
        if found.of_row[row] >= 0
    }
    pictures = [n for n, s in shapes.items() if kind_of(n, _BYTES, s, lambda: None) == "image"]
    videos = [name for name in pictures if known[name].framed and len(shapes[name]) == 4]
    frames, cut, length = range(0), list[str](), 0
    if videos:
        length, *frame = shapes[min(videos, key=lambda name: name not in ("video", "image"))]
        if (count := frames_shown(math.prod(frame))) < length:
            start = min(_first_labelled(reader, row), length - count)
            frames = range(start, start + count)
            stills = {name for name in pictures if len(shapes[name]) < 4 and not known[name].framed}
            cut = [n for n, shape in shapes.items() if shape[:1] == (length,) and n not in stills]
    sample = reader.fetch(np.array([row]), [frames], cut).sample(0)
    [(table, _, _)] = reader.catalog.addresses(np.array([row]))
    labels = reader.catalog.tables[table].manifest.source.get("labels", {})
    made = card(sample, Hints(names=class_names(labels)))
    excerpt = {"shown": f"frames {frames[0]:,} to {frames[-1]:,} of {length:,}"} if cut else {}
    return made._replace(notes=excerpt | made.notes)


def stored_cards(location: Sequence[str], count: int, fields: Sequence[str] | None) -> list[Card]:
    store, limits = Store(), Limits()
    opened = locations.resolve(location, store, limits)
    if not isinstance(opened, Catalog):
        from ocl_data.transforms import Pipe

        return list(map(card, itertools.islice(Pipe.from_shards(location, fields), count)))
    reader = checked_reader(opened, fields, RangeReader(store), limits)
    known = {name: opened.shapes(name) for name in sorted(reader.selection.fields)}
    return [_card(reader, known, row) for row in range(min(count, len(opened)))]

"""Stored samples, made ready for `ocl-data preview`. Of a long video, only a part is read."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ocl_data.inspect.cards import Card, Hints, card, frames_shown
from ocl_data.inspect.kinds import PICTURE_FIELDS
from ocl_data.inspect.layouts import LABELLED, class_names
from ocl_data.inspect.split import IndexedSplit, StreamedSplit
from ocl_data.shards.limits import Limits
from ocl_data.shards.read import locations
from ocl_data.shards.read.catalog import Catalog
from ocl_data.shards.read.reader import Reader
from ocl_data.shards.view import checked_reader
from ocl_data.storage import Store
from ocl_data.types import Kind

_UNDRAWN = ("array", "text", "label")


def _first_labelled(split: IndexedSplit, row: int) -> int:
    if LABELLED not in split.fields:
        return 0
    sample = split.reader([LABELLED], metadata=True).fetch(np.array([row])).sample(0)
    found = np.ravel(sample.get(LABELLED, ()))
    return int(found.argmax()) if found.dtype == bool and found.size else 0


def _card(
    split: IndexedSplit, reader: Reader, kinds: dict[str, Kind], row: int, asked: Sequence[str]
) -> Card:
    known = ((n, split.shapes[n]) for n in sorted(reader.selection.fields) if n in split.fields)
    shapes = {name: one.distinct[one.of_row[row]] for name, one in known if one.of_row[row] >= 0}
    pictures = {name for name in shapes if kinds.get(name) == Kind("image")}
    per_frame = {name for name in shapes if split.fields[name].per_frame}
    [(table, _, _)] = split.catalog.addresses(np.array([row]))
    labels = split.catalog.tables[table].manifest.source.get("labels", {})
    hints = Hints(kinds, per_frame, class_names(labels), asked=asked)
    frames, cut, length = range(0), list[str](), 0
    if videos := sorted(pictures & per_frame):
        length, *frame = shapes[min(videos, key=lambda name: name not in PICTURE_FIELDS)]
        stills = {name for name in pictures - per_frame if len(shapes[name]) < 4}
        beside = [n for n, shape in shapes.items() if shape[:1] == (length,) and n not in stills]
        if any(hints.is_plotted(name, len(shape)) for name, shape in shapes.items()):
            # An episode plays from end to end, beside plots of all its steps.
            drawn = (n for n in {*per_frame, *beside} if kinds.get(n, Kind()).name not in _UNDRAWN)
            cut = [*drawn, *({LABELLED} & {*beside})]
            length = min(shapes[name][0] for name in cut)
            count = frames_shown(sum(math.prod(shapes[name][1:]) for name in cut))
            hints.steps = frames = range(0, length, max(-(-length // count), 1))
        elif (count := frames_shown(math.prod(frame))) < length:
            start = min(_first_labelled(split, row), length - count)
            frames, cut = range(start, start + count), beside
    sample = reader.fetch(np.array([row]), [frames], cut).sample(0)
    made = card(sample, hints)
    if not 0 < len(frames) < length:
        return made
    apart = f", {frames.step:,} apart" if frames.step > 1 else ""
    shown = f"frames {frames[0]:,} to {frames[-1]:,} of {length:,}{apart}"
    return made._replace(notes={"shown": shown} | made.notes)


def stored_cards(
    location: Sequence[str], count: int, fields: Sequence[str] | None, given: Mapping[str, Kind]
) -> tuple[list[Card], list[str]]:
    """The cards, and the arrays that are not drawn because the split declares no kinds."""
    store, limits = Store(), Limits()
    opened = locations.resolve(location, store, limits)
    split: IndexedSplit | StreamedSplit
    if isinstance(opened, Catalog):
        split = IndexedSplit(opened, store, limits)
        kinds = split.kinds(given, fields or split.fields)
        reader = checked_reader(opened.with_kinds(kinds), fields, split.ranges, limits)
        rows = range(min(count, len(opened)))
        cards = [_card(split, reader, kinds, row, fields or ()) for row in rows]
    else:
        from ocl_data.transforms import Pipe

        split = StreamedSplit(opened.urls, store, limits, count)
        kinds = split.kinds(given, split.fields)
        samples = itertools.islice(Pipe.from_shards(location, fields), count)
        cards = [card(sample, Hints(kinds)) for sample in samples]
    noted = {name for one in cards for name in one.notes if name not in kinds}
    arrays = [name for name, one in split.fields.items() if name in noted and one.axes > 1]
    return cards, [] if split.declared else arrays

"""Lets a pipeline read precomputed results in place of making them. Its plan stays as it is."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ocl_data.errors import DataError, NotFoundError
from ocl_data.loading.chain import Chain, Step
from ocl_data.loading.dataflow import (
    Call,
    Operand,
    Replaced,
    Value,
    find_calls,
    replaceable,
    with_functions,
)
from ocl_data.loading.pending import PendingArray
from ocl_data.loading.pipeline import Input, Pipeline
from ocl_data.shards.codecs import Codec
from ocl_data.shards.read.precomputed import (
    RESULTS,
    OpenColumn,
    PrecomputedReader,
    Unread,
    column_bytes,
    is_too_large,
    member_field,
    open_column,
    require_same_tars,
    result_name,
)
from ocl_data.shards.read.reader import Reader
from ocl_data.shards.read.stored_array import StoredArray
from ocl_data.steps.base import OneToOne, Transform
from ocl_data.steps.effect import Effect, effects_of
from ocl_data.types import Sample

log = logging.getLogger(__name__)


class ValueReplay:
    """In place of a function of one value. Without a `result`, a later function has it."""

    def __init__(self, function: Any, call: Call, result: str | None) -> None:
        self.rest, self.result, self._draw = call.halves.rest, result, call.halves.draw
        self._effects = effects_of(function)

    def effect(self) -> list[Effect]:
        return self._effects

    def __call__(self, value: Unread) -> Any:
        if self.result is None:
            return value
        stored = value.chosen(value.results[self.result])
        if type(stored) is StoredArray:
            if self._draw and (drawn := self._draw(stored.shape, stored.dtype)):
                return PendingArray(stored, drawn)
            stored = stored.read()
        return stored if self.rest is None else self.rest(stored)


class SampleReplay:
    """In place of a function of samples. Without `results`, later functions have them."""

    def __init__(
        self, function: Any, call: Call, results: Sequence[str] | None, is_last: bool
    ) -> None:
        halves = call.halves
        self.rest, self.results, self._makes = halves.rest, results, halves.makes
        self._drops = {*halves.drops, RESULTS} if is_last else set(halves.drops)
        self._video, self._effects = call.video, effects_of(function)

    def effect(self) -> list[Effect]:
        return self._effects

    def __call__(self, sample: Sample) -> Sample:
        found, video = sample[RESULTS], sample.get(self._video or "")
        if not isinstance(video, Unread):
            video = Unread(getattr(video, "shape", ()), found)
        made = {name: value for name, value in sample.items() if name not in self._drops}
        if self.results is None:
            return made | dict.fromkeys(self._makes, video)
        for name, result in zip(self._makes, self.results, strict=True):
            if result in found:
                made[name] = video.chosen(found[result])
            else:
                made.pop(name, None)
        return made if self.rest is None else self.rest(made)


class _StepReplay(OneToOne):
    """In place of a step that has halves of its own."""

    def __init__(self, step: Transform, replay: SampleReplay) -> None:
        self.fields, self._replay = step.fields, replay

    def effect(self) -> list[Effect]:
        return self._replay.effect()

    def apply(self, sample: Sample) -> Sample:
        return self._replay(sample)


def _later_steps(pipeline: Pipeline) -> Chain:
    """The one-to-one steps that all inputs share, and that run as soon as an item is read."""
    return (*pipeline.item_steps, *(pipeline.steps_in_batch if pipeline.planned else ()))


def calls_of(pipeline: Pipeline, one: Input, reader: Reader) -> list[Call]:
    """The functions of an input's chain that `precompute` could run."""
    selection, choice = reader.selection, one.chain.choice
    layers = [layer for _, layer in one.source.layers()]
    cut = choice.stored_fields if choice else []
    per_frame = {*cut, *(field for layer in layers for field in layer.frame_fields)}
    holders = {codec.field for codec in selection.codecs.values() if codec.has_entries}
    stored = {}
    for field in selection.fields & {c.field for c in selection.codecs.values()} - holders:
        codecs = [codec for codec in selection.codecs.values() if codec.field == field]
        as_ids = any(codec.name in selection.naming.ids for codec in codecs)
        as_bytes = all(type(codec) is Codec for codec in codecs)
        decoding = "ids" if as_ids else "bytes" if as_bytes else ""
        stored[field] = Operand(Value(field, field in per_frame, None, decoding), field in cut)
    steps = (*one.chain.per_item, *_later_steps(pipeline))
    return find_calls(
        steps, choice.step if choice else None, stored, selection.fields - stored.keys()
    )


def _open(reader: Reader, split: str, always: bool, call: Call) -> OpenColumn | None:
    layers = [table.manifest.precomputed.get(call.column) for table in reader.catalog.tables]
    if not all(layers):
        return None
    unused = f"The {split} split does not use the column {call.column}"
    size = sum(column_bytes(layer) for layer in layers if layer)
    inputs = {one.value.name for one in call.sources() if not one.shape_only}
    if not always and is_too_large(reader, size, inputs):
        log.info(
            "%s, which is remote and larger than what it replaces. To use it, give it room in "
            "`cache_dir`, or set use_precomputed=true.",
            unused,
        )
        return None
    try:
        column = open_column(reader, call.column, call.follows)
    except (DataError, NotFoundError) as error:
        log.warning("%s. %s `ocl-data precompute` makes it anew.", unused, error)
        return None
    try:
        require_same_tars(reader, call.column)
    except DataError as error:
        log.warning("%s. %s If you replaced it, run `ocl-data index` again.", unused, error)
        return None
    if stale := sum(int(index.arrays["stale"].sum()) for index in column.indexes):
        log.warning(
            "%s, since %d of its rows are stale. `ocl-data precompute` renews them.", unused, stale
        )
        return None
    return column


def _replays(steps: Sequence[Step], replaced: Replaced) -> list[Step]:
    """Each step keeps its name and its other functions, so its generators get the same seeds."""
    calls = {call.place: call for call in replaced.calls}
    last = max((call.place for call in replaced.calls if call.field is None), default=None)

    def change(step: int, numbers: Any, function: Any, field: str | None) -> Any:
        if (call := calls.get((step, next(numbers)))) is None:
            return function
        results = None
        if call in replaced.stored:
            place = replaced.stored.index(call)
            results = [result_name(place, member_field(n)) for n in range(len(call.outputs))]
        if field is not None:
            return ValueReplay(function, call, results[0] if results else None)
        replay = SampleReplay(function, call, results, call.place == last)
        return _StepReplay(function, replay) if function is steps[step].transform else replay

    changed = list(steps)
    for number in {step for step, _ in calls}:
        name, transform = steps[number]
        changing = functools.partial(change, number, itertools.count())
        changed[number] = Step(name, with_functions(transform, changing))
    return changed


def _reading(
    one: Input, reader: Reader, later: Chain, replaced: Replaced, columns: Mapping[Call, Any]
) -> Input:
    assert one.source.indexed
    has_sample_calls = any(call.field is None for call in replaced.calls)
    read = [
        columns[call]._replace(late=call.is_last and call.halves.draw is not None)
        for call in replaced.stored
    ]
    faster = PrecomputedReader(reader, replaced.unread, read, has_sample_calls)
    steps, chain = _replays((*one.chain.per_item, *later), replaced), one.chain
    own = len(chain.per_item)
    if choice := chain.choice:
        chain = replace(chain, choice=replace(choice, before=tuple(steps[: len(choice.before)])))
    chain = replace(chain, steps=tuple(steps[own - len(chain.steps) : own]))
    lacks = faster.lacks if faster.has_failed_rows else None
    return Input(one.source.with_reader(faster), chain, tuple(steps[own:]), one, lacks)


def _faster(pipeline: Pipeline, always: bool, one: Input) -> Input:
    reader, split = one.source.reader(), pipeline.options.name
    if reader is None or not any(table.manifest.precomputed for table in reader.catalog.tables):
        return one
    opened = functools.cache(functools.partial(_open, reader, split, always))
    replaced = replaceable(calls_of(pipeline, one, reader), lambda call: bool(opened(call)))
    if not replaced.stored:
        log.info("The %s split uses none of its precomputed columns with these steps.", split)
        return one
    log.info(
        "The %s split reads %s in place of %s.",
        split,
        " and ".join(f"the column {call.column}" for call in replaced.stored),
        ", ".join(replaced.unread) or "computing it",
    )
    columns = {call: opened(call) for call in replaced.stored}
    return _reading(one, reader, _later_steps(pipeline), replaced, columns)


def use_precomputed(pipeline: Pipeline, always: bool = False) -> Pipeline:
    """The same batches, from the columns that match. With `always`, also from large remote ones."""
    inputs = tuple(_faster(pipeline, always, one) for one in pipeline.inputs)
    return replace(pipeline, inputs=inputs)


def reading_late(one: Input) -> Input:
    """The same input for a `Collator`, which reads each `PendingArray` that its samples hold."""
    if not isinstance(reader := one.source.reader(), PrecomputedReader):
        return one
    assert one.source.indexed
    return replace(one, source=one.source.with_reader(reader.reading_late()))


def without_precomputed(pipeline: Pipeline) -> Pipeline:
    return replace(pipeline, inputs=tuple(one.usual or one for one in pipeline.inputs))

"""Follows stored fields through a chain, to find the functions whose results can be stored."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ocl_data.loading.chain import Step
from ocl_data.steps.base import Transform
from ocl_data.steps.effect import Effect, effects_of, has_method, still_holds, values_used
from ocl_data.steps.halves import ChangeFunction, Halves, halves_of
from ocl_data.types import Sample, names

VALUE = "value"  # What a function of one value takes, and what it makes.


@dataclass(eq=False)
class Value:
    """A stored field, or one result of a `Call`."""

    name: str
    per_frame: bool
    call: "Call | None" = None
    decoding: str = ""  # Of a stored field: what decides its value, beside its bytes.
    is_used: bool = False  # By the model, or by a function that has no `Call`.


class Operand(NamedTuple):
    """A value as a sample holds it at one place in the chain."""

    value: Value
    is_cut: bool = False  # Only some frames are there.
    is_frame: bool = False  # It is one frame, without that axis.
    shape_only: bool = False


@dataclass(eq=False)
class Call:
    """One use of a function that has halves, on stored fields or on the results of earlier calls.

    Attributes:
        place: The number of its step, and its own number among that step's functions.
        field: The field that it is applied to, or None for a function of samples.
        video: The name of the input whose frames it treats one by one, if it does.
        is_last: No later function uses, renames or copies its one result.
    """

    place: tuple[int, int]
    field: str | None
    halves: Halves
    inputs: dict[str, Operand]
    video: str | None
    outputs: list[Value]
    is_last: bool = False

    @cached_property
    def column(self) -> str:
        """The name of the column that holds its results."""
        inputs = {
            name: [value.name, value.call.column if value.call else value.decoding]
            for name, (value, *_) in self.inputs.items()
        }
        outputs = [value.name for value in self.outputs]
        text = json.dumps([self.halves.key, inputs, outputs, self.video], sort_keys=True)
        return f"precomputed-{xxhash.xxh3_64_hexdigest(text.encode())}"

    @property
    def follows(self) -> str | None:
        """The stored field for each of whose frames its results have an entry."""
        if self.video is None:
            return None
        value = self.inputs[self.video].value
        return value.call.follows if value.call else value.name

    def sources(self) -> list[Operand]:
        """The stored fields that its results depend on."""
        return [
            source
            for one in self.inputs.values()
            for source in (one.value.call.sources() if one.value.call else [one])
        ]

    def keys(self) -> list[str]:
        """Those of the functions that make its results, in their order."""
        calls = dict.fromkeys(one.value.call for one in self.inputs.values() if one.value.call)
        return [*(key for call in calls for key in call.keys()), self.halves.key]  # noqa: SIM118

    def run(self, stored: Sample) -> Sample:
        """Its results, from the stored fields of a sample or of some of its frames."""
        calls = {one.value.call for one in self.inputs.values()}
        found = {call: call.run(stored) if call else stored for call in calls}
        given = {
            name: found[value.call][value.name]
            for name, (value, *_) in self.inputs.items()
            if value.name in found[value.call]
        }
        key = stored["__key__"]
        if self.video not in given or not self.inputs[self.video].is_frame:
            return self._first(key, given)
        frames = [
            self._first(key, {n: v[at] if self.inputs[n].is_frame else v for n, v in given.items()})
            for at in range(len(given[self.video]))
        ]
        made = dict.fromkeys(name for frame in frames for name in frame)
        return {name: np.stack([frame[name] for frame in frames]) for name in made}

    def _first(self, key: str, given: Sample) -> Sample:
        if self.field is not None:
            return {VALUE: self.halves.first(given[VALUE])}
        made = self.halves.first({"__key__": key, **given})
        return {name: made[name] for name in self.halves.makes if name in made}


def with_functions(step: Transform, change: ChangeFunction) -> Any:
    """The step with each of its functions changed. One that shows none is itself a function."""
    if has_method(step, "with_functions", 1) and still_holds(step, "with_functions"):
        return step.with_functions(change)  # type: ignore[attr-defined]
    return change(step, None)


class _Flow:
    """What each of a sample's fields holds, from one function to the next."""

    def __init__(self, stored: Mapping[str, Operand], others: Collection[str]) -> None:
        self.held = dict(stored)
        self.others = set(others)  # Fields of whose values nothing is known.
        self.is_complete = True  # A sample lacks no field that it had, and has no further one.
        self.calls: list[Call] = []

    def use(self, fields: Iterable[str]) -> None:
        """A function that is run takes these values, and may change them."""
        for name in list(fields):
            if found := self.held.pop(name, None):
                found.value.is_used = True
            self.others.add(name)

    def touch(self, fields: Collection[str] | None) -> None:
        """A function follows that takes these fields. None stands for any."""
        for call in self.calls:
            call.is_last &= fields is not None and call.field not in fields

    def _move(self, old: Operand | None, was_other: bool, new: str) -> None:
        self.held.pop(new, None)
        self.others.discard(new)
        if old:
            self.held[new] = old
        elif was_other:
            self.others.add(new)

    def _rename(self, effect: Effect) -> None:
        moved = [(self.held.pop(old, None), old in self.others) for old in effect.renames]
        self.others -= set(effect.renames)
        for before, new in zip(moved, effect.renames.values(), strict=True):
            self._move(*before, new)
        for old, new in effect.copies.items():
            self._move(self.held.get(old), old in self.others, new)

    def cut(self, effect: Effect) -> None:
        per_frame = effect.per_frame if isinstance(effect.per_frame, Mapping) else {}
        for name in set(effect.reads) & self.held.keys():
            is_frame = not per_frame.get(name, True)
            self.held[name] = self.held[name]._replace(is_cut=True, is_frame=is_frame)
        self.use(set(effect.writes or ()) - set(effect.reads))

    def pass_by(self, effect: Effect) -> None:
        """A function of samples that is run as it is."""
        if (effect.renames or effect.copies) and () in (effect.writes, effect.uses):
            self._rename(effect)
            return
        # It may take any field's shape, which is known only of stored ones.
        self.use(name for name, one in self.held.items() if one.value.call)
        if effect.uses is not None:
            self.use((*effect.uses, *(effect.writes or ())))
        else:
            self.use(self.held if effect.writes is None else (*effect.reads, *effect.writes))
        self.is_complete &= effect.writes is not None
        self._rename(effect)

    def _inputs(self, halves: Halves, name: str | None) -> dict[str, Operand] | None:
        if name is not None:
            return {VALUE: self.held[name]} if name in self.held else None
        used = (*halves.uses, *halves.makes, *halves.drops)
        if not self.is_complete or not self.others.isdisjoint((*used, *halves.shapes)):
            return None
        inputs = {name: self.held[name] for name in (*used, *halves.shapes) if name in self.held}
        for shaped in inputs.keys() - used:
            inputs[shaped] = inputs[shaped]._replace(shape_only=not inputs[shaped].value.call)
        return None if all(one.shape_only for one in inputs.values()) else inputs

    def _call(self, place: tuple[int, int], halves: Halves, name: str | None) -> Call | None:
        if (inputs := self._inputs(halves, name)) is None:
            return None
        values = {name: one.value for name, one in inputs.items() if not one.shape_only}
        videos = [name for name, value in values.items() if value.per_frame]
        # Any other input is read whole for each group of frames, so it must be a stored one.
        others = (one for name, one in inputs.items() if name not in videos)
        are_plain = all(not o.value.call and (o.value.per_frame or not o.is_cut) for o in others)
        video = videos[0] if halves.framewise and len(videos) == 1 and are_plain else None
        if video is None and any(one.is_cut for one in inputs.values()):
            return None
        return Call(place, name, halves, inputs, video, [])

    def apply(self, place: tuple[int, int], halves: Halves, name: str | None) -> None:
        """A function that has halves."""
        made = {n: n for n in halves.makes} if name is None else {name: VALUE}
        if (call := self._call(place, halves, name)) is None:
            of_calls = [n for n in halves.shapes if n in self.held and self.held[n].value.call]
            self.use((*made, *halves.uses, *halves.drops, *of_calls))
            return
        call.is_last = name is not None
        self.calls.append(call)
        for dropped in (*halves.drops, *made):
            self.held.pop(dropped, None)
        for new, own in made.items():
            call.outputs.append(value := Value(own, call.video is not None, call))
            like = call.inputs[call.video] if call.video else Operand(value)
            self.held[new] = like._replace(value=value)
        if halves.rest is not None:
            self.use(made)


def _fields_taken(function: Any, step: Step) -> set[str] | None:
    if (taken := values_used(function, names(step.transform.fields))) is None:
        return None
    moves = (moved.items() for one in effects_of(function) for moved in (one.renames, one.copies))
    return taken.union(*(pair for pairs in moves for pair in pairs))


def find_calls(
    steps: Sequence[Step],
    cutting: Step | None,
    stored: Mapping[str, Operand],
    others: Collection[str],
) -> list[Call]:
    """The calls among one-to-one `steps`, of which `cutting` was planned to choose frames.

    A sample begins with the `stored` fields and the `others`, and the model uses all that it
    ends with.
    """
    flow = _Flow(stored, others)
    for number, step in enumerate(steps):
        functions: list[tuple[Any, str | None]] = []

        def note(function: Any, name: str | None, functions: Any = functions) -> Any:
            functions.append((function, name))
            return function

        with step.planning():
            with_functions(step.transform, note)
            for place, (function, name) in enumerate(functions):
                flow.touch([name] if name else _fields_taken(function, step))
                if step is not cutting and (halves := halves_of(function)):
                    flow.apply((number, place), halves, name)
                elif name is not None:
                    flow.use([name])
                else:
                    for effect in effects_of(function):
                        effect = replace(effect, reads=names(effect.reads or step.transform.fields))
                        follow = flow.cut if step is cutting and effect.only_cuts else flow.pass_by
                        follow(effect)
    flow.use(flow.held)
    return flow.calls


class Replaced(NamedTuple):
    """Which calls a loader leaves out."""

    calls: list[Call]
    stored: list[Call]  # Those of them whose results it reads. The others only lead to these.
    unread: list[str]  # The stored fields that nothing needs then.


def replaceable(calls: Sequence[Call], has_column: Callable[[Call], bool]) -> Replaced:
    """As many calls as can be left out. `has_column` is asked only where it would be read."""
    kept = list(calls)
    while True:
        run = (call for call in calls if call not in kept)
        needed = {one.value for call in run for one in call.inputs.values() if not one.shape_only}
        outputs = (value for call in kept for value in call.outputs)
        stored = {v.call for v in outputs if v.is_used or v in needed}
        stored |= {call for call in kept if call.halves.rest is not None}

        def is_unread(value: Value, needed: Any = needed, stored: Any = stored) -> bool:
            return not (value.is_used or value in needed or value.call in stored)

        lost = [call for call in kept if not _can_leave_out(call, kept, is_unread)]
        lost = lost or [
            call
            for call in kept
            if call in stored and not (call.halves.saves_work and has_column(call))
        ]
        if not lost:
            break
        kept = [call for call in kept if call not in lost]
    inputs = (one.value for call in kept for one in call.inputs.values() if not one.shape_only)
    unread = {value.name for value in inputs if not value.call and is_unread(value)}
    return Replaced(kept, [call for call in kept if call in stored], sorted(unread))


def _can_leave_out(call: Call, kept: Collection[Call], is_unread: Callable[[Value], bool]) -> bool:
    """A result reaches a function of one value, and its frames are chosen, through an `Unread`."""
    if any(one.value.call and one.value.call not in kept for one in call.inputs.values()):
        return False
    if call.field is not None:
        return is_unread(call.inputs[VALUE].value)
    video = call.inputs[call.video] if call.video else None
    return video is None or not video.is_cut or is_unread(video.value)

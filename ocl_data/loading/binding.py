"""Tells steps what their split's fields are, and follows those fields to the batch."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ocl_data.errors import ConfigError
from ocl_data.loading.chain import Chain, Step, by_kind, effects
from ocl_data.loading.sources.base import AnySource
from ocl_data.shards.codecs import codec_of
from ocl_data.steps.fields import FieldInfo, Fields, for_fields, united
from ocl_data.types import Kind

# Gives the steps to run in place of a bound one, which meets these fields.
ChangeStep = Callable[[Step, Fields], Sequence[Step]]


def stored_fields(source: AnySource, given: Mapping[str, Kind], asked: Collection[str]) -> Fields:
    """A source's fields. `given` are kinds for those that it declares none of."""
    kinds, layers = {**given, **source.kinds()}, source.layers()
    if not layers:
        known = Fields({name: FieldInfo(kind) for name, kind in kinds.items()})
        gives_all = source.indexed or not asked  # A sequence's samples come whole.
        return known if gives_all else known.reading(asked)
    described = []
    for column, layer in layers:
        found = Fields()
        for name, entry in layer.fields.items():
            per_frame, shape = name in layer.frame_fields, entry.get("shape")
            is_picture = any(codec_of(member).kind == "image" for member in entry["members"])
            found[name] = FieldInfo(
                kinds.get(name),
                per_frame if per_frame or name in layer.kinds else None,
                in_column=bool(column),
                in_picture_files=is_picture,
                stored_dtype=entry.get("dtype"),
                stored_axes=None if shape is None else len(shape) - per_frame,
                stored_last_axis=shape[-1] if shape else None,
            )
        described.append(found)
    read = source.known_fields()  # Also entries such as `objects.bbox`, and other names of members.
    others = {name: FieldInfo(kinds.get(name)) for name in sorted(read)}
    return Fields(others | united(described), complete=True).reading(read)


def behind(steps: Iterable[Step], fields: Fields) -> Fields:
    for effect in effects(steps):
        fields = fields.after(effect)
    return fields


def _bind(steps: Iterable[Step], fields: Fields, change: ChangeStep | None) -> tuple[Chain, Fields]:
    bound = list[Step]()
    for step in steps:
        with step.planning():
            if (transform := for_fields(step.transform, fields)) is not None:
                own = Step(step.name, transform)
                bound += (made := change(own, fields) if change else [own])
                fields = behind(made, fields)
    return tuple(bound), fields


def _require_one_kind(parts: Sequence[Fields]) -> None:
    for first, second in itertools.combinations(parts, 2):
        for name in sorted(first.keys() & second.keys()):
            pair = first[name], second[name]
            declared = all(info.kind and info.read and not info.assumed for info in pair)
            if declared and len({replace(i.kind, of=None) for i in pair if i.kind}) > 1:
                raise ConfigError(
                    f"The field {name!r} is {pair[0].kind} in one part of the mix, and "
                    f"{pair[1].kind} in another. Make them alike in the parts' own `transforms`."
                )


class BoundSteps(NamedTuple):
    """A split's steps as they are to run, and the fields that they leave."""

    own: list[Chain]  # Of each source.
    on_samples: Chain
    on_batches: Chain
    sample_fields: Fields
    batch_fields: Fields


def bind(
    stored: Sequence[Fields],
    own: Sequence[Chain],
    shared: Sequence[Step],
    change: ChangeStep | None = None,
) -> BoundSteps:
    """Each source has its `stored` fields and its `own` steps, which the `shared` ones follow."""
    chains, parts = zip(*map(_bind, own, stored, itertools.repeat(change)), strict=True)
    _require_one_kind(parts)
    sample_steps, batch_steps = by_kind(shared)
    on_samples, sample_fields = _bind(sample_steps, united(parts), change)
    on_batches, batch_fields = _bind(batch_steps, sample_fields, change)
    return BoundSteps(list(chains), on_samples, on_batches, sample_fields, batch_fields)

"""Rewrites a split's steps for `normalize_on_device` and `decode_on_device`."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ocl_data.datasets.finishing import Pack
from ocl_data.errors import ConfigError, MissingFieldError
from ocl_data.loading.chain import Step, by_kind, effects, named_steps
from ocl_data.loading.mix import Mix
from ocl_data.loading.pipeline import Pipeline, PipelineOptions, build_pipeline
from ocl_data.shards.codecs.undecoded import SUFFIX
from ocl_data.steps.deferred import deferring, values_used
from ocl_data.types import names

NORMALIZE, DECODE = "normalize_on_device", "decode_on_device"


class _Rewritten(NamedTuple):
    steps: list[Step]
    deferred: set[str]  # The fields that are unfinished after the last step.
    files: tuple[str, ...]  # What to ask of the source, to have JPEGs left undecoded.


def _after(fields: set[str], step: Step) -> set[str]:
    """Their names after a step's renames and copies."""
    for effect in effects([step]):
        renamed = {new for old, new in effect.renames.items() if old in fields}
        fields = fields - {*effect.renames, *effect.renames.values()} | renamed
        for old, new in effect.copies.items():
            fields = fields | {new} if old in fields else fields - {new}
    return fields


def _stored(field: str, earlier: Sequence[Step]) -> str:
    for effect in reversed(effects(earlier)):
        for old, new in reversed(list(effect.copies.items())):
            field = old if new == field else field
        field = {new: old for old, new in effect.renames.items()}.get(field, field)
    return field


def _refuse_use(step: Step, fields: set[str], option: str, problem: str) -> None:
    used = values_used(step.transform, names(step.transform.fields))
    if clash := sorted(fields if used is None else fields & used):
        verb = "may use" if used is None else "uses"
        raise ConfigError(f"The {step} {verb} {clash}, {problem}, or turn off `{option}`.")


def _rewritten(steps: Sequence[Step], option: str, split: str) -> _Rewritten:
    """`steps` are in the order in which they run."""
    decode = option == DECODE
    found = [deferring(s.transform, decode, s.transform.is_batch_transform) for s in steps]
    stored = {_stored(f, steps[:n]) for n, one in enumerate(found) if one for f in one[1]}
    if not stored:
        wanted = "`PrepareImage` or `NormalizeImage` that normalises"
        if decode:
            wanted = "`PrepareImage` that normalises JPEG images"
        raise ConfigError(
            f"`{option}` needs a `SimpleTransform` with a {wanted}, and the {split} split has "
            "none. Add one, or turn it off."
        )
    files, deferred, rewritten = set(stored if decode else ()), set[str](), []
    for step, one in zip(steps, found, strict=True):
        transform, own = one or (step.transform, set())
        late = (
            "whose pixels are finished only on the device. Give the step a name that sorts before "
            "the normalisation, move it to `device_transforms`"
        )
        _refuse_use(step, deferred, option, late)
        early = (
            "which must be single JPEG images that reach `PrepareImage` undecoded. Move the step "
            f"to `device_transforms`, use `{NORMALIZE}` instead"
        )
        _refuse_use(step, files - own, option, early)
        files, deferred = _after(files - own, step), _after(deferred | own, step)
        rewritten.append(Step(step.name, transform))
    if files:
        raise ConfigError(
            f"With `{option}`, {sorted(files)} would reach the model undecoded. Give each a "
            f"`PrepareImage` too, or use `{NORMALIZE}` instead."
        )
    return _Rewritten(rewritten, deferred, tuple(f + SUFFIX for f in sorted(stored) if decode))


def _rewritten_mix(mix: Mix, steps: list[Step], option: str, split: str) -> tuple[Mix, list[Step]]:
    made, deferred, shared = copy.copy(mix), {}, steps
    made.parts = {}
    for name, part in mix.parts.items():
        own = named_steps(part.transforms)
        new = _rewritten([*own, *steps], option, f"part {name!r} of the {split}")
        mine, shared, deferred[name] = new.steps[: len(own)], new.steps[len(own) :], new.deferred
        listed = not hasattr(part.transforms, "items")  # Names seed generators, so they must stay.
        by_name = {step.name: step.transform for step in mine}
        given = range(len(part.transforms or ()))
        transforms: Any = [by_name.get(str(n)) for n in given] if listed else by_name
        fields = (*part.fields, *new.files)
        made.parts[name] = dataclasses.replace(part, transforms=transforms, fields=fields)
    if len(set(map(frozenset, deferred.values()))) > 1:
        raise ConfigError(
            f"With `{option}`, all parts of a mix must normalise the same fields, not {deferred}."
        )
    return made, shared


def build_deferring(
    data: Any, steps: Sequence[Step], options: PipelineOptions, option: str
) -> Pipeline:
    """A pipeline whose batches `finishing.Finish` completes."""
    ordered = [step for kind in by_kind(steps) for step in kind]
    if isinstance(data, Mix):
        data, ordered = _rewritten_mix(data, ordered, option, options.name)
    else:
        ordered, _, files = _rewritten(ordered, option, options.name)
        options = dataclasses.replace(options, fields=(*options.fields, *files))
    try:
        return build_pipeline(data, [*ordered, Step(option, Pack())], options)
    except MissingFieldError as error:
        if f"{SUFFIX}'" not in str(error):
            raise
        raise ConfigError(
            f"`{DECODE}` needs images that are stored as single JPEG files, and the "
            f"{options.name} split has others. Use `{NORMALIZE}` instead. {error}"
        ) from None

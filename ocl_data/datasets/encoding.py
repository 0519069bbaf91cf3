"""Gives a split's pictures an encoder's features, and refuses steps that those cannot follow."""

import copy
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from hydra.core.hydra_config import HydraConfig

from ocl_data.errors import ConfigError, NotFoundError, suggest
from ocl_data.loading.chain import Step, effects
from ocl_data.loading.dataflow import Call, replaceable
from ocl_data.loading.pipeline import Input, Pipeline
from ocl_data.loading.precomputed import calls_of
from ocl_data.preprocessing.encoders import Encoder
from ocl_data.preprocessing.features import PictureFeatures
from ocl_data.preprocessing.images import PrepareImage
from ocl_data.shards.read.precomputed import member_field
from ocl_data.steps.base import OneToOne, get_field
from ocl_data.steps.effect import CHOOSES, Effect
from ocl_data.steps.fields import FieldInfo, Fields
from ocl_data.steps.halves import halves_of
from ocl_data.transforms.functions import SimpleTransform
from ocl_data.types import Sample

# What the shipped configs have at their top level.
_OUR_OVERRIDE = r"[+~]*(dataset|encoder|clips|evaluation|pick|pixels|windows)[.]"


class _SharePicture(OneToOne):
    """Puts a picture under the names of its features, which the next step makes of it."""

    def __init__(self, picture: str, targets: Sequence[str], keeps: bool) -> None:
        self.fields, self.targets, self.keeps = (picture,), tuple(targets), keeps

    def apply(self, sample: Sample) -> Sample:
        made = sample | dict.fromkeys(self.targets, get_field(sample, self.fields[0]))
        if not self.keeps:
            del made[self.fields[0]]
        return made

    def effect(self) -> list[Effect]:
        pairs = [{self.fields[0]: target} for target in self.targets]
        found = [replace(CHOOSES, copies=pair) for pair in pairs]
        return found if self.keeps else [*found[:-1], replace(CHOOSES, renames=pairs[-1])]


def checked(encoder: Any, use_precomputed: bool | None) -> Encoder | None:
    """A DataModule's argument."""
    if not isinstance(encoder, Encoder | None):
        raise ConfigError(
            f"`encoder` is a {type(encoder).__name__}. Choose a config, as in encoder=dino_vitb16, "
            'or wrap your model in `ocl_data.preprocessing.Encoder(model, version="v1")`.'
        )
    if encoder and use_precomputed is False:
        raise ConfigError("An encoder's features are precomputed. Remove use_precomputed=false.")
    return encoder


def _is_chosen(encoder: Encoder, field: str, info: FieldInfo) -> bool:
    return field in encoder.pictures if encoder.pictures else not info.kind or info.holds("image")


def _is_random_crop(function: Any) -> bool:
    return isinstance(function, PrepareImage) and function.crop not in (None, "center")


def crops_at_random(steps: Sequence[Step]) -> bool:
    simple = (step.transform for step in steps if isinstance(step.transform, SimpleTransform))
    return any(_is_random_crop(one) for step in simple for one in step.transforms.values())


def _require_fixed(step: Step, picture: str, prepare: PrepareImage, split: str) -> None:
    if _is_random_crop(prepare):
        steps = f"dataset.{'train' if split == 'train' else 'eval'}_transforms"
        centred = f"{{{step.name}:{{transforms:{{{picture}:{{crop:center}}}}}}}}"
        raise ConfigError(
            f"The {step} of the {split} split crops {picture!r} at random, which stored features "
            f"cannot follow. Run the encoder in your model, or crop the centre with "
            f"'{steps}={centred}'. To do without this split, set "
            f"dataset.{split.partition('/')[0]}_shards=null."
        )
    if halves_of(prepare) is None:
        raise ConfigError(
            f"An encoder takes pictures that `PrepareImage` itself resizes as uint8, and the "
            f"{step} treats {picture!r} otherwise. Store it as 8-bit RGB, or choose other fields "
            "with `encoder.pictures=[NAME]`."
        )


def with_features(encoder: Encoder, split: str, step: Step, fields: Fields) -> list[Step]:
    """In place of a step. One that prepares pictures then gives their features too."""
    transform = step.transform
    if not isinstance(transform, SimpleTransform) or transform.is_batch_transform:
        return [step]
    pictures = [
        field
        for field, function in transform.transforms.items()
        if isinstance(function, PrepareImage)
        and _is_chosen(encoder, field, fields.get(field, FieldInfo()))
    ]
    if not pictures:
        return [step]
    keeps, several = encoder.keep_image or split != "train", len(encoder.pictures or pictures) > 1
    sharing, functions = list[Step](), dict[str, Any]()
    for field, function in transform.transforms.items():
        if field not in pictures:
            functions[field] = function
            continue
        assert isinstance(function, PrepareImage)
        _require_fixed(step, field, function, split)
        tensors = {f"{field}_{n}" if several else n: one for n, one in encoder.tensors.items()}
        for name, tensor in tensors.items():
            if name in fields or name in transform.transforms:
                raise ConfigError(
                    f"The features of {field!r} in the {step} would replace the field {name!r}. "
                    "Call them otherwise with `encoder.name=NAME` or, if several steps prepare "
                    "pictures, list the fields to encode in `encoder.pictures=[NAME,...]`."
                )
            stands_in = not keeps and name == list(tensors)[-1]
            kept = field if keeps else None
            functions[name] = PictureFeatures(encoder, tensor, function, kept, stands_in)
        if keeps:
            functions[field] = function
        sharing.append(Step(f"{step.name}.{field}", _SharePicture(field, list(tensors), keeps)))
    changed = copy.copy(transform)
    changed.transforms, changed.fields = functions, tuple(functions)
    return [*sharing, Step(step.name, changed)]


def _features_in(steps: Sequence[Step]) -> Iterator[tuple[int, str, PictureFeatures]]:
    """Each with the number of its step, and its field."""
    for number, (_, transform) in enumerate(steps):
        if isinstance(transform, SimpleTransform):
            functions = transform.transforms.items()
            yield from ((number, n, f) for n, f in functions if isinstance(f, PictureFeatures))


def _steps_of(pipeline: Pipeline, one: Input) -> list[Step]:
    """All that an input's samples go through, in order."""
    shared = (*pipeline.item_steps, *pipeline.stream_steps, *pipeline.steps_in_batch)
    own = (*one.chain.per_item, *(one.chain.rest if pipeline.streamed_mix else ()))
    return [*own, *shared, *pipeline.batch_steps, *pipeline.options.device_steps]


def _require_unchanged(picture: str, features: str, later: Sequence[Step]) -> None:
    """Later steps may cut frames from both. They may not move the picture, or augment it."""
    for step in later:
        for effect in effects([step]):
            is_unknown = effect.draws and effect.moves_pixels  # It may touch fields that it omits.
            limits = (None if is_unknown else effect.reads, effect.writes, effect.uses)
            changes = all(limit is None or picture in limit for limit in limits)
            cuts_both = effect.only_cuts and features in effect.reads
            if changes and (effect.moves_pixels or effect.draws) and not cuts_both:
                raise ConfigError(
                    f"The {step} may crop, flip or augment {picture!r} after its features are "
                    "taken, and stored features cannot follow that. Remove the step, or run the "
                    "encoder in your model. If it does none of these, give its function an "
                    "`effect` that lists the fields that it `writes`, or that says "
                    "draws=False and moves_pixels=False."
                )
            picture, features = (effect.renames.get(name, name) for name in (picture, features))


def _require_unused(picture: str, later: Sequence[Step]) -> None:
    for step in later:
        if any(picture in effect.reads for effect in effects([step])):
            raise ConfigError(
                f"The {step} reads {picture!r}, which encoder.keep_image=false leaves out of "
                "training. Remove one of the two."
            )


def _feature_calls(pipeline: Pipeline, one: Input) -> list[Call]:
    if (reader := one.source.reader()) is None:
        return []
    stored = replaceable(calls_of(pipeline, one, reader), lambda _: True).stored
    return [call for call in stored if call.halves.model]


def _why_not_stored(pipeline: Pipeline, one: Input, earlier: Sequence[Step]) -> str:
    if one.source.reader() is None:
        return "It has samples without an index. Write them as shards, or run `ocl-data index`."
    own = [str(step) for step in earlier if not isinstance(step.transform, _SharePicture)]
    streamed = "" if pipeline.planned else f"It is streamed, because {pipeline.streamed_because}. "
    return (
        f"{streamed}Before `PrepareImage`, steps may only choose samples and frames, rename the "
        "picture, or change it through `halves`, and the batch may hold no unprepared copy of it. "
        "A function of your own needs an `effect` that lists the fields that it `writes`, and "
        "`PrepareImage` must be in a plain `SimpleTransform`, not in a subclass that does more. "
        f"The steps before it are: {', '.join(own) or 'none'}."
    )


def require_followed(pipeline: Pipeline, encoder: Encoder) -> None:
    """Refuse a split whose batches would not have the features of their very pictures."""
    split = f"the {pipeline.options.name} split"
    for one in pipeline.inputs:
        steps = _steps_of(pipeline, one)
        shared = {
            step.transform.fields[0]: (number, step.transform)
            for number, step in enumerate(steps)
            if isinstance(step.transform, _SharePicture)
        }
        if absent := [name for name in encoder.pictures if name not in shared]:
            raise ConfigError(
                f"encoder.pictures names {absent[0]!r}, which no `PrepareImage` of {split} "
                f"prepares.{suggest(absent[0], pipeline.sample_fields)}"
            )
        if not (features := list(_features_in(steps))):
            raise ConfigError(
                f"The encoder takes the pictures that `PrepareImage` prepares in a sample's "
                f"`SimpleTransform`, and {split} has no such step. Name a recipe, such as "
                "recipe=basic_image."
            )
        for picture, (number, sharing) in shared.items():
            later = steps[next(place for place, *_ in features if place > number) + 1 :]
            if not sharing.keeps:
                _require_unused(picture, later)
            for name in sharing.targets if sharing.keeps else ():
                _require_unchanged(picture, name, later)
        if len(_feature_calls(pipeline, one)) < len(features):
            why = _why_not_stored(pipeline, one, steps[: features[-1][0]])
            raise ConfigError(f"Stored features cannot follow the steps of {split}. {why}")


def hydra_overrides() -> list[str]:
    """Those that a running Hydra program has for our configs."""
    if not HydraConfig.initialized():
        return []
    hydra = HydraConfig.get()
    chosen = {name: hydra.runtime.choices.get(name) for name in ("dataset", "recipe", "encoder")}
    if not (chosen["dataset"] and chosen["encoder"]):
        return []
    groups = [f"{group}={name}" for group, name in chosen.items() if name]
    return [*groups, *(one for one in hydra.overrides.task if re.match(_OUR_OVERRIDE, one))]


def _remedy(overrides: Sequence[str]) -> str:
    in_python = "`ocl_data.precompute(data)` on this DataModule"
    if not overrides:
        return f"Call {in_python}, or run `ocl-data precompute` with its overrides."
    return (
        f"Run `ocl-data precompute {shlex.join(overrides)}`. If your program changes that config, "
        f"call {in_python}."
    )


def require_stored(pipeline: Pipeline, overrides: Sequence[str]) -> None:
    """For a pipeline that uses its precomputed columns. `overrides` are for the error."""
    split, shapes = f"the {pipeline.options.name} split", set[tuple[str | None, tuple[Any, ...]]]()
    for one in pipeline.inputs:
        if one.usual is None or any(_features_in((*one.chain.per_item, *(one.later or ())))):
            raise NotFoundError(
                f"The features of {split} are missing or stale for this recipe and encoder. "
                + _remedy(overrides)
            )
        reader = one.usual.source.reader()
        assert reader is not None
        for call in _feature_calls(pipeline, one.usual):
            layers = (table.manifest.precomputed[call.column] for table in reader.catalog.tables)
            entries = filter(None, (layer.fields.get(member_field(0)) for layer in layers))
            shapes |= {(call.field, tuple(entry["shape"][-2:])) for entry in entries}
    if len(dict(shapes)) < len(shapes) or any(None in shape for _, shape in shapes):
        raise ConfigError(
            f"The pictures of {split} differ in size after `PrepareImage`, so their features do "
            "not form a batch. Give it `crop: center`, or a height and a width as its `size`."
        )

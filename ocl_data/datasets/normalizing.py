"""`normalize_on_device`: the last step on a picture is split in two, and the device normalises.

The workers run the step with `normalize=False`, so its pixels stay plain uint8 arrays. A batch's
entry `UNFINISHED` says how to normalise them, which `Normalize` does as the first device step.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ocl_data.errors import ConfigError
from ocl_data.loading.chain import Step, by_kind, effects, named_steps
from ocl_data.loading.mix import Mix
from ocl_data.loading.pipeline import PipelineOptions, build_pipeline
from ocl_data.preprocessing.images import NormalizeImage, PrepareImage
from ocl_data.steps.base import OneToOne, Transform
from ocl_data.steps.effect import CHOOSES, Effect, still_holds, values_used
from ocl_data.steps.fields import Fields
from ocl_data.transforms.cameras import PrepareCameras
from ocl_data.transforms.functions import SimpleTransform
from ocl_data.types import Sample, names

OPTION = "normalize_on_device"
UNFINISHED = "__unfinished__"
_SHAPE = "__shape__"  # Before a field's name: the shape that it has in each sample.
_Bound = Callable[[str], Transform]  # A step by its name, as it runs on the split's fields.


class _Picture(NamedTuple):
    """A field that is left as uint8."""

    normalize: NormalizeImage
    in_samples: str | None = None  # Its name as it is collated. None if a batch step leaves it.


class Unfinished:
    """How to normalise a field of a batch. It is no dataclass, which trainers would take apart.

    Attributes:
        shapes: If it was padded, that of each sample. The padding stays zero.
    """

    def __init__(self, normalize: NormalizeImage, shapes: Sequence[Sequence[int]]) -> None:
        self.normalize, self.shapes = normalize, shapes

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        made = self.normalize(pixels)
        for row, (*frames, height, width, channels) in enumerate(self.shapes):
            for axis, size in enumerate((*frames, channels, height, width)):
                made[row].movedim(axis, 0)[size:] = 0
        return made


class _Unchanged:
    """What the workers run in place of `NormalizeImage`."""

    def effect(self) -> Effect:
        return NormalizeImage().effect()

    def __call__(self, pixels: Any) -> Any:
        return pixels


class _NoteShapes(OneToOne):
    """The last step on samples."""

    def __init__(self, pictures: Sequence[str]) -> None:
        self._pictures = pictures

    def for_fields(self, fields: Fields) -> "_NoteShapes":
        return _NoteShapes([name for name in self._pictures if not fields.lacks(name)])

    def apply(self, sample: Sample) -> Sample:
        held = (name for name in self._pictures if name in sample)
        return sample | {_SHAPE + name: np.array(sample[name].shape) for name in held}

    def effect(self) -> Effect:
        return dataclasses.replace(CHOOSES, kinds=dict.fromkeys(self._pictures, "image"))


class _NoteUnfinished(OneToOne):
    """The last step on batches in a worker."""

    is_batch_transform = True

    def __init__(self, pictures: Mapping[str, _Picture]) -> None:
        self._pictures = pictures

    def apply(self, sample: Sample) -> Sample:
        unfinished = {}
        for name in (name for name in self._pictures if name in sample):
            (normalize, in_samples), pixels = self._pictures[name], torch.as_tensor(sample[name])
            if pixels.dtype != torch.uint8 or not normalize.is_quick_for(pixels.shape[-1]):
                raise ConfigError(
                    f"`{OPTION}` takes uint8 pixels with the channels that `mean` and `std` are "
                    f"for, and {name!r} is {pixels.dtype} {tuple(pixels.shape)}. Turn it off."
                )
            shapes = sample[_SHAPE + in_samples].tolist() if in_samples else []
            is_padded = any(shape != shapes[0] for shape in shapes)
            unfinished[name] = Unfinished(normalize, shapes if is_padded else ())
        batch = {name: value for name, value in sample.items() if not str(name).startswith(_SHAPE)}
        return batch | {UNFINISHED: unfinished}

    def effect(self) -> Effect:
        return CHOOSES


class Normalize(OneToOne):
    """The first of the device's steps. Each field is normalised where its tensor is."""

    is_batch_transform = True

    def apply(self, sample: Any) -> Any:
        if type(sample) in (list, tuple):  # Trainers put several loaders' batches in containers.
            return type(sample)(map(self.apply, sample))
        if type(sample) is not dict:
            return sample
        if UNFINISHED not in sample:
            return {name: self.apply(value) for name, value in sample.items()}
        batch = dict(sample)
        return batch | {name: finish(batch[name]) for name, finish in batch.pop(UNFINISHED).items()}

    def effect(self) -> Effect:
        return CHOOSES


def _halves(function: Any) -> tuple[Any, NormalizeImage] | None:
    """What the workers run, and what the device does. A subclass may do anything, so has none."""
    if type(function) is NormalizeImage:
        return _Unchanged(), function
    if type(function) is not PrepareImage or not function.normalize:
        return None
    first = copy.copy(function)
    first.normalize = False
    return first, NormalizeImage(function.mean, function.std)


def _followed(pictures: dict[str, _Picture], step: Step) -> dict[str, _Picture]:
    """The pictures behind a step, which may rename and copy them but not use their values."""
    used = values_used(step.transform, names(step.transform.fields))
    if clash := sorted(pictures if used is None else pictures.keys() & used):
        raise ConfigError(
            f"The {step} {'may use' if used is None else 'uses'} {clash}, whose pixels are "
            "normalised only on the device. Give the step a name that sorts before the "
            f"normalisation, move it to `device_transforms`, or turn off `{OPTION}`."
        )
    for effect in effects([step]):
        renamed = {new: pictures[old] for old, new in effect.renames.items() if old in pictures}
        replaced = {*effect.renames, *effect.renames.values()}
        pictures = {name: one for name, one in pictures.items() if name not in replaced} | renamed
        for old, new in effect.copies.items():
            if old in pictures:
                pictures[new] = pictures[old]
            else:
                pictures.pop(new, None)
    return pictures


def _split(
    steps: Sequence[Step], pictures: dict[str, _Picture], bound: _Bound, prefix: str = ""
) -> tuple[list[Step], dict[str, _Picture]]:
    """The steps without their normalising halves, and the pictures that are uint8 behind them."""
    changed = []
    for step in steps:
        if isinstance(step.transform, PrepareCameras):  # Only the split says which fields it takes.
            step = Step(step.name, bound(prefix + step.name))
        pictures, transform = _followed(pictures, step), step.transform
        if isinstance(transform, SimpleTransform) and still_holds(transform, "effect"):
            transform = copy.copy(transform)
            for field, function in transform.transforms.items():
                if halves := _halves(function):
                    transform.transforms = transform.transforms | {field: halves[0]}
                    pictures = pictures | {field: _Picture(halves[1])}
        changed.append(Step(step.name, transform))
    return changed, pictures


def _split_parts(mix: Mix, bound: _Bound) -> tuple[Mix, dict[str, _Picture]]:
    changed, found = copy.copy(mix), {}
    changed.parts = {}
    for name, part in mix.parts.items():
        steps, found[name] = _split(named_steps(part.transforms), {}, bound, f"{name}.")
        transforms: Any = dict(steps)
        if not isinstance(part.transforms, Mapping):  # Names seed generators, so they must stay.
            transforms = [transforms.get(str(n)) for n in range(len(part.transforms or ()))]
        changed.parts[name] = dataclasses.replace(part, transforms=transforms)
    first, *others = (
        {field: picture.normalize.constants for field, picture in pictures.items()}
        for pictures in found.values()
    )
    if any(other != first for other in others):
        raise ConfigError(
            f"With `{OPTION}`, all parts of a mix must normalise the same fields with the same "
            "`mean` and `std`. Make them alike, or turn it off."
        )
    return changed, next(iter(found.values()))


def without_normalizing(
    data: Any, steps: Sequence[Step], options: PipelineOptions
) -> tuple[Any, list[Step]]:
    """A split's data and steps as its workers run them, for batches that `Normalize` finishes."""

    def bound(name: str, given: Any = data) -> Transform:
        usual = build_pipeline(given, steps, dataclasses.replace(options, change_step=None))
        return dict(usual.all_steps)[name]

    data, pictures = _split_parts(data, bound) if isinstance(data, Mix) else (data, {})
    on_samples, on_batches = by_kind(steps)
    first, pictures = _split(on_samples, pictures, bound)
    first.append(Step(OPTION, _NoteShapes(list(pictures))))
    pictures = {name: one._replace(in_samples=name) for name, one in pictures.items()}
    then, pictures = _split(on_batches, pictures, bound)
    if not pictures:
        raise ConfigError(
            f"`{OPTION}` needs a `SimpleTransform` with a `PrepareImage` or `NormalizeImage` that "
            f"normalises, and the {options.name} split has none. Add one, or turn it off."
        )
    return data, [*first, *then, Step(OPTION, _NoteUnfinished(pictures))]

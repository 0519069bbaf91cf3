"""Steps that apply a user's functions."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ocl_data.steps.base import OneToOne, Transform, get_field, require_sample
from ocl_data.steps.context import Asking
from ocl_data.steps.deferred import deferring, values_used
from ocl_data.steps.effect import Effect, effects_of, takes_runs
from ocl_data.steps.pipe import Pipe
from ocl_data.types import Sample, names


class SimpleTransform(OneToOne):
    """Replaces the value of each field in `transforms` by its function's result."""

    def __init__(
        self, transforms: Mapping[str, Callable[[Any], Any]], batch_transform: bool
    ) -> None:
        self.transforms = {field: fn for field, fn in transforms.items() if fn is not None}
        self.fields = tuple(self.transforms)
        self.is_batch_transform = batch_transform

    def apply(self, sample: Sample) -> Sample:
        return sample | {f: fn(get_field(sample, f)) for f, fn in self.transforms.items()}

    def effect(self) -> list[Effect]:
        return [
            replace(effect, reads=(field,), writes=(field,), requires=True, renames={})
            for field, function in self.transforms.items()
            for effect in effects_of(function)
        ]

    def _deferring(self, decode: bool, is_batch: bool) -> tuple[Transform, set[str]] | None:
        halves = {field: deferring(fn, decode, is_batch) for field, fn in self.transforms.items()}
        if not (halves := {field: half for field, half in halves.items() if half}):
            return None
        step = copy.copy(self)
        step.transforms = self.transforms | halves
        return step, set(halves)


class DuplicateFields(OneToOne):
    """Adds each source field under its target name too. The value is shared, not copied."""

    def __init__(self, mapping: Mapping[str, str], batch_transform: bool) -> None:
        self.mapping = dict(mapping)
        self.fields = tuple(self.mapping)
        self.is_batch_transform = batch_transform

    def apply(self, sample: Sample) -> Sample:
        sample = dict(sample)
        for source, target in self.mapping.items():
            sample[target] = get_field(sample, source)
        return sample

    def effect(self) -> Effect:
        return Effect(copies=self.mapping, draws=False, keeps_results=False, moves_pixels=False)

    def _values_used(self) -> tuple[str, ...]:
        return ()


def _used_by(function: Any, declared: Sequence[str]) -> set[str] | None:
    """Renames inside torchvision's `Compose` are not followed, so they count as uses."""
    kind, used = type(function), set[str]()
    if (kind.__module__, kind.__name__) != ("torchvision.transforms.transforms", "Compose"):
        return values_used(function, declared)
    for inner in function.transforms:
        if (own := _used_by(inner, declared)) is None:
            return None
        used = used.union(own, *(pair for one in effects_of(inner) for pair in one.renames.items()))
    return used


class Map(OneToOne):
    """Replaces each sample by `transform(sample)`. `fields` are those that it needs read.

    If `transform` has parameters called `rng`, `epoch` or `training`, it is given a NumPy
    generator for this sample, the epoch, and whether this is the training split.
    """

    def __init__(
        self, transform: Callable[..., Sample], fields: Sequence[str], batch_transform: bool
    ) -> None:
        self.transform = transform
        self.fields = names(fields)
        self.is_batch_transform = batch_transform
        self._asking = Asking(transform)

    def apply(self, sample: Sample) -> Sample:
        result: Sample = self._asking(dict(sample) if isinstance(sample, dict) else sample)
        return result if self.is_batch_transform else require_sample(result, "Map's function")

    def effect(self) -> list[Effect]:
        effects = effects_of(self.transform)
        return [replace(one, draws=True) for one in effects] if self._asking.wants_rng else effects

    def _values_used(self) -> set[str] | None:
        return _used_by(self.transform, self.fields)

    def _takes_runs(self) -> tuple[str, ...]:
        return takes_runs(self.transform)


class Stream(Transform):
    """Passes the samples through `fn`, a generator that may drop, insert, merge or reorder them.

    It is started once per worker and epoch, and its local variables last that long. Like `Map`'s
    function, it may ask for `rng`, `epoch` and `training`.
    """

    def __init__(self, fn: Callable[..., Iterable[Sample]], fields: Sequence[str] = ()) -> None:
        self.fn = fn
        self.fields = names(fields)

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        def checked(samples: Pipe) -> Iterator[Sample]:
            source = f"The generator {getattr(self.fn, '__name__', type(self.fn).__name__)}"
            for sample in Asking(self.fn)(iter(samples)):
                yield require_sample(sample, source)

        return Pipe(input_pipe).then(checked)

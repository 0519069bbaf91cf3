"""Steps that apply a user's functions."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ocl_data.steps.base import OneToOne, Transform, get_field, require_sample
from ocl_data.steps.context import Asking
from ocl_data.steps.effect import CHOOSES, Effect, effects_of, values_used
from ocl_data.steps.fields import FieldInfo, Fields, for_field, for_fields
from ocl_data.steps.halves import ChangeFunction
from ocl_data.steps.pipe import Pipe
from ocl_data.types import Sample, names


class SimpleTransform(OneToOne):
    """Replaces the value of each field in `transforms` by its function's result.

    Those in `optional` are left out for a split that does not have them.
    """

    optional: tuple[str, ...] = ()

    def __init__(
        self,
        transforms: Mapping[str, Callable[[Any], Any]],
        batch_transform: bool,
        optional: Sequence[str] = (),
    ) -> None:
        self.optional = names(optional)
        self.transforms = {field: fn for field, fn in transforms.items() if fn is not None}
        self.fields = tuple(self.transforms)
        self.is_batch_transform = batch_transform

    def apply(self, sample: Sample) -> Sample:
        return sample | {f: fn(get_field(sample, f)) for f, fn in self.transforms.items()}

    def for_fields(self, fields: Fields) -> "SimpleTransform":
        absent = {field for field in self.optional if fields.lacks(field)}
        bound = {
            field: for_field(function, fields.get(field, FieldInfo()))
            for field, function in self.transforms.items()
            if field not in absent
        }
        if all(bound.get(field) is function for field, function in self.transforms.items()):
            return self
        step = copy.copy(self)
        step.transforms = bound
        step.fields = tuple(field for field in self.fields if field not in absent)
        return step

    def with_functions(self, change: ChangeFunction) -> "SimpleTransform":
        step = copy.copy(self)
        step.transforms = {f: _changed(fn, change, f) for f, fn in self.transforms.items()}
        return step

    def effect(self) -> list[Effect]:
        of_a_value: dict[str, Any] = {"renames": {}, "uses": None, "takes_runs": ()}
        return [
            replace(effect, reads=(field,), writes=(field,), requires=True, **of_a_value)
            for field, function in self.transforms.items()
            for effect in effects_of(function)
        ]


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
        return replace(CHOOSES, requires=False, writes=None, copies=self.mapping, kinds={}, uses=())


def _is_compose(function: Any) -> bool:
    kind = type(function)
    return (kind.__module__, kind.__name__) == ("torchvision.transforms.transforms", "Compose")


def _changed(function: Any, change: ChangeFunction, field: str | None) -> Any:
    """Each function inside torchvision's `Compose` counts by itself."""
    if not _is_compose(function):
        return change(function, field)
    composed = copy.copy(function)
    composed.transforms = [_changed(inner, change, field) for inner in function.transforms]
    return composed


def _used_by(function: Any, declared: Sequence[str]) -> set[str] | None:
    """Renames inside torchvision's `Compose` are not followed, so they count as uses."""
    if not _is_compose(function):
        return values_used(function, declared)
    used = set[str]()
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

    def for_fields(self, fields: Fields) -> "Map | None":
        function = for_fields(self.transform, fields)
        if function is None:
            return None
        if function is self.transform:
            return self
        step = copy.copy(self)
        step.transform, step._asking = function, Asking(function)
        return step

    def with_functions(self, change: ChangeFunction) -> "Map":
        step = copy.copy(self)
        step.transform = _changed(self.transform, change, None)
        step._asking = Asking(step.transform)
        return step

    def effect(self) -> list[Effect]:
        effects = effects_of(self.transform)
        if (
            _is_compose(self.transform)
            and (used := _used_by(self.transform, self.fields)) is not None
        ):
            effects = [replace(one, uses=tuple(used)) for one in effects]
        return [replace(one, draws=True) for one in effects] if self._asking.wants_rng else effects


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

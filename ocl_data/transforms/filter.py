"""Steps that keep some of the samples."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ocl_data.errors import ConfigError
from ocl_data.plan.items import Items
from ocl_data.steps.base import Transform, get_field
from ocl_data.steps.effect import CHOOSES, Effect, effects_of
from ocl_data.steps.pipe import Pipe
from ocl_data.steps.stored_fields import StoredFields, cache_key_of
from ocl_data.types import Sample, names


class Filter(Transform):
    """Keeps the samples for which `predicate`, given the values of `fields` in order, is true.

    At the head of a chain it is evaluated at each start, and reads only its own fields.

    Args:
        predicate: A function, or an object that may have a method `cache_key()` of its own.
        fields: What the predicate is given.
        cache_key: Keeps the result in the cache folder, for other ranks and later runs. Change it
            whenever the predicate, or anything that it uses beside `fields`, changes.
    """

    cache_key: str | None = None

    def __init__(
        self, predicate: Callable[..., Any], fields: Sequence[str], cache_key: str | None = None
    ) -> None:
        if cache_key is not None and type(cache_key) not in (str, int):
            raise ConfigError(
                f"`cache_key` is a text that names this version of the predicate, such as 'v2', "
                f"not {cache_key!r}."
            )
        self.predicate, self.fields, self.cache_key = predicate, names(fields), cache_key

    def keeps(self, sample: Sample) -> bool:
        return bool(self.predicate(*(get_field(sample, field) for field in self.fields)))

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).filter(self.keeps)

    def effect(self) -> Effect:
        return replace(CHOOSES, draws=effects_of(self.predicate)[0].draws)

    def plan(self, items: Items, stored: StoredFields) -> Items | None:
        return stored.passing(self.keeps, self._full_key())

    def _full_key(self) -> str | None:
        if self.cache_key not in (None, ""):  # An unset variable gives "", which promises nothing.
            name = getattr(self.predicate, "__qualname__", type(self.predicate).__qualname__)
            return f"{name} {self.cache_key}"
        # A subclass's own `keeps` may depend on anything.
        return cache_key_of(self.predicate) if type(self).keeps is Filter.keeps else None


class FilterPresent(Filter):
    """Keeps the samples that have all of `fields`, such as COCO's images with annotations.

    A split in which no sample has one of them is an error, whose message ends with `advice`.
    """

    def __init__(self, fields: Sequence[str], advice: str = "Use a split that has it.") -> None:
        self.fields, self.advice = names(fields), advice

    def keeps(self, sample: Sample) -> bool:
        return all(field in sample for field in self.fields)

    def effect(self) -> Effect:
        return replace(CHOOSES, needs=dict.fromkeys(self.fields, self.advice))

    def _full_key(self) -> str | None:
        return "present" if type(self).keeps is FilterPresent.keeps else None

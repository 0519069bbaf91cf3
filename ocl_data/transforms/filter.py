"""Steps that keep some of the samples."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ocl_data.plan.items import Items
from ocl_data.steps.base import Transform, get_field
from ocl_data.steps.effect import CHOOSES, Effect, effects_of
from ocl_data.steps.pipe import Pipe
from ocl_data.steps.stored_fields import StoredFields
from ocl_data.types import Sample, names


class Filter(Transform):
    """Keeps the samples for which `predicate`, given the values of `fields` in order, is true.

    At the head of a chain it is evaluated once, at set-up, and reads only its own fields. The
    result of a pure predicate is kept in the cache folder for other ranks and later runs.
    """

    def __init__(self, predicate: Callable[..., Any], fields: Sequence[str]) -> None:
        self.predicate = predicate
        self.fields = names(fields)

    def keeps(self, sample: Sample) -> bool:
        return bool(self.predicate(*(get_field(sample, field) for field in self.fields)))

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).filter(self.keeps)

    def effect(self) -> Effect:
        return replace(CHOOSES, draws=effects_of(self.predicate)[0].draws)

    def plan(self, items: Items, stored: StoredFields) -> Items | None:
        keeps, passing = getattr(self.keeps, "__func__", None), None
        if keeps is Filter.keeps:  # A subclass's own may depend on anything.
            passing = stored._passing(self.keeps, ("predicate", self.predicate))
        elif keeps is FilterPresent.keeps:
            passing = stored._passing(self.keeps, "present")
        if passing is not None:
            return passing
        kept = stored.evaluate(self.keeps)
        return None if kept is None else items.select(np.flatnonzero(np.array(kept, bool)))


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

"""A step that repeats the split."""

from collections.abc import Iterable
from dataclasses import replace

from ocl_data.errors import require_count
from ocl_data.plan.items import Items
from ocl_data.steps.base import Transform
from ocl_data.steps.effect import CHOOSES, Effect
from ocl_data.steps.pipe import Pipe
from ocl_data.steps.stored_fields import StoredFields
from ocl_data.types import Sample


class Repeat(Transform):
    """Puts every sample `times` times into each epoch, or for ever. Each is augmented anew."""

    def __init__(self, times: int | None = None) -> None:
        require_count(times=times)
        self.times = times

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).repeat(self.times)

    def effect(self) -> Effect:
        return replace(CHOOSES, endless=self.times is None or None)

    def plan(self, items: Items, stored: StoredFields) -> Items:
        return items.repeat(self.times)

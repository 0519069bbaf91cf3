"""Steps that keep the samples before or after a position in the split."""

from collections.abc import Iterable
from dataclasses import replace

from ocl_data.effect import CHOOSES, Effect
from ocl_data.errors import require_count
from ocl_data.plan.items import Items
from ocl_data.transforms.base import StoredFields, Transform
from ocl_data.transforms.pipe import Pipe
from ocl_data.types import Sample


class Take(Transform):
    """Keeps the first `count` samples of the whole split, in stored order."""

    def __init__(self, count: int) -> None:
        require_count(count=count)
        self.count = count

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).take(self.count)

    def effect(self) -> Effect:
        return replace(CHOOSES, counts_split=True, endless=False)

    def plan(self, items: Items, stored: StoredFields) -> Items:
        return items.span(0, self.count)


class Skip(Transform):
    """Drops the first `count` samples of the whole split, in stored order."""

    def __init__(self, count: int) -> None:
        require_count(count=count)
        self.count = count

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).skip(self.count)

    def effect(self) -> Effect:
        return replace(CHOOSES, counts_split=True)

    def plan(self, items: Items, stored: StoredFields) -> Items:
        return items.span(self.count)

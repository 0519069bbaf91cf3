"""What a step can learn of its items while an epoch is planned."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from ocl_data.plan.items import Items
from ocl_data.types import Array, Sample

T = TypeVar("T")


class StoredFields:
    """What a step's `plan` can learn of its items without loading them.

    A method returns None if the fields are not stored, or an earlier step may have changed them.
    """

    def evaluate(self, function: Callable[[Sample], T]) -> list[T | None] | None:
        """A function of the step's `fields`, for each item. None for a skipped bad sample."""
        return None

    def measure(self, field: str, function: Callable[[tuple[int, ...]], float]) -> Array | None:
        """A function of an array's shape, for each item. It reads only the index."""
        return None

    def key(self, position: int) -> str:
        """The key of an item's stored sample, for an error message."""
        return str(position)

    def _passing(self, test: Callable[[Sample], bool], rule: object) -> Items | None:
        """The items that pass a test. None if that needs `evaluate`, as for a `rule` with state.

        `test` is our own code, which looks only at the step's `fields` and depends only on `rule`.
        """
        return None

    def _classes(
        self, labels: Callable[[Sample], Sequence[Hashable]], rule: object
    ) -> list[tuple[str, Array]] | None:
        """Like `_passing`: each class as text, with the positions of its items."""
        return None

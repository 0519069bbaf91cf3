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

    def passing(self, test: Callable[[Sample], bool], cache_key: str | None = None) -> Items | None:
        """The items that pass a test of the step's `fields`.

        A `cache_key` promises that the result follows from those fields and the key alone. Samples
        that store the same values then share a call, and the result is kept in the cache folder.
        """
        return None

    def classes(
        self, labels: Callable[[Sample], Sequence[Hashable]], cache_key: str | None = None
    ) -> dict[str, Items] | None:
        """Each label as text, with its items. `cache_key` is as in `passing`."""
        return None


def cache_key_of(predicate: object) -> str | None:
    """What a predicate's method `cache_key()` says, with the name of its class.

    The method is not inherited, since a subclass may depend on more than its parent's key covers.
    """
    kind = type(predicate)
    method = vars(kind).get("cache_key")
    key = method(predicate) if callable(method) else None
    return None if key is None else f"{kind.__qualname__} {key}"

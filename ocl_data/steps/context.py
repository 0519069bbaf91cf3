"""What a step may know about the run that it is part of: seed, epoch and the shuffle switch."""

import contextvars
import inspect
import random
import weakref
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ocl_data.plan.seeds import EpochSeed, derive_seed

T = TypeVar("T")


def seed_of_key(key: str) -> int:
    """A sample's own seed, also if its name in the tar is not UTF-8."""
    return derive_seed(key.encode("utf-8", "backslashreplace").decode())


@dataclass
class Context:
    seed: int
    epoch: int | None = None  # None outside a loader.
    training: bool = True
    shuffle: bool = True
    draws: dict[int, int] = field(default_factory=dict)
    round: int = 0  # Tells the rounds of enclosing repeats apart. 0 in the first of all.
    orders: weakref.WeakKeyDictionary[object, int] = field(  # The seed of each shuffle so far.
        default_factory=weakref.WeakKeyDictionary
    )

    @classmethod
    def of(cls, seed: EpochSeed, *purpose: int | str) -> "Context":
        return cls(seed.key(*purpose), seed.epoch, seed.training, seed.shuffle)

    def next_seed(self, depth: int = 0) -> int:
        """Each depth of a Pipe counts its own seeds, so a later step changes no earlier one's."""
        self.draws[depth] = self.draws.get(depth, 0) + 1
        return derive_seed(self.seed, depth, self.draws[depth])


_active: contextvars.ContextVar[Context | None] = contextvars.ContextVar("context", default=None)


def active() -> Context | None:
    return _active.get()


def current() -> Context:
    """The active context or, outside any, a new one seeded by Python's global generator."""
    return _active.get() or Context(random.getrandbits(64))


def within(context: Context, make: Callable[[], Iterable[T]]) -> Generator[T, None, None]:
    """Iterate `make()` with `context` active while it runs, and only then."""
    iterator = None
    try:
        while True:
            token = _active.set(context)
            try:
                iterator = iterator or iter(make())
                item = next(iterator)
            except StopIteration:
                return
            finally:
                _active.reset(token)
            yield item
            del item
    finally:
        if isinstance(iterator, Generator):
            iterator.close()


class Asking:
    """A user's function that is given `rng`, `epoch` and `training` if it has such parameters."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        try:
            parameters = list(inspect.signature(function).parameters)[1:]
        except (TypeError, ValueError):
            parameters = []
        bound = getattr(function, "keywords", {})  # Of a functools.partial.
        free = set(parameters) - set(bound)
        self._names = [name for name in ("rng", "epoch", "training") if name in free]

    @property
    def wants_rng(self) -> bool:
        return "rng" in self._names

    def __call__(self, value: Any) -> Any:
        if not self._names:
            return self.function(value)
        context = current()
        known: dict[str, Any] = {"epoch": context.epoch or 0, "training": context.training}
        if self.wants_rng:
            known["rng"] = np.random.default_rng(context.next_seed())
        return self.function(value, **{name: known[name] for name in self._names})

"""Seeds the generators that steps draw from, and hides that from the rest of the program."""

import itertools
import random
import threading
import warnings
from collections.abc import Callable, Generator, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import cv2
import numpy as np
import torch

from ocl_data.errors import ConfigError
from ocl_data.loading import own_generators
from ocl_data.plan.seeds import derive_seed
from ocl_data.steps import context
from ocl_data.steps.context import Context

T = TypeVar("T")
_OPENCV_SEEDS = 2**31 - 1
_OPENCV_RANGE = np.zeros((1, 1)), np.full((1, 1), float(_OPENCV_SEEDS))


def _opencv_seed() -> int:
    """OpenCV's state cannot be read, so a seed that is drawn from it has to stand for it."""
    return int(cv2.randu(np.empty((1, 1)), *_OPENCV_RANGE).item())


def _swap_global(state: tuple[Any, ...] | None) -> tuple[Any, ...]:
    by_torch = torch.default_generator.get_state()
    before = random.getstate(), np.random.get_state(), by_torch, _opencv_seed()
    if state is not None:
        random.setstate(state[0])
        np.random.set_state(state[1])
        torch.default_generator.set_state(state[2])
        cv2.setRNGSeed(state[3])
    return before


@dataclass
class _Own:
    """A generator that a step holds."""

    generator: Any
    name: str
    first_state: int  # A digest of the state in which it was found.
    parked: Any  # The user's state while steps run, and the steps' state in between.
    seeding: int = 0  # The number of the `reseed` that it last followed.


class Generators:
    """The generators that steps draw from. Steps and their consumer each have a state of them.

    Args:
        use_global: False leaves the global ones entirely alone, for steps that never draw.
    """

    def __init__(self, use_global: bool = True) -> None:
        self.use_global = use_global
        self.seed = self.seedings = 0
        self._parked: tuple[Any, ...] | None = None
        self._own: dict[int, _Own] = {}
        self._holders: dict[int, tuple[object, list[_Own]]] = {}
        self._group_names: dict[object, str] = {}
        self._first_holders: dict[int, str] = {}  # By the digest of a state.

    def swap(self) -> None:
        """Change from the consumer's states to the steps', or back."""
        if self.use_global:
            self._parked = _swap_global(self._parked)
        for own in self._own.values():
            state, own.parked = own.parked, own_generators.get_state(own.generator)
            own_generators.set_state(own.generator, state)

    def _adopt(self, name: str, holder: object) -> tuple[object, list[_Own]]:
        found = list(own_generators.find(holder))
        shared = {own.first_state for one in found if (own := self._own.get(id(one.generator)))}
        held = []
        for generator, path, group in found:
            if id(generator) not in self._own:
                other = self._first_holders.setdefault(group[0], name)
                if other != name and group[0] not in shared:
                    raise _seeded_alike(other, name)
                first = self._group_names.setdefault(group, name + path)
                state = own_generators.get_state(generator)
                self._own[id(generator)] = _Own(generator, first, group[0], state)
            held.append(self._own[id(generator)])
        self._holders[id(holder)] = holder, held
        return holder, held

    def seed_own(self, name: str, holder: object) -> None:
        for own in (self._holders.get(id(holder)) or self._adopt(name, holder))[1]:
            if own.seeding != self.seedings:
                own.seeding = self.seedings
                own_generators.set_seed(own.generator, derive_seed(self.seed, own.name))


def _seeded_alike(first: str, second: str) -> ConfigError:
    return ConfigError(
        f"The steps {first!r} and {second!r} each hold a random generator with the same seed, so "
        "it is not clear whether they should draw alike. For independent draws, give them "
        "different seeds, or one generator to share. To treat an image and its mask alike, do "
        "both in one step."
    )


_active: ContextVar[Generators | None] = ContextVar("generators", default=None)


def reseed(seed: int, only_torch: bool = False) -> None:
    """Make all that is drawn from here on, torchvision's draws included, follow from `seed`.

    With `only_torch`, nothing may draw from the other global generators until the next call.
    """
    if (generators := _active.get()) is not None:
        generators.seed, generators.seedings = seed, generators.seedings + 1
    if generators is None or generators.use_global:
        torch.default_generator.manual_seed(seed)
        if not only_torch:
            random.seed(seed)
            np.random.seed(seed >> 32)  # Other bits than torch's, which runs the same algorithm.
            cv2.setRNGSeed(seed % _OPENCV_SEEDS)
    if (active := context.active()) is not None:
        active.seed, active.draws = seed, {}


def seed_own(name: str, holder: object) -> None:
    """Before a user's code runs, make the generators that it holds follow the last `reseed`."""
    if (generators := _active.get()) is not None:
        generators.seed_own(name, holder)


def _warn_of_threads() -> None:
    """Daemon threads are left out, since progress bars and loggers always have some."""
    if threading.current_thread() is not threading.main_thread() or any(
        not (t.daemon or t is threading.main_thread() or t.name.startswith(("ocl_data", "asyncio")))
        for t in threading.enumerate()
    ):
        warnings.warn(
            "Steps that may draw random numbers run beside other threads, and all threads share "
            "the global generators of Python, NumPy and torch. If another thread draws from them "
            "or loads too, neither its numbers nor the augmentation can be reproduced. Run steps "
            "in worker processes, or give the other threads generators of their own.",
            RuntimeWarning,
            stacklevel=1,
        )


def isolated(
    inside: Context, make: Callable[[], Iterable[T]], generators: Generators | None = None
) -> Generator[T, None, None]:
    """Iterate in a context, with states of the generators that the consumer never sees."""

    def seeded() -> Iterable[T]:
        reseed(inside.seed)
        return make()

    if generators is None:
        outer = _active.get()
        generators = Generators(outer is None or outer.use_global)
    items = context.within(inside, seeded)
    try:
        for number in itertools.count():
            if generators.use_global and number < 2:  # Other threads may start just after this one.
                _warn_of_threads()
            generators.swap()
            token = _active.set(generators)
            try:
                found = [next(items)]
            except StopIteration:
                return
            finally:
                _active.reset(token)
                generators.swap()
            yield found.pop()  # No local keeps the item, so its memory can be reused.
    finally:
        items.close()

"""Permutations and seeds as pure functions of coordinates, and the global generators."""

import functools
import random
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from ocl_data.transforms import context
from ocl_data.transforms.context import Context, derive_seed
from ocl_data.types import Array

T = TypeVar("T")
_TABLE_UP_TO = 1 << 16
_ROUNDS = 6


def scramble(values: Array, key: int | Array) -> Array:
    """64 well-mixed bits for each value, by SplitMix64's finaliser."""
    mixed: Array = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return np.asarray(mixed)


@functools.lru_cache(maxsize=8)
def _table(size: int, key: int) -> Array:
    return np.argsort(scramble(np.arange(size), key), kind="stable")


def permute(positions: Array, size: int, key: int) -> Array:
    """Where a random permutation of `range(size)` sends `positions`, without building it.

    Large sizes use a Feistel network, applied again until the result is in range. Neither way
    depends on NumPy's generators, whose streams may change between releases.
    """
    if size <= _TABLE_UP_TO:
        return _table(size, key)[positions]
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [derive_seed(key, number) for number in range(_ROUNDS)]
    values, outside = positions.astype(np.uint64), np.arange(len(positions))
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        for round_key in keys:
            left, right = right, left ^ (scramble(right, round_key) & mask)
        values[outside] = left << half | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def reseed(seed: int) -> None:
    """Make all that is drawn from here on, torchvision's draws included, follow from `seed`."""
    random.seed(seed)
    np.random.seed(seed >> 32)  # Other bits than torch's, which runs the same algorithm.
    torch.default_generator.manual_seed(seed)
    if (active := context.active()) is not None:
        active.seed, active.draws = seed, {}


def _swap(state: tuple[Any, ...] | None) -> tuple[Any, ...]:
    before = random.getstate(), np.random.get_state(), torch.default_generator.get_state()
    if state is not None:
        random.setstate(state[0])
        np.random.set_state(state[1])
        torch.default_generator.set_state(state[2])
    return before


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Put the global generators back as they were, whatever the block does to them."""
    theirs = _swap(None)
    try:
        yield
    finally:
        _swap(theirs)


def isolated(inside: Context, make: Callable[[], Iterable[T]]) -> Generator[T, None, None]:
    """Iterate in a context, with global generators of its own that the consumer never sees."""

    def seeded() -> Iterable[T]:
        reseed(inside.seed)
        return make()

    items, ours = context.within(inside, seeded), None
    try:
        while True:
            theirs = _swap(ours)
            try:
                found = [next(items)]
            except StopIteration:
                return
            finally:
                ours = _swap(theirs)
            yield found.pop()  # No local keeps the item, so its memory can be reused.
    finally:
        items.close()

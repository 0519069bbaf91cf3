"""Seeds and permutations as pure functions of their coordinates."""

import functools
from typing import NamedTuple

import numpy as np
import xxhash

from ocl_data.types import Array

_TABLE_UP_TO = 1 << 16
_ROUNDS = 6


def derive_seed(*coordinates: int | str) -> int:
    """64 bits that depend on every coordinate. A sum would make (1, 0) replay (0, 1)."""
    return xxhash.xxh3_64_intdigest(",".join(map(str, coordinates)).encode())


class EpochSeed(NamedTuple):
    """All that an epoch's randomness follows from. Evaluation always has epoch 0."""

    seed: int = 0
    epoch: int = 0
    training: bool = False
    shuffle: bool = False

    def key(self, *purpose: int | str) -> int:
        return derive_seed(self.seed, self.epoch, *purpose)

    def of_items(self, items: Array) -> list[int]:
        mixed = np.full(len(items), self.key("item"), np.uint64)
        for name in ("part", "row", "slot", "occurrence"):
            mixed = scramble(items[name], mixed)
        return list(mixed.tolist())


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


def permute_rounds(positions: Array, size: int, seed: EpochSeed, *purpose: int | str) -> Array:
    """Positions go on past `size`, and each round of that many has a permutation of its own."""
    rounds, within = np.divmod(positions, size)
    for one in np.unique(rounds).tolist():
        within[rounds == one] = permute(within[rounds == one], size, seed.key(*purpose, one))
    return np.asarray(rounds * size + within)

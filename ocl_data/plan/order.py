"""The order of an epoch: stored, shuffled as a whole, or shuffled within a few shards."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ocl_data.plan.seeds import EpochSeed, permute, permute_rounds, scramble
from ocl_data.types import Array

Reorder = Callable[[Array], Array]  # From positions in the epoch to positions among its items.


class Window(NamedTuple):
    starts: Array  # The position at which each shard's items begin, and the end.
    shards: int  # How many are read at a time.


def rank_bounds(size: int, world: int) -> Array:
    """Where each rank's range of positions begins, and the end. Lengths differ by at most one."""
    return np.arange(world + 1) * size // world


def epoch_order(size: int, window: Window | None, seed: EpochSeed, world: int) -> Reorder:
    if not seed.shuffle:
        return lambda positions: positions
    if window is None:
        return lambda positions: permute_rounds(positions, size, seed, "order")
    return _window_order(window, seed, world)


def _window_order(window: Window, seed: EpochSeed, world: int) -> Reorder:
    """Shards in a random order, cut into one range per rank, each shuffled within a window."""
    count = len(window.starts) - 1
    shards = permute(np.arange(count), count, seed.key("shards"))
    starts = np.concatenate([[0], np.cumsum(np.diff(window.starts)[shards])])
    bounds = rank_bounds(int(starts[-1]), world)

    @functools.lru_cache(maxsize=2)
    def of_rank(rank: int) -> Array:
        positions = np.arange(bounds[rank], bounds[rank + 1])
        nth = starts.searchsorted(positions, "right") - 1
        items = window.starts[shards[nth]] + positions - starts[nth]
        # The window moves on by one shard at each whole time t, and then holds the rank's shards t
        # to t + width - 1. Each item is read at a random time while its shard is in the window.
        nth, width = nth - nth[0], window.shards
        opens = np.maximum(nth - width + 1, 0)
        closes = np.minimum(nth, max(nth[-1] + 1 - width, 0)) + 1
        times = opens + (closes - opens) * (scramble(items, seed.key("window")) / 2.0**64)
        return np.asarray(items[np.argsort(times, kind="stable")])

    def order(positions: Array) -> Array:
        ranks = bounds.searchsorted(positions, "right") - 1
        found = np.empty_like(positions)
        for rank in np.unique(ranks).tolist():
            found[ranks == rank] = of_rank(rank)[positions[ranks == rank] - bounds[rank]]
        return found

    return order

"""What an epoch holds, before it is shuffled: a numbered set of items, computed on demand."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ocl_data.loading.randomness import permute, scramble
from ocl_data.transforms.context import Context, derive_seed
from ocl_data.types import Array

# `part` of a mix, `row` of that part, `slot` among the row's slices; `occurrence` tells repeats
# of one item apart.
ITEM = np.dtype([("part", "i8"), ("row", "i8"), ("slot", "i8"), ("occurrence", "u8")])


class Draw(NamedTuple):
    """The coordinates of one epoch's randomness. Evaluation always has epoch 0."""

    seed: int = 0
    epoch: int = 0
    training: bool = False
    shuffle: bool = False

    def key(self, *what: int | str) -> int:
        return derive_seed(self.seed, self.epoch, *what)

    def context(self, *what: int | str) -> Context:
        return Context(self.key(*what), self.epoch, self.training, self.shuffle)

    def seeds(self, items: Array) -> list[int]:
        mixed = np.full(len(items), self.key("item"), np.uint64)
        for name in ("part", "row", "slot", "occurrence"):
            mixed = scramble(items[name], mixed)
        return list(mixed.tolist())


def mark_round(items: Array, rounds: Array | int) -> Array:
    """Give the items of later rounds an occurrence of their own."""
    later = np.broadcast_to(rounds, len(items))
    marked = scramble(later, items["occurrence"])
    items["occurrence"] = np.where(later > 0, marked, items["occurrence"])
    return items


class Space(ABC):
    size: int
    endless = False  # Positions go on past `size`, which is then the length of one round.
    fixed = True  # A position has the same row in every epoch.

    @abstractmethod
    def take(self, positions: Array, draw: Draw) -> Array:
        """The items at some positions."""

    def all(self) -> Array:
        return self.take(np.arange(self.size), Draw())


class Rows(Space):
    def __init__(self, size: int, part: int = 0) -> None:
        self.size, self.part = size, part

    def take(self, positions: Array, draw: Draw) -> Array:
        items = np.zeros(len(positions), ITEM)
        items["part"], items["row"] = self.part, positions
        return items


class Subset(Space):
    def __init__(self, inner: Space, positions: Array) -> None:
        self.inner, self.positions = inner, positions
        self.size, self.fixed = len(positions), inner.fixed

    def take(self, positions: Array, draw: Draw) -> Array:
        return self.inner.take(self.positions[positions], draw)


class Span(Space):
    """From `start` on, and at most `count` items."""

    def __init__(self, inner: Space, start: int, count: int | None) -> None:
        self.inner, self.start, self.fixed = inner, start, inner.fixed
        self.endless = inner.endless and count is None
        if inner.endless:
            self.size = inner.size if count is None else count
        else:
            self.size = len(range(inner.size)[start:][:count])

    def take(self, positions: Array, draw: Draw) -> Array:
        return self.inner.take(positions + self.start, draw)


class Repeated(Space):
    def __init__(self, inner: Space, times: int | None) -> None:
        self.inner, self.fixed = inner, inner.fixed
        self.endless = bool(inner.size) and (times is None or (inner.endless and times > 0))
        self.size = inner.size if self.endless or times is None else inner.size * times

    def take(self, positions: Array, draw: Draw) -> Array:
        rounds, within = np.divmod(positions, max(self.inner.size, 1))
        return mark_round(self.inner.take(within, draw), rounds)


class Sliced(Space):
    """Item i of `inner` gives `counts[i]` items."""

    def __init__(self, inner: Space, counts: Array) -> None:
        self.inner, self.starts = inner, np.concatenate([[0], np.cumsum(counts)])
        self.size = int(self.starts[-1])

    def take(self, positions: Array, draw: Draw) -> Array:
        videos = self.starts.searchsorted(positions, "right") - 1
        items = self.inner.take(videos, draw)
        items["slot"] = positions - self.starts[videos]
        return items


def quotas(weights: Sequence[float], total: int) -> list[int]:
    """Whole numbers in proportion to `weights` that add up to `total`, by largest remainder."""
    exact = [Fraction(str(weight)) for weight in weights]
    whole = sum(exact)
    shares = [weight * total / whole for weight in exact]
    counts = [int(share) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda number: counts[number] - shares[number])
    for number in by_remainder[: total - sum(counts)]:
        counts[number] += 1
    return counts


def schedule(counts: Sequence[int]) -> tuple[Array, Array]:
    """Spread groups evenly: each position's group, and its number within the group."""
    times = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
    order, starts = np.argsort(times, kind="stable"), np.cumsum([0, *counts])
    groups = starts.searchsorted(order, "right") - 1
    return groups, order - starts[groups]


class Drawn(Space):
    """`counts[g]` items from each group g. No item repeats before its group is used up."""

    fixed = False

    def __init__(self, groups: Sequence[Space], counts: Sequence[int]) -> None:
        self.groups, self.counts, self.size = groups, counts, sum(counts)

    @cached_property
    def _schedule(self) -> tuple[Array, Array]:
        return schedule(self.counts)

    def take(self, positions: Array, draw: Draw) -> Array:
        items = np.zeros(len(positions), ITEM)
        groups, numbers = (column[positions] for column in self._schedule)
        for number in np.unique(groups).tolist():
            group, chosen = self.groups[number], groups == number
            rounds, within = np.divmod(numbers[chosen], group.size)
            if draw.shuffle:
                for one in np.unique(rounds).tolist():
                    key = draw.key("group", number, one)
                    within[rounds == one] = permute(within[rounds == one], group.size, key)
            else:  # Successive epochs go on through the group.
                within = (within + draw.epoch * self.counts[number]) % group.size
            # A row may be in several groups, so the group is part of the occurrence.
            items[chosen] = mark_round(group.take(within, draw), rounds * len(self.groups) + number)
        return items

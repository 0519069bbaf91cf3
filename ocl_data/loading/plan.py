"""Which items each rank gets at each step: arithmetic on the data, the seed and the epoch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ocl_data.errors import ConfigError
from ocl_data.loading.randomness import permute, scramble
from ocl_data.loading.spaces import Draw, Space
from ocl_data.transforms.bucketing import Bucket
from ocl_data.types import Array

Order = Callable[[Array], Array]


class Leg(NamedTuple):
    """A stretch of an epoch that was run with one number of ranks and one batch size."""

    world: int
    batch: int
    steps: int


class Seat(NamedTuple):
    """One rank's place in an epoch, after the `earlier` legs of a resumed one."""

    rank: int
    world: int
    batch: int
    earlier: tuple[Leg, ...] = ()

    @property
    def legs(self) -> list[Leg]:
        return [*self.earlier, Leg(self.world, self.batch, 0)]


class Window(NamedTuple):
    starts: Array  # The position at which each shard's items begin, and the end.
    shards: int  # How many are read at a time.


def lanes(size: int, world: int) -> Array:
    """Where each rank's stretch begins, and the end. Their lengths differ by at most one."""
    return np.arange(world + 1) * size // world


def even_cuts(size: int, batch: int, steps: int) -> list[int]:
    """Cut `size` samples into `steps` batches if halving the last one does it, else one fewer."""
    cuts = [*range(0, size, batch), size]
    if len(cuts) - 1 < steps and cuts[-1] - cuts[-2] > 1:
        cuts.insert(-1, (cuts[-2] + cuts[-1] + 1) // 2)
    return cuts


@dataclass
class Plan:
    space: Space
    training: bool
    window: Window | None = None

    def _units(self, seat: Seat) -> tuple[int, int]:
        """How many units the epoch has, and how many a rank takes at each step."""
        return self.space.size, seat.batch

    def check(self, seat: Seat, name: str) -> None:
        size, batch = self._units(seat)
        least = seat.world * (batch if self.training else 1)
        if self.space.endless and not self.training:
            raise ConfigError(f"The {name} split repeats for ever. Give `Repeat` its `times`.")
        if size >= least or self.space.endless:
            return
        if self.training:
            raise ConfigError(
                f"The {name} split has {self.space.size} samples, fewer than one batch of "
                f"{seat.batch} on each of {seat.world} rank(s). Lower `batch_size`, or add data."
            )
        raise ConfigError(
            f"The {name} split has {self.space.size} samples, too few to give each of "
            f"{seat.world} rank(s) one. Evaluate on fewer devices, or add data."
        )

    def _consumed(self, seat: Seat) -> list[int]:
        """The units that each earlier leg took. Some are handed back if no step would be left."""
        size = self._units(seat)[0]
        taken: list[int] = []
        for number, leg in enumerate(seat.earlier):
            after = seat.legs[number + 1]
            count = leg.world * self._units(Seat(0, leg.world, leg.batch))[1] * leg.steps
            if not self.space.endless:
                per_rank = self._units(Seat(0, after.world, after.batch))[1]
                count = min(count, size - sum(taken) - after.world * per_rank)
            taken.append(count - count % leg.world if self.window else count)
        return taken

    def steps(self, seat: Seat) -> int | None:
        """The steps that this rank has left after the earlier legs. None if there is no end."""
        if self.space.endless:
            return None
        size, batch = self._units(seat)
        if not self.training:
            return len(self._eval_cuts(seat)) - 1
        return (size - sum(self._consumed(seat))) // (seat.world * batch)

    def _eval_cuts(self, seat: Seat) -> Array:
        size, batch = self._units(seat)
        start, stop = lanes(size, seat.world)[seat.rank : seat.rank + 2].tolist()
        longest = -(-size // seat.world)
        cuts: Array = start + np.array(even_cuts(stop - start, batch, -(-longest // batch)))
        return cuts

    def _positions(self, seat: Seat) -> Callable[[int], Array]:
        """From a step to its positions in the epoch's order."""
        size, batch = self._units(seat)
        if not self.training:
            cuts = self._eval_cuts(seat)
            return lambda step: np.arange(cuts[step], cuts[step + 1])
        consumed = self._consumed(seat)
        if self.window is None:
            first = sum(consumed) + seat.rank * batch + np.arange(batch)
            return lambda step: first + step * seat.world * batch

        def in_lane(step: int) -> Array:
            start = lanes(size - sum(consumed), seat.world)[seat.rank]
            positions: Array = start + step * batch + np.arange(batch)
            for number in reversed(range(len(consumed))):  # What is left: the ends of old lanes.
                world = seat.earlier[number].world
                each = consumed[number] // world
                left = lanes(size - sum(consumed[:number]), world) - each * np.arange(world + 1)
                positions = positions + each * left.searchsorted(positions, "right")
            return positions

        return in_lane

    def order(self, draw: Draw, world: int) -> Order:
        """From positions in the epoch to positions in the space."""
        size = self.space.size
        if not draw.shuffle:
            return lambda positions: positions
        if self.window is not None:
            return _window_order(self.window, draw, world)

        def shuffled(positions: Array) -> Array:
            rounds, within = np.divmod(positions, size)
            for one in np.unique(rounds).tolist():
                within[rounds == one] = permute(within[rounds == one], size, draw.key("order", one))
            return np.asarray(rounds * size + within)

        return shuffled

    def batches(self, draw: Draw, seat: Seat) -> Callable[[int], Array]:
        """From a step, counted after the earlier legs, to its items."""
        positions, order = self._positions(seat), self.order(draw, seat.legs[0].world)
        return lambda step: self.space.take(order(positions(step)), draw)


def _window_order(window: Window, draw: Draw, world: int) -> Order:
    """Shards in a random order, cut into one lane per rank, each shuffled within a window."""
    count = len(window.starts) - 1
    shards = permute(np.arange(count), count, draw.key("shards"))
    starts = np.concatenate([[0], np.cumsum(np.diff(window.starts)[shards])])
    bounds = lanes(int(starts[-1]), world)

    @functools.lru_cache(maxsize=2)
    def lane(number: int) -> Array:
        positions = np.arange(bounds[number], bounds[number + 1])
        nth = starts.searchsorted(positions, "right") - 1
        items = window.starts[shards[nth]] + positions - starts[nth]
        # Between the times t and t + 1, the lane's shards t to t + width - 1 are open.
        nth, width = nth - nth[0], window.shards
        opens = np.maximum(nth - width + 1, 0)
        closes = np.minimum(nth, max(nth[-1] + 1 - width, 0)) + 1
        times = opens + (closes - opens) * (scramble(items, draw.key("window")) / 2.0**64)
        return np.asarray(items[np.argsort(times, kind="stable")])

    def order(positions: Array) -> Array:
        numbers = bounds.searchsorted(positions, "right") - 1
        found = np.empty_like(positions)
        for number in np.unique(numbers).tolist():
            found[numbers == number] = lane(number)[positions[numbers == number] - bounds[number]]
        return found

    return order


class BucketPlan(Plan):
    """Its units are whole batches. Their sizes, and so their number, are alike in every epoch."""

    def __init__(
        self, space: Space, training: bool, bucket: Bucket, sizes: Array, seat: Seat
    ) -> None:
        super().__init__(space, training)
        bounds = sizes
        if training and len(sizes):  # Samples count as the largest of their class, and mix in it.
            marks = np.linspace(0, 1, bucket.n_buckets + 1)[1:]
            edges = np.quantile(sizes, marks, method="higher")
            bounds = edges[edges.searchsorted(sizes)]
        batch = self._batch = bucket.batch_size or seat.batch
        self._bounds: Array = bounds
        self._used = len(sizes) - (len(sizes) % batch if training and not bucket.budget else 0)
        cuts = (
            bucket.cuts(np.sort(bounds)[: self._used].tolist(), seat.batch) if self._used else [0]
        )
        self._cuts = cuts if training else _split_until_even(cuts, seat.world)

    def _units(self, seat: Seat) -> tuple[int, int]:
        return len(self._cuts) - 1, 1

    def check(self, seat: Seat, name: str) -> None:
        super().check(seat._replace(batch=self._batch), name)

    @property
    def batch_count(self) -> int:
        return len(self._cuts) - 1

    def batches(self, draw: Draw, seat: Seat) -> Callable[[int], Array]:
        kept = self.order(draw, seat.world)(np.arange(self._used))
        ordered = kept[np.argsort(self._bounds[kept], kind="stable")]
        positions, count = self._positions(seat), len(self._cuts) - 1

        def items(step: int) -> Array:
            unit = positions(step)
            [number] = permute(unit, count, draw.key("buckets")) if draw.shuffle else unit
            return self.space.take(ordered[self._cuts[number] : self._cuts[number + 1]], draw)

        return items


def _split_until_even(cuts: Sequence[int], world: int) -> list[int]:
    """Halve the fullest batches until every rank gets as many, as far as that is possible."""
    cuts = list(cuts)
    while (len(cuts) - 1) % world and (sizes := np.diff(cuts)).max() > 1:
        fullest = int(sizes.argmax())
        cuts.insert(fullest + 1, cuts[fullest] + int(sizes[fullest]) // 2)
    return cuts

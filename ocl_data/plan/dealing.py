"""Deals an epoch's items out to ranks and steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ocl_data.errors import ConfigError
from ocl_data.plan.items import Items
from ocl_data.plan.order import Window, epoch_order, rank_bounds
from ocl_data.plan.seeds import EpochSeed
from ocl_data.types import Array


class EpochSegment(NamedTuple):
    """Steps of an epoch that were run with one number of ranks and one batch size."""

    world: int
    batch: int
    steps: int


class RankShare(NamedTuple):
    """One rank's share of an epoch or, after a resume on other ranks, of what `earlier` left."""

    rank: int
    world: int
    batch: int
    earlier: tuple[EpochSegment, ...] = ()


@dataclass
class Plan:
    """Deals out units, which are single items here, and whole batches in a `BucketPlan`."""

    items: Items
    training: bool
    window: Window | None = None
    bucketed_batches: int | None = None

    def _units(self, batch: int) -> tuple[int, int]:
        """How many units the epoch has, and how many a rank takes at each step."""
        bucketed = self.bucketed_batches
        return (self.items.size, batch) if bucketed is None else (bucketed, 1)

    def identity(self) -> str:
        """Equal only for plans of the same units."""
        return self.items.identity()

    def check(self, share: RankShare, name: str) -> None:
        size, batch = self._units(share.batch)
        if self.items.endless or size >= share.world * (batch if self.training else 1):
            return
        if self.training:
            raise ConfigError(
                f"The {name} split has {self.items.size} samples, fewer than one batch of "
                f"{share.batch} on each of {share.world} rank(s). Lower `batch_size`, or add data."
            )
        raise ConfigError(
            f"The {name} split has {self.items.size} samples, too few to give each of "
            f"{share.world} rank(s) one. Evaluate on fewer devices, or add data."
        )

    def _consumed(self, share: RankShare) -> list[int]:
        """The units that each earlier segment took.

        The next one is left enough for a step, which only a state before version 3 asks for.
        """
        taken: list[int] = []
        later: list[EpochSegment | RankShare] = [*share.earlier[1:], share]
        for segment, after in zip(share.earlier, later, strict=False):
            size, batch = self._units(segment.batch)
            count = segment.world * batch * segment.steps
            if not self.items.endless:
                count = min(count, size - sum(taken) - after.world * self._units(after.batch)[1])
            taken.append(count - count % segment.world if self.window else count)
        return taken

    def steps(self, share: RankShare) -> int | None:
        """The steps that this rank has left after the earlier segments. None if there is no end."""
        if self.items.endless:
            return None
        if not self.training:
            return len(self._evaluation_cuts(share)) - 1
        size, batch = self._units(share.batch)
        return (size - sum(self._consumed(share))) // (share.world * batch)

    def steps_without_repeats(self, share: RankShare) -> int | None:
        """As `steps`, but 0 if the earlier segments have left less than one global batch."""
        size, batch = self._units(share.batch)
        taken = sum(one.world * self._units(one.batch)[1] * one.steps for one in share.earlier)
        too_few = self.training and not self.items.endless and size - taken < share.world * batch
        return 0 if too_few else self.steps(share)

    def _evaluation_cuts(self, share: RankShare) -> list[int]:
        """Where a rank's batches begin. One that would be a step short halves its last batch."""
        size, batch = self._units(share.batch)
        start, stop = rank_bounds(size, share.world)[share.rank : share.rank + 2].tolist()
        cuts, most_steps = [*range(start, stop, batch), stop], -(-size // (share.world * batch))
        if len(cuts) - 1 < most_steps and cuts[-1] - cuts[-2] > 1:
            cuts.insert(-1, (cuts[-2] + cuts[-1] + 1) // 2)
        return cuts

    def _positions(self, share: RankShare) -> Callable[[int], Array]:
        """From a step to its positions in the epoch's order."""
        size, batch = self._units(share.batch)
        if not self.training:
            cuts = self._evaluation_cuts(share)
            return lambda step: np.arange(cuts[step], cuts[step + 1])
        consumed = self._consumed(share)
        if self.window is None:
            first = sum(consumed) + share.rank * batch + np.arange(batch)
            return lambda step: first + step * share.world * batch

        def in_own_range(step: int) -> Array:
            start = rank_bounds(size - sum(consumed), share.world)[share.rank]
            positions: Array = start + step * batch + np.arange(batch)
            for number in reversed(range(len(consumed))):  # Skip what each earlier rank took.
                world = share.earlier[number].world
                each, bounds = consumed[number] // world, size - sum(consumed[:number])
                left = rank_bounds(bounds, world) - each * np.arange(world + 1)
                positions = positions + each * left.searchsorted(positions, "right")
            return positions

        return in_own_range

    def batches(self, seed: EpochSeed, share: RankShare) -> Callable[[int], Array]:
        """From a step, counted after the earlier segments, to its items."""
        first_world = (share.earlier[0] if share.earlier else share).world
        order = epoch_order(self.items.size, self.window, seed, first_world)
        positions = self._positions(share)
        return lambda step: self.items.take(order(positions(step)), seed)

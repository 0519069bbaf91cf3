"""An epoch whose batches each hold items of a similar size."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ocl_data.plan.dealing import Plan, RankShare
from ocl_data.plan.items import Items, digest
from ocl_data.plan.order import epoch_order
from ocl_data.plan.seeds import EpochSeed, permute
from ocl_data.types import Array


class Buckets(NamedTuple):
    """What the `plan` of a step that forms batches returns.

    Attributes:
        sizes: Of each item.
        classes: In training, items are shuffled within each of this many ranges of sizes.
        cuts: From ascending sizes and the loader's batch size to where each batch begins, and
            where the last one ends.
    """

    sizes: Array
    classes: int
    cuts: Callable[[Sequence[float], int], list[int]]


class BucketPlan(Plan):
    """The sizes of its batches, and so their number, are the same in every epoch.

    `batch` is the number of items in a batch, or None if that varies.
    """

    def __init__(
        self, items: Items, training: bool, buckets: Buckets, batch: int | None, share: RankShare
    ) -> None:
        self._sizes = sizes = buckets.sizes
        if training and len(sizes):  # Each item counts as the largest of its class.
            marks = np.linspace(0, 1, buckets.classes + 1)[1:]
            edges = np.quantile(sizes, marks, method="higher")
            self._sizes = edges[edges.searchsorted(sizes)]
        self._used = len(sizes) - (len(sizes) % batch if training and batch else 0)
        ascending = np.sort(self._sizes)[: self._used].tolist()
        cuts = buckets.cuts(ascending, share.batch) if self._used else [0]
        # Every rank should get as many evaluation batches, so the fullest ones are halved.
        while not training and (len(cuts) - 1) % share.world and (full := np.diff(cuts)).max() > 1:
            cuts.insert(full.argmax() + 1, cuts[full.argmax()] + int(full.max()) // 2)
        self._cuts = cuts
        super().__init__(items, training, bucketed_batches=len(cuts) - 1)

    def identity(self) -> str:
        sizes, cuts = np.asarray(self._sizes, np.float64), np.array(self._cuts, np.int64)
        return f"buckets({super().identity()}, {digest(sizes)}, {digest(cuts)})"

    def batches(self, seed: EpochSeed, share: RankShare) -> Callable[[int], Array]:
        kept = epoch_order(self.items.size, None, seed, share.world)(np.arange(self._used))
        ordered = kept[np.argsort(self._sizes[kept], kind="stable")]
        positions, count = self._positions(share), len(self._cuts) - 1

        def items(step: int) -> Array:
            unit = positions(step)
            [number] = permute(unit, count, seed.key("buckets")) if seed.shuffle else unit
            return self.items.take(ordered[self._cuts[number] : self._cuts[number + 1]], seed)

        return items

"""Steps that keep the samples before or after a position in the split."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ocl_data.errors import ConfigError, require_count, require_positive
from ocl_data.plan.items import Items
from ocl_data.steps.base import Transform
from ocl_data.steps.effect import CHOOSES, Effect
from ocl_data.steps.pipe import Pipe
from ocl_data.steps.stored_fields import StoredFields
from ocl_data.types import Sample


class Take(Transform):
    """Keeps the first `count` samples of the whole split, in stored order."""

    def __init__(self, count: int) -> None:
        require_count(count=count)
        self.count = count

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).take(self.count)

    def effect(self) -> Effect:
        return replace(CHOOSES, counts_split=True, endless=False)

    def plan(self, items: Items, stored: StoredFields) -> Items:
        return items.span(0, self.count)


class TakePerWorker(Transform):
    """Keeps what another loader gives if it deals shards to its workers and stops each one early.

    The sample that is stored at position p belongs to worker `p // shard_size % len(counts)`, and
    so do its clips. Worker w keeps its first `counts[w]` items. They come in stored order, for
    any number of our own workers and ranks. It needs a planned epoch.
    """

    def __init__(self, counts: Sequence[int], shard_size: int) -> None:
        require_count(shard_size=shard_size, **{f"counts[{n}]": c for n, c in enumerate(counts)})
        require_positive(shard_size=shard_size, **{"len(counts)": len(counts)})
        self.counts, self.shard_size = tuple(counts), shard_size

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        raise ConfigError(
            "TakePerWorker goes by stored positions, which a stream does not have. Use it on one "
            "split with an index (`ocl-data index`), behind planned steps only."
        )

    def effect(self) -> Effect:
        return CHOOSES

    def plan(self, items: Items, stored: StoredFields) -> Items | None:
        if items.endless or not items.fixed:
            return None
        workers = items.rows() // self.shard_size % len(self.counts)
        kept = [np.flatnonzero(workers == n)[:count] for n, count in enumerate(self.counts)]
        return items.select(np.sort(np.concatenate(kept)))


class Skip(Transform):
    """Drops the first `count` samples of the whole split, in stored order."""

    def __init__(self, count: int) -> None:
        require_count(count=count)
        self.count = count

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).skip(self.count)

    def effect(self) -> Effect:
        return replace(CHOOSES, counts_split=True)

    def plan(self, items: Items, stored: StoredFields) -> Items:
        return items.span(self.count)

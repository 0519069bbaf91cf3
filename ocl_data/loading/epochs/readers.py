"""The samples that one worker of one rank reads in a streamed epoch."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ocl_data.errors import ConfigError
from ocl_data.loading.chain import Step, effects, stream_steps
from ocl_data.loading.fetching import Fetched, ahead, announced
from ocl_data.loading.monitor import Monitor
from ocl_data.loading.pipeline import Input, Pipeline
from ocl_data.loading.randomness import isolated, reseed
from ocl_data.plan.items import Items, Weighted, mark_round
from ocl_data.plan.order import epoch_order, rank_bounds
from ocl_data.plan.seeds import EpochSeed
from ocl_data.steps import endless
from ocl_data.steps.base import require_sample
from ocl_data.steps.context import Context
from ocl_data.steps.pipe import Pipe
from ocl_data.types import Array, Sample

_Portion = tuple[int, int, int]  # From a to b of c.
_Samples = Callable[["WorkerPlace", bool], Iterable[Sample]]  # The flag asks for the stored order.


class WorkerPlace(NamedTuple):
    """One of the `world * workers` processes that divide a stream."""

    rank: int = 0
    world: int = 1
    worker: int = 0
    workers: int = 1
    block: int = 32  # The items that it fetches at a time.
    round: int = 0  # How often it has run out and begun again.
    portion: _Portion | None = None  # In place of an even share.

    @property
    def number(self) -> int:
        return self.worker * self.world + self.rank

    @property
    def total(self) -> int:
        return self.world * self.workers


@dataclass
class Streams:
    """The streams of samples in one epoch."""

    pipeline: Pipeline
    seed: EpochSeed
    monitor: Monitor

    def samples(self, reader: WorkerPlace) -> Pipe:
        """A reader's samples before they are batched."""
        pipeline, mix = self.pipeline, self.pipeline.streamed_mix
        read = self._of_mix(mix) if mix else self._of_input(pipeline.inputs[0], pipeline.items)
        # A reader's share of a part may run out before its share of the mix, and would repeat.
        alike = mix is not None and not self.seed.training
        samples = self._through(read, pipeline.stream_steps, reader, alike)
        last = f"The {pipeline.stream_steps[-1]}" if pipeline.stream_steps else "A step"
        return samples.map(lambda sample: require_sample(sample, last))

    def _blocks(self, items: Items, reader: WorkerPlace, seed: EpochSeed) -> Iterator[Array]:
        """A rank gets a range of the epoch's order, and its workers take blocks of it in turn."""
        start, stop = rank_bounds(items.size, reader.world)[reader.rank : reader.rank + 2].tolist()
        passed = 0
        if portion := reader.portion:
            start, stop = (bound * items.size // portion[2] for bound in portion[:2])
            reader = reader._replace(worker=0, workers=1)
            if not (self.seed.shuffle or items.endless):  # Successive epochs go on through it.
                passed = seed.epoch * (portion[1] - portion[0])
        block = max(min(reader.block, -(-(stop - start) // reader.workers)), 1)
        order = epoch_order(items.size, self.pipeline.window, seed, reader.world)
        firsts = range(start, stop, block)[reader.worker :: reader.workers]
        for offset in itertools.count(0, items.size) if items.endless and firsts else [0]:
            for first in firsts:
                within = np.arange(first, min(first + block, stop)) - start + passed
                positions = order(offset + start + within % (stop - start))
                yield mark_round(items.take(positions, self.seed), reader.round)
            if items.endless:
                endless.round_ended()

    def _of_input(self, one: Input, items: Items) -> _Samples:
        pipeline, monitor = self.pipeline, self.monitor

        def read(reader: WorkerPlace, in_order: bool) -> Iterator[Sample]:
            seed = self.seed._replace(shuffle=self.seed.shuffle and not in_order)
            if not one.source.indexed:
                share = reader.number, reader.total, pipeline.options.buffer_size, reader.round
                yield from one.source.stream(seed, *share, monitor)
                return
            blocks = announced(pipeline, self._blocks(items, reader, seed))
            guard = endless.Guard("Skipping bad samples")
            for fetched in ahead((Fetched(pipeline.inputs, b, seed, monitor) for b in blocks), 1):
                guard.took(len(fetched))
                yield from guard.outputs(fetched.samples(pipeline.item_steps, monitor, True))

        return read

    def _of_part(self, part: int, reader: WorkerPlace, portion: _Portion) -> Iterator[Sample]:
        """A mix's part without end: when its portion runs out, a reader reads others' shares."""
        one, empty = self.pipeline.inputs[part], 0
        read = self._of_input(one, one.chain.items)
        for round in itertools.count():
            worker, rank = divmod((reader.number + round) % reader.total, reader.world)
            other = reader._replace(rank=rank, worker=worker, round=reader.round + round)
            other = other._replace(block=1, portion=None if round else portion)
            empty += bool(round)
            for sample in self._through(read, one.chain.rest, other):
                empty = 0
                yield sample
            if empty == reader.total:
                raise ConfigError(f"Part {part} of the mix yields no samples.")

    def _of_mix(self, mix: Weighted) -> _Samples:
        def read(reader: WorkerPlace, in_order: bool) -> Iterator[Sample]:
            start, stop = rank_bounds(mix.size, reader.total)[reader.number : reader.number + 2]
            before, after = mix.schedule.before(start), mix.schedule.before(stop)
            parts, _ = mix.schedule.at(np.arange(start, stop))
            portions = enumerate(zip(before, after, mix.counts, strict=True))
            streams = [endless.finite(self._of_part(n, reader, portion)) for n, portion in portions]
            own = Pipe(parts.tolist()).shuffle(1 if in_order else mix.size)
            return (next(streams[part]) for part in own)

        return read

    def _through(
        self, read: _Samples, steps: Sequence[Step], reader: WorkerPlace, alike: bool = False
    ) -> Pipe:
        """A reader's samples after `steps`.

        Up to the last step that counts over the whole split, every reader runs all of the split,
        in stored order, and the samples are dealt out only then. With `alike`, every reader reads
        all of it even if no step counts.
        """
        counting = (n for n, s in enumerate(steps, 1) if any(e.counts_split for e in effects([s])))
        shared, repeats = max(counting, default=0), itertools.count()

        def next_round() -> int:  # A `Repeat` comes back for more.
            return next(repeats) << 32

        def dealt() -> Iterator[Sample]:
            round = reader.round + next_round()
            if not (shared or alike):
                yield from read(reader._replace(round=round), False)
                return
            whole = Pipe(lambda: read(WorkerPlace(round=reader.round + next_round()), True))
            counted = stream_steps(steps[:shared], whole, self.monitor)
            context = Context.of(self.seed._replace(shuffle=False), "shared", round)
            numbered = Pipe(isolated(context, lambda: counted)).enumerate()
            own = numbered.shard(reader.total, reader.number)
            for number, sample in own.shuffle(self.pipeline.options.buffer_size):
                reseed(self.seed.key("dealt", number, round))
                yield sample

        return stream_steps(steps[shared:], Pipe(dealt), self.monitor)

"""An epoch whose samples pass through generators, so that ranks must agree on where it ends."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from ocl_data.errors import ConfigError
from ocl_data.loading import ranks
from ocl_data.loading.chain import may_draw, run_on_stream, stream_steps
from ocl_data.loading.collate import Allocate, Collator, private
from ocl_data.loading.epochs.base import Epoch, Result, Task
from ocl_data.loading.epochs.readers import Streams, WorkerPlace
from ocl_data.loading.epochs.sharing import shared_out
from ocl_data.loading.monitor import BadSamples, Monitor
from ocl_data.loading.randomness import Generators, isolated, reseed
from ocl_data.loading.workers.pool import Batches, Worker
from ocl_data.loading.workers.producer import BatchProducer
from ocl_data.plan.dealing import Plan
from ocl_data.steps.context import Context
from ocl_data.steps.pipe import Pipe
from ocl_data.steps.streams import batched
from ocl_data.types import Sample

log = logging.getLogger(__name__)
_NONE: Any = object()


class StreamedEpoch(Epoch):
    def _plan_and_length(self) -> tuple[Plan, int | None]:
        pipeline, world, training = self.pipeline, self.share.world, self.pipeline.options.training
        plan, batch = Plan(pipeline.items, training), pipeline.samples_per_batch(self.share.batch)
        if self.size is not None and batch:
            if self.size < world * batch:
                raise ConfigError(
                    f"train_size is {self.size}, fewer than one batch of {batch} on each of "
                    f"{world} rank(s). Lower `batch_size`."
                )
            return plan, self.size // (world * batch)
        if training and world > 1 and not ranks.connected():
            raise ConfigError(
                "Ranks of a streamed split agree on its end through torch.distributed, which is "
                "not initialised. Initialise it, or give `train_size` and a fixed batch size."
            )
        return plan, None

    def _work(self, task: Task, worker: Worker, monitor: Monitor) -> Iterator[Result]:
        pipeline, (seed, share, *_), rest = self.pipeline, task, list[Sample]()
        rank = (share.rank + task.round) % share.world  # One that has run out reads another's.
        place = WorkerPlace(rank, share.world, worker.number, worker.total, share.batch, task.round)
        samples = Streams(pipeline, seed, monitor).samples(place)
        collators = self._filled(samples, share.batch, worker.allocate, rest, monitor)
        if batcher := pipeline.batcher:
            form = batcher.transform.batches  # type: ignore[attr-defined]
            groups = run_on_stream(batcher, lambda s: form(s, share.batch), samples, monitor)
            done = (list(stream_steps(pipeline.steps_in_batch, Pipe(g), monitor)) for g in groups)
            collators = self._of_groups(done, worker.allocate, monitor)
        key = seed.key(share.rank, worker.number, task.round)
        for batch in self._finished(collators, task, key, monitor):
            yield Result([batch], monitor.bad.take())
        shards = (monitor.origins.shard(str(sample.get("__key__", ""))) for sample in rest)
        yield Result([], monitor.bad.take(), list(zip(rest, shards, strict=True)))

    def _filled(
        self,
        samples: Iterable[Sample],
        size: int,
        allocate: Allocate,
        rest: list[Sample],
        monitor: Monitor,
    ) -> Iterator[Collator]:
        """Full batches. The samples that are left over go to `rest`."""
        uneven: set[str] = set()
        collator = self.collation.collator(size, allocate, uneven)
        for sample in samples:
            collator.add(sample)
            if len(collator.samples) == size:
                self._remove_lacking(collator, monitor)
            if len(collator.samples) == size:
                yield collator
                collator = self.collation.collator(size, allocate, uneven)
        self._remove_lacking(collator, monitor)
        rest += collator.samples

    def _of_groups(
        self, groups: Iterable[list[Sample]], allocate: Allocate, monitor: Monitor
    ) -> Iterator[Collator]:
        for group in groups:
            collator = self.collation.collator(len(group), allocate, set())
            for sample in group:
                collator.add(sample)
            self._remove_lacking(collator, monitor)
            if collator.samples:
                yield collator

    def _finished(
        self, collators: Iterable[Collator], task: Task, key: int, monitor: Monitor
    ) -> Iterator[Any]:
        """Batches after collation and the batch steps."""

        def collated() -> Iterator[Any]:
            for number, collator in enumerate(collators):
                reseed(task.seed.key("batch", number, key))
                yield self._collated(collator, monitor)

        steps = self.pipeline.batch_steps
        batches = stream_steps(steps, Pipe(collated), monitor)
        return iter(batches.map(self.collation.to_tensors) if steps else batches)

    def _own_share(self, task: Task, producer: BatchProducer) -> Batches:
        """Once through this rank's share. What its workers leave over is batched together."""
        rest, monitor = list[tuple[Sample, str]](), Monitor()
        yield from self._received(task, producer, rest)
        for sample, shard in rest:
            monitor.origins.note_reading(str(sample.get("__key__", "")), shard)
        groups = batched((one for one, _ in rest), task.share.batch, drop_last=task.seed.training)
        checking = Monitor(BadSamples(self.pipeline.options.reading.skip_bad), monitor.origins)
        key = task.seed.key("rest", task.share.rank, task.round)
        batches = isolated(
            Context.of(task.seed, key),
            lambda: self._finished(self._of_groups(groups, private, checking), task, key, monitor),
            Generators(may_draw(self.pipeline.batch_steps) or self.collation.function is not None),
        )
        yield from producer.watched(batches, monitor.origins.activity)
        self._report(task, checking.bad.take())

    def batches(self, task: Task, producer: BatchProducer) -> Batches:
        """All batches of the epoch. To resume, the loader drops the first ones."""
        self.skipped = self._seen = 0
        if not task.seed.training:
            return self._at_least_one(task, producer)
        if self.length is None and task.share.world > 1 and not task.repeating:
            return self._each_once(task, producer)
        return self._in_step(task, producer)

    def _each_once(self, task: Task, producer: BatchProducer) -> Batches:
        with contextlib.closing(self._own_share(task, producer)) as own:
            batches = shared_out(own, task.share)
            if (first := next(batches, _NONE)) is _NONE:
                raise self._no_batch()
            yield first
            del first
            yield from batches

    def _at_least_one(self, task: Task, producer: BatchProducer) -> Batches:
        """In evaluation, ranks may differ in their steps, but each needs one."""
        with contextlib.closing(self._own_share(task, producer)) as own:
            first, world = next(own, _NONE), task.share.world
            found = ranks.gather(first is not _NONE) if world > 1 else [first is not _NONE]
            if not all(found):
                raise ConfigError(
                    f"The {self.pipeline.options.name} split yields no sample on rank "
                    f"{found.index(False)} of {world}. Evaluate on fewer devices, or check its "
                    "filters."
                )
            yield first
            yield from own

    def _in_step(self, task: Task, producer: BatchProducer) -> Batches:
        """As many batches as the length says or, without one, as the longest rank has."""
        name, share, length, ran_out = self.pipeline.options.name, task.share, self.length, False
        with (
            contextlib.closing(self._own_share(task, producer)) as own,
            contextlib.closing(self._repeats(task, producer)) as repeats,
        ):
            for step in itertools.islice(itertools.count(), length):
                batch = next(own, _NONE)
                found = batch is not _NONE
                if length is None and not (ranks.on_any(found) if share.world > 1 else found):
                    if not step:
                        raise self._no_batch()
                    return
                if not found:
                    if not ran_out:
                        log.warning(
                            "Rank %d ran out of %s data after %d batches, and repeats samples to "
                            "keep in step until the epoch ends. Without `train_size`, an epoch "
                            "has no sample twice.",
                            *(share.rank, name, step),
                        )
                    batch, ran_out = next(repeats), True
                if step + 1 == length and next(own, _NONE) is not _NONE:
                    log.warning(
                        "Rank %d stops after the %d batches that %s_size allows, with data left. "
                        "Without it, an epoch goes on to the end of the data.",
                        *(share.rank, length, name),
                    )
                yield batch

    def _repeats(self, task: Task, producer: BatchProducer) -> Batches:
        """More batches for a rank that has run out before the others."""
        empty = 0
        for round in itertools.count(1):
            empty += 1
            with contextlib.closing(self._own_share(task._replace(round=round), producer)) as again:
                for batch in again:
                    empty = 0
                    yield batch
            if empty == task.share.world:
                raise self._no_batch()

    def _no_batch(self) -> ConfigError:
        return ConfigError(
            f"The {self.pipeline.options.name} split yields no full batch of {self.share.batch} on "
            f"each of {self.share.world} rank(s). Lower `batch_size`, or check its filters."
        )

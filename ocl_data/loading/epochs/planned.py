"""An epoch in which arithmetic says which items each batch holds."""

import itertools
import sys
from collections.abc import Iterator

import numpy as np

from ocl_data.errors import DataError
from ocl_data.loading.chain import apply_steps, effects, may_draw
from ocl_data.loading.collate import private
from ocl_data.loading.epochs.base import Epoch, Result, Task
from ocl_data.loading.fetching import Fetched, ahead, announced
from ocl_data.loading.monitor import BadSamples, Monitor
from ocl_data.loading.precomputed import reading_late
from ocl_data.loading.randomness import reseed
from ocl_data.loading.workers.pool import Worker
from ocl_data.plan.buckets import BucketPlan
from ocl_data.plan.dealing import Plan
from ocl_data.steps import batch_rows
from ocl_data.types import Sample

_BATCHES_AHEAD = 2  # Whose bytes are fetched while one is decoded.
_REPLACEMENT_TRIES = 256


class PlannedEpoch(Epoch):
    def _plan_and_length(self) -> tuple[Plan, int | None]:
        pipeline, share = self.pipeline, self.share
        training, batch = pipeline.options.training, pipeline.samples_per_batch(share.batch)
        plan = Plan(pipeline.items, training, pipeline.window)
        if pipeline.buckets:
            plan = BucketPlan(pipeline.items, training, pipeline.buckets, batch, share)
        plan.check(share._replace(batch=batch or share.batch), pipeline.options.name)
        return plan, plan.steps(share)

    def _work(self, task: Task, worker: Worker, monitor: Monitor) -> Iterator[Result]:
        pipeline, collation, (seed, share, *_) = self.pipeline, self.collation, task
        steps = (*pipeline.item_steps, *pipeline.steps_in_batch)
        seeded, uneven = may_draw(steps), set[str]()
        per_item = [*(step for one in pipeline.inputs for step in one.chain.per_item), *steps]
        # Steps may write straight into the batch, unless something might keep such an array.
        shared = any(one.source.shares_arrays for one in pipeline.inputs)
        into_batch = not (shared or any(effect.keeps_results for effect in effects(per_item)))
        only_torch = not any(one.source.draws for one in pipeline.inputs) and all(
            effect.draws in (False, "torch") for effect in effects(per_item)
        )
        late = collation.function is None and any(one.usual for one in pipeline.inputs)
        inputs = list(map(reading_late, pipeline.inputs)) if late else pipeline.inputs

        def make(step: int, fetched: Fetched) -> Result:
            monitor.timings.lap("read")
            collator = collation.collator(len(fetched), worker.allocate, uneven)
            token = batch_rows.offered.set(collator.offer if into_batch else None)
            try:
                for sample in fetched.samples(steps, monitor, seeded, only_torch):
                    collator.add(sample)
                    monitor.timings.lap("collate")
            finally:
                batch_rows.offered.reset(token)
            if late:
                keys = {"__key__": [sample.get("__key__") for sample in collator.samples[:8]]}
                monitor.origins.note("reading", monitor.origins.where(keys, is_batch=True))
                collator.read_pending(monitor.bad.skip_or_raise)
                monitor.timings.lap("stored arrays")
            self._remove_lacking(collator, monitor)
            if not collator.samples:
                if not seed.training:
                    return Result([], monitor.bad.take())
                collator.add(self._replacement(task, step, monitor))
            if pipeline.batch_steps or collation.function:
                reseed(seed.key("batch", task.first_step + step, share.rank))
            batch = self._collated(collator, monitor)
            if pipeline.batch_steps:
                batch = collation.to_tensors(apply_steps(pipeline.batch_steps, batch, monitor))
            return Result([batch], monitor.bad.take())

        items_at, end = self.plan.batches(seed, share), self.plan.steps(share)
        own = range(task.start + worker.number, sys.maxsize if end is None else end, worker.total)
        blocks = zip(own, announced(pipeline, map(items_at, own)), strict=True)
        fetches = ((step, Fetched(inputs, items, seed, monitor)) for step, items in blocks)
        return itertools.starmap(make, ahead(fetches, _BATCHES_AHEAD))

    def _replacement(self, task: Task, step: int, monitor: Monitor) -> Sample:
        """Another sample for a training batch that lost all its own, to keep ranks in step."""
        pipeline, seed = self.pipeline, task.seed
        steps = (*pipeline.item_steps, *pipeline.steps_in_batch)
        for attempt in range(_REPLACEMENT_TRIES):
            position = seed.key("stand-in", step, task.share.rank, attempt) % pipeline.items.size
            items = pipeline.items.take(np.array([position]), seed)
            fetched = Fetched(pipeline.inputs, items, seed, monitor)
            for sample in fetched.samples(steps, Monitor(BadSamples(True), monitor.origins), True):
                alone = self.collation.collator(1, private, set())
                alone.add(sample)
                if not alone.remove_lacking(pipeline.promised_fields):
                    return sample
        last = monitor.bad.messages[-1]
        raise DataError(f"The {pipeline.options.name} split has no sound sample left: {last}")

"""What planned and streamed epochs have in common."""

import contextlib
import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ocl_data.errors import ConfigError, DataError
from ocl_data.loading.absent import lacks
from ocl_data.loading.chain import may_draw
from ocl_data.loading.collate import Collation, Collator, private
from ocl_data.loading.mask_notes import add_mask_notes
from ocl_data.loading.monitor import BadSampleError, BadSamples, Monitor, Origins, Timings
from ocl_data.loading.pipeline import Pipeline
from ocl_data.loading.randomness import Generators, isolated, seed_own
from ocl_data.loading.workers.activity import Activity
from ocl_data.loading.workers.pool import Batches, Worker
from ocl_data.loading.workers.producer import BatchProducer
from ocl_data.plan.dealing import Plan, RankShare
from ocl_data.plan.seeds import EpochSeed
from ocl_data.steps.context import Context
from ocl_data.types import Sample

log = logging.getLogger(__name__)


class Task(NamedTuple):
    """One pass of one rank."""

    seed: EpochSeed
    share: RankShare
    start: int = 0  # Planned steps to leave out, after the share's earlier segments.
    first_step: int = 0  # The epoch's step count at which this segment began.
    round: int = 0  # In a streamed epoch: how often this rank has run out and begun again.
    repeating: bool = False  # See `Progress.repeating_epoch`.


class Result(NamedTuple):
    batches: list[Any]  # One or, if there are only bad or left-over samples to report, none.
    bad: list[str]
    rest: Sequence[tuple[Sample, str]] = ()  # A streamed worker's last few samples, with shards.


@dataclass(eq=False)
class Epoch(ABC):
    """One rank's epochs of a pipeline. The loader calls `batches`, and each worker the object.

    Attributes:
        size: The user's count of the training samples.
        length: The number of batches, if it is known.
        skipped: The number of bad samples in the latest pass.
    """

    pipeline: Pipeline
    share: RankShare
    collation: Collation
    size: int | None
    timings: Timings
    skipped = _seen = 0

    def __post_init__(self) -> None:
        if self.pipeline.endless and not self.pipeline.options.training:
            name = self.pipeline.options.name
            raise ConfigError(f"The {name} split repeats for ever. Give `Repeat` its `times`.")
        self.plan, self.length = self._plan_and_length()

    def batches(self, task: Task, producer: BatchProducer) -> Batches:
        """The rank's batches, in the main process."""
        self.skipped = self._seen = 0
        return self._received(task, producer, [])

    def single_batch(self, task: Task) -> Any:
        """A planned task's first batch, made in this process. No other batch is read."""
        worker = Worker(0, sys.maxsize, private, Activity())
        [result] = self(task, worker)
        for problem in result.bad:
            log.warning("Skipped a bad sample: %s", problem)
        if not result.batches:
            raise DataError(f"Every sample of that batch is bad. The last one: {result.bad[-1]}")
        return result.batches[0]

    @abstractmethod
    def _plan_and_length(self) -> tuple[Plan, int | None]:
        """The plan of the items, and the length. It refuses what cannot be run."""

    @abstractmethod
    def _work(self, task: Task, worker: Worker, monitor: Monitor) -> Iterator[Result]:
        """One worker's share of the batches."""

    def __call__(self, task: Task, worker: Worker) -> Batches:
        pipeline, options = self.pipeline, self.pipeline.options
        bad = BadSamples(options.reading.skip_bad)
        monitor = Monitor(bad, Origins(worker.activity), self.timings)
        monitor.origins.note("planning", f"an epoch of the {options.name} split")
        draws = may_draw(pipeline.all_steps) or any(one.source.draws for one in pipeline.inputs)
        try:
            yield from isolated(
                Context.of(task.seed, task.share.rank, worker.number, task.round),
                lambda: self._work(task, worker, monitor),
                Generators(draws or self.collation.function is not None),
            )
        finally:
            pipeline.close()

    def _remove_lacking(self, collator: Collator, monitor: Monitor) -> None:
        """Skip, or raise for, each sample that lacks a field which its batch needs."""
        for sample, field in collator.remove_lacking(self.pipeline.promised_fields):
            where = monitor.origins.where(sample, is_batch=False)
            monitor.bad.skip_or_raise(BadSampleError(lacks(f"The {where}", field)))

    def _collated(self, collator: Collator, monitor: Monitor) -> Any:
        origins = monitor.origins
        origins.batch_keys = [sample.get("__key__") for sample in collator.samples]
        origins.note("collating", origins.where(None, is_batch=True))
        seed_own("collate_fn", self.collation.function)
        try:
            batch = collator.finish()
        except Exception as error:
            raise origins.failure("Collation", None, True, error) from error
        add_mask_notes(batch, collator.samples, self.pipeline, self.collation)
        monitor.timings.lap("collate")
        return batch

    def _received(
        self, task: Task, producer: BatchProducer, rest: list[tuple[Sample, str]]
    ) -> Batches:
        """The workers' batches. Bad samples are logged, and left-over ones go to `rest`."""
        with contextlib.closing(producer.results(task)) as results:
            for batches, bad, left_over in results:
                rest += left_over
                self._seen += len(batches) * task.share.batch + len(left_over) + len(bad)
                self._report(task, bad)
                yield from batches

    def _report(self, task: Task, bad: Sequence[str]) -> None:
        """Log skipped samples, and give up if there are too many."""
        for problem in bad:
            self.skipped += 1
            log.warning("Skipped bad sample %d of this pass: %s", self.skipped, problem)
        if bad:
            expected = -(-self.pipeline.items.size // task.share.world)
            exact = self.pipeline.planned and not self.pipeline.endless
            total = expected if exact else max(expected or self.skipped + 1, self._seen)
            self.pipeline.options.check_errors(self.skipped, total, bad[-1])

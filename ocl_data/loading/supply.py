"""A rank's batches as its workers make them, and the count of the samples that they skip."""

import contextlib
import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from ocl_data.loading import streamed
from ocl_data.loading.activity import Activity
from ocl_data.loading.chain import Trace
from ocl_data.loading.collate import Allocate, CollateFn, Collation, Collator, private
from ocl_data.loading.memory import Slabs
from ocl_data.loading.plan import Plan, Seat
from ocl_data.loading.planned import Missing, Result, Task, planned_batches
from ocl_data.loading.randomness import Generators, isolated
from ocl_data.loading.sources import SequenceSource
from ocl_data.loading.split import Split
from ocl_data.loading.traits import use_global_generators
from ocl_data.loading.watch import watched
from ocl_data.loading.workers import Pool
from ocl_data.transforms.streams import batched
from ocl_data.types import Sample

log = logging.getLogger(__name__)
Batches = Generator[Any, None, None]


@dataclass(frozen=True)
class Running:
    """How a loader uses the machine. None of it changes the batches of a planned epoch."""

    num_workers: int = 0
    prefetch_factor: int = 2
    persistent_workers: bool = False
    start_method: str | None = None
    pin_memory: bool = False
    timeout: float | None = None  # Seconds without a batch until it fails. None only reports.


@dataclass
class Work:
    """What each worker runs."""

    split: Split
    plan: Plan
    trace: Trace | None = None  # Given only for profiling.
    collate_fn: CollateFn | None = None

    @property
    def collation(self) -> Collation:
        return Collation.of(self.collate_fn, self.split.options.pad)

    def generators(self, batches_only: bool = False) -> Generators:
        """For all of the work or, with `batches_only`, for collation and the batch steps."""
        sources = [] if batches_only else [part.source for part in self.split.parts]
        return Generators(
            self.collation.function is not None
            or any(isinstance(source, SequenceSource) and source.may_draw for source in sources)
            or use_global_generators(self.split.batch_steps if batches_only else self.split.chain)
        )

    def __call__(
        self, task: Task, worker: int, workers: int, allocate: Allocate, activity: Activity
    ) -> Batches:
        split, trace = self.split, self.trace or Trace(self.split.options.reading.skip_bad)
        trace.activity = activity
        trace.note("planning", f"an epoch of the {split.options.name} split")

        def results() -> Iterator[Result]:
            arguments = self.collation, task, worker, workers, allocate, trace
            if split.cause is None:
                return planned_batches(split, self.plan, *arguments)
            return streamed.streamed_batches(split, *arguments)

        try:
            context = task.draw.context(task.seat.rank, worker, task.turn)
            yield from isolated(context, results, self.generators())
        finally:
            split.close()


class Supply:
    """Runs tasks in this process or in workers, which it keeps if they are persistent."""

    def __init__(self, work: Work, running: Running) -> None:
        self._work, self._split, self._running = work, work.split, running
        self._idle: list[Pool] = []
        self.skipped = self._seen = 0

    def begin_pass(self) -> None:
        self.skipped = self._seen = 0

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _here(self, results: Batches, activity: Activity) -> Batches:
        """Results that this process makes itself."""
        who = f"The {self._split.options.name} loader, in the main process,"
        with contextlib.closing(results):
            yield from watched(results, who, activity, self._running.timeout)

    def _results(self, task: Task) -> Generator[Result, None, None]:
        running = self._running
        if not running.num_workers:
            activity = Activity()
            yield from self._here(self._work(task, 0, 1, Slabs().allocate, activity), activity)
            return
        pool = self._idle.pop() if self._idle else None
        pool = pool or Pool(
            self._work,
            running.num_workers,
            running.start_method,
            running.prefetch_factor,
            running.timeout,
        )
        sound = True
        try:
            yield from pool.run(task)
        except (Exception, KeyboardInterrupt):
            sound = False
            raise
        finally:
            if sound and running.persistent_workers and not self._idle:
                self._idle.append(pool)
            else:
                pool.close()

    def _note(self, bad: list[str], seat: Seat) -> None:
        expected = -(-self._split.space.size // seat.world)
        self._seen += len(bad)
        for problem in bad:
            self.skipped += 1
            log.warning("Skipped bad sample %d of this pass: %s", self.skipped, problem)
        if bad:
            total = max(expected, self._seen) if expected else max(self._seen, self.skipped + 1)
            self._split.options.check_errors(self.skipped, total, bad[-1])

    def planned(self, task: Task) -> Batches:
        with contextlib.closing(self._results(task)) as results:
            for result in results:
                self._note(result.bad, task.seat)
                if result.batch is not Missing.BATCH:
                    self._seen += task.seat.batch - len(result.bad)
                    yield result.batch

    def turn(self, task: Task) -> Batches:
        """Once through this rank's share. What its workers leave over is batched together."""
        split, size, rest = self._split, task.seat.batch, list[Sample]()
        with contextlib.closing(self._results(task)) as results:
            for result in results:
                self._seen += len(result.rest) + (0 if result.batch is Missing.BATCH else size)
                self._note(result.bad, task.seat)
                rest += result.rest
                if result.batch is not Missing.BATCH:
                    yield result.batch

        collation = self._work.collation

        def collators() -> Iterator[Collator]:
            for group in batched(rest, size, drop_last=task.draw.training):
                yield from streamed.filled(group, len(group), collation, private, [])

        seed, trace = task.draw.key("rest", task.seat.rank, task.turn), Trace()
        batches = isolated(
            task.draw.context(seed),
            lambda: streamed.batches_of(split, collation, collators(), task.draw, seed, trace),
            self._work.generators(batches_only=True),
        )
        yield from self._here(batches, trace.activity)

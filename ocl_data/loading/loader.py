"""The iterable that the DataModule hands out: one rank's batches, epoch after epoch."""

import contextlib
import itertools
import logging
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from ocl_data.errors import ConfigError
from ocl_data.loading import ranks, streamed
from ocl_data.loading.chain import Trace
from ocl_data.loading.collate import Allocate, Collator, map_leaves, private
from ocl_data.loading.memory import Slabs
from ocl_data.loading.plan import Plan, Seat
from ocl_data.loading.planned import Result, Task, planned_batches
from ocl_data.loading.progress import Layout, Progress
from ocl_data.loading.randomness import isolated
from ocl_data.loading.spaces import Draw
from ocl_data.loading.split import Split
from ocl_data.loading.workers import Pool
from ocl_data.transforms.streams import batched
from ocl_data.types import Sample

log = logging.getLogger(__name__)
Batches = Generator[Any, None, None]
_NONE: Any = object()


@dataclass(frozen=True)
class Running:
    """How a loader uses the machine. None of it changes the batches of a planned epoch."""

    num_workers: int = 0
    prefetch_factor: int = 2
    persistent_workers: bool = False
    start_method: str | None = None
    pin_memory: bool = False


@dataclass
class Work:
    """What each worker runs."""

    split: Split
    plan: Plan
    trace: Trace | None = None  # Given only for profiling.

    def __call__(self, task: Task, worker: int, workers: int, allocate: Allocate) -> Batches:
        split, trace = self.split, self.trace or Trace(self.split.options.reading.skip_bad)

        def results() -> Iterator[Result]:
            if split.cause is None:
                return planned_batches(split, self.plan, task, worker, workers, allocate, trace)
            return streamed.streamed_batches(split, task, worker, workers, allocate, trace)

        try:
            yield from isolated(task.draw.context(task.seat.rank, worker, task.turn), results)
        finally:
            split.close()


class _Sampler:
    """Lightning announces epochs only to `loader.sampler`."""

    def __init__(self, progress: Progress) -> None:
        self.set_epoch = progress.epoch_announced


class Loader:
    """One rank's batches. Each pass over a training loader is the next epoch.

    `iter()` has no effect: workers start with the first batch, and stop with the last.

    Attributes:
        planned: Whether epochs are planned, or else streamed.
        skipped: The bad samples that `on_error="skip"` left out of the latest pass.
    """

    batch_sampler = None

    def __init__(
        self, work: Work, seat: Seat, running: Running, progress: Progress, length: int | None
    ) -> None:
        split = self._split = work.split
        self._work, self._seat, self._running, self._progress = work, seat, running, progress
        self._length = length
        self._check_first: Callable[[Any], None] | None = None
        self._idle: list[Pool] = []
        self._passes: list[Any] = []
        self.planned = split.cause is None
        self.batch_size, self.num_workers = seat.batch, running.num_workers
        self.skipped = self._seen = 0
        self.sampler = _Sampler(progress) if split.options.training else None
        self._adapt()

    def _adapt(self) -> None:
        split, plan, options = self._split, self._work.plan, self._split.options
        shuffle = "stored" if not options.shuffle else "global"
        if split.window:
            shuffle = f"window {split.window.shards}"
        order = f"{plan.describe()}, {shuffle} order, {'planned' if self.planned else 'streamed'}"
        workers = None if self.planned else max(self.num_workers, 1)
        layout = Layout(
            split.fingerprint, order, self._seat.world, self._seat.batch, workers, self._length
        )
        self._progress.adapt(layout, lambda legs: plan.steps(self._seat._replace(earlier=legs)))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches taken so far: small, plain, and alike on all ranks."""
        return self._progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, on any number of ranks and workers."""
        self._progress.load_state_dict(state)
        self._adapt()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A position just loaded within that epoch is kept."""
        self._progress.set_epoch(epoch)

    def close(self) -> None:
        """Stop all workers now, persistent ones and those of unfinished passes too."""
        for running in filter(None, (reference() for reference in self._passes)):
            running.close()
        while self._idle:
            self._idle.pop().close()

    def __iter__(self) -> Iterator[Any]:
        running = self._pass()
        self._passes = [*(ref for ref in self._passes if ref()), weakref.ref(running)]
        return running

    def _pass(self) -> Batches:
        options, position = self._split.options, self._progress.start()
        epoch = self._progress.running = position.epoch if options.training else 0
        draw = Draw(self._progress.seed, epoch, options.training, options.shuffle)
        seat = self._seat._replace(earlier=position.earlier)
        task = Task(draw, seat, position.step - position.first_step, position.first_step)
        self.skipped = self._seen = 0
        batches = self._planned(task) if self.planned else self._streamed(task)
        with contextlib.closing(batches):
            for batch in _pinned(batches) if self._running.pin_memory else batches:
                if self._check_first is not None:
                    self._check_first(batch)
                    self._check_first = None
                position = position._replace(step=position.step + 1)
                if position.step == self._length:
                    self._progress.delivered(position.next_epoch())
                    batches.close()  # Lightning stops by count and never asks again.
                    yield batch
                    return
                self._progress.delivered(position)
                yield batch
        self._progress.delivered(position.next_epoch())

    def _results(self, task: Task) -> Generator[Result, None, None]:
        running = self._running
        if not running.num_workers:
            yield from self._work(task, 0, 1, Slabs().allocate)
            return
        pool = self._idle.pop() if self._idle else None
        pool = pool or Pool(
            self._work, running.num_workers, running.start_method, running.prefetch_factor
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

    def _note(self, bad: list[str], expected: int) -> None:
        self._seen += len(bad)
        for problem in bad:
            self.skipped += 1
            log.warning("Skipped bad sample %d of this pass: %s", self.skipped, problem)
        if bad:
            total = max(expected, self._seen) if expected else max(self._seen, self.skipped + 1)
            self._split.options.check_errors(self.skipped, total, bad[-1])

    def _planned(self, task: Task) -> Batches:
        expected = -(-self._split.space.size // self._seat.world)
        with contextlib.closing(self._results(task)) as results:
            for result in results:
                self._note(result.bad, expected)
                if result.batch is not None:
                    self._seen += self._seat.batch - len(result.bad)
                    yield result.batch

    def _turn(self, task: Task) -> Batches:
        """Once through this rank's share. What its workers leave over is batched together."""
        split, size, rest = self._split, self._seat.batch, list[Sample]()
        with contextlib.closing(self._results(task)) as results:
            for result in results:
                self._seen += len(result.rest) + (0 if result.batch is None else size)
                self._note(result.bad, -(-split.space.size // self._seat.world))
                rest += result.rest
                if result.batch is not None:
                    yield result.batch

        def collators() -> Iterator[Collator]:
            for group in batched(rest, size, drop_last=task.draw.training):
                yield from streamed.filled(group, len(group), split.options.pad, private, [])

        seed, trace = task.draw.key("rest", task.seat.rank, task.turn), Trace()
        yield from isolated(
            task.draw.context(seed),
            lambda: streamed.batches_of(split, collators(), task.draw, seed, trace),
        )

    def _wrapped(self, task: Task) -> Batches:
        """More batches for a rank that has run out before the others."""
        empty = 0
        for turn in itertools.count(1):
            empty += 1
            with contextlib.closing(self._turn(task._replace(turn=turn))) as batches:
                for batch in batches:
                    empty = 0
                    yield batch
            if empty == self._seat.world:
                raise self._no_batch()

    def _no_batch(self) -> ConfigError:
        return ConfigError(
            f"The {self._split.options.name} split yields no full batch of {self._seat.batch} on "
            f"any of {self._seat.world} rank(s). Lower `batch_size`, or check its filters."
        )

    def _streamed(self, task: Task) -> Batches:
        """A resumed epoch is replayed up to its position."""
        steps = self._in_step(task) if task.draw.training else self._evaluated(task)
        with contextlib.closing(steps):
            yield from itertools.islice(steps, task.start, None)

    def _evaluated(self, task: Task) -> Batches:
        with contextlib.closing(self._turn(task)) as batches:
            first = next(batches, _NONE)
            found = first is not _NONE
            everywhere = ranks.gather(found) if self._seat.world > 1 else [found]
            if not all(everywhere):
                raise ConfigError(
                    f"The {self._split.options.name} split yields no sample on rank "
                    f"{everywhere.index(False)} of {self._seat.world}. Evaluate on fewer devices, "
                    "or check its filters."
                )
            yield first
            yield from batches

    def _in_step(self, task: Task) -> Batches:
        """As many batches as the length says or, without one, as the longest rank has."""
        name, rank, wrapped = self._split.options.name, self._seat.rank, 0
        with (
            contextlib.closing(self._turn(task)) as own,
            contextlib.closing(self._wrapped(task)) as more,
        ):
            for step in itertools.islice(itertools.count(), self._length):
                batch = next(own, _NONE)
                going = batch is not _NONE
                if self._length is None and self._seat.world > 1:
                    going = ranks.on_any(going)
                if self._length is None and not going:
                    if not step:
                        raise self._no_batch()
                    return
                if batch is _NONE:
                    if not wrapped:
                        log.warning(
                            "Rank %d ran out of %s data after %d batches, and repeats samples to "
                            "keep in step until the epoch ends.",
                            *(rank, name, step),
                        )
                    batch, wrapped = next(more), wrapped + 1
                if step + 1 == self._length and next(own, _NONE) is not _NONE:
                    log.warning(
                        "Rank %d stops after the %d batches that %s_size allows, with data left.",
                        *(rank, self._length, name),
                    )
                yield batch


class SizedLoader(Loader):
    """A loader whose number of batches is known."""

    def __len__(self) -> int:
        assert self._length is not None
        return self._length


def _pin(value: Any) -> Any:
    return value.pin_memory() if isinstance(value, torch.Tensor) else value


def _pinned(batches: Iterator[Any]) -> Iterator[Any]:
    """Copy into torch's pinned memory, which torch reuses only after pending transfers end."""
    device = torch.cuda.current_device() if torch.cuda.is_available() else -1
    with ThreadPoolExecutor(1, "ocl_data-pin", torch.cuda.set_device, (device,)) as thread:
        waiting = []
        for batch in batches:
            waiting.append(thread.submit(map_leaves, batch, _pin))
            if len(waiting) > 1:
                yield waiting.pop(0).result()
        yield from (future.result() for future in waiting)


def make_loader(
    split: Split,
    seat: Seat,
    running: Running,
    progress: Progress,
    size: int | None,
    trace: Trace | None = None,
) -> Loader:
    """`size` is the user's count of samples, which only a streamed training split goes by."""
    options, plan = split.options, split.plan(seat)
    if split.cause is None:
        plan.check(seat, options.name)
        length = plan.steps(seat)
    elif options.training and size is not None and split.bucket is None:
        length = size // (seat.world * seat.batch)
        if not length:
            raise ConfigError(
                f"train_size is {size}, fewer than one batch of {seat.batch} on each of "
                f"{seat.world} rank(s). Lower `batch_size`."
            )
    else:
        length = None
        if not options.training and split.endless:
            raise ConfigError(
                f"The {options.name} split repeats for ever. Give `Repeat` its `times`."
            )
        if options.training and seat.world > 1 and not ranks.connected():
            raise ConfigError(
                "Ranks of a streamed split agree on its end through torch.distributed, which is "
                "not initialised. Initialise it, or give `train_size`."
            )
    kind = Loader if length is None else SizedLoader
    return kind(Work(split, plan, trace), seat, running, progress, length)

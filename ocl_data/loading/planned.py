"""A worker's share of a planned epoch."""

import enum
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ocl_data.errors import DataError, OclDataError
from ocl_data.loading.chain import Step, Trace, apply_steps
from ocl_data.loading.collate import Allocate, Collation, Collator
from ocl_data.loading.parts import Part
from ocl_data.loading.plan import Plan, Seat
from ocl_data.loading.randomness import reseed, seed_own
from ocl_data.loading.sources import ShardSource
from ocl_data.loading.spaces import Draw
from ocl_data.loading.split import Split
from ocl_data.loading.traits import runs_users_code
from ocl_data.preprocessing import output
from ocl_data.types import Array, Sample

T = TypeVar("T")
_BATCHES_AHEAD = 2
_STAND_INS = 256


class Task(NamedTuple):
    """One pass of one rank."""

    draw: Draw
    seat: Seat
    start: int = 0  # Steps to leave out, after the seat's earlier legs.
    first_step: int = 0  # The epoch's step count at which this leg began.
    turn: int = 0  # In a streamed epoch: how often this rank has wrapped round.


class Missing(enum.Enum):
    BATCH = enum.auto()  # Not None, which a `collate_fn` may return.


class Result(NamedTuple):
    batch: Any  # `Missing.BATCH` if there are only bad or left-over samples to report.
    bad: list[str]
    rest: Sequence[Sample] = ()  # A streamed worker's last samples, too few for a batch.


def ahead(values: Iterable[T], count: int = _BATCHES_AHEAD) -> Iterator[T]:
    """The same values, made `count` before they are needed."""
    iterator = iter(values)
    waiting = deque(itertools.islice(iterator, count))
    for value in iterator:
        waiting.append(value)
        yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


class Fetched:
    """Items whose bytes are on their way."""

    def __init__(
        self,
        parts: Sequence[Part] | dict[int, Part],
        items: Array,
        draw: Draw,
        trace: Trace | None = None,
    ) -> None:
        self._seeds = video_seeds = draw.seeds(items)
        if items["slot"].any():  # The pieces of a video share one seed, as in a streamed epoch.
            videos = items.copy()
            videos["slot"] = 0
            video_seeds = draw.seeds(videos)
        self._loads: list[Any] = [None] * len(items)
        for number in np.unique(items["part"]).tolist():
            chosen, part = np.flatnonzero(items["part"] == number).tolist(), parts[number]
            if trace is not None:
                trace.note("starting to read", f"samples of {part.source.name}")
            load = part.fetch(items[chosen], [video_seeds[position] for position in chosen])
            random = part.draws_randomly
            for within, position in enumerate(chosen):
                self._loads[position] = load, within, random

    def __len__(self) -> int:
        return len(self._loads)

    def samples(self, steps: Sequence[Step], trace: Trace, seeded: bool) -> Iterator[Sample]:
        """Each item after its part's steps and `steps`. Seeding is skipped where nothing draws."""
        for seed, (load, within, random) in zip(self._seeds, self._loads, strict=True):
            if random or seeded:
                reseed(seed)
            try:
                sample = load(within, trace)
                if steps:
                    sample = apply_steps(steps, sample, trace)
            except OclDataError as error:
                trace.tolerate(error)
            else:
                yield sample


def finish(collator: Collator, collation: Collation, trace: Trace) -> Any:
    trace.batch_keys = [sample.get("__key__") for sample in collator.samples]
    trace.note("collating", trace.where(None, is_batch=True))
    seed_own("collate_fn", collation.function)
    try:
        batch = collator.finish()
    except Exception as error:
        raise trace.failure("collation", None, error) from error
    trace.lap("collate")
    return batch


def planned_batches(
    split: Split,
    plan: Plan,
    collation: Collation,
    task: Task,
    worker: int,
    workers: int,
    allocate: Allocate,
    trace: Trace,
) -> Iterator[Result]:
    draw, seat = task.draw, task.seat
    items_at, total, first = plan.batches(draw, seat), plan.steps(seat), task.start + worker
    steps = itertools.count(first, workers) if total is None else range(first, total, workers)
    sample_steps, late = [*split.steps, *split.after_bucket], set[str]()
    # A user's function might keep a result, which must then not be a part of the batch.
    lends = all(isinstance(part.source, ShardSource) for part in split.parts) and not any(
        runs_users_code(step) for _, step in split.chain if not step.is_batch_transform
    )

    def make(step: int, fetched: Fetched) -> Result:
        trace.lap("read")
        collator = collation.collator(len(fetched), allocate, late)
        token = output.offered.set(collator.offer if lends else None)
        try:
            for sample in fetched.samples(sample_steps, trace, bool(sample_steps)):
                collator.add(sample)
                trace.lap("collate")
        finally:
            output.offered.reset(token)
        if not collator.samples:
            if not draw.training:
                return Result(Missing.BATCH, trace.take_bad())
            collator.add(_stand_in(split, draw, step, seat.rank, sample_steps, trace))
        if split.batch_steps or collation.function:
            reseed(draw.key("batch", task.first_step + step, seat.rank))
        batch = finish(collator, collation, trace)
        if split.batch_steps:
            batch = collation.to_tensors(apply_steps(split.batch_steps, batch, trace))
        return Result(batch, trace.take_bad())

    fetches = ((step, Fetched(split.parts, items_at(step), draw, trace)) for step in steps)
    return itertools.starmap(make, ahead(fetches))


def _stand_in(
    split: Split, draw: Draw, step: int, rank: int, steps: Sequence[Step], trace: Trace
) -> Sample:
    """Another sample for a training batch that lost all of its own, so that ranks stay in step."""
    for attempt in range(_STAND_INS):
        position = draw.key("stand-in", step, rank, attempt) % split.space.size
        fetched = Fetched(split.parts, split.space.take(np.array([position]), draw), draw, trace)
        for sample in fetched.samples(steps, Trace(True, activity=trace.activity), True):
            return sample
    raise DataError(f"The {split.options.name} split has no sound sample left: {trace.bad[-1]}")

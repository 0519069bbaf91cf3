"""A worker's share of a streamed epoch."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ocl_data.errors import ConfigError
from ocl_data.loading import spaces
from ocl_data.loading.chain import Step, Trace, guarded, stream_steps
from ocl_data.loading.collate import Allocate, Collation, Collator
from ocl_data.loading.parts import Part
from ocl_data.loading.plan import Plan, lanes
from ocl_data.loading.planned import Fetched, Missing, Result, Task, ahead, finish
from ocl_data.loading.randomness import isolated, reseed
from ocl_data.loading.sources import TarSource
from ocl_data.loading.spaces import Draw
from ocl_data.loading.split import Split
from ocl_data.transforms import endless
from ocl_data.transforms.base import require_sample
from ocl_data.transforms.bucketing import Bucket
from ocl_data.transforms.counting import Skip, Take
from ocl_data.transforms.pipe import Pipe
from ocl_data.types import Array, Sample


class Share(NamedTuple):
    """One of `world * workers` readers, on its `turn`-th time round."""

    rank: int = 0
    world: int = 1
    worker: int = 0
    workers: int = 1
    block: int = 32
    turn: int = 0
    stretch: tuple[int, int, int] | None = None  # From a to b of c, in place of an even share.

    @property
    def reader(self) -> int:
        return self.worker * self.world + self.rank

    @property
    def readers(self) -> int:
        return self.world * self.workers


# A source is told its share, and whether to keep to the stored order.
_Source = Callable[[Share, bool], Iterable[Sample]]


def _dealt(plan: Plan, draw: Draw, share: Share, in_order: bool) -> Iterator[Array]:
    """A rank gets a stretch of the epoch's order, and its workers take turns with blocks of it."""
    space = plan.space
    start, stop = lanes(space.size, share.world)[share.rank : share.rank + 2].tolist()
    if share.stretch is not None:
        start, stop = (bound * space.size // share.stretch[2] for bound in share.stretch[:2])
        share = share._replace(worker=0, workers=1)
    block = max(min(share.block, -(-(stop - start) // share.workers)), 1)
    order = plan.order(draw._replace(shuffle=draw.shuffle and not in_order), share.world)
    # Without a shuffle, successive epochs go on through the stretch of a mix's part.
    moves_on = share.stretch is not None and not (draw.shuffle or space.endless)
    passed = draw.epoch * (share.stretch[1] - share.stretch[0]) if share.stretch else 0
    firsts = range(start, stop, block)[share.worker :: share.workers]
    for offset in itertools.count(0, space.size) if space.endless and firsts else [0]:
        for first in firsts:
            positions = offset + np.arange(first, min(first + block, stop))
            if moves_on:
                positions = start + (positions - start + passed) % (stop - start)
            yield spaces.mark_round(space.take(order(positions), draw), share.turn)
        if space.endless:
            endless.round_ended()


def _source(split: Split, part: Part | None, draw: Draw, trace: Trace) -> _Source:
    """The samples of one part of a mix, or of the whole split."""
    tars = (part or split.parts[0]).source
    if isinstance(tars, TarSource):
        return lambda share, in_order: tars.stream(
            draw._replace(shuffle=draw.shuffle and not in_order),
            *(share.reader, share.readers, split.options.buffer_size, share.turn, trace),
        )
    plan = Plan(part.space, True) if part else Plan(split.space, True, split.window)

    def samples(share: Share, in_order: bool) -> Iterator[Sample]:
        blocks, guard = _dealt(plan, draw, share, in_order), endless.Guard("Skipping bad samples")
        for fetched in ahead((Fetched(split.parts, items, draw, trace) for items in blocks), 1):
            guard.took(len(fetched))
            yield from guard.outputs(fetched.samples(split.steps, trace, True))

    return samples


def _mixed(split: Split, quotas: Sequence[int], draw: Draw, trace: Trace) -> _Source:
    def unending(part: Part, share: Share, stretch: tuple[int, int, int]) -> Iterator[Sample]:
        """A part's samples, going on to the shares of other readers when this one's run out."""
        source, empty = _source(split, part, draw, trace), 0
        for turn in itertools.count():
            worker, rank = divmod((share.reader + turn) % share.readers, share.world)
            moved = share._replace(rank=rank, worker=worker, turn=share.turn + turn)
            moved = moved._replace(block=1, stretch=None if turn else stretch)
            empty += bool(turn)
            for sample in _through(source, part.rest, moved, split, draw, trace):
                empty = 0
                yield sample
            if empty == share.readers:
                raise ConfigError(f"Part {split.parts.index(part)} of the mix yields no samples.")

    def samples(share: Share, in_order: bool) -> Iterator[Sample]:
        parts = spaces.schedule(quotas)[0]
        start, stop = lanes(len(parts), share.readers)[share.reader : share.reader + 2]
        before, after = (
            np.bincount(parts[:end], minlength=len(quotas)).tolist() for end in (start, stop)
        )
        stretches = zip(before, after, quotas, strict=True)  # So readers get as much as they need.
        streams = [
            endless.finite(unending(part, share, own))
            for part, own in zip(split.parts, stretches, strict=True)
        ]
        mine = Pipe(parts[start:stop].tolist()).shuffle(1 if in_order else len(parts))
        return (next(streams[number]) for number in mine)

    return samples


def _through(
    source: _Source,
    steps: Sequence[Step],
    share: Share,
    split: Split,
    draw: Draw,
    trace: Trace,
    whole_source: bool = False,
) -> Pipe:
    """A reader's samples after `steps`.

    To count over the whole split, every reader runs all of it up to the last `Take` or `Skip`,
    alike and in stored order, and the samples are dealt out only then. With `whole_source`, the
    source is run in that way even where no step counts.
    """
    counting = [n + 1 for n, step in enumerate(steps) if isinstance(step.transform, Take | Skip)]
    shared, rounds = max(counting, default=0), itertools.count()

    def dealt() -> Iterator[Sample]:
        turn = share.turn + (next(rounds) << 32)  # A `Repeat` comes back for more.
        if not (shared or whole_source):
            yield from source(share._replace(turn=turn), False)
            return
        again = Pipe(lambda: source(Share(turn=share.turn + (next(rounds) << 32)), True))
        whole, alike = stream_steps(steps[:shared], again, trace), draw._replace(shuffle=False)
        numbered = Pipe(isolated(alike.context("shared", turn), lambda: whole)).enumerate()
        mine = numbered.shard(share.readers, share.reader).shuffle(split.options.buffer_size)
        for number, sample in mine:
            reseed(draw.key("dealt", number, turn))
            yield sample

    return stream_steps(steps[shared:], Pipe(dealt), trace)


def samples_of(split: Split, draw: Draw, share: Share, trace: Trace) -> Pipe:
    """A reader's samples before they are batched."""
    if split.quotas is None:
        source = _source(split, None, draw, trace)
    else:
        source = _mixed(split, split.quotas, draw, trace)
    # A reader's share of a part may run out before its share of the quota, and it would repeat.
    exact = split.quotas is not None and not draw.training
    samples = _through(source, split.rest, share, split, draw, trace, exact)
    last = f"The {split.rest[-1]}" if split.rest else "A step"
    return samples.map(lambda sample: require_sample(sample, last))


def batches_of(
    split: Split,
    collation: Collation,
    collators: Iterable[Collator],
    draw: Draw,
    seed: int,
    trace: Trace,
) -> Iterator[Any]:
    def collated() -> Iterator[Any]:
        for number, collator in enumerate(collators):
            reseed(draw.key("batch", number, seed))
            yield finish(collator, collation, trace)

    batches = stream_steps(split.batch_steps, Pipe(collated), trace)
    return iter(batches.map(collation.to_tensors) if split.batch_steps else batches)


def filled(
    samples: Iterable[Sample],
    size: int,
    collation: Collation,
    allocate: Allocate,
    rest: list[Sample],
) -> Iterator[Collator]:
    """Full batches. The samples that are left over go to `rest`."""
    late: set[str] = set()
    collator = collation.collator(size, allocate, late)
    for sample in samples:
        collator.add(sample)
        if len(collator.samples) == size:
            yield collator
            collator = collation.collator(size, allocate, late)
    rest += collator.samples


def streamed_batches(
    split: Split,
    collation: Collation,
    task: Task,
    worker: int,
    workers: int,
    allocate: Allocate,
    trace: Trace,
) -> Iterator[Result]:
    draw, seat = task.draw, task.seat
    rank = (seat.rank + task.turn) % seat.world  # A rank that wraps round reads another's share.
    share = Share(rank, seat.world, worker, workers, seat.batch, task.turn)
    samples, rest = samples_of(split, draw, share, trace), list[Sample]()
    collators: Iterable[Collator]
    if split.bucket is None:
        collators = filled(samples, seat.batch, collation, allocate, rest)
    else:
        bucket = split.bucket.transform
        assert isinstance(bucket, Bucket)
        groups = guarded(
            split.bucket, lambda given: bucket.batches(given, seat.batch), samples, trace
        )
        done = (list(stream_steps(split.after_bucket, Pipe(group), trace)) for group in groups)
        collators = (
            c for group in done for c in filled(group, len(group), collation, allocate, rest)
        )
    seed = draw.key(seat.rank, worker, task.turn)
    for batch in batches_of(split, collation, collators, draw, seed, trace):
        yield Result(batch, trace.take_bad())
    yield Result(Missing.BATCH, trace.take_bad(), rest)

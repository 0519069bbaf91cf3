"""From planned items to their samples: reading, cutting and the one-to-one steps."""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from ocl_data.errors import OclDataError
from ocl_data.loading.chain import Step, apply_steps
from ocl_data.loading.monitor import Monitor
from ocl_data.loading.pipeline import Input, Pipeline
from ocl_data.loading.planning import FrameChoice
from ocl_data.loading.randomness import reseed, seed_own
from ocl_data.loading.sources.base import IndexedSource, Load
from ocl_data.plan.seeds import EpochSeed, derive_seed
from ocl_data.steps.base import FieldFrames, Finish
from ocl_data.types import Array, Sample, names

T = TypeVar("T")


class Fetched:
    """Items whose bytes are on their way."""

    def __init__(self, inputs: Sequence[Input], items: Array, seed: EpochSeed, monitor: Monitor):
        self._seeds = seed.of_items(items)
        self._loads: list[Any] = [None] * len(items)
        for one, chosen in _readers(inputs, items):
            source, chain = one.source, one.chain
            assert source.indexed
            monitor.origins.note("starting to read", f"samples of {source.name}")
            if chain.choice:
                load = _fetch_clips(source, chain.choice, items[chosen], seed)
            else:
                load = source.fetch(items["row"][chosen])
            for number, position in enumerate(np.flatnonzero(chosen).tolist()):
                self._loads[position] = load, number, one

    def __len__(self) -> int:
        return len(self._loads)

    def samples(
        self, steps: Sequence[Step], monitor: Monitor, seeded: bool, only_torch: bool = False
    ) -> Iterator[Sample]:
        """Each item after its input's steps and `steps`. `seeded` says that those may draw."""
        for seed, (load, number, own) in zip(self._seeds, self._loads, strict=True):
            if seeded or own.draws:
                reseed(seed, only_torch)
            try:
                later = steps if own.later is None else own.later
                sample = apply_steps((*own.chain.steps, *later), load(number, monitor), monitor)
            except OclDataError as error:
                monitor.bad.skip_or_raise(error)
            else:
                yield sample


def _readers(inputs: Sequence[Input], items: Array) -> Iterator[tuple[Input, Array]]:
    """Each input that reads some of the items, with a flag for each item."""
    for part in np.unique(items["part"]).tolist():
        one, chosen = inputs[part], items["part"] == part
        if one.usual and one.lacks:
            lacking = np.zeros(len(items), bool)
            lacking[chosen] = one.lacks(items["row"][chosen])
            if lacking.any():
                yield one.usual, lacking
            chosen &= ~lacking
        if chosen.any():
            yield one, chosen


def _fetch_by_field(source: IndexedSource, choice: FrameChoice, items: Array) -> Load:
    assert isinstance(choice.frames, FieldFrames) and choice.by_field is not None
    step, rows, fields = choice.step, items["row"], names(choice.frames.fields)
    lines, read, finishes = choice.by_field[choice.lengths[rows]].tolist(), [], []
    with step.planning():
        for line, slot in zip(lines, items["slot"].tolist(), strict=True):
            frames, finish = choice.frames.choose(dict(zip(fields, line, strict=True)), slot)
            read.append(own := dict[str, Sequence[int]]())
            for field, stored, length in zip(fields, choice.stored_fields, line, strict=True):
                own[stored] = numbers = frames[field]
                if not 0 <= min(numbers) <= max(numbers) < length:
                    raise ValueError(f"{numbers} are not among the {length} frames of {field!r}")
            finishes.append(finish)
    load = source.fetch_frames(rows, choice.stored_fields, read)

    def load_clip(number: int, monitor: Monitor) -> Sample:
        sample = apply_steps(choice.before, load(number, monitor), monitor)
        return step.run(finishes[number], sample, monitor)

    return load_clip


def _fetch_clips(source: IndexedSource, choice: FrameChoice, items: Array, seed: EpochSeed) -> Load:
    if isinstance(choice.frames, FieldFrames):
        return _fetch_by_field(source, choice, items)
    step, rows, videos = choice.step, items["row"], items.copy()
    videos["slot"] = 0  # The clips of a video share one seed, as in a streamed epoch.
    keys, lengths = source.keys(rows), choice.lengths[rows].tolist()
    slots, clips = items["slot"].tolist(), list[tuple[range, Finish | None]]()
    asked = zip(keys, lengths, slots, seed.of_items(videos), strict=True)
    with step.planning():
        for key, length, slot, of_video in asked:
            if choice.draws:
                reseed(derive_seed(of_video, "frames", slot))
                seed_own(*step)
            chosen = choice.frames.choose(key, length, slot, of_video)
            frames, finish = chosen if isinstance(chosen, tuple) else (chosen, None)
            ends = (frames[0], frames[-1]) if isinstance(frames, range) and frames else (-1,)
            if not 0 <= min(ends) <= max(ends) < length:
                raise ValueError(f"{frames} is no range of the {length} frames of {key!r}")
            clips.append((frames, finish))
    read = list(map(range, lengths)) if choice.whole else [frames for frames, _ in clips]
    load = source.fetch_frames(rows, choice.stored_fields, read)

    def load_clip(number: int, monitor: Monitor) -> Sample:
        sample = apply_steps(choice.before, load(number, monitor), monitor)
        frames, finish = clips[number]
        if choice.whole:
            cut = functools.partial(_cut, choice.frames.fields, lengths[number], frames)
            sample = step.run(cut, sample, monitor)
        return step.run(finish, sample, monitor) if finish else sample

    return load_clip


def _cut(fields: Sequence[str], length: int, frames: range, sample: Sample) -> Sample:
    for field in names(fields):
        if len(sample[field]) != length:
            raise ValueError(
                f"a step changed the length of {field!r}. Set its `framewise` to False"
            )
    return sample | {field: sample[field][list(frames)] for field in names(fields)}


def announced(pipeline: Pipeline, blocks: Iterable[Array]) -> Iterator[Array]:
    """The same blocks of items. Within a window, their source hears of many at a time."""
    source, blocks = pipeline.inputs[0].source, iter(blocks)
    if not (pipeline.window and len(pipeline.inputs) == 1 and source.indexed):
        yield from blocks
        return
    count = source.rows_ahead()
    for first in blocks:
        group = [first, *itertools.islice(blocks, count // max(len(first), 1))]
        if count:
            source.announce(np.concatenate([items["row"] for items in group]))
        yield from group


def ahead(values: Iterable[T], count: int) -> Iterator[T]:
    """The same values, made `count` before they are needed."""
    iterator = iter(values)
    waiting = deque(itertools.islice(iterator, count))
    for value in iterator:
        waiting.append(value)
        yield waiting.popleft()
    while waiting:
        yield waiting.popleft()

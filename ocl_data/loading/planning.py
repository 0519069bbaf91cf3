"""Lets the steps of a chain plan themselves, one after another, until one needs a stream."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from ocl_data.errors import ConfigError, OclDataError, require_count
from ocl_data.loading import evaluating, selections
from ocl_data.loading.chain import Chain, Step, effects, may_draw
from ocl_data.loading.evaluating import Evaluation, Pieces
from ocl_data.loading.fields import can_cut_first, stored_name
from ocl_data.loading.monitor import Monitor
from ocl_data.loading.randomness import Generators, isolated, seed_own
from ocl_data.loading.sources.base import IndexedSource
from ocl_data.plan.buckets import Buckets
from ocl_data.plan.items import Clips, Flagged, Items
from ocl_data.plan.seeds import EpochSeed
from ocl_data.shards.read.catalog import Shapes
from ocl_data.steps.base import FieldFrames, Frames, Transform
from ocl_data.steps.context import Context
from ocl_data.steps.effect import declares
from ocl_data.steps.stored_fields import StoredFields
from ocl_data.types import Array, Sample, names

T = TypeVar("T")
_SMALL_MEMBER = 1 << 16  # Read whole and then cut, beside a video whose frames have addresses.


@dataclass(frozen=True)
class FrameChoice:
    """A planned step that has only some frames read."""

    step: Step
    frames: Frames | FieldFrames
    stored_fields: list[str]
    lengths: Array  # Of the video in each row. For `FieldFrames`, the row's line of `by_field`.
    draws: bool
    before: Chain  # Steps that come before it, and are run on the chosen frames.
    whole: bool  # One of those may not be framewise after all, so videos are cut only after them.
    by_field: Array | None = None  # Each distinct line of the fields' lengths.


@dataclass(frozen=True)
class PlannedChain:
    """A chain after planning. Each item is loaded, cut by `choice`, and taken through `steps`."""

    items: Items
    choice: FrameChoice | None = None
    steps: Chain = ()
    rest: Chain = ()  # From the first step on that needs a stream or forms batches.
    buckets: Buckets | None = None  # If that step forms batches, and could plan them.

    @property
    def per_item(self) -> Chain:
        return (*self.choice.before, self.choice.step, *self.steps) if self.choice else self.steps


def _plan_of(step: Step, items: Items, stored: StoredFields) -> object:
    """With a fixed seed, so that even a random plan is the same on every rank."""
    if not declares(step.transform, "plan", 2) or type(step.transform).plan is Transform.plan:
        return None

    def plan() -> Iterator[object]:
        seed_own(*step)
        yield type(step.transform).plan(step.transform, items, stored)

    with step.planning():
        [found] = isolated(Context.of(EpochSeed(), step.name), plan, Generators(may_draw([step])))
        if isinstance(found, Buckets) and len(found.sizes) != items.size:
            raise ValueError(f"it gives {len(found.sizes)} sizes for {items.size} items")
    return found


def plan_chain(
    items: Items,
    steps: Sequence[Step],
    source: IndexedSource | None,
    monitor: Monitor,
    split: str = "",
) -> PlannedChain:
    """Without a `source`, as behind a mix, steps learn nothing of stored fields."""
    chain = PlannedChain(items)
    for number, step in enumerate(steps):
        # Stored fields can be looked up only for a list of rows that is the same in every epoch.
        listed = chain.items.fixed and not chain.items.endless
        stored = None
        if source is not None and listed:
            stored = _SourceFields(source, chain, step, monitor, split)
        planned = _plan_of(step, chain.items, stored or StoredFields())
        if isinstance(planned, Items):
            chain = replace(chain, items=planned)
        elif stored and (cut := stored.cut(planned)):
            chain = cut
        elif step.transform.one_to_one:
            chain = replace(chain, steps=(*chain.steps, step))
        else:
            buckets = planned if isinstance(planned, Buckets) else None
            return replace(chain, rest=tuple(steps[number:]), buckets=buckets)
    return chain


class _SourceFields(StoredFields):
    """The stored fields as one step sees them, after the chain before it."""

    def __init__(
        self, source: IndexedSource, chain: PlannedChain, step: Step, monitor: Monitor, split: str
    ) -> None:
        self._source, self._chain, self._step, self._monitor = source, chain, step, monitor
        self._split, self._earlier = split, effects(chain.per_item)
        # The clips of a video have the same stored fields, so nothing is listed for each clip.
        self._clips = chain.items if isinstance(chain.items, Clips) else None
        self._samples = self._clips.videos() if self._clips else chain.items

    def key(self, position: int) -> str:
        return self._source.keys(self._chain.items.take(np.array([position]), EpochSeed())["row"])[
            0
        ]

    def _stored_names(self) -> dict[str, str] | None:
        """Of each of the step's fields. None if an earlier step may have changed one."""
        fields = names(self._step.transform.fields)
        stored = {field: name for field in fields if (name := stored_name(field, self._earlier))}
        if len(stored) < len(set(fields)):
            return None
        if missing := self._source.missing(stored.values()):
            raise next(iter(missing.values()))
        return stored

    def evaluate(self, function: Callable[[Sample], T]) -> list[T | None] | None:
        if (stored := self._stored_names()) is None:
            return None
        evaluation = Evaluation(function, self._step, self._source, stored, self._monitor)
        return evaluation.of_items(self._chain.items)

    def passing(self, test: Callable[[Sample], bool], cache_key: str | None = None) -> Items | None:
        if (found := self._collected(evaluating.flags, test, cache_key)) is None:
            return None
        passed = Flagged(self._samples, found[0])
        if not self._clips:
            return passed
        return self._clips.of_videos(passed, np.flatnonzero(np.unpackbits(found[0])))

    def classes(
        self, labels: Callable[[Sample], Sequence[Hashable]], cache_key: str | None = None
    ) -> dict[str, Items] | None:
        if (found := self._collected(evaluating.classes, labels, cache_key)) is None:
            return None
        texts = (text.tobytes().decode(errors="surrogatepass") for text in found[: len(found) // 2])
        return dict(zip(texts, map(self._at, found[len(found) // 2 :]), strict=True))

    def _at(self, positions: Array) -> Items:
        chosen = self._samples.select(positions)
        return self._clips.of_videos(chosen, positions) if self._clips else chosen

    def _collected(
        self,
        collect: Callable[[Pieces[T], int], selections.Arrays],
        function: Callable[[Sample], T],
        cache_key: str | None,
    ) -> selections.Arrays | None:
        """What `collect` makes of a function's results. With a key, it is kept."""
        items, step = self._samples, self._step
        if (stored := self._stored_names()) is None:
            return None
        if cache_key is None or not (data := self._source.lasting_identity()):
            values = Evaluation(function, step, self._source, stored, self._monitor).of_items(items)
            return collect([(values, np.arange(items.size))], items.size)

        def of_values(sample: Sample) -> T:
            """Samples with equal values share a call, so an undeclared key must not be read."""
            return function({n: v for n, v in sample.items() if n != "__key__" or n in stored})

        def compute() -> tuple[selections.Arrays, bool]:
            evaluation = Evaluation(of_values, step, self._source, stored, self._monitor)
            found = collect(evaluation.by_value(items), items.size)
            return found, not evaluation.bad_rows  # A bad sample may be sound the next time.

        # With the split and the step in it, two filters that are both "v1" do not share a result.
        fields = [(field, stored[field]) for field in names(step.transform.fields)]
        key = collect.__name__, data[1], items.identity(), self._split, str(step), fields, cache_key
        return selections.once(data[0] / "selections", ascii(key), compute)

    def _shapes(self, field: str, framewise: bool = False) -> Shapes | None:
        """The field's shapes by row, if the index has them for every item."""
        stored = stored_name(field, self._earlier, framewise)
        shapes = self._source.shapes(stored) if stored else None
        return shapes if shapes and (shapes.of_row[self._samples.rows()] >= 0).all() else None

    def measure(self, field: str, function: Callable[[tuple[int, ...]], float]) -> Array | None:
        if (shapes := self._shapes(field)) is None:
            return None
        by_shape: Array = np.array(list(map(function, shapes.distinct)))
        return by_shape[shapes.of_row[self._chain.items.rows()]]

    def _frame_counts(self, fields: Sequence[str], dim: int) -> Array | None:
        """By row, if the fields are videos of one length whose frames can be read singly."""
        videos = [shapes for field in fields if (shapes := self._shapes(field, framewise=True))]
        if len(videos) < len(fields):
            return None
        cheap = videos[0].framed and all(v.framed or v.largest <= _SMALL_MEMBER for v in videos)
        if not cheap and not any(v.is_video_file for v in videos):  # Those cost more than the rest.
            return None
        axes = {len(shape) for shapes in videos for shape in shapes.distinct}
        unchanged = all(stored_name(field, self._earlier) for field in fields)
        if 0 in axes or not (dim == 0 or (unchanged and axes == {-dim})):
            return None
        counts = [np.array([*(s[0] for s in v.distinct), 0])[v.of_row] for v in videos]
        rows = self._chain.items.rows()
        lengths = np.min(counts, axis=0)
        files = (count for count, v in zip(counts, videos, strict=True) if v.is_video_file)
        sound = rows[np.min([np.ones_like(lengths), *files], axis=0)[rows] > 0]
        return lengths if all((c[sound] == lengths[sound]).all() for c in counts) else None

    def _without_damaged(self, fields: Sequence[str], lengths: Array) -> Items:
        """A video that was found damaged has no frames. Reading it gives the error."""
        items = self._chain.items
        if not len(damaged := np.unique((rows := items.rows())[lengths[rows] == 0])):
            return items
        load = self._source.fetch_metadata(fields)(damaged)
        for number in range(len(damaged)):
            try:
                load(number, self._monitor)
            except OclDataError as error:
                self._monitor.bad.skip_or_raise(error)
        return items.select(np.flatnonzero(lengths[rows]))

    def cut(self, planned: object) -> PlannedChain | None:
        """The chain with an item for each clip. Only one step of a chain can choose frames."""
        if isinstance(planned, FieldFrames):
            return self._cut_each(planned)
        return self._cut_alike(planned) if isinstance(planned, Frames) else None

    def _cut_alike(self, frames: Frames) -> PlannedChain | None:
        chain, step, fields = self._chain, self._step, names(frames.fields)
        can_cut = not chain.choice and can_cut_first(fields, self._earlier)
        if not can_cut or (lengths := self._frame_counts(fields, frames.dim)) is None:
            return None
        stored = [str(stored_name(field, self._earlier, framewise=True)) for field in fields]
        items = self._without_damaged(stored, lengths)
        rows = items.rows()
        distinct, first, length_of_item = np.unique(lengths[rows], True, True)
        counts = []
        for length, position in zip(distinct.tolist(), first, strict=True):
            try:
                with step.planning():
                    counts.append(frames.count(length) if frames.count else 1)
                require_count(count=counts[-1])
            except ConfigError as error:
                where = f"The {step} cannot cut sample {self._source.keys(rows[[position]])[0]!r}"
                raise ConfigError(f"{where}: {error}") from None
        whole = any(effect.framewise == "inherited" for effect in self._earlier)
        choice = FrameChoice(step, frames, stored, lengths, may_draw([step]), chain.steps, whole)
        return PlannedChain(Clips(items, np.array(counts, np.int64)[length_of_item]), choice)

    def _lengths_by_field(self, fields: Sequence[str]) -> tuple[Array, Array] | None:
        """The distinct lines of the fields' lengths, and each row's line, if frames can be read."""
        lines, line_of_row = np.zeros((1, 0), np.int64), np.zeros(len(self._source), np.int64)
        cheap, has_video_file = True, False
        for field in fields:  # One at a time, since each has an entry for every row.
            if (shapes := self._shapes(field, framewise=True)) is None:
                return None
            if not all(shapes.distinct):
                return None
            cheap &= shapes.framed or shapes.largest <= _SMALL_MEMBER
            has_video_file |= shapes.is_video_file
            lengths, which = np.unique([*(s[0] for s in shapes.distinct), 0], return_inverse=True)
            pairs = line_of_row * len(lengths) + which[shapes.of_row]
            used, line_of_row = np.unique(pairs, return_inverse=True)
            lines = np.column_stack([lines[used // len(lengths)], lengths[used % len(lengths)]])
        if not (cheap or has_video_file):
            return None
        return lines, line_of_row.astype(np.min_scalar_type(len(lines)))

    def _cut_each(self, frames: FieldFrames) -> PlannedChain | None:
        """The fields get different frames, so no earlier step may join two."""
        chain, step, fields = self._chain, self._step, names(frames.fields)
        apart = all(can_cut_first([field], self._earlier) for field in fields)
        if chain.choice or not apart or any(e.framewise == "inherited" for e in self._earlier):
            return None
        if (found := self._lengths_by_field(fields)) is None:
            return None
        lines, line_of_row = found
        stored = [str(stored_name(field, self._earlier, framewise=True)) for field in fields]
        items = self._without_damaged(stored, lines.min(axis=1)[line_of_row])
        used, line_of_item = np.unique(line_of_row[items.rows()], return_inverse=True)
        with step.planning():
            counts = [frames.count(dict(zip(fields, n, strict=True))) for n in lines[used].tolist()]
        require_count(count=min(counts, default=0))
        choice = FrameChoice(step, frames, stored, line_of_row, False, chain.steps, False, lines)
        return PlannedChain(Clips(items, np.array(counts, np.int64)[line_of_item]), choice)

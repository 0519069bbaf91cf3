"""One dataset with its steps, of which the plan absorbs as many as it can."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from ocl_data.errors import ConfigError, OclDataError, suggest
from ocl_data.loading import spaces
from ocl_data.loading.chain import Step, Trace, apply_steps
from ocl_data.loading.randomness import isolated
from ocl_data.loading.sources import Load, ShardSource, Source, TarSource
from ocl_data.loading.spaces import Draw, Space
from ocl_data.loading.traits import may_draw, renames
from ocl_data.shards.catalog import Shapes
from ocl_data.transforms.base import Transform, behaves_as
from ocl_data.transforms.basic import Filter, SimpleTransform
from ocl_data.transforms.counting import Balance, Repeat, Skip, Take
from ocl_data.transforms.slicing import Slicing, has_builtin_cut
from ocl_data.types import Array, Sample

_SMALL_MEMBER = 1 << 16  # Read whole and then cut, beside a video whose frames have addresses.
_METADATA_ROWS = 256


def counted(space: Space, transform: Transform) -> Space | None:
    """The space after `Take`, `Skip` or `Repeat`; None for any other step."""
    if isinstance(transform, Take) and behaves_as(transform, Take):
        return spaces.Span(space, 0, transform.count)
    if isinstance(transform, Skip) and behaves_as(transform, Skip):
        return spaces.Span(space, transform.count, None)
    if isinstance(transform, Repeat) and behaves_as(transform, Repeat):
        return spaces.Repeated(space, transform.times)
    return None


class Part:
    """Loading an item runs the one-to-one `steps`. From `rest` on, steps need a stream."""

    def __init__(self, source: Source, steps: Sequence[Step], number: int, trace: Trace) -> None:
        self.source = source
        self.steps: list[Step] = []
        self.rest = list(steps)
        self.space: Space = spaces.Rows(0 if isinstance(source, TarSource) else len(source), number)
        if isinstance(source, ShardSource) and source.rows is not None:
            self.space = spaces.Subset(self.space, source.rows)
        self._slicer: Step | None = None
        self._before_slicer: list[Step] = []
        self._sliced_fields: list[str] = []
        self._lengths = np.zeros(0, np.int64)
        while self.rest and not isinstance(source, TarSource) and self._absorb(self.rest[0], trace):
            del self.rest[0]
        source.close()

    def stored_name(self, field: str, *, framewise: bool = False) -> str | None:
        """The stored field that `field` is at this point of the chain, if no step has changed it.

        With `framewise`, changes that treat every frame on its own do not count.
        """
        slicer = [self._slicer] if self._slicer else []
        for _, transform in reversed([*self._before_slicer, *slicer, *self.steps]):
            if isinstance(transform, Slicing):
                changed = "__key__", *transform.fields, *getattr(transform, "mirror", ())
                if field in changed or not has_builtin_cut(transform):
                    return None
            elif (mapping := renames(transform)) is not None:
                sources = [source for source, target in mapping.items() if target == field]
                if not sources and field in mapping:
                    return None
                field = sources[-1] if sources else field
            elif isinstance(transform, SimpleTransform) and behaves_as(transform, SimpleTransform):
                change = transform.transforms.get(field)
                if change and not (framewise and getattr(change, "framewise", False)):
                    return None
            else:
                return None
        return field

    def shapes(self, field: str, *, framewise: bool = False) -> Shapes | None:
        """The field's shapes by row, if the index has them for every item."""
        stored = self.stored_name(field, framewise=framewise)
        if not (stored and isinstance(self.source, ShardSource) and self._listable):
            return None
        shapes = self.source.catalog.shapes(stored)
        return shapes if (shapes.of_row[self.space.all()["row"]] >= 0).all() else None

    @property
    def _listable(self) -> bool:
        return self.space.fixed and not self.space.endless

    def _absorb(self, step: Step, trace: Trace) -> bool:
        transform = step.transform
        if transform.one_to_one:
            self.steps.append(step)
            return True
        if (space := counted(self.space, transform)) is not None:
            self.space = space
            return True
        if isinstance(transform, Slicing) and behaves_as(transform, Slicing):
            return self._absorb_slicing(step, transform)
        stored = [name for field in transform.fields if (name := self.stored_name(field))]
        if len(stored) < len(transform.fields) or not self._listable:
            return False
        if isinstance(transform, Filter) and behaves_as(transform, Filter):
            kept = self._evaluate(step, stored, transform.keeps, trace)
            self.space = spaces.Subset(self.space, np.flatnonzero([bool(keep) for keep in kept]))
            return True
        if isinstance(transform, Balance):
            field = transform.fields[0]
            classes = self._evaluate(step, stored, lambda s: transform.classes(s.get(field)), trace)
            self.space = _balanced(self.space, transform, classes)
            return True
        return False

    def _evaluate(
        self, step: Step, stored: list[str], function: Callable[[Sample], object], trace: Trace
    ) -> list[object]:
        """A function of the step's own fields, for every item. None for a skipped bad sample."""
        assert not isinstance(self.source, TarSource)
        rows, inverse = np.unique(self.space.all()["row"], return_inverse=True)
        fetch = self.source.fetch_metadata(stored)
        if isinstance(self.source, ShardSource) and isinstance(step.transform, Balance):
            self.source.require(stored)

        def one(load: Load, number: int) -> object:
            found = load(number, trace)
            pairs = zip(step.transform.fields, stored, strict=True)
            sample = found | {field: found[name] for field, name in pairs if name in found}
            trace.enter(step, sample)
            try:
                return function(sample)
            except Exception as error:
                raise trace.failure(step, sample, error) from error

        def chunks() -> Iterator[list[object]]:
            for start in range(0, len(rows), _METADATA_ROWS):
                some = rows[start : start + _METADATA_ROWS]
                load, values = fetch(some), list[object]([None] * len(some))
                for number in range(len(some)):
                    try:
                        values[number] = one(load, number)
                    except OclDataError as error:
                        trace.tolerate(error)
                yield values

        # A fixed seed, so that even a random predicate keeps the same samples on every rank.
        values = list(itertools.chain(*isolated(Draw().context(step.name), chunks)))
        return [values[number] for number in inverse.tolist()]

    def _absorb_slicing(self, step: Step, slicer: Slicing) -> bool:
        found = [self.shapes(field, framewise=True) for field in slicer.fields]
        known = [shapes for shapes in found if shapes is not None]
        if self._slicer or len(known) < len(found) or not known[0].framed:
            return False
        if any(not shapes.framed and shapes.largest > _SMALL_MEMBER for shapes in known):
            return False
        ranks = {len(shape) for shapes in known for shape in shapes.distinct}
        unchanged = all(self.stored_name(field) for field in slicer.fields)
        if 0 in ranks or not (slicer.dim == 0 or (unchanged and ranks == {-slicer.dim})):
            return False
        by_row = [
            np.array([s[0] for s in shapes.distinct] + [0])[shapes.of_row] for shapes in known
        ]
        rows = self.space.all()["row"]
        if any((lengths[rows] != by_row[0][rows]).any() for lengths in by_row):
            return False
        distinct, first, inverse = np.unique(by_row[0][rows], True, True)
        counts = []
        for length, at in zip(distinct.tolist(), first, strict=True):
            try:
                counts.append(slicer.count(length))
            except ConfigError as error:
                assert isinstance(self.source, ShardSource)
                [key] = self.source.catalog.keys(rows[at : at + 1])
                raise ConfigError(f"The {step} cannot cut sample {key!r}: {error}") from None
        self._sliced_fields = [str(self.stored_name(f, framewise=True)) for f in slicer.fields]
        self._slicer, self._lengths = step, by_row[0]
        self._before_slicer, self.steps = self.steps, []
        self.space = spaces.Sliced(self.space, np.array(counts, np.int64)[inverse])
        return True

    def fetch(self, items: Array, seeds: Sequence[int]) -> Load:
        """Start reading items. The result loads one and takes it through the one-to-one steps."""
        assert not isinstance(self.source, TarSource)
        rows = items["row"]
        if self._slicer is None:
            load = self.source.fetch(rows)
            if not self.steps:
                return load
            return lambda number, trace: apply_steps(self.steps, load(number, trace), trace)
        step, slicer = self._slicer, self._slicer.transform
        assert isinstance(self.source, ShardSource) and isinstance(slicer, Slicing)
        keys, lengths = self.source.catalog.keys(rows), self._lengths[rows].tolist()
        pieces = list(map(slicer.piece, keys, lengths, items["slot"].tolist(), seeds))
        read = [_frames_to_read(slicer, p[1], n) for p, n in zip(pieces, lengths, strict=True)]
        load = self.source.fetch(rows, read, self._sliced_fields)

        def load_piece(number: int, trace: Trace) -> Sample:
            label, frames = pieces[number]
            clip = apply_steps(self._before_slicer, load(number, trace), trace)
            is_whole = read[number] == range(lengths[number])
            trace.enter(step, clip)
            try:
                sample = slicer.cut(clip, label, frames if is_whole else range(len(frames)))
            except Exception as error:
                raise trace.failure(step, clip, error) from error
            trace.lap(step.name)
            return apply_steps(self.steps, sample, trace)

        return load_piece

    @property
    def draws_randomly(self) -> bool:
        """Whether loading an item runs code that might use the global generators."""
        steps = (*self._before_slicer, *self.steps)
        slicer = self._slicer.transform if self._slicer else None
        if isinstance(slicer, Slicing) and not has_builtin_cut(slicer):
            return True
        return not isinstance(self.source, ShardSource) or any(may_draw(s.transform) for s in steps)


def _frames_to_read(slicer: Slicing, frames: range, length: int) -> range:
    """Only `frames` if that cannot change what `cut` makes of them, and else the whole video."""
    inside = frames and 0 <= frames[0] < length and 0 <= frames[-1] < length
    return frames if inside and has_builtin_cut(slicer) else range(length)


def _balanced(space: Space, balance: Balance, classes: Sequence[object]) -> Space:
    members: dict[Hashable, list[int]] = {}
    for position, labels in enumerate(classes):
        for label in labels if isinstance(labels, list) else ():
            members.setdefault(label, []).append(position)
    weights = balance.weights or dict.fromkeys(members, 1.0)
    by_text = {str(label): positions for label, positions in members.items()}
    for label in weights:
        if str(label) not in by_text:  # YAML and the command line may give 3 as "3".
            raise ConfigError(
                f"Balance has a weight for {label!r}, but no {balance.fields[0]!r} is that; "
                f"there are {sorted(by_text)[:20]}.{suggest(str(label), by_text)}"
            )
    if not weights:
        return spaces.Span(space, 0, 0)
    groups = [spaces.Subset(space, np.array(by_text[str(label)])) for label in weights]
    return spaces.Drawn(groups, spaces.quotas(list(weights.values()), balance.size or space.size))

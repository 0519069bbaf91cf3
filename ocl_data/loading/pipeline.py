"""Opens a split and plans its steps. The result says how each epoch is run, and never changes."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ocl_data.errors import ConfigError, DataError, MissingFieldError
from ocl_data.loading.binding import BoundSteps, ChangeStep, behind, bind, stored_fields
from ocl_data.loading.chain import Chain, Step, by_kind, effects, may_draw, named_steps
from ocl_data.loading.fields import (
    check_alignment,
    fields_to_read,
    needed_fields,
    required_fields,
    stored_name,
)
from ocl_data.loading.mix import Mix, MixPart
from ocl_data.loading.monitor import BadSamples, Monitor
from ocl_data.loading.planning import PlannedChain, plan_chain
from ocl_data.loading.sources import open_source
from ocl_data.loading.sources.base import AnySource, ReadOptions
from ocl_data.plan.buckets import Buckets
from ocl_data.plan.items import Items, Rows, Weighted
from ocl_data.plan.order import Window
from ocl_data.shards import manifest
from ocl_data.steps.base import Batcher
from ocl_data.steps.effect import still_holds
from ocl_data.steps.fields import Fields
from ocl_data.types import Array

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PipelineOptions:
    name: str
    reading: ReadOptions
    training: bool
    shuffle: bool
    window: int | None  # Shards in the moving window; None for a global shuffle.
    buffer_size: int
    fields: Sequence[str]  # Asked for by name, beside those that steps declare.
    device_steps: Sequence[Step]  # They run outside the loader, but declare fields too.
    fingerprint: str | None
    max_error_share: float
    change_step: ChangeStep | None = None

    def check_errors(self, bad: int, total: int, last: str) -> None:
        """Small splits count as 100 samples, so that one bad sample does not end them."""
        if bad > self.max_error_share * max(total, 100) or bad >= total > 0:
            raise DataError(
                f"Giving up on the {self.name} split: {bad} of {total} samples are bad, and "
                f"max_error_share is {self.max_error_share}. `ocl-data verify` names them all. "
                f"The last one: {last}"
            )


@dataclass(frozen=True)
class Input:
    """A source with its own steps: the only one of a split, or one part of a mix.

    Attributes:
        later: If it reads precomputed columns, its version of the shared steps of each item.
        usual: Then also the input that reads none.
        lacks: Tells which rows `usual` has to read, if there are any.
    """

    source: AnySource
    chain: PlannedChain
    later: Chain | None = None
    usual: "Input | None" = None
    lacks: Callable[[Array], Array] | None = None

    @cached_property
    def draws(self) -> bool:
        return self.source.draws or may_draw(self.chain.per_item)


@dataclass(frozen=True)
class Pipeline:
    """Its attributes are in the order in which a sample meets them."""

    options: PipelineOptions
    fingerprint: str
    inputs: tuple[Input, ...]
    streamed_mix: Weighted | None  # The shares of the inputs, if some input needs a stream.
    items: Items
    window: Window | None
    item_steps: Chain  # One-to-one steps behind a mix.
    stream_steps: Chain
    batcher: Step | None
    buckets: Buckets | None  # The batcher's plan.
    steps_in_batch: Chain  # Sample steps behind the batcher.
    batch_steps: Chain
    all_steps: Chain
    streamed_because: str | None
    sample_fields: Fields  # As they are collated.
    batch_fields: Fields  # As the model gets them, behind the device's steps too.

    @property
    def planned(self) -> bool:
        return self.streamed_because is None

    @cached_property
    def promised_fields(self) -> frozenset[str]:
        """Those of the user's `fields` that every input has and that no sample step changes."""
        earlier = effects(by_kind(self.all_steps)[0])
        kept = {field for field in self.options.fields if stored_name(field, earlier) == field}
        return frozenset(kept.intersection(*(one.source.known_fields() for one in self.inputs)))

    @property
    def endless(self) -> bool:
        changes = [e.endless for e in effects(self.stream_steps) if e.endless is not None]
        return changes[-1] if changes else self.items.endless

    @property
    def size(self) -> int | None:
        """The samples in an epoch, if that is known."""
        return self.items.size if self.planned and not self.endless else None

    def samples_per_batch(self, usual: int) -> int | None:
        """None if it varies."""
        batcher = self.batcher and self.batcher.transform
        return batcher.samples_per_batch(usual) if isinstance(batcher, Batcher) else usual

    def warn_if_unused(self, size: int) -> None:
        """`size` is the user's count of the split's samples."""
        unbounded = self.endless if self.planned else self.samples_per_batch(1) is None
        if self.options.training and unbounded:
            warnings.warn(
                "train_size has no effect on a planned `Repeat` without end, or on batches that a "
                "budget fills. To limit the epoch, add a `Take` step.",
                stacklevel=3,
            )
        elif self.planned and size != self.items.size:
            warnings.warn(
                f"{self.options.name}_size is {size}, but the split has {self.items.size} samples, "
                "which is the count that is used. Remove the size, or check the shards.",
                stacklevel=3,
            )

    def close(self) -> None:
        for one in self.inputs:
            one.source.close()


def build_pipeline(data: Any, steps: Sequence[Step], options: PipelineOptions) -> Pipeline:
    monitor, streamed_mix = Monitor(BadSamples(options.reading.skip_bad)), None
    if isinstance(data, Mix):
        parts = list(data.parts.values())
        own = [tuple(_steps_of_part(name, part)) for name, part in data.parts.items()]
    else:
        parts, own = [MixPart(data, fingerprint=options.fingerprint)], [()]
    sources, stored, bound = _open(parts, own, steps, options)
    sample_steps, batch_steps = bound.on_samples, bound.on_batches
    if isinstance(data, Mix):
        shared = (*sample_steps, *batch_steps)
        inputs = tuple(
            _input(sources[n], stored[n], part, n, bound.own[n], shared, options, monitor)
            for n, part in enumerate(parts)
        )
        fingerprint, mixed = _mixed(data, inputs, options)
        if any(one.chain.rest or not one.source.indexed for one in inputs):
            chain, streamed_mix = PlannedChain(mixed, rest=sample_steps), mixed
        else:
            chain = plan_chain(mixed, sample_steps, None, monitor)
        item_steps = chain.steps
    else:
        only = sources[0], stored[0], parts[0]
        inputs = (_input(*only, 0, sample_steps, batch_steps, options, monitor),)
        fingerprint, chain, item_steps = inputs[0].source.fingerprint, inputs[0].chain, ()
    _check_inputs(inputs, options, monitor.bad.messages)
    stream_steps, batcher, steps_in_batch = _around_batcher(chain.rest)
    buckets = None if stream_steps else chain.buckets
    unplanned = [
        *(step for one in inputs for step in one.chain.rest if streamed_mix),
        *stream_steps,
        *([batcher] if batcher and not buckets else []),
        *(step for step in batch_steps if not step.transform.one_to_one),
    ]
    reasons = [one.source.why_streamed for one in inputs if not one.source.indexed]
    reasons += [f"the {step} cannot be planned on these shards at its place" for step in unplanned]
    return Pipeline(
        options=options,
        fingerprint=fingerprint,
        inputs=inputs,
        streamed_mix=streamed_mix,
        items=chain.items,
        window=_window(inputs[0].source, chain, options),
        item_steps=item_steps,
        stream_steps=stream_steps,
        batcher=batcher,
        buckets=buckets,
        steps_in_batch=steps_in_batch,
        batch_steps=batch_steps,
        all_steps=(*(step for one in bound.own for step in one), *sample_steps, *batch_steps),
        streamed_because=next(iter(reasons), None),
        sample_fields=bound.sample_fields,
        batch_fields=behind(options.device_steps, bound.batch_fields),
    )


def _open(
    parts: Sequence[MixPart], own: Sequence[Chain], shared: Sequence[Step], options: PipelineOptions
) -> tuple[list[AnySource], list[Fields], BoundSteps]:
    """Open each source for the fields that its steps read, and bind the steps to those."""

    def wanted(part: MixPart, steps: Sequence[Step]) -> list[str]:
        return [*fields_to_read([*steps, *options.device_steps]), *part.fields, *options.fields]

    def opened(part: MixPart, fields: list[str]) -> tuple[AnySource, Fields]:
        source = open_source(part.shards, fields or None, options.reading, part.fingerprint)
        return source, stored_fields(source, options.reading.kinds, fields)

    in_order = [step for steps in by_kind(shared) for step in steps]
    asked = [wanted(part, [*steps, *in_order]) for part, steps in zip(parts, own, strict=True)]
    found = list(map(opened, parts, asked))
    first = bind([fields.reading(()) for _, fields in found], own, shared, options.change_step)
    for number, part in enumerate(parts):  # A step may have chosen its fields by their kinds.
        needed = wanted(part, [*first.own[number], *first.on_samples, *first.on_batches])
        if set(needed) != set(asked[number]):
            found[number][0].close()
            found[number] = opened(part, needed)
    stored = [fields for _, fields in found]
    return [source for source, _ in found], stored, bind(stored, own, shared, options.change_step)


def _input(
    source: AnySource,
    stored: Fields,
    part: MixPart,
    number: int,
    own: Chain,
    later: Chain,
    options: PipelineOptions,
    monitor: Monitor,
) -> Input:
    """Check that a source suits all steps, and plan its `own` ones."""
    steps = [*own, *later, *options.device_steps]
    _check_fit(source, steps, options.name)
    if missing := source.missing([*part.fields, *required_fields(steps)]):
        raise next(iter(missing.values()))
    check_alignment(source.aligned_fields(), stored, steps)
    if not source.indexed:
        return Input(source, PlannedChain(Rows(0, number), rest=own))
    chain = plan_chain(source.items(number), own, source, monitor, options.name)
    if chain.steps and not chain.choice:  # No other step sees a field before the first does.
        source.allow_runs([field for one in effects(chain.steps[:1]) for field in one.takes_runs])
    source.close()
    return Input(source, chain)


def _check_fit(source: AnySource, steps: Sequence[Step], split: str) -> None:
    """Refuse a source on which the steps would run without an error, and give wrong data."""
    for effect in effects(steps):
        if effect.refuses and (refused := source.split_names() & effect.refuses.keys()):
            name = min(refused)
            raise ConfigError(f"The {split} split is {name!r}: {effect.refuses[name]}")
    needed = needed_fields(steps)
    missing, known = source.missing(needed), source.known_fields()
    for field, advice in needed.items():
        if field in missing or (known and field not in known):
            problem = missing.get(field, f"The field {field!r} was not found in the {split} split.")
            raise MissingFieldError(f"{problem} {advice}")


def _check_inputs(inputs: Sequence[Input], options: PipelineOptions, bad: list[str]) -> None:
    first, *others = (one.source.missing(options.fields) for one in inputs)
    for field, error in first.items():
        if all(field in other for other in others):
            raise error
    total = sum(len(one.source) for one in inputs if one.source.indexed)
    for problem in bad:
        log.warning("Left out of the %s split: %s", options.name, problem)
        options.check_errors(len(bad), total, bad[-1])


def _steps_of_part(name: str, part: MixPart) -> list[Step]:
    steps = [Step(f"{name}.{own}", transform) for own, transform in named_steps(part.transforms)]
    for step in steps:
        if step.transform.is_batch_transform or isinstance(step.transform, Batcher):
            raise ConfigError(f"The {step} concerns batches. Move it to the split's steps.")
    return steps


def _mixed(mix: Mix, inputs: Sequence[Input], options: PipelineOptions) -> tuple[str, Weighted]:
    """The fingerprint and the items of a mix."""
    weights = [part.weight for part in mix.parts.values()]
    items = Weighted([one.chain.items for one in inputs], weights, mix.size)
    for name, one, count in zip(mix.parts, inputs, items.counts, strict=True):
        if one.source.indexed and not one.chain.items.size:
            raise ConfigError(f"The part {name!r} of the mix has no samples. Remove it.")
        if not count:
            raise ConfigError(
                f"The part {name!r} of the mix gets none of the {mix.size} samples. Raise its "
                "weight or the size, or set the part to null."
            )
    fingerprint = manifest.fingerprint(one.source.fingerprint for one in inputs)
    if options.fingerprint not in (None, fingerprint):
        raise DataError(
            f"The mix has the fingerprint {fingerprint}, and {options.fingerprint} is pinned. To "
            "read earlier versions, pin each part's `fingerprint`."
        )
    return fingerprint, items


def _around_batcher(steps: Chain) -> tuple[Chain, Step | None, Chain]:
    """The steps before the first one that forms batches, that one, and those after it."""
    for number, step in enumerate(steps):
        if isinstance(step.transform, Batcher) and still_holds(step.transform, "batches"):
            for late in steps[number + 1 :]:
                if not late.transform.one_to_one:
                    raise ConfigError(f"The {late} is not one-to-one. Move it before the {step}.")
            return steps[:number], step, steps[number + 1 :]
    return steps, None, ()


def _window(source: AnySource, chain: PlannedChain, options: PipelineOptions) -> Window | None:
    if not (options.window and options.shuffle and source.indexed):
        return None
    if not chain.items.fixed or chain.items.endless or chain.buckets:
        raise ConfigError(
            "shuffle='window' keeps to a few shards, and a Mix, Balance, planned Bucket or "
            "endless Repeat draws from all of them. Use shuffle='global'."
        )
    starts = source.shard_starts(chain.items)
    return None if starts is None else Window(starts, options.window)

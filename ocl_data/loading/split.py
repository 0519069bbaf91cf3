"""An opened split: its parts, its steps, and whether its epochs can be planned."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocl_data.errors import ConfigError, DataError
from ocl_data.loading import spaces
from ocl_data.loading.alignment import check_alignment
from ocl_data.loading.chain import Step, Trace, named_steps
from ocl_data.loading.mix import Ingredient, Mix
from ocl_data.loading.parts import Part, counted
from ocl_data.loading.plan import BucketPlan, Plan, Seat, Window
from ocl_data.loading.sources import Reading, ShardSource, TarSource, open_source
from ocl_data.loading.traits import declared_fields, needed_fields
from ocl_data.shards import manifest
from ocl_data.transforms.base import behaves_as
from ocl_data.transforms.bucketing import Bucket
from ocl_data.transforms.counting import Repeat, Take
from ocl_data.types import Array

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitOptions:
    name: str
    reading: Reading
    training: bool
    shuffle: bool
    window: int | None  # Shards in the moving window; None for a global shuffle.
    buffer_size: int
    pad: bool
    fields: Sequence[str]  # Asked for by name, beside those that steps declare.
    device_steps: Sequence[Step]  # They run outside the loader, but declare fields too.
    fingerprint: str | None
    max_error_share: float

    def check_errors(self, bad: int, total: int, last: str) -> None:
        """Small splits count as 100 samples, so that one bad sample does not end them."""
        if bad > self.max_error_share * max(total, 100) or bad >= total > 0:
            raise DataError(
                f"Giving up on the {self.name} split: {bad} of {total} samples are bad, and "
                f"max_error_share is {self.max_error_share}. `ocl-data verify` names them all. "
                f"The last one: {last}"
            )


class Split:
    """Items of `space` are loaded by their part, then go through `steps` and `batch_steps`.

    A streamed split goes on with `rest`. Steps behind a streamed bucket are `after_bucket`.
    """

    def __init__(self, data: Any, steps: Sequence[Step], options: SplitOptions) -> None:
        self.options = options
        self.batch_steps = [step for step in steps if step.transform.is_batch_transform]
        sample_steps = [step for step in steps if not step.transform.is_batch_transform]
        self.steps: list[Step] = []
        self.chain = list(steps)  # All steps, with those of a mix's parts first.
        self.quotas: list[int] | None = None  # For a mix that has to be streamed part by part.
        trace = Trace(options.reading.skip_bad)
        if isinstance(data, Mix):
            self._open_mix(data, sample_steps, trace)
        else:
            only = Ingredient(data, fingerprint=options.fingerprint)
            self.parts = [self._open_part(only, sample_steps, [], 0, trace)]
            self.space, self.fingerprint = self.parts[0].space, self.parts[0].source.fingerprint
            self.rest, self.parts[0].rest = self.parts[0].rest, []
        self._require_somewhere(options.fields)
        for problem in trace.bad:
            log.warning("Left out of the %s split: %s", options.name, problem)
            total = sum(len(p.source) for p in self.parts if not isinstance(p.source, TarSource))
            options.check_errors(len(trace.bad), total, trace.bad[-1])
        self._find_bucket()
        self.cause = self._why_streamed()
        self.window = self._window()

    def _open_part(
        self, given: Ingredient, own: list[Step], shared: list[Step], number: int, trace: Trace
    ) -> Part:
        options = self.options
        steps = [*own, *shared, *self.batch_steps, *options.device_steps]
        fields = [*declared_fields(steps), *given.fields, *options.fields]
        source = open_source(given.shards, fields or None, options.reading, given.fingerprint)
        if isinstance(source, ShardSource):
            source.require([*given.fields, *needed_fields(steps)])
            check_alignment(source.reader, steps)
        return Part(source, own, number, trace)

    def _require_somewhere(self, fields: Sequence[str]) -> None:
        sources = [part.source for part in self.parts if isinstance(part.source, ShardSource)]
        if len(sources) == len(self.parts):
            lacking = [set(source.reader.selection.unmatched) for source in sources]
            sources[0].require(set(fields).intersection(*lacking))

    def _open_mix(self, mix: Mix, steps: list[Step], trace: Trace) -> None:
        self.parts = []
        for number, (name, given) in enumerate(mix.parts.items()):
            own = [Step(f"{name}.{n}", step) for n, step in named_steps(given.transforms)]
            for step in own:
                if step.transform.is_batch_transform or isinstance(step.transform, Bucket):
                    raise ConfigError(f"The {step} concerns batches. Move it to the split's steps.")
            self.chain[:0] = own
            part = self._open_part(given, own, steps, number, trace)
            if not (part.space.size or isinstance(part.source, TarSource)):
                raise ConfigError(f"The part {name!r} of the mix has no samples. Remove it.")
            self.parts.append(part)
        self.fingerprint = manifest.fingerprint(part.source.fingerprint for part in self.parts)
        if self.options.fingerprint not in (None, self.fingerprint):
            raise DataError(
                f"The mix has the fingerprint {self.fingerprint}, and {self.options.fingerprint} "
                "is pinned. To read earlier versions, pin each part's `fingerprint`."
            )
        quotas = spaces.quotas([given.weight for given in mix.parts.values()], mix.size)
        for name in (name for name, quota in zip(mix.parts, quotas, strict=True) if not quota):
            raise ConfigError(
                f"The part {name!r} of the mix gets none of the {mix.size} samples. Raise its "
                "weight or the size, or set the part to null."
            )
        self.space = spaces.Drawn([part.space for part in self.parts], quotas)
        self.rest = list(steps)
        if any(part.rest or isinstance(part.source, TarSource) for part in self.parts):
            self.quotas = quotas
            return
        while self.rest:
            if self.rest[0].transform.one_to_one:
                self.steps.append(self.rest[0])
            elif (space := counted(self.space, self.rest[0].transform)) is not None:
                self.space = space
            else:
                break
            del self.rest[0]

    def _find_bucket(self) -> None:
        self.bucket: Step | None = None
        self.after_bucket: list[Step] = []
        self._sizes: Array | None = None
        at = next((n for n, s in enumerate(self.rest) if behaves_as(s.transform, Bucket)), None)
        if at is None:
            return
        self.bucket = self.rest[at]
        self.after_bucket = self.rest[at + 1 :]
        self.rest = self.rest[:at]
        for step in self.after_bucket:
            if not step.transform.one_to_one:
                raise ConfigError(
                    f"The {step} is not one-to-one. Move it before the {self.bucket}."
                )
        bucket, part = self.bucket.transform, self.parts[0]
        assert isinstance(bucket, Bucket)
        if self.rest or self.space is not part.space or not (shapes := part.shapes(*bucket.fields)):
            return
        assert isinstance(part.source, ShardSource)
        rows = self.space.all()["row"]
        self._sizes = np.array(list(map(bucket.measure, shapes.distinct)))[shapes.of_row[rows]]
        if len(rows):
            bucket.check(self._sizes.max(), *part.source.catalog.keys(rows[[self._sizes.argmax()]]))

    def _why_streamed(self) -> str | None:
        if any(isinstance(part.source, TarSource) for part in self.parts):
            return "its shards are compressed, or remote without an index"
        needy = [*(step for part in self.parts for step in part.rest), *self.rest]
        needy += [self.bucket] if self.bucket and self._sizes is None else []
        needy += [step for step in self.batch_steps if not step.transform.one_to_one]
        return f"the {needy[0]} cannot be planned on these shards at its place" if needy else None

    def _window(self) -> Window | None:
        source = self.parts[0].source
        if not (self.options.window and self.options.shuffle) or isinstance(source, TarSource):
            return None
        if not self.space.fixed or self.space.endless or self._sizes is not None:
            raise ConfigError(
                "shuffle='window' keeps to a few shards, and a Mix, Balance, planned Bucket or "
                "endless Repeat draws from all of them. Use shuffle='global'."
            )
        if not isinstance(source, ShardSource):
            return None
        if isinstance(self.space, spaces.Rows):
            return Window(np.unique(source.catalog.starts), self.options.window)
        shards = source.catalog.shard_of(self.space.all()["row"])
        starts = np.flatnonzero(np.diff(shards, prepend=-1, append=-1))
        return Window(starts, self.options.window)

    @property
    def endless(self) -> bool:
        endless = self.space.endless
        for _, step in self.rest:
            endless = not isinstance(step, Take) and (
                endless or (isinstance(step, Repeat) and step.times is None)
            )
        return endless

    def batch_size(self, usual: int) -> int | None:
        """None if a budget decides."""
        bucket = self.bucket and self.bucket.transform
        if not isinstance(bucket, Bucket):
            return usual
        return None if bucket.budget else bucket.batch_size or usual

    def warn_if_unused(self, size: int) -> None:
        """`size` is the user's count of the split's samples."""
        planned, name = self.cause is None, self.options.name
        unbounded = self.space.endless if planned else self.batch_size(1) is None
        if self.options.training and unbounded:
            warnings.warn(
                "train_size has no effect on a planned `Repeat` without end, or on batches that a "
                "budget fills. To limit the epoch, add a `Take` step.",
                stacklevel=3,
            )
        elif planned and size != self.space.size:
            warnings.warn(
                f"{name}_size is {size}, but the split has {self.space.size} samples, which is "
                "the count that is used. Remove the size, or check the shards.",
                stacklevel=3,
            )

    def plan(self, seat: Seat) -> Plan:
        """For a streamed split, the plan orders the items that enter the stream."""
        if self.cause is None and self.bucket and self._sizes is not None:
            assert isinstance(self.bucket.transform, Bucket)
            bucket, training = self.bucket.transform, self.options.training
            return BucketPlan(self.space, training, bucket, self._sizes, seat)
        return Plan(self.space, self.options.training, self.window)

    def close(self) -> None:
        for part in self.parts:
            part.source.close()

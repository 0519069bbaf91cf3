"""Runs named steps, on one sample or on a stream, and says where an error happened."""

import functools
import logging
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ocl_data.errors import ConfigError, DataError, NotFoundError, TransformError
from ocl_data.loading.activity import Activity
from ocl_data.loading.randomness import seed_own
from ocl_data.storage import urls
from ocl_data.transforms.base import OneToOne, Transform
from ocl_data.transforms.pipe import Pipe
from ocl_data.types import Sample

Steps = Mapping[str, Transform | None] | Sequence[Transform] | None
log = logging.getLogger(__name__)
_REMEMBERED_KEYS = 50_000
_redacted = functools.lru_cache(maxsize=1 << 14)(urls.redact)


class BadSampleError(TransformError, DataError):
    """A step found the sample itself damaged, so `on_error="skip"` applies."""


class Step(NamedTuple):
    name: str
    transform: Transform

    def __str__(self) -> str:
        return f"step {self.name!r} ({type(self.transform).__name__})"


def named_steps(steps: Steps) -> list[Step]:
    """Steps in the plain string order of their names. A name set to None is left out."""
    if steps is None or isinstance(steps, Mapping):
        pairs = sorted(((str(n), s) for n, s in (steps or {}).items()), key=lambda pair: pair[0])
    else:
        pairs = [(str(number), step) for number, step in enumerate(steps)]
    for name, step in pairs:
        if step is not None and not isinstance(step, Transform):
            raise ConfigError(
                f"The step {name!r} is a {type(step).__name__}, not a Transform. Give it a "
                "`_target_` from ocl_data.transforms, or wrap it in `Map` or `SimpleTransform`."
            )
    return [Step(name, step) for name, step in pairs if step is not None]


@dataclass
class Trace:
    """What a reader notes while it runs: where samples came from, bad ones, and time spent."""

    skip_bad: bool = False
    log_bad: bool = False  # Where no loader collects `bad`.
    seconds: defaultdict[str, float] | None = None
    bad: list[str] = field(default_factory=list)
    batch_keys: list[Any] = field(default_factory=list)  # Of the batch that was collated last.
    activity: Activity = field(default_factory=Activity)
    _noted: object = None  # The key, or the keys, that `activity` names.
    _shards: OrderedDict[str, str] = field(default_factory=OrderedDict)
    _last_shard: str = "an unknown shard"
    _last_lap: float = 0.0

    def lap(self, stage: str | None) -> None:
        """Count the time since the last lap towards `stage`."""
        if self.seconds is not None:
            now = time.perf_counter()
            if stage is not None:
                self.seconds[stage] += now - self._last_lap
            self._last_lap = now

    def note(self, stage: str, subject: str) -> None:
        """Say what happens next, for the report if it never ends."""
        self._noted = None
        self.activity.note(stage, subject)

    def enter(self, step: Step, sample: Any) -> None:
        """Get ready to run a step on a sample or batch."""
        key = sample.get("__key__") if type(sample) is dict else None
        stage = f"running the step {step.name!r} on"
        if key is None or key is not self._noted:
            self._noted = key
            self.activity.note(stage, self.where(sample, step.transform.is_batch_transform))
        else:
            self.activity.note(stage)
        seed_own(step.name, step.transform)

    def saw(self, key: str, shard: str) -> None:
        self._noted = key
        self.activity.note("reading", f"sample {key!r} of {_redacted(shard)}")
        self._shards[key] = self._last_shard = shard
        if len(self._shards) > _REMEMBERED_KEYS:
            self._shards.popitem(last=False)

    def tolerate(self, error: Exception) -> None:
        """Note a bad sample if those are skipped, and raise anything else."""
        if not (self.skip_bad and isinstance(error, DataError | NotFoundError)):
            raise error
        self.bad.append(str(error))
        if self.log_bad:
            log.warning("Skipped bad sample %d: %s", len(self.bad), error)

    def take_bad(self) -> list[str]:
        taken, self.bad = self.bad, []
        return taken

    def _shard(self, key: str) -> str:
        while key and key not in self._shards:
            key = key.rpartition("_")[0]
        return _redacted(self._shards.get(key, self._last_shard))

    def where(self, sample: Any, is_batch: bool = False) -> str:
        """A batch that holds no keys is taken for the one that was collated last."""
        key = sample.get("__key__") if isinstance(sample, Mapping) else None
        if key is not None and not isinstance(key, list):
            return f"sample {key!r} of {self._shard(str(key))}"
        if key := key or (self.batch_keys if is_batch else None):
            shards = list(dict.fromkeys(self._shard(str(one)) for one in key))
            return f"the batch with the keys {key[:8]} from {', '.join(shards[:3])}"
        return f"a sample without a key from {self._shard('')}"

    def failure(self, what: object, sample: Any, error: Exception) -> TransformError:
        kind = BadSampleError if isinstance(error, DataError) else TransformError
        title = str(what)[0].upper() + str(what)[1:]
        where = self.where(sample, not isinstance(what, Step) or what.transform.is_batch_transform)
        return kind(f"{title} failed on {where}: {type(error).__name__}: {error}")


def apply_steps(steps: Iterable[Step], sample: Sample, trace: Trace) -> Sample:
    """Take one sample or batch through one-to-one steps."""
    for step in steps:
        transform = step.transform
        trace.enter(step, sample)
        try:
            if isinstance(transform, OneToOne) and type(transform).__call__ is OneToOne.__call__:
                sample = transform.apply(sample)
            elif len(results := list(transform([sample]))) == 1:
                sample = results[0]
            else:
                raise ConfigError(f"it sets one_to_one, but made {len(results)} samples of one")
        except Exception as error:
            raise trace.failure(step, sample, error) from error
        trace.lap(step.name)
    return sample


def stream_steps(steps: Iterable[Step], samples: Pipe, trace: Trace) -> Pipe:
    """Take a stream of samples or batches through steps of any kind."""
    for step in steps:
        if step.transform.one_to_one:
            samples = samples.then(lambda given, one=step: _each(one, given, trace))
        else:
            samples = guarded(step, step.transform, samples, trace)
    return samples


def _each(step: Step, samples: Pipe, trace: Trace) -> Iterator[Sample]:
    for sample in samples:
        try:
            sample = apply_steps([step], sample, trace)
        except TransformError as error:
            trace.tolerate(error)
        else:
            yield sample


def guarded(step: Step, run: Callable[[Pipe], Iterable[Any]], samples: Pipe, trace: Trace) -> Pipe:
    """Blame the step, and the last sample that it took, for errors that begin in it."""

    def outputs() -> Iterator[Any]:
        last: Any = None
        upstream: list[Exception] = []

        def inputs() -> Iterator[Sample]:
            nonlocal last
            try:
                for sample in samples:
                    last = {"__key__": sample.get("__key__")} if isinstance(sample, dict) else None
                    trace.enter(step, last)
                    yield sample
                    trace.lap(step.name)
            except Exception as error:
                upstream.append(error)
                raise
            trace.enter(step, last)

        try:
            trace.enter(step, last)
            for made in run(Pipe(inputs)):
                trace.lap(step.name)
                yield made
                trace.enter(step, last)
        except Exception as error:
            if error in upstream:
                raise
            raise trace.failure(step, last, error) from error
        if upstream:  # The step swallowed it, and the rest of the epoch with it.
            raise upstream[0]

    return Pipe(outputs)

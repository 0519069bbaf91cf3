"""Runs named steps, on one sample or on a stream, and says where an error happened."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

from ocl_data.errors import ConfigError, OclDataError, TransformError
from ocl_data.loading.monitor import BadSampleError, Monitor
from ocl_data.loading.randomness import seed_own
from ocl_data.steps.base import OneToOne, Transform
from ocl_data.steps.effect import Effect, effects_of
from ocl_data.steps.pipe import Pipe
from ocl_data.types import Sample, names

T = TypeVar("T")
Chain = tuple["Step", ...]
Steps = Mapping[str, Transform | None] | Sequence[Transform] | None


class Step(NamedTuple):
    name: str
    transform: Transform

    def __str__(self) -> str:
        return f"step {self.name!r} ({type(self.transform).__name__})"

    def enter(self, sample: Any, monitor: Monitor) -> None:
        """Get ready to run on a sample or batch."""
        name, transform = self
        stage = f"running the step {name!r} on"
        monitor.origins.note_sample(stage, sample, transform.is_batch_transform)
        seed_own(name, transform)

    def run(self, function: Callable[[Sample], T], sample: Sample, monitor: Monitor) -> T:
        """Call a function of this step, with its generators seeded and its errors named."""
        self.enter(sample, monitor)
        try:
            result = function(sample)
        except Exception as error:
            raise self.failure(sample, error, monitor) from error
        monitor.timings.lap(self.name)
        return result

    @contextlib.contextmanager
    def planning(self) -> Iterator[None]:
        """Name this step in an error from its `plan`, or from what that returned."""
        try:
            yield
        except OclDataError:
            raise
        except Exception as error:
            raise ConfigError(f"The {self} cannot plan: {type(error).__name__}: {error}") from error

    def apply(self, sample: Sample) -> Sample:
        """Only for a one-to-one step."""
        transform = self.transform
        if type(transform).__call__ is OneToOne.__call__:
            return cast(OneToOne, transform).apply(sample)
        if len(results := list[Sample](transform([sample]))) != 1:
            raise ConfigError(f"it sets one_to_one, but made {len(results)} samples of one")
        return results[0]

    def failure(self, sample: Any, error: Exception, monitor: Monitor) -> TransformError:
        what, is_batch = f"S{str(self)[1:]}", self.transform.is_batch_transform
        lacks_field = isinstance(error, KeyError) and not is_batch and self._lacks(sample, error)
        return monitor.origins.failure(what, sample, is_batch, error, lacks_field)

    def _lacks(self, sample: Any, error: KeyError) -> bool:
        """Whether the error is about a field that the step declares and the sample lacks."""
        declared = {field for effect in effects([self]) for field in effect.reads}
        absent = declared - set(sample) if isinstance(sample, Mapping) else set()
        return any(repr(field) in str(error) for field in absent)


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


def by_kind(steps: Sequence[Step]) -> tuple[Chain, Chain]:
    """The sample steps, and the batch steps."""
    on_batches = tuple(step for step in steps if step.transform.is_batch_transform)
    return tuple(step for step in steps if not step.transform.is_batch_transform), on_batches


def effects(steps: Iterable[Step]) -> list[Effect]:
    """What the steps do, in order."""
    return [
        replace(effect, reads=names(effect.reads or transform.fields))
        for _, transform in steps
        for effect in effects_of(transform)
    ]


def may_draw(steps: Iterable[Step]) -> bool:
    return any(effect.draws for effect in effects(steps))


def apply_steps(steps: Iterable[Step], sample: Sample, monitor: Monitor) -> Sample:
    """Take one sample or batch through one-to-one steps."""
    for step in steps:
        sample = step.run(step.apply, sample, monitor)
    return sample


def stream_steps(steps: Iterable[Step], samples: Pipe, monitor: Monitor) -> Pipe:
    """Take a stream of samples or batches through steps of any kind."""
    for step in steps:
        if step.transform.one_to_one:
            samples = samples.then(lambda given, one=step: _each(one, given, monitor))
        else:
            samples = run_on_stream(step, step.transform, samples, monitor)
    return samples


def _each(step: Step, samples: Pipe, monitor: Monitor) -> Iterator[Sample]:
    for sample in samples:
        try:
            sample = apply_steps([step], sample, monitor)
        except TransformError as error:
            monitor.bad.skip_or_raise(error)
        else:
            yield sample


def _screened(step: Step, screens: Sequence[Any], sample: Sample, monitor: Monitor) -> Sample:
    """Raise for a bad sample now, since an error inside a stream would end it."""
    for screen in screens:
        if callable(screen):
            sample = step.run(screen, sample, monitor)
    for field in names(step.transform.fields):
        if field not in sample:
            where = monitor.origins.where(sample, is_batch=False)
            raise BadSampleError(f"The {where} lacks the field {field!r} of the {step}.")
    return sample


def run_on_stream(
    step: Step, run: Callable[[Pipe], Iterable[Any]], samples: Pipe, monitor: Monitor
) -> Pipe:
    """Errors that begin in `run` name the step, and the last sample that it took."""
    screens = [effect.screen for effect in effects([step]) if effect.screen and monitor.bad.skip]

    def outputs() -> Iterator[Any]:
        last: Any = None
        upstream: list[Exception] = []

        def inputs() -> Iterator[Sample]:
            nonlocal last
            try:
                for sample in samples:
                    if screens:
                        try:
                            sample = _screened(step, screens, sample, monitor)
                        except TransformError as error:
                            monitor.bad.skip_or_raise(error)
                            continue
                    last = {"__key__": sample.get("__key__")} if isinstance(sample, dict) else None
                    step.enter(last, monitor)
                    yield sample
                    monitor.timings.lap(step.name)
            except Exception as error:
                upstream.append(error)
                raise
            step.enter(last, monitor)

        try:
            step.enter(last, monitor)
            for made in run(Pipe(inputs)):
                monitor.timings.lap(step.name)
                yield made
                step.enter(last, monitor)
        except Exception as error:
            if error in upstream:
                raise
            raise step.failure(last, error, monitor) from error
        if upstream:  # The step swallowed it, and the rest of the epoch with it.
            raise upstream[0]

    return Pipe(outputs)

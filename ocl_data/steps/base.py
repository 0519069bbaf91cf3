"""What every step of a chain is, and how it takes part in planning an epoch."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ocl_data.errors import ConfigError, MissingFieldError, suggest
from ocl_data.plan.buckets import Buckets
from ocl_data.plan.items import Items
from ocl_data.steps.effect import Effect
from ocl_data.steps.fields import Fields
from ocl_data.steps.pipe import Pipe
from ocl_data.steps.stored_fields import StoredFields
from ocl_data.types import Sample

Finish = Callable[[Sample], Sample]


@dataclass(frozen=True)
class Frames:
    """What a step's `plan` returns to have only some frames of each video read.

    The step itself is then not run, so the result must equal what it would have made.

    Attributes:
        fields: The videos, all of one length.
        choose: From a video's key, its length, the clip's number and a seed to the range of frames
            to read. It may return a pair of that range and a function that finishes the sample.
            The clips of a video get the same seed, while generators are seeded for each clip.
        count: From a video's length to the number of its clips. By default, one.
        dim: The axis of the frames. The step is streamed unless that is the first.
    """

    fields: Sequence[str]
    choose: Callable[[str, int, int, int], range | tuple[range, Finish]]
    count: Callable[[int], int] | None = None
    dim: int = 0


@dataclass(frozen=True)
class FieldFrames:
    """Like `Frames`, where each field has its own length and its own frames.

    Attributes:
        fields: Their first axis counts frames.
        choose: From the fields' lengths and a clip's number to each field's frames, in any order
            and with repeats, and a function that finishes the sample. It must draw nothing.
        count: From the fields' lengths to the number of clips.
    """

    fields: Sequence[str]
    choose: Callable[[Mapping[str, int], int], tuple[Mapping[str, Sequence[int]], Finish]]
    count: Callable[[Mapping[str, int]], int]


class Transform(ABC):
    """A step from a stream of samples, or of batches, to another.

    A subclass's `__call__` is always handed a `Pipe`, and may return any iterable.

    Attributes:
        fields: The fields that it reads. Only declared fields are fetched and decoded.
        is_batch_transform: Whether it runs on collated batches, after all sample steps.
        one_to_one: Set it if each input gives exactly one output and no state is kept between
            inputs. The epoch can then stay planned.
    """

    fields: tuple[str, ...] = ()
    is_batch_transform: bool = False
    one_to_one: bool = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if (call := vars(cls).get("__call__")) is None:
            return
        cls.one_to_one = vars(cls).get("one_to_one", False)  # The parent's was for its own.

        @functools.wraps(call)
        def on_pipes(self: Transform, input_pipe: Iterable[Sample]) -> Pipe:
            if self.one_to_one:
                return _as_pipe(call(self, _as_pipe(input_pipe)))
            step, what = functools.partial(call, self), f"The step {type(self).__name__}"
            return _as_pipe(_as_pipe(input_pipe)._through(step, what))

        cls.__call__ = on_pipes  # type: ignore[method-assign]

    @abstractmethod
    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        """The transformed stream."""

    def effect(self) -> Effect | Sequence[Effect]:
        """What it does to a sample. It may give one effect for each field that it reads."""
        return Effect()

    def for_fields(self, fields: Fields) -> "Transform | None":
        """The step to run on a split with these fields: itself, a changed copy, or None for none.

        It is asked twice. The first time no stored field counts as `read`, and the answer's
        `fields` say what to read.
        """
        return self

    def plan(
        self, items: Items, stored: StoredFields
    ) -> Items | Frames | FieldFrames | Buckets | None:
        """The items after this step, which is then not run. None to have it run on the samples."""
        return None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(fields={list(self.fields)})"


def _as_pipe(samples: Iterable[Sample]) -> Pipe:
    return samples if isinstance(samples, Pipe) else Pipe(samples)


class OneToOne(Transform):
    """A step that is a function of one sample, which the loader can call directly."""

    one_to_one = True

    @abstractmethod
    def apply(self, sample: Sample) -> Sample:
        """The new sample. The given one stays as it is."""

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).map(self.apply)


class Batcher(Transform):
    """A step that decides which samples form a batch. Only one-to-one steps may follow it."""

    @abstractmethod
    def samples_per_batch(self, usual: int) -> int | None:
        """Given the loader's batch size. None if it varies."""

    @abstractmethod
    def batches(self, samples: Iterable[Sample], batch_size: int | None) -> Iterator[list[Sample]]:
        """The samples of each batch, in a streamed epoch."""

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).then(lambda samples: self.batches(samples, None))


def get_field(sample: Mapping[str, Any], field: str) -> Any:
    try:
        return sample[field]
    except KeyError:
        raise MissingFieldError(
            f"There is no field {field!r}, only {sorted(sample)}.{suggest(field, sample)} A field "
            "is read only if some step lists it in `fields`."
        ) from None


def require_sample(value: Any, source: str) -> Sample:
    if not isinstance(value, Mapping):
        raise ConfigError(
            f"{source} gave a {type(value).__name__}, but a sample is a dict of fields. Return or "
            "yield a dict."
        )
    return value if isinstance(value, dict) else dict(value)

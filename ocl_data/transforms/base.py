"""What every step of a chain is."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from ocl_data.errors import ConfigError, MissingFieldError, suggest
from ocl_data.transforms.pipe import Pipe
from ocl_data.types import Sample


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
        cls.one_to_one = vars(cls).get("one_to_one", False)  # A parent cannot vouch for new code.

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


def behaves_as(step: Transform, kind: type[Transform]) -> bool:
    """Whether a step is of one of our kinds, and no subclass has replaced what it does."""
    return isinstance(step, kind) and type(step).__call__ is kind.__call__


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

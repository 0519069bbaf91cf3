"""Generator steps that make one sample of several."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ocl_data.errors import ConfigError, require_positive
from ocl_data.steps.base import get_field
from ocl_data.steps.effect import Effect
from ocl_data.transforms.functions import Stream
from ocl_data.types import Sample

_COMBINES = Effect(requires=True, draws=False, screen=True)


def _floats(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone() if value.is_floating_point() else value.float()
    array = np.array(value)
    return array if array.dtype.kind == "f" else array.astype(np.float32)


class Mixup(Stream):
    """Blends each training sample's `fields` with those of a random earlier sample.

    It adds the sample's own share as `mixup_weight`, and the other's key as `mixup_key`. The
    fields become floats, so make labels one-hot first. In evaluation the share is always 1.

    Args:
        fields: Arrays of one shape in all samples.
        alpha: The share is drawn from Beta(alpha, alpha).
        buffer_size: How many earlier samples to choose from.
        p: The chance of blending a sample at all.
    """

    def __init__(
        self, fields: Sequence[str], alpha: float = 0.2, buffer_size: int = 64, p: float = 1.0
    ) -> None:
        require_positive(alpha=alpha, buffer_size=buffer_size)
        if not 0 <= p <= 1:
            raise ConfigError(f"`p` is a chance from 0 to 1, but it is {p!r}.")
        super().__init__(self._blend, fields)
        self.alpha, self.buffer_size, self.p = alpha, buffer_size, p

    def effect(self) -> Effect:
        return _COMBINES

    def _blend(
        self, samples: Iterator[Sample], rng: np.random.Generator, training: bool
    ) -> Iterator[Sample]:
        earlier: list[tuple[str, Sample]] = []
        for sample in samples:
            own = sample.get("__key__", ""), {f: _floats(get_field(sample, f)) for f in self.fields}
            (key, other), weight = own, 1.0
            if training and earlier and rng.random() < self.p:
                key, other = earlier[rng.integers(len(earlier))]
                weight = float(rng.beta(self.alpha, self.alpha))
            for field, value in own[1].items():
                if value.shape != other[field].shape:
                    raise ConfigError(
                        f"{field!r} is {tuple(value.shape)} here and {tuple(other[field].shape)} "
                        f"in {key!r}. Resize before Mixup."
                    )
            mixed = {f: weight * value + (1 - weight) * other[f] for f, value in own[1].items()}
            earlier = [*earlier, own][-self.buffer_size :]
            yield sample | mixed | {"mixup_weight": np.float32(weight), "mixup_key": key}


class ConcatSequences(Stream):
    """Joins consecutive samples along axis 0 of `fields`, as long as the first fits `max_length`.

    Keys are joined by "+", and `lengths` lists the parts' lengths. Texts are joined by a space.
    Any other field becomes the list of its values or, if those are numbers, their array.
    """

    def __init__(self, fields: Sequence[str], max_length: int) -> None:
        require_positive(max_length=max_length)
        super().__init__(self._pack, fields)
        self.max_length = max_length

    def effect(self) -> Effect:
        return _COMBINES

    def _pack(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        group: list[Sample] = []
        total = 0
        for sample in samples:
            value = get_field(sample, self.fields[0])
            length, space = len(value), int(isinstance(value, str))
            if length > self.max_length:
                raise ConfigError(
                    f"{self.fields[0]!r} has {length} entries, more than max_length "
                    f"({self.max_length}). Raise it, or filter such samples out."
                )
            if total + length > self.max_length:
                yield self._join(group)
                group, total = [], 0
            group.append(sample)
            total += length + space
        if group:
            yield self._join(group)

    def _join(self, group: list[Sample]) -> Sample:
        joined: Sample = {"lengths": np.array([len(sample[self.fields[0]]) for sample in group])}
        for field in dict.fromkeys(name for sample in group for name in sample):
            values = [get_field(sample, field) for sample in group]
            if field == "__key__" or (field in self.fields and isinstance(values[0], str)):
                joined[field] = ("+" if field == "__key__" else " ").join(values)
            elif field in self.fields:
                tensors = isinstance(values[0], torch.Tensor)
                joined[field] = torch.cat(values) if tensors else np.concatenate(values)
            else:
                numbers = isinstance(values[0], int | float | np.number)
                joined[field] = np.array(values) if numbers else values
        return joined

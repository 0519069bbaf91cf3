"""Steps that choose how many samples a split has, which ones, and in what order."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from ocl_data.errors import ConfigError, require_positive
from ocl_data.transforms.base import Transform, get_field, require_sample
from ocl_data.transforms.pipe import Pipe, require_count
from ocl_data.types import Sample


class Take(Transform):
    """Keeps the first `count` samples of the whole split, in stored order."""

    def __init__(self, count: int) -> None:
        require_count(count=count)
        self.count = count

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).take(self.count)


class Skip(Transform):
    """Drops the first `count` samples of the whole split, in stored order."""

    def __init__(self, count: int) -> None:
        require_count(count=count)
        self.count = count

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).skip(self.count)


class Repeat(Transform):
    """Puts every sample `times` times into each epoch, or for ever. Each is augmented anew."""

    def __init__(self, times: int | None = None) -> None:
        require_count(times=times)
        self.times = times

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).repeat(self.times)


class Shuffle(Transform):
    """Shuffles within a buffer, for the samples that a generator step or `Unbatch` makes."""

    def __init__(self, buffer_size: int = 1000) -> None:
        require_positive(buffer_size=buffer_size)
        self.buffer_size = buffer_size

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).shuffle(self.buffer_size)


class Unbatch(Transform):
    """Makes a sample of each dict in the list `field`, keyed `{key}_{position}`.

    The list is shuffled when the split is. The other fields go to every new sample.
    """

    def __init__(self, field: str) -> None:
        self.fields = (field,)

    def _expand(self, sample: Sample) -> Pipe:
        field = self.fields[0]
        rest = {name: value for name, value in sample.items() if name != field}
        entries = [
            require_sample(entry, f"The list {field!r}") for entry in get_field(sample, field)
        ]
        made = [rest | {"__key__": f"{sample['__key__']}_{n}"} | e for n, e in enumerate(entries)]
        return Pipe(made).shuffle(len(made) + 1)

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).flatmap(self._expand)


class Balance(Transform):
    """Draws the classes of a small stored field evenly, or by `weights`. It must lead its chain.

    Args:
        field: One class per sample or, as in COCO's categories, a list of them. A sample belongs
            to each class in its list, and to the class None if it has none.
        weights: Class to weight. Classes that it does not name are left out.
        size: Samples per epoch. By default, as many as the split has.
    """

    def __init__(
        self, field: str, weights: Mapping[Any, float] | None = None, size: int | None = None
    ) -> None:
        require_positive(size=size, **{f"weights[{k!r}]": w for k, w in (weights or {}).items()})
        require_count(size=size)
        self.fields = (field,)
        self.weights = None if weights is None else dict(weights)
        self.size = size

    @staticmethod
    def classes(value: Any) -> list[Hashable]:
        return list(dict.fromkeys(np.ravel(value).tolist())) or [None]

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        raise ConfigError(
            f"Balance needs to know {self.fields[0]!r} of all samples ahead. Use it in the "
            "DataModule on indexed shards, after nothing but filters, renames and slicing."
        )

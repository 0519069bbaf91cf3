"""Steps that shuffle a stream, or the samples that one member holds."""

from collections.abc import Iterable

from ocl_data.errors import require_positive
from ocl_data.steps.base import Transform, get_field, require_sample
from ocl_data.steps.effect import CHOOSES, Effect
from ocl_data.steps.pipe import Pipe
from ocl_data.types import Sample


class Shuffle(Transform):
    """Shuffles within a buffer, for the samples that a generator step or `Unbatch` makes."""

    def __init__(self, buffer_size: int = 1000) -> None:
        require_positive(buffer_size=buffer_size)
        self.buffer_size = buffer_size

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).shuffle(self.buffer_size)

    def effect(self) -> Effect:
        return CHOOSES


class Unbatch(Transform):
    """Makes a sample of each dict in the list `field`, keyed `{key}_{position}`.

    The list is shuffled when the split is. The other fields go to every new sample.
    """

    def __init__(self, field: str) -> None:
        self.fields = (field,)

    def effect(self) -> Effect:
        return Effect(draws=False, keeps_results=False)

    def _expand(self, sample: Sample) -> Pipe:
        field = self.fields[0]
        rest = {name: value for name, value in sample.items() if name != field}
        entries = [require_sample(one, f"The list {field!r}") for one in get_field(sample, field)]
        made = [rest | {"__key__": f"{sample['__key__']}_{n}"} | e for n, e in enumerate(entries)]
        return Pipe(made).shuffle(len(made) + 1)

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).flatmap(self._expand)

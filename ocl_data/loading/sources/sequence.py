"""Anything with `len` and indexing that gives dicts, such as a torch map-style dataset."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from ocl_data.errors import OclDataError
from ocl_data.loading.monitor import Monitor
from ocl_data.loading.randomness import seed_own
from ocl_data.loading.sources.base import IndexedSource, Load
from ocl_data.steps.base import require_sample
from ocl_data.types import Array, Sample


class SequenceSource(IndexedSource):
    shares_arrays = True

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples, self.name = samples, f"the {type(samples).__name__}"
        self.draws = type(samples) not in (list, tuple)
        self.fingerprint = str(getattr(samples, "fingerprint", f"sequence of {len(samples)}"))

    def __len__(self) -> int:
        return len(self._samples)

    def fetch(self, rows: Array) -> Load:
        return lambda number, monitor: self._load(int(rows[number]), monitor)

    def _load(self, row: int, monitor: Monitor) -> Sample:
        monitor.origins.note("reading", f"item {row} of {self.name}")
        if self.draws:
            seed_own("dataset", self._samples)
        try:
            found = self._samples[row]
        except OclDataError:
            raise
        except Exception as error:
            raise OclDataError(f"Item {row} of {self.name} failed: {error!r}") from error
        if isinstance(self._samples, list | tuple):  # A step may work in place.
            found = copy.deepcopy(found)
        sample = {"__key__": str(row)} | require_sample(found, f"Item {row} of {self.name}")
        monitor.origins.note_reading(str(sample["__key__"]), self.name)
        monitor.timings.lap("read")
        return sample


def opened(data: Any, *_: object) -> SequenceSource | None:
    is_sequence = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return SequenceSource(data) if is_sequence and not isinstance(data, Mapping) else None

"""Anything with `len` and indexing that gives dicts, such as a torch map-style dataset."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import ConcatDataset, Subset

from ocl_data.errors import OclDataError
from ocl_data.loading.monitor import Monitor
from ocl_data.loading.randomness import seed_own
from ocl_data.loading.sources.base import IndexedSource, Load
from ocl_data.steps.base import require_sample
from ocl_data.types import Array, Sample

_COMPARED = 1000  # The samples of a list whose values identify it, beside all its keys.


class SequenceSource(IndexedSource):
    shares_arrays = True

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples, self.name = samples, f"the {type(samples).__name__}"
        self.draws = type(samples) not in (list, tuple)
        self.fingerprint = str(getattr(samples, "fingerprint", f"sequence of {len(samples)}"))

    @cached_property
    def read_fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for piece in _pieces(_description(self._samples)):
            digest.update(piece)
        return digest.hexdigest()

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


def _description(samples: Any) -> object:
    """What is known of a sequence without running its code, which may be slow or draw."""
    if hasattr(samples, "fingerprint"):
        return [str(samples.fingerprint), len(samples)]
    if type(samples).__getitem__ in (list.__getitem__, tuple.__getitem__):
        keys = [sample.get("__key__") for sample in samples if isinstance(sample, dict)]
        return [len(samples), keys, samples[:: max(len(samples) // _COMPARED, 1)]]
    if isinstance(samples, Subset):
        return [_description(samples.dataset), np.asarray(samples.indices, np.int64)]
    if isinstance(samples, ConcatDataset):
        return list(map(_description, samples.datasets))
    return len(samples)


def _pieces(value: object) -> Iterator[bytes]:
    """Bytes that are the same in every process. Of an unknown object, only its type counts."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        yield f"{value.dtype}{list(value.shape)}".encode()
        yield value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield f"{value.dtype.str}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda pair: str(pair[0])))
    elif isinstance(value, list | tuple):
        yield b"[%d]" % len(value)
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, bytes):
        yield b"b%d," % len(value) + value
    elif isinstance(value, str | int | float | PurePath):
        yield f"{value!a},".encode()
    else:
        yield type(value).__name__.encode()


def opened(data: Any, *_: object) -> SequenceSource | None:
    is_sequence = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return SequenceSource(data) if is_sequence and not isinstance(data, Mapping) else None

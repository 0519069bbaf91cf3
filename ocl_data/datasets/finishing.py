"""Unfinished batches: how they leave the workers, reach the device, and are finished there."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ocl_data.loading.collate import map_leaves
from ocl_data.steps.base import OneToOne
from ocl_data.steps.deferred import DeferredBatch, Job
from ocl_data.steps.effect import CHOOSES, Effect
from ocl_data.types import Sample

UNFINISHED = "__unfinished__"  # A batch's entry with the job for each field that is still uint8.


class _BatchStep(OneToOne):
    is_batch_transform = True


class Pack(_BatchStep):
    """The last step in a worker. Plain tensors travel in shared and in pinned memory."""

    def apply(self, sample: Sample) -> Sample:
        deferred = {name: v for name, v in sample.items() if isinstance(v, DeferredBatch)}
        jobs = {name: value.job for name, value in deferred.items()}
        return sample | {name: value.data for name, value in deferred.items()} | {UNFINISHED: jobs}

    def effect(self) -> Effect:
        return CHOOSES


class Finish(_BatchStep):
    """The first step on the device. Each field is finished where its tensor is."""

    def apply(self, sample: Sample) -> Sample:
        return _each_unfinished(sample, _finished)  # type: ignore[no-any-return]

    def effect(self) -> Effect:
        return CHOOSES


def _finished(batch: Sample) -> Sample:
    made, keys = dict(batch), batch.get("__key__", ())
    for name, job in made.pop(UNFINISHED).items():
        made[name] = job.run(made[name], made[name].device, keys)
    return made


def _each_unfinished(value: Any, function: Callable[[Sample], Sample]) -> Any:
    """Lightning puts the batches of several loaders in containers."""
    if type(value) is dict:
        if UNFINISHED in value:
            return function(value)
        return {name: _each_unfinished(item, function) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_each_unfinished(item, function) for item in value)
    return value


class _KeptOnHost(Job):
    """A job with its tensor, out of reach of whatever moves the rest of the batch."""

    def __init__(self, job: Job, data: torch.Tensor) -> None:
        self._job, self._data = job, data

    def run(self, data: torch.Tensor, device: torch.device, keys: Any) -> Any:
        return self._job.run(self._data, device, keys)


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def _copied(value: Any, device: torch.device) -> Any:
    """From pinned memory, the copy runs beside the work that the GPU has still to do."""
    if not isinstance(value, torch.Tensor):
        return value
    if device.type != "cuda" or not value.is_cpu:
        return value.to(device)
    side, main = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(side):
        copy = value.to(device, non_blocking=True)
    main.wait_stream(side)
    copy.record_stream(main)  # Or the next copy could reuse its memory while it is being read.
    return copy


def send_unfinished(batch: Any, device: torch.device) -> Any:
    """Move the unfinished fields. Of files, only an empty tensor goes, which marks the device."""

    def send(one: Sample) -> Sample:
        made, jobs = dict(one), dict(one[UNFINISHED])
        for name, job in one[UNFINISHED].items():
            if job.on_host:
                jobs[name] = _KeptOnHost(job, one[name])
                made[name] = torch.empty(0, dtype=torch.uint8, device=device)
            else:
                made[name] = _copied(one[name], device)
        return made | {UNFINISHED: jobs}

    return _each_unfinished(batch, send)


def send(batch: Any, device: torch.device) -> Any:
    """Move a whole batch."""
    return map_leaves(send_unfinished(batch, device), lambda value: _copied(value, device))

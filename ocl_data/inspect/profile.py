"""Where a loader's time goes."""

import itertools
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cv2
import torch

from ocl_data.convert.executors import available_cores
from ocl_data.loading.collate import map_leaves
from ocl_data.loading.monitor import Timings
from ocl_data.loading.workers.memory import Receiver, Sender
from ocl_data.storage.libc import keep_freed_memory

_WARM_UP = 4  # Batches in which memory is touched for the first time.
_ADVICE = {
    "read": "Try a local disk or `cache_dir`, shuffle='window' on a slow disk, or fewer `fields`.",
    "decode": "Store the images resized with `ocl-data derive SHARDS resized resized_224`.",
    "collate": "Keep images uint8 (normalize: false), and finish them in `device_transforms`.",
    "transfer": "Keep images uint8 (normalize: false), and finish them in `device_transforms`.",
}
_STEP_ADVICE = (
    "If it resizes floats, use PrepareImage and PrepareMask; else store its result with "
    "`ocl-data derive`."
)


class Profile(NamedTuple):
    per_second: float
    workers: int
    milliseconds: dict[str, float]  # Per sample, in one process.

    @property
    def advice(self) -> str:
        stage = max(self.milliseconds, key=self.milliseconds.__getitem__)
        share = self.milliseconds[stage] / sum(self.milliseconds.values())
        spare = available_cores() - max(self.workers, 1)
        more = f" There are {spare} more core(s) for `num_workers`." if spare > 0 else ""
        return f"Bottleneck: {stage} ({share:.0%}). {_ADVICE.get(stage, _STEP_ADVICE)}{more}"


def _size(batch: Any) -> int:
    return int(batch.get("batch_size", 1)) if isinstance(batch, dict) else 1


def _stages(
    loader: Iterable[Any],
    timings: Timings,
    on_device: Callable[[Any], Any],
    batches: int,
    files: tuple[socket.socket, socket.socket],
) -> int:
    """Run in this process as one worker would, with the real way from a worker to the device."""
    sender, receiver, samples = Sender(files[0]), Receiver(files[1]), 0
    device = "cuda" if torch.cuda.is_available() else "cpu"
    early, warm_up = 0, dict[str, float]()
    timings.lap(None)
    for number, batch in enumerate(itertools.islice(loader, batches + _WARM_UP)):
        samples += _size(batch)
        sender.release(receiver.take_released())
        message = sender.pack(batch)  # A worker collates straight into its slabs.
        timings.lap(None)
        batch = receiver.unpack(message)
        batch = map_leaves(batch, lambda v: v.to(device) if isinstance(v, torch.Tensor) else v)
        timings.lap("transfer")
        if on_device(batch) is not batch:
            if device == "cuda":
                torch.cuda.synchronize()
            timings.lap("device steps")
        if number < _WARM_UP:  # Kept aside, in case the split has no more.
            early, samples = early + samples, 0
            warm_up.update(timings.seconds or {})
    for stage in warm_up if samples and timings.seconds else ():
        timings.seconds[stage] -= warm_up[stage]  # type: ignore[index]
    return samples or early


def profile(
    make: Callable[[int, Timings | None], Iterable[Any]],
    on_device: Callable[[Any], Any],
    workers: int,
    batches: int,
) -> Profile:
    """`make(workers, timings)` gives a loader. It runs with the workers, then timed without."""
    start = time.perf_counter()
    samples = sum(map(_size, itertools.islice(make(workers, None), batches)))
    per_second = samples / (time.perf_counter() - start)
    threads = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    keep_freed_memory()
    seconds = defaultdict[str, float](float)
    try:
        timings = Timings(seconds=seconds)
        count, files = max(batches // max(workers, 1), 1), socket.socketpair()
        with files[0], files[1]:
            samples = _stages(make(0, timings), timings, on_device, count, files)
    finally:
        torch.set_num_threads(threads[0])
        cv2.setNumThreads(threads[1])
    return Profile(per_second, workers, {stage: 1000 * s / samples for stage, s in seconds.items()})

"""Where a loader's time goes."""

import itertools
import socket
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import torch

from ocl_data.convert.executors import available_cores
from ocl_data.datasets.module import WebdatasetDataModule
from ocl_data.inspect.info import find_splits
from ocl_data.loading.collate import map_leaves
from ocl_data.loading.monitor import Timings
from ocl_data.loading.workers.memory import Receiver, Sender
from ocl_data.runtime.libc import keep_freed_memory
from ocl_data.runtime.processes import use_one_thread

_WARM_UP = 4  # The first batches are slower, as they touch new memory, and are not counted.
_ADVICE = {
    "read": "Try a local disk or `cache_dir`, shuffle='window' on a slow disk, or fewer `fields`.",
    "decode": "Decode them once, with `ocl-data precompute` and the same overrides.",
    "stored arrays": "Keep them on a local disk, and try `dataset.normalize_on_device=true`.",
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


def _time_stages(module: WebdatasetDataModule, name: str, batches: int) -> dict[str, float]:
    """Milliseconds per sample. This process does the work of one worker, and receives it too."""
    seconds, warm_up = defaultdict[str, float](float), dict[str, float]()
    timings, sizes = Timings(seconds=seconds), []
    loader = module._side_loader(name, timings=timings)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sending, receiving = socket.socketpair()
    with sending, receiving:
        sender, receiver = Sender(sending), Receiver(receiving)
        timings.lap(None)
        for batch in itertools.islice(loader, batches + _WARM_UP):
            sizes.append(_size(batch))
            sender.release(receiver.take_released())
            message = sender.pack(batch)
            timings.lap(None)  # Not timed, as a real worker collates straight into shared memory.
            batch = receiver.unpack(message)
            batch = map_leaves(batch, lambda v: v.to(device) if isinstance(v, torch.Tensor) else v)
            timings.lap("transfer")
            if module.apply_device_transforms(batch, training=name == "train") is not batch:
                if device == "cuda":
                    torch.cuda.synchronize()
                timings.lap("device steps")
            if len(sizes) <= _WARM_UP:
                warm_up = dict(seconds)
    if not (samples := sum(sizes[_WARM_UP:])):  # The split is short, so its first batches count.
        samples, warm_up = sum(sizes), {}
    return {stage: 1000 * (s - warm_up.get(stage, 0)) / samples for stage, s in seconds.items()}


def config_profile(overrides: Sequence[str], only: str | None, batches: int) -> Profile:
    """Measure the speed with the config's workers, then time each stage without workers."""
    module, names = find_splits(overrides, only)
    name, workers = names[0], module.num_workers
    module._open(name)  # Before the clock starts.
    start = time.perf_counter()
    samples = sum(map(_size, itertools.islice(module._side_loader(name, None, workers), batches)))
    per_second = samples / (time.perf_counter() - start)
    threads = torch.get_num_threads(), cv2.getNumThreads()
    use_one_thread()
    keep_freed_memory()
    try:
        milliseconds = _time_stages(module, name, max(batches // max(workers, 1), 1))
    finally:
        torch.set_num_threads(threads[0])
        cv2.setNumThreads(threads[1])
    return Profile(per_second, workers, milliseconds)

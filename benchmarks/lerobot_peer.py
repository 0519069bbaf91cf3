"""Writes and reads a dataset with LeRobot itself.

LeRobot pins other versions of torch and PyAV, so this file runs in an environment of its own, and
imports nothing from this project. Its one argument is JSON: a function's name and its arguments.
"""

import itertools
import json
import multiprocessing
import os
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset  # type: ignore[import-not-found]
from torch.utils.data import DataLoader

_NAME, _RATE = "local/windows", 30


def write(root: str, episodes: list[str]) -> None:
    """From an .npz for each episode, with LeRobot's default encoding."""
    with np.load(episodes[0]) as first:
        features = {
            name: {
                "dtype": "video" if value.ndim == 4 else "float32",
                "shape": value.shape[1:],
                "names": ["height", "width", "channels"] if value.ndim == 4 else None,
            }
            for name, value in first.items()
        }
    dataset = LeRobotDataset.create(_NAME, _RATE, features, root)
    for path in episodes:
        with np.load(path) as file:
            arrays = dict(file)
        for step in zip(*arrays.values(), strict=True):
            dataset.add_frame(dict(zip(arrays, step, strict=True)) | {"task": "Follow the scene."})
        dataset.save_episode()
    dataset.finalize()


def _cpu_ms(batches: Iterable[dict[str, Any]]) -> float:
    """Per window, in the same way as for the other contenders."""
    start, windows = sum(os.times()[:4]), 0
    for batch in batches:
        windows += len(batch["task"])
        for value in filter(torch.is_tensor, batch.values()):
            value.reshape(-1)[:: 4096 // value.element_size()].sum()
    multiprocessing.active_children()  # Reaps workers, so that their time counts.
    return (sum(os.times()[:4]) - start) / windows * 1000


def read(
    root: str, offsets: dict[str, list[int]], batch: int, workers: int, alone: int, out: str
) -> None:
    """Time an epoch with workers, and `alone` batches without. Save that with one batch."""
    torch.set_num_threads(1)
    seconds = {name: [offset / _RATE for offset in some] for name, some in offsets.items()}
    dataset = LeRobotDataset(_NAME, root, delta_timestamps=seconds, video_backend="torchcodec")
    costs = [_cpu_ms(DataLoader(dataset, batch, shuffle=True, num_workers=workers))]
    first = next(batches := iter(DataLoader(dataset, batch, shuffle=True)))
    costs.append(_cpu_ms(itertools.islice(batches, alone)))
    arrays: Any = {name: value.numpy() for name, value in first.items() if torch.is_tensor(value)}
    np.savez(out, cpu_ms=costs, **arrays)


if __name__ == "__main__":
    job, arguments = json.loads(sys.argv[1])
    jobs: dict[str, Any] = {"write": write, "read": read}
    jobs[job](**arguments)

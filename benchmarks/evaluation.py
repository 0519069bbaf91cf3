"""`evaluate` with a model that costs nothing, against the usual loader and metric code."""

import functools
import itertools
import math
import multiprocessing
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

import ocl_data
from benchmarks import peers
from benchmarks.data import Dataset
from benchmarks.measure import BATCH, WORKERS, apart, cpu_seconds, table
from benchmarks.scoring import with_one_hot
from ocl_data.evaluation import evaluate
from ocl_data.types import Sample

# Noise, which is slower for us to score than a model's smooth masks.
_MASKS = torch.from_numpy(np.random.default_rng(0).normal(0, 3, (64, 7, 14, 14)).astype(np.float32))
_USUAL_BATCHES = 2
_AT_ONCE = 16  # More one-hot masks than these would take gigabytes.
USUAL, STORED = "webdataset, one-hot masks and einsum", "evaluate, after precompute"
PerSample = dict[str, dict[str, float]]


def _model(batch: Sample) -> Tensor:
    return _MASKS[[int(key) % len(_MASKS) for key in batch["__key__"]]].softmax(1)


def _overrides(split: Path) -> list[str]:
    others = ["dataset.train_shards=null", "dataset.test_shards=null"]
    return [f"dataset.val_shards={split}", *others, f"dataset.num_workers={WORKERS}"]


def _ours(split: Path, *more: str) -> tuple[float, float, PerSample]:
    """The whole call, with its configs and the start of its workers."""
    start, cpu = time.perf_counter(), cpu_seconds()
    found = evaluate(_model, "spot_coco", [*_overrides(split), *more]).per_sample["spot_coco"]
    multiprocessing.active_children()  # Reaps workers, so that their time counts.
    return (time.perf_counter() - start) / len(found), (cpu_seconds() - cpu) / len(found), found


def _busy(processes: list[psutil.Process]) -> float:
    return float(sum(sum(process.cpu_times()[:2]) for process in processes))


def _usual(dataset: Dataset) -> tuple[float, float, PerSample]:
    """The mean scores of each group of samples, under the group's keys.

    Only some batches are timed, behind the first one, during which the workers fill their queues.
    """
    batches, found = iter(peers.with_webdataset(dataset, peers.spot_evaluation())), {}
    for number, batch in enumerate(itertools.islice(batches, 1 + _USUAL_BATCHES)):
        if number == 1:
            processes = [psutil.Process(), *psutil.Process().children()]
            start, cpu = time.perf_counter(), _busy(processes)
        for first in range(0, len(batch["__key__"]), _AT_ONCE):
            some = {name: value[first : first + _AT_ONCE] for name, value in batch.items()}
            found[" ".join(some["__key__"])] = with_one_hot([some | {"slots": _model(some)}])
    count = BATCH * _USUAL_BATCHES
    return (time.perf_counter() - start) / count, (_busy(processes) - cpu) / count, found


def _check(ours: PerSample, usual: PerSample) -> None:
    for keys, wanted in usual.items():
        for name, value in wanted.items():
            scores = (ours[key][name] for key in keys.split())
            mean = statistics.fmean(score for score in scores if not math.isnan(score))
            assert math.isclose(mean, value, abs_tol=1e-6), (keys, name, mean, value)


def run(dataset: Dataset, rounds: int) -> dict[str, Any]:
    config = "dataset=coco", "recipe=spot_coco", *_overrides(dataset.ours)
    apart(lambda: ocl_data.precompute(*config, workers=WORKERS))
    jobs = {
        STORED: functools.partial(_ours, dataset.ours),
        "evaluate": functools.partial(_ours, dataset.ours, "dataset.use_precomputed=false"),
        USUAL: functools.partial(_usual, dataset),
    }
    runs = [{name: apart(job) for name, job in jobs.items()} for _ in range(rounds)]
    for name in (STORED, "evaluate"):
        _check(runs[0][name][2], runs[0][USUAL][2])
    results = {
        name: {
            "per_second": 1 / statistics.median(run[name][0] for run in runs),
            "cpu_ms": 1000 * statistics.median(run[name][1] for run in runs),
        }
        for name in jobs
    }
    usual = results[USUAL]["per_second"]
    rows = [
        [
            name,
            f"{one['per_second']:,.0f}",
            f"{one['per_second'] / usual:.1f}",
            f"{one['cpu_ms']:.3g}",
        ]
        for name, one in results.items()
    ]
    table("Evaluating spot_coco", ["", "Images/s", "Over usual", "CPU ms/image"], rows)
    return results

"""The CPU time of scoring COCO at 320 px, against one-hot masks and `einsum`."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import interpolate, one_hot

from benchmarks.data import Dataset
from benchmarks.loading import ours
from benchmarks.measure import apart, table
from ocl_data.metrics import ObjectDiscovery
from ocl_data.types import Sample

_SLOTS, _GRID, _BATCH, _BATCHES = 7, 14, 16, 6
Scorer = Callable[[list[Sample]], dict[str, float]]


def with_ours(batches: list[Sample]) -> dict[str, float]:
    metric = ObjectDiscovery("spot_coco")
    for batch in batches:
        metric.update(batch["slots"], batch)
    return {name: value.item() for name, value in metric.compute().items()}


def _ari(counts: Tensor) -> Tensor:
    def pairs(some: Tensor) -> Tensor:
        return (some * (some - 1)).flatten(1).sum(1)

    both, true, slots = pairs(counts), pairs(counts.sum(2)), pairs(counts.sum(1))
    chance = true * slots / pairs(counts.sum((1, 2))[:, None]).clamp(min=1)
    room = (true + slots) / 2 - chance
    return torch.where(room == 0, 1.0, (both - chance) / room)


def with_one_hot(batches: list[Sample]) -> dict[str, float]:
    """Kept cheap: float32, one product for each kind of mask, and no plane for an absent id."""
    found: dict[str, list[float]] = {"fg_ari": [], "mbo": [], "mbo_class": [], "miou": []}
    for batch in batches:
        best = interpolate(batch["slots"], (320, 320), mode="bilinear").argmax(1).flatten(1)
        slots = one_hot(best, _SLOTS).float() * ~batch["ignore_mask"].flatten(1)[..., None]
        for field, name in (("instance_mask", "mbo"), ("class_mask", "mbo_class")):
            ids = batch[field].flatten(1).long()
            present = torch.stack([row.bincount(minlength=256) > 0 for row in ids])
            present[:, 0] = True
            truth = one_hot((present.cumsum(1) - 1).gather(1, ids)).float()
            counts = torch.einsum("bpg,bpk->bgk", truth, slots).double()
            union = counts.sum(2, keepdim=True) + counts.sum(1, keepdim=True) - counts
            objects = zip((counts / union.clamp(min=1))[:, 1:], counts[:, 1:].any(2), strict=True)
            ious = [iou[visible].numpy() for iou, visible in objects if visible.any()]
            found[name] += [iou.max(1).mean() for iou in ious]
            if name == "mbo":
                found["fg_ari"] += _ari(counts[:, 1:]).tolist()
                found["miou"] += [iou[linear_sum_assignment(-iou)].sum() / len(iou) for iou in ious]
    return {name: statistics.fmean(values) for name, values in found.items()}


def _timed(dataset: Dataset, scorer: Scorer) -> tuple[float, dict[str, float]]:
    options = ("dataset=coco", "recipe=spot_coco", f"dataset.eval_batch_size={_BATCH}")
    batches, generator = [], torch.Generator().manual_seed(0)
    for batch in itertools.islice(ours(dataset, *options, "dataset.num_workers=0"), _BATCHES):
        logits = 3 * torch.randn((_BATCH, _SLOTS, _GRID, _GRID), generator=generator)
        batches.append(batch | {"slots": logits.softmax(1)})
    scorer(batches[:1])
    start = time.process_time()
    scores = scorer(batches)
    return (time.process_time() - start) / (_BATCH * _BATCHES) * 1000, scores


def run(dataset: Dataset, rounds: int) -> dict[str, Any]:
    scorers = {"ocl_data": with_ours, "one-hot and einsum": with_one_hot}
    runs = [
        {name: apart(functools.partial(_timed, dataset, one)) for name, one in scorers.items()}
        for _ in range(rounds)
    ]
    (_, found), (_, wanted) = runs[0].values()
    assert all(math.isclose(found[name], wanted[name], abs_tol=1e-8) for name in wanted), runs[0]
    costs = {name: statistics.median(run[name][0] for run in runs) for name in scorers}
    rows = [[name, f"{ms:.2f}", f"{ms / costs['ocl_data']:.1f}x"] for name, ms in costs.items()]
    table("Scoring spot_coco", ["", "CPU ms/image", "Over ours"], rows)
    return costs

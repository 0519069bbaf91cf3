"""The CPU time of DAVIS's J and F, against a morphological dilation for each mask."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import interpolate

from benchmarks.measure import apart, table
from ocl_data.metrics import ObjectDiscovery
from ocl_data.types import Array

_SIZE, _GRID, _FRAMES, _SLOTS = (480, 854), (60, 107), 6, 7
_OBJECTS = (1, 2, 3)  # Of each video.
Scorer = Callable[[list[tuple[Tensor, Tensor]]], dict[str, float]]


def _video(objects: int) -> tuple[Tensor, Tensor]:
    """Ragged objects that move, and slots that follow them roughly or share the background."""
    generator = torch.Generator().manual_seed(objects)

    def noise(planes: int, cells: int) -> Tensor:
        coarse = torch.randn((1, planes, 2, cells, 2 * cells), generator=generator)
        return interpolate(coarse, (_FRAMES, *_GRID), mode="trilinear")[0].transpose(0, 1)

    heights = noise(objects + 1, 3) + noise(objects + 1, 20) / 4
    heights[:, 0] = 0.7
    truth = interpolate(heights, _SIZE, mode="bilinear").argmax(1).to(torch.uint8)
    logits = 2 * noise(_SLOTS, 4) + noise(_SLOTS, 20)
    logits[:, :objects] += 10 * (heights[:, 1:] - 0.8)
    return logits.softmax(1), truth


def with_ours(videos: list[tuple[Tensor, Tensor]]) -> dict[str, float]:
    metric = ObjectDiscovery("davis_unsupervised")
    for slots, truth in videos:
        metric.update(slots[None], {"segmentations": truth[None], "protocol": "davis_unsupervised"})
    return {name: value.item() for name, value in metric.compute().items()}


def _outline(mask: Array) -> tuple[Array, Array]:
    """The boundary, and all pixels near it."""
    padded = np.pad(mask, ((0, 1), (0, 1)), "edge")
    edge = (mask ^ padded[:-1, 1:]) | (mask ^ padded[1:, :-1]) | (mask ^ padded[1:, 1:])
    radius = math.ceil(0.008 * math.hypot(*mask.shape))
    squares = np.arange(-radius, radius + 1) ** 2
    disc = (squares[:, None] + squares <= radius**2).astype(np.uint8)
    return edge, cv2.dilate(edge.view(np.uint8), disc).view(bool)


def _j(true: Array, found: Array) -> float:
    union = np.count_nonzero(true | found)
    return float(np.count_nonzero(true & found) / union) if union else 1.0


def _f(true: tuple[Array, Array], found: tuple[Array, Array]) -> float:
    lengths = np.count_nonzero(true[0]), np.count_nonzero(found[0])
    if not all(lengths):
        return float(not any(lengths))
    recall = np.count_nonzero(true[0] & found[1]) / lengths[0]
    precision = np.count_nonzero(found[0] & true[1]) / lengths[1]
    return float(2 * recall * precision / (recall + precision)) if recall + precision else 0.0


def with_dilation(videos: list[tuple[Tensor, Tensor]], once: bool) -> dict[str, float]:
    """DAVIS's own code dilates both masks for each pair. With `once`, the pairs share that work."""
    paired = []
    for slots, truth in videos:
        objects, frames = int(truth[0].max()), []
        for soft, ids in zip(slots, truth.numpy(), strict=True):
            best = interpolate(soft[None], _SIZE, mode="bilinear")[0].max(0).indices.byte().numpy()
            true = [ids == n + 1 for n in range(objects)]
            found = [best == n for n in range(len(soft))]
            if once:
                outlines = list(map(_outline, found))
                f = [[_f(one, other) for other in outlines] for one in map(_outline, true)]
            else:
                f = [[_f(_outline(one), _outline(other)) for other in found] for one in true]
            frames.append([[[_j(one, other) for other in found] for one in true], f])
        means = np.mean(frames, 0)
        rows, columns = linear_sum_assignment(-means.mean(0))
        paired.append(means[:, rows, columns])
    scores = np.hstack(paired).mean(1)
    return {"j": scores[0], "f": scores[1], "j_and_f": scores.mean()}


def _timed(scorer: Scorer) -> tuple[float, dict[str, float]]:
    cv2.setNumThreads(1)
    videos = list(map(_video, _OBJECTS))
    scorer([(videos[0][0][:1], videos[0][1][:1])])
    start = time.process_time()
    scores = scorer(videos)
    return (time.process_time() - start) / (_FRAMES * len(videos)) * 1000, scores


def run(rounds: int) -> dict[str, Any]:
    scorers: dict[str, Scorer] = {
        "ocl_data": with_ours,
        "dilating for each pair": functools.partial(with_dilation, once=False),
        "dilating each mask once": functools.partial(with_dilation, once=True),
    }
    runs = [
        {name: apart(functools.partial(_timed, one)) for name, one in scorers.items()}
        for _ in range(rounds)
    ]
    (_, found), *others = runs[0].values()
    for _, wanted in others:
        assert all(math.isclose(found[n], wanted[n], abs_tol=1e-8) for n in wanted), runs[0]
    costs = {name: statistics.median(run[name][0] for run in runs) for name in scorers}
    rows = [[name, f"{ms:.2f}", f"{ms / costs['ocl_data']:.1f}x"] for name, ms in costs.items()]
    table("DAVIS J and F", ["", "CPU ms/frame", "Over ours"], rows)
    return costs

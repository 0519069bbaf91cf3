"""Scores of id maps, without any paper's special rules.

`truth` and `predicted` are integer B,H,W, or B,T,H,W for scores over whole videos. In `truth`, 0 is
the background. Pixels where the boolean `ignore` is true count nowhere. The result is float64 B on
the CPU, or B,T with `per_frame`, and is NaN for a sample that has nothing to score.

If no frame of either mask has two ids other than 0, the four axes could as well be a plane per
object. Such masks need `video=True`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ocl_data.errors import ConfigError
from ocl_data.metrics import scores
from ocl_data.metrics.counts import Counts, count_frames, integer_ids
from ocl_data.metrics.masks import as_tensor, chunks
from ocl_data.types import Array

_NO_FRAMES = np.zeros((1, 1), np.int64)


def _may_be_planes(masks: Tensor, name: str) -> bool:
    """Whether each H,W holds only one value other than 0. A video soon shows that it does not."""
    frames = (integer_ids(frame, name) for sample in masks for frame in sample)
    return not any(((frame != 0) & (frame != frame.max())).any() for frame in frames)


def _frames(truth: Tensor, predicted: Tensor, ignore: Tensor | None) -> Iterator[Counts]:
    true, slots = truth.flatten(0, -3), predicted.flatten(0, -3)
    ignore = None if ignore is None else ignore.flatten(0, -3)
    for some in chunks(true, math.prod(true.shape[1:])):
        yield from count_frames(
            integer_ids(true[some], "`truth`"),
            integer_ids(slots[some].to(true.device), "`predicted`"),
            None if ignore is None else ignore[some].to(true.device, torch.bool),
        )


def _tables(
    truth: Tensor, predicted: Tensor, ignore: Tensor | None, per_frame: bool, video: bool
) -> tuple[Iterator[Array], tuple[int, ...]]:
    """The table of each sample or frame, one at a time, and the shape of their scores."""
    truth, predicted = as_tensor(truth), as_tensor(predicted)
    ignore = None if ignore is None else as_tensor(ignore)
    shapes = [tuple(mask.shape) for mask in (truth, predicted, ignore) if mask is not None]
    video = video or per_frame
    if len(set(shapes)) > 1 or truth.ndim not in ((4,) if video else (3, 4)):
        raise ConfigError(
            f"The masks are {' and '.join(map(str, shapes))}, and must all be "
            f"{'B,T,H,W' if video else 'B,H,W or B,T,H,W'}. `slots_to_ids` makes ids of "
            "the right size from slot masks."
        )
    length = truth.shape[1] if truth.ndim == 4 and not per_frame else 1
    in_doubt = length > 1 and not video and truth.numel()
    if in_doubt and _may_be_planes(truth, "`truth`") and _may_be_planes(predicted, "`predicted`"):
        raise ConfigError(
            f"The masks {shapes[0]} could be a plane per object, or the frames of videos. Make "
            "ids of planes B,K,H,W with `planes_to_ids`. For videos, give `video=True`."
        )
    lead, frames = shapes[0][: 2 if per_frame else 1], _frames(truth, predicted, ignore)
    if not length:
        return itertools.repeat(_NO_FRAMES, len(truth)), lead
    samples = (itertools.islice(frames, length) for _ in range(math.prod(lead)))
    return (functools.reduce(Counts.plus, sample).table[0] for sample in samples), lead


def _each(
    score: Callable[[Array], float], tables: Iterator[Array], shape: tuple[int, ...]
) -> Tensor:
    return torch.tensor(list(map(score, tables)), dtype=torch.float64).view(shape)


def _ari(table: Array) -> float:
    return scores.adjusted_rand(table) if table.any() else math.nan


def _overlaps(table: Array, background: bool) -> Array:
    segments = table if background else table[1:]
    return scores.overlaps(segments[segments.any(1)], table.sum(0))


def ari(
    truth: Tensor,
    predicted: Tensor,
    ignore: Tensor | None = None,
    *,
    per_frame: bool = False,
    video: bool = False,
) -> Tensor:
    """The adjusted Rand index, with the background as one segment."""
    return _each(_ari, *_tables(truth, predicted, ignore, per_frame, video))


def fg_ari(
    truth: Tensor,
    predicted: Tensor,
    ignore: Tensor | None = None,
    *,
    per_frame: bool = False,
    video: bool = False,
) -> Tensor:
    """The adjusted Rand index over the pixels of objects."""
    return _each(
        lambda table: _ari(table[1:]), *_tables(truth, predicted, ignore, per_frame, video)
    )


def mbo(
    truth: Tensor,
    predicted: Tensor,
    ignore: Tensor | None = None,
    *,
    per_frame: bool = False,
    video: bool = False,
    background: bool = False,
) -> Tensor:
    """Mean best overlap: each object's best IoU with any slot. Give class ids for mBO by class.

    With `background`, that counts as one more object.
    """
    tables = _tables(truth, predicted, ignore, per_frame, video)
    return _each(lambda table: scores.best_overlap(_overlaps(table, background)), *tables)


def miou(
    truth: Tensor,
    predicted: Tensor,
    ignore: Tensor | None = None,
    *,
    per_frame: bool = False,
    video: bool = False,
    background: bool = False,
) -> Tensor:
    """The mean IoU of the objects under the best one-to-one pairing with slots.

    With `background`, that counts as one more object.
    """
    tables = _tables(truth, predicted, ignore, per_frame, video)
    return _each(lambda table: scores.matched_overlap(_overlaps(table, background)), *tables)


def panoptic_quality(
    truth: Tensor,
    predicted: Tensor,
    ignore: Tensor | None = None,
    *,
    per_frame: bool = False,
    video: bool = False,
) -> dict[str, float]:
    """`pq`, `sq` and `rq` without classes, from counts that are pooled over all samples.

    Stuff segments have ids as objects do, and 0 marks crowds. A slot without a match is a false
    positive unless it is empty, or more than half of it is crowd.
    """
    tables, _ = _tables(truth, predicted, ignore, per_frame, video)
    found = [
        scores.matches(table[1:][table[1:].any(1)], table[0], table.sum(0) > 0) for table in tables
    ]
    pooled = scores.Matches(*map(sum, zip((0.0, 0, 0), *found, strict=True)))
    return {name: a / b if b else math.nan for name, (a, b) in pooled.fractions().items()}

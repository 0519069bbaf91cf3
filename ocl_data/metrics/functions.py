"""Scores of id maps, without any paper's special rules.

`truth` and `predicted` are integer B,H,W, or B,T,H,W for scores over whole videos. In `truth`, 0 is
the background. Pixels where the boolean `ignore` is true count nowhere. The result is float64 B on
the CPU, or B,T with `per_frame`, and is NaN for a sample that has nothing to score.
"""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ocl_data.errors import ConfigError
from ocl_data.metrics import scores
from ocl_data.metrics.masks import as_tensor, contingency, numbered
from ocl_data.types import Array


def _is_one_hot(masks: Tensor, axis: int) -> bool:
    """Of four axes. The first row of pixels settles it for nearly every real video."""
    if masks.shape[axis] < 2 or not masks.numel() or masks.is_floating_point():
        return False
    return all(bool((some.long().sum(axis) == 1).all()) for some in (masks[:1, :, :1], masks))


def _tables(truth: Tensor, predicted: Tensor, ignore: Tensor | None, per_frame: bool) -> Array:
    """B,rows,columns or B,T,rows,columns."""
    truth, predicted = as_tensor(truth), as_tensor(predicted)
    given = [truth, predicted, *([] if ignore is None else [as_tensor(ignore)])]
    shapes = [tuple(mask.shape) for mask in given]
    if len(set(shapes)) > 1 or truth.ndim not in ((4,) if per_frame else (3, 4)):
        raise ConfigError(
            f"The masks are {' and '.join(map(str, shapes))}, and must all be "
            f"{'B,T,H,W' if per_frame else 'B,H,W or B,T,H,W'}. `slots_to_ids` makes ids of "
            "the right size from slot masks."
        )
    if truth.ndim == 4 and torch.bool in (truth.dtype, predicted.dtype):
        raise ConfigError(
            f"Boolean masks {shapes[0]} look like a plane per object, and would be scored as the "
            "frames of a video. `planes_to_ids` makes ids of planes. For a video, give `.long()`."
        )
    if truth.ndim == 4 and any(_is_one_hot(m, axis) for m in given[:2] for axis in (1, 3)):
        warnings.warn(
            f"The masks {shapes[0]} look one-hot, but are scored as the ids of a video. "
            "`planes_to_ids` makes ids of planes B,K,H,W.",
            stacklevel=3,
        )
    true, slots, *ignored = (mask.flatten(-2).flatten(0, -2) for mask in given)
    counted = contingency(
        *numbered(true, "`truth`"),
        *numbered(slots.to(true.device), "`predicted`"),
        ignored[0].to(true.device, torch.bool) if ignored else None,
    )[:, 0]
    tables = counted.reshape(*truth.shape[:-2], *counted.shape[1:])
    return tables.sum(1) if truth.ndim == 4 and not per_frame else tables


def _each(score: Callable[[Array], float], tables: Array) -> Tensor:
    values = [score(table) for table in tables.reshape(-1, *tables.shape[-2:])]
    return torch.tensor(values, dtype=torch.float64).view(tables.shape[:-2])


def _ari(table: Array) -> float:
    return scores.adjusted_rand(table) if table.any() else math.nan


def _overlaps(table: Array, background: bool) -> Array:
    segments = table if background else table[1:]
    return scores.overlaps(segments[segments.any(1)], table.sum(0))


def ari(
    truth: Tensor, predicted: Tensor, ignore: Tensor | None = None, *, per_frame: bool = False
) -> Tensor:
    """The adjusted Rand index, with the background as one segment."""
    return _each(_ari, _tables(truth, predicted, ignore, per_frame))


def fg_ari(
    truth: Tensor, predicted: Tensor, ignore: Tensor | None = None, *, per_frame: bool = False
) -> Tensor:
    """The adjusted Rand index over the pixels of objects."""
    return _each(lambda table: _ari(table[1:]), _tables(truth, predicted, ignore, per_frame))


def mbo(
    truth: Tensor,
    predicted: Tensor,
    ignore: Tensor | None = None,
    *,
    per_frame: bool = False,
    background: bool = False,
) -> Tensor:
    """Mean best overlap: each object's best IoU with any slot. Give class ids for mBO by class.

    With `background`, that counts as one more object.
    """
    tables = _tables(truth, predicted, ignore, per_frame)
    return _each(lambda table: scores.best_overlap(_overlaps(table, background)), tables)


def miou(
    truth: Tensor,
    predicted: Tensor,
    ignore: Tensor | None = None,
    *,
    per_frame: bool = False,
    background: bool = False,
) -> Tensor:
    """The mean IoU of the objects under the best one-to-one pairing with slots.

    With `background`, that counts as one more object.
    """
    tables = _tables(truth, predicted, ignore, per_frame)
    return _each(lambda table: scores.matched_overlap(_overlaps(table, background)), tables)


def panoptic_quality(
    truth: Tensor, predicted: Tensor, ignore: Tensor | None = None, *, per_frame: bool = False
) -> dict[str, float]:
    """`pq`, `sq` and `rq` without classes, from counts that are pooled over all samples.

    Stuff segments have ids as objects do, and 0 marks crowds. A slot without a match is a false
    positive unless it is empty, or more than half of it is crowd.
    """
    tables = _tables(truth, predicted, ignore, per_frame)
    found = [
        scores.matches(table[1:][table[1:].any(1)], table[0], table.any(0))
        for table in tables.reshape(-1, *tables.shape[-2:])
    ]
    pooled = scores.Matches(*map(sum, zip((0.0, 0, 0), *found, strict=True)))
    return {name: a / b if b else math.nan for name, (a, b) in pooled.fractions().items()}

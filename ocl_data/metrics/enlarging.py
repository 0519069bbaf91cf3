"""The best slot after bilinear enlarging, without enlarging all of every mask.

The masks are first made wider only. A slot that leads in two neighbouring rows of those also leads
in all rows between them, so only the other places are interpolated.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ocl_data.types import Array

_ROUNDING = 2e-6  # A smaller lead, as a share of the largest value, may be due to rounding.


def first_best(planes: Tensor) -> Tensor:
    """The argmax over K of N,K,H,W. On the CPU this is several times as fast as torch's."""
    count = planes.shape[1]
    if not planes.is_cpu or count > 255:
        return planes.argmax(1)
    ranks = torch.arange(count, 0, -1, dtype=torch.uint8).view(-1, 1, 1)
    is_best = planes.numpy() == planes.amax(1, keepdim=True).numpy()
    return count - torch.from_numpy(is_best).view(torch.uint8).mul_(ranks).amax(1)


class _Gaps(NamedTuple):
    """Where the enlarged rows lie among the given ones. Shorter gaps repeat their last row."""

    above: Array  # For each enlarged row, the given row at or above it.
    rows: Array  # most,gaps: the enlarged rows between each given row and the next.
    weights: Array  # most,gaps: their weights of that next row.


@functools.lru_cache(maxsize=16)
def _gaps(given: int, height: int) -> _Gaps:
    eye = torch.eye(given, dtype=torch.float32, device="cpu")[None, None]
    weights = interpolate(eye, (height, given), mode="bilinear")[0, 0].numpy()
    above, gaps = (weights > 0).argmax(1), np.arange(given - 1)
    between = np.flatnonzero((weights > 0).sum(1) == 2)
    first, end = (above[between].searchsorted(some) for some in (gaps, gaps + 1))
    rows = between[np.minimum(first + np.arange((end - first).max())[:, None], end - 1)]
    return _Gaps(above, rows, weights[rows, gaps + 1])


def _leaders(values: Array, margin: float) -> tuple[Array, Array]:
    """Of K,rows,columns: the best of the K, and the columns in which its lead is ever in doubt."""
    is_near = (values >= values.max(0) - np.float32(margin)).view(np.uint8)
    in_doubt = is_near.sum(0, np.uint8).max(0) > 1
    is_near *= np.arange(len(values), dtype=np.uint8)[:, None, None]
    return is_near.max(0), in_doubt


def is_worth_it(frames: Tensor, height: int, width: int) -> bool:
    """For N,K,h,w. With few slots or pixels, torch is quick, and rounds in another way."""
    count, rows = frames.shape[1:3]
    return (
        frames.is_cpu and 3 < count <= 255 and 8 <= 4 * rows <= height and min(height, width) > 128
    )


def best_of_enlarged(planes: Tensor, height: int, width: int) -> Array:
    """float32 K,h,w to uint8 H,W: the same as the argmax of torch's enlarged masks."""
    count, given, _ = planes.shape
    gaps, margin = _gaps(given, height), _ROUNDING * float(planes.abs().max())
    wide = interpolate(planes[None], (given, width), mode="bilinear")[0].numpy()
    best, in_doubt = _leaders(wide, margin)
    places = np.flatnonzero((best[:-1] != best[1:]) & ~in_doubt)
    if 2 * (len(places) + in_doubt.sum() * given) > best.size:  # As for the masks of noise.
        return first_best(interpolate(planes[None], (height, width), mode="bilinear"))[0].numpy()
    (gap, column), flat = np.divmod(places, width), wide.reshape(count, 1, -1)
    top = flat.take(places, 2)
    values = (flat.take(places + width, 2) - top) * gaps.weights.take(gap, 1)
    values += top
    between, unclear = _leaders(values, margin)
    ids: Array = best.take(gaps.above, 0)
    ids.reshape(-1)[(gaps.rows * width).take(gap, 1) + column] = between
    in_doubt[column[unclear]] = True
    if len(columns := np.flatnonzero(in_doubt)):  # There, torch's own rounding decides.
        some = torch.from_numpy(wide.take(columns, 2))[None]
        enlarged = interpolate(some, (height, len(columns)), mode="bilinear")[0]
        ids[:, columns] = first_best(enlarged[None])[0].numpy()
    return ids

"""Scores of one contingency table, which has a row per true segment and a column per slot."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from ocl_data.types import Array


def _pairs(counts: Array) -> int:
    return sum(n * (n - 1) for n in counts[counts > 1].tolist())


def adjusted_rand(table: Array) -> float:
    """In Python's integers, since the product of two counts of pairs passes 2^63 at 256x256."""
    both, in_truth, in_slots = _pairs(table), _pairs(table.sum(1)), _pairs(table.sum(0))
    total = int(table.sum())
    pairs, chance = total * (total - 1), in_truth * in_slots
    room = (in_truth + in_slots) * pairs - 2 * chance
    return 2 * (both * pairs - chance) / room if room else 1.0


def overlaps(table: Array, slot_areas: Array) -> Array:
    """The IoU of each segment with each slot. A slot may cover pixels outside all segments."""
    union = table.sum(1, keepdims=True) + slot_areas - table
    return np.asarray(table / np.maximum(union, 1))


def best_overlap(iou: Array, empty: int = 0) -> float:
    """The mean over the segments, and over `empty` further ones that have no pixel."""
    return float(iou.max(1).sum() / (len(iou) + empty)) if len(iou) else math.nan


def matched_overlap(iou: Array, empty: int = 0) -> float:
    """Likewise, but a segment that gets no slot of its own counts as 0."""
    rows, columns = linear_sum_assignment(iou, maximize=True)
    return float(iou[rows, columns].sum() / (len(iou) + empty)) if len(iou) else math.nan


def paired_overlap(iou: Array, ids: Array, is_used: Array, empty: int = 0) -> float:
    """ClevrTex's mIoU, which is the mean over all pairs with a segment or with a slot that is used.

    Both sides are first padded with empty masks. Which masks without any overlap end in one pair
    is up to the solver, so it gets ClevrTex's own matrix: float32, and a row for each of the `ids`.
    """
    if not len(iou):
        return math.nan
    rows = ids if ids[-1] < 256 else np.arange(len(ids))
    side = max(int(rows[-1]) + 1, len(is_used))
    padded = np.zeros((side, side))
    padded[rows, : len(is_used)] = iou
    segments, slots = linear_sum_assignment(padded.astype(np.float32), maximize=True)
    pairs = np.isin(segments, rows) | np.isin(slots, np.flatnonzero(is_used))
    return float(padded[segments, slots].sum() / max(int(pairs.sum()), len(iou) + empty))


class Matches(NamedTuple):
    """What the panoptic scores pool over samples."""

    iou_sum: float
    matched: int
    unmatched: int  # Segments and slots.

    def fractions(self) -> dict[str, tuple[float, int]]:
        """Each score's numerator and denominator."""
        twice = 2 * self.matched + self.unmatched
        return {
            "pq": (2 * self.iou_sum, twice),
            "sq": (self.iou_sum, self.matched),
            "rq": (2 * self.matched, twice),
        }


def matches(segments: Array, on_crowd: Array, slots: Array, empty: int = 0) -> Matches:
    """Pairs with an IoU above 0.5. Of the `slots`, those that lie mostly on crowds are excused."""
    if not len(segments):
        return Matches(0.0, 0, 0)
    areas = segments.sum(0) + on_crowd
    iou = overlaps(segments, areas)
    match = iou > 0.5
    false = slots & ~match.any(0) & (2 * on_crowd <= areas)
    missed = len(segments) + empty - int(match.sum())
    return Matches(float(iou[match].sum()), int(match.sum()), missed + int(false.sum()))

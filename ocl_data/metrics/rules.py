"""One sample's scores under a protocol, from the counts of its frames."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ocl_data.metrics import scores
from ocl_data.metrics.counts import Counts
from ocl_data.metrics.davis import TrackScores
from ocl_data.metrics.protocols import DAVIS, PANOPTIC, PER_FRAME, Protocol
from ocl_data.types import Array

# Scores are summed as whole multiples of 1 / UNIT. Unlike a sum of floats, that sum does not
# depend on the order, so on neither batches nor ranks. int64 holds 500 million scores.
UNIT = 1 << 34


def _without_ignored(protocol: Protocol, name: str, counted: Array) -> tuple[Array, Array]:
    """The table of the pixels that count, and the area of each slot."""
    table, ignored = counted
    if name in protocol.never_ignore:
        table = table + ignored
    elif protocol.ignored_as == "no_segment":
        return table, counted.sum((0, 1))
    elif protocol.ignored_as == "background":
        table = np.pad(table, ((0, 0), (0, 1)))
        table[0, -1] = ignored.sum()
    return table, table.sum(0)


def _segments(protocol: Protocol, name: str, table: Array, ids: Array) -> tuple[Array, int]:
    """Which rows are segments that have pixels, and the number of those that count without."""
    first = 0 if name in protocol.background_in else 1
    visible = np.flatnonzero(table[first:].any(1)) + first
    if not (protocol.keep_empty_ids and len(visible)):
        return visible, 0
    return visible, int(ids[visible[-1]]) + 1 - first - len(visible)


def fraction(protocol: Protocol, name: str, counts: Counts) -> tuple[float, int]:
    """What an image, a frame or a video adds to a score's numerator and to its denominator."""
    table, areas = _without_ignored(protocol, name, counts.table)
    rows, empty = _segments(protocol, name, table, counts.ids)
    segments, kind = table[rows], name.removeprefix(PER_FRAME)
    if kind in PANOPTIC:
        slots = np.ones(len(areas), bool)  # Even an empty slot is a false positive.
        return scores.matches(segments, areas - segments.sum(0), slots, empty).fractions()[kind]
    if kind == "fg_ari":
        is_scored = protocol.without_objects == "one" or counts.has_objects
        score = scores.adjusted_rand(table[1:]) if is_scored else math.nan
    elif kind == "ari":
        is_scored = len(segments) + empty >= protocol.fewest_segments
        score = scores.adjusted_rand(segments) if is_scored else math.nan
    elif kind == "miou" and protocol.count_surplus_slots:
        iou = scores.overlaps(segments, areas)
        score = scores.paired_overlap(iou, counts.ids[rows], areas > 0, empty)
    else:
        mean = scores.matched_overlap if kind == "miou" else scores.best_overlap
        score = mean(scores.overlaps(segments, areas), empty)
    return (0.0, 0) if math.isnan(score) else (score, 1)


class CountedFrame(NamedTuple):
    counts: dict[str, Counts]  # For each field of true masks.
    masks: tuple[Tensor, Tensor, Tensor | None]  # The objects, the best slots and what is ignored.


class SampleScores:
    """Takes a sample's scored frames one by one, and keeps only their sum."""

    def __init__(self, protocol: Protocol) -> None:
        self._protocol = protocol
        self._of_frames = {name: (0, 0) for name in protocol.scores if name.startswith(PER_FRAME)}
        self._whole: dict[str, Counts] = {}
        has_tracks = any(name in DAVIS for name in protocol.scores)
        self._tracks = TrackScores(protocol.most_slots) if has_tracks else None

    @property
    def is_scored(self) -> bool:
        return bool(self._whole)

    @property
    def has_objects(self) -> bool:
        return any(counts.has_objects for counts in self._whole.values())

    def _units(self, name: str, counts: Mapping[str, Counts]) -> tuple[int, int]:
        total, count = fraction(self._protocol, name, counts[self._protocol.field_of(name)])
        return round(total * UNIT), count

    def add(self, frame: CountedFrame) -> None:
        if self._tracks:
            self._tracks.add(frame.counts[self._protocol.instances], *frame.masks)
        for name, (total, count) in self._of_frames.items():
            more, added = self._units(name, frame.counts)
            self._of_frames[name] = total + more, count + added
        for field, counts in frame.counts.items():
            self._whole[field] = self._whole[field].plus(counts) if field in self._whole else counts

    def fractions(self) -> list[tuple[int, int]]:
        """Each score's numerator, in multiples of 1 / UNIT, and its denominator."""
        if not self.is_scored:
            return [(0, 0)] * len(self._protocol.scores)
        of_tracks = self._tracks.fractions() if self._tracks else {}
        summed = self._of_frames | {
            name: (round(a * UNIT), b) for name, (a, b) in of_tracks.items()
        }
        return [
            summed[name] if name in summed else self._units(name, self._whole)
            for name in self._protocol.scores
        ]

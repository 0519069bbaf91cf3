"""One sample's scores under a protocol, from its contingency table."""

import math

import numpy as np

from ocl_data.metrics import scores
from ocl_data.metrics.protocols import PANOPTIC, PER_FRAME, Protocol
from ocl_data.types import Array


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


def _segments(protocol: Protocol, name: str, table: Array) -> Array:
    rows = table if name in protocol.background_in else table[1:]
    visible = np.flatnonzero(rows.any(1))
    return rows[: visible.max(initial=-1) + 1] if protocol.keep_empty_ids else rows[visible]


def fraction(protocol: Protocol, name: str, counted: Array) -> tuple[float, int]:
    """What a table 2,rows,slots adds to a score's numerator and to its denominator."""
    table, areas = _without_ignored(protocol, name, counted)
    kind, segments = name.removeprefix(PER_FRAME), _segments(protocol, name, table)
    if kind in PANOPTIC:
        slots = np.ones(len(areas), bool)  # Even an empty slot is a false positive.
        return scores.matches(segments, areas - segments.sum(0), slots).fractions()[kind]
    if kind == "fg_ari":
        counts = protocol.without_objects == "one" or bool(counted[:, 1:].any())
        score = scores.adjusted_rand(table[1:]) if counts else math.nan
    elif kind == "ari":
        counts = len(segments) >= protocol.fewest_segments
        score = scores.adjusted_rand(segments) if counts else math.nan
    else:
        mean = scores.matched_overlap if kind == "miou" else scores.best_overlap
        score = mean(scores.overlaps(segments, areas))
    return (0.0, 0) if math.isnan(score) else (score, 1)

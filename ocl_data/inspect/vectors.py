"""The mean, deviation, range and quantiles of each entry of a vector that every step has."""

import math
from typing import Any

import numpy as np

from ocl_data.inspect.split import FieldSummary
from ocl_data.plan.seeds import derive_seed, scramble
from ocl_data.types import Array, Kind

_MOST_ENTRIES = 4096  # Of one step. A larger array is no action or state.
_KEPT_STEPS, _KEPT_VALUES = 1 << 19, 1 << 22  # About the most that is held for the quantiles.


def is_vector(stored: FieldSummary, kind: Kind | None) -> bool:
    """Whether each step has a small array of one shape. A matrix must be declared as an array."""
    steps = {shape[1:] for shape in stored.shapes}
    if not stored.per_frame or len(steps) != 1 or kind not in (None, Kind("array")):
        return False
    [step] = steps
    return 0 < math.prod(step) <= _MOST_ENTRIES and (kind is not None or len(step) < 2)


class VectorSums:
    """Steps with NaN or infinity are counted and left out.

    The quantiles are those of all steps or, in a long split, of a share of them that is drawn by
    their keys and numbers. So neither the workers nor the order of the samples changes it.
    """

    def __init__(self, stored: FieldSummary) -> None:
        self._shape = next(iter(stored.shapes))[1:]
        entries, steps = math.prod(self._shape), sum(s[0] * n for s, n in stored.shapes.items())
        self._share = min(_KEPT_STEPS, _KEPT_VALUES // entries) / max(steps, 1)
        self.steps = self._not_finite = 0
        self._mean, self._squares = np.zeros(entries), np.zeros(entries)  # Around the mean.
        self._low, self._high = np.full(entries, np.inf), np.full(entries, -np.inf)
        self._kept: list[Array] = []

    def add(self, key: str, value: Array) -> None:
        if value.dtype.kind not in "iuf":
            return
        rows = value.reshape(len(value), len(self._mean)).astype(np.float64)
        rows = rows[np.isfinite(rows).all(axis=1)]
        self._not_finite += len(value) - len(rows)
        if not len(rows):
            return
        mean = rows.mean(axis=0)
        self._join(len(rows), mean, np.square(rows - mean).sum(axis=0), rows.min(0), rows.max(0))
        if self._share < 1:
            rows = rows[
                scramble(np.arange(len(rows)), derive_seed(ascii(key))) / 2**64 < self._share
            ]
        if len(rows):
            self._kept.append(rows)

    def _join(self, steps: int, mean: Array, squares: Array, low: Array, high: Array) -> None:
        """By Chan's formula, which keeps a small deviation around a large mean."""
        share, distance = steps / (self.steps + steps), mean - self._mean
        self._squares = self._squares + squares + distance**2 * self.steps * share
        self._mean, self.steps = self._mean + distance * share, self.steps + steps
        self._low, self._high = np.minimum(self._low, low), np.maximum(self._high, high)

    def merge(self, other: "VectorSums") -> None:
        self._not_finite += other._not_finite
        if other.steps:
            self._join(other.steps, other._mean, other._squares, other._low, other._high)
        if other._kept:
            self._kept.append(np.concatenate(other._kept))

    def results(self) -> dict[str, Any]:
        """Each figure has the shape of one step."""
        kept = np.concatenate(self._kept or [np.stack([self._low, self._high])])
        first, last = np.quantile(kept, [0.01, 0.99], axis=0)
        constant = self._low == self._high  # Rounding must not give those a deviation.
        figures = {
            "mean": np.where(constant, self._low, self._mean),
            "std": np.where(constant, 0, np.sqrt(self._squares / self.steps)),
            "min": self._low,
            "max": self._high,
            "q01": first,
            "q99": last,
        }
        return {
            "steps": self.steps,
            "not_finite": self._not_finite,
            "quantile_steps": len(kept),
            **{name: values.reshape(self._shape).tolist() for name, values in figures.items()},
        }

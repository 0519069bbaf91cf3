"""The mean and the standard deviation of each channel, from sums that do not drift."""

import math
from fractions import Fraction
from typing import Any

import cv2
import numpy as np

from ocl_data.errors import DataError
from ocl_data.types import Array

_BLOCK = 1 << 20  # Pixels at a time. OpenCV counts in float32, which is exact up to 2 ** 24.
_LEVELS = np.arange(256)
_POWERS = np.stack([_LEVELS, _LEVELS**2])
_WHITE = {"uint8": 255, "uint16": 65535}


def _sums(pixels: Array) -> list[Any]:
    """The sum and the sum of squares of each channel of N,C, as Python integers or fractions."""
    if pixels.dtype == np.uint8:
        row = [np.ascontiguousarray(pixels)[None]]
        counts = [cv2.calcHist(row, [c], None, [256], [0, 256]) for c in range(pixels.shape[1])]
        return list((_POWERS @ np.reshape(counts, (-1, 256)).astype(np.int64).T).tolist())
    if pixels.dtype.name == "uint16":
        wide = pixels.T.astype(np.int64, order="C")
        return [wide.sum(axis=1).tolist(), (wide * wide).sum(axis=1).tolist()]
    wide = pixels.T.astype(np.float64, order="C")
    if not np.isfinite(wide).all():
        raise DataError("it holds NaN or infinity, so it has no mean")
    means, variances = (list(map(Fraction, x)) for x in (wide.mean(axis=1), wide.var(axis=1)))
    squares = [variance + mean**2 for mean, variance in zip(means, variances, strict=True)]
    return [[len(pixels) * x for x in values] for values in (means, squares)]


class Moments:
    """Every pixel has the same weight, so a large picture counts for more than a small one."""

    def __init__(self) -> None:
        # By channels and the value of white: the pixels, sums and sums of squares, as 3,C objects.
        self._totals: dict[tuple[int, int], Array] = {}

    def _add(self, key: tuple[int, int], totals: Array) -> None:
        self._totals[key] = self._totals.get(key, 0) + totals

    def add(self, image: Array) -> None:
        """`image` is ...,C."""
        channels = image.shape[-1]
        pixels, key = image.reshape(-1, channels), (channels, _WHITE.get(image.dtype.name, 1))
        for start in range(0, len(pixels), _BLOCK):
            block = pixels[start : start + _BLOCK]
            self._add(key, np.array([[len(block)] * channels, *_sums(block)], object))

    def merge(self, other: "Moments") -> None:
        for key, totals in other._totals.items():
            self._add(key, totals)

    def results(self) -> list[dict[str, Any]]:
        """One entry, unless the pictures differ in their channels or only some are floats."""
        groups: dict[tuple[int, str], Array] = {}
        for (channels, white), totals in sorted(self._totals.items()):
            key = channels, "0 to 1" if white > 1 else "as stored"
            scaled = totals * np.array([[Fraction(1, white**power)] for power in range(3)])
            groups[key] = groups.get(key, 0) + scaled
        return [
            {
                "mean": [float(mean) for mean in sums / count],
                "std": [math.sqrt(x) for x in squares / count - (sums / count) ** 2],
                "scale": scale,
                "pixels": int(count[0]),
            }
            for (_, scale), (count, sums, squares) in groups.items()
        ]

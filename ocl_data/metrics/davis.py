"""DAVIS's J and F, of every object with every slot at once.

A byte holds the boundaries of eight objects, one in each bit, so one dilation serves for all.
"""

import math
from collections.abc import Iterator

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ocl_data.errors import ConfigError
from ocl_data.metrics.counts import Counts
from ocl_data.types import Array

_TOLERANCE = 0.008  # The share of the diagonal within which two boundaries match.
_MOST_IDS = 255
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little").astype(float)


def _boundaries(ids: Array, count: int) -> Iterator[Array]:
    """Of the ids 1 to 8, 9 to 16 and so on, as bits H,W.

    A pixel is on an id's boundary if that id has some, but not all, of the four pixels that are
    the pixel itself and its right, lower and lower right neighbours.
    """
    padded = cv2.copyMakeBorder(ids, 0, 1, 0, 1, cv2.BORDER_REPLICATE)
    for first in range(1, count + 1, 8):
        table, used = np.zeros(256, np.uint8), min(8, count + 1 - first)
        table[first : first + used] = 1 << np.arange(used)
        bits: Array = cv2.LUT(padded, table)
        some, every = bits[:-1] | bits[1:], bits[:-1] & bits[1:]
        yield (some[:, :-1] | some[:, 1:]) ^ (every[:, :-1] & every[:, 1:])


def _dilated(bits: Array, radius: int) -> Array:
    """Each bit by a disc, whose rows get wider from the top and the bottom towards the middle."""
    height, width = bits.shape
    stride, flat = width + 2 * radius, np.pad(bits, radius).ravel()
    size = height * stride - 2 * radius
    wide, length = flat, 1  # Each entry has the bits of this many pixels, from itself to the right.
    near = np.zeros(height * stride, np.uint8)
    for rows in range(radius, -1, -1):
        reach = math.isqrt(radius**2 - rows**2)
        while step := min(length, 2 * reach + 1 - length):
            wide, length = wide[:-step] | wide[step:], length + step
        for row in {radius - rows, radius + rows}:
            start = row * stride + radius - reach
            near[:size] |= wide[start : start + size]
    return near.reshape(height, stride)[:, :width].copy()


def _matched_shares(own: list[Array], near_others: list[Array]) -> tuple[Array, Array]:
    """The share of each boundary that is near each of the others, and whether it has a pixel."""
    shares, lengths = [], []
    for bits in own:
        places = np.flatnonzero(bits != 0)
        found, matched = bits.take(places), []
        for near in near_others:
            others = near.take(places)
            kept = others != 0
            matched.append(_BITS.take(found[kept], 0).T @ _BITS.take(others[kept], 0))
        lengths.append(np.bincount(found, minlength=256) @ _BITS)
        shares.append(np.hstack(matched) / np.maximum(lengths[-1], 1)[:, None])
    return np.vstack(shares), np.concatenate(lengths) > 0


def boundary_scores(truth: Array, objects: int, predicted: Array, slots: int) -> Array:
    """F of each object with each slot. Both masks are uint8 H,W, and their ids begin at 1."""
    radius = math.ceil(_TOLERANCE * math.sqrt(sum(side**2 for side in truth.shape)))
    true, found = list(_boundaries(truth, objects)), list(_boundaries(predicted, slots))
    recall, has_true = _matched_shares(true, [_dilated(bits, radius) for bits in found])
    precision, has_found = _matched_shares(found, [_dilated(bits, radius) for bits in true])
    both = recall + precision.T
    scores: Array = 2 * recall * precision.T / np.where(both, both, 1)
    scores[~has_true[:, None] & ~has_found] = 1
    return scores[:objects, :slots]


def _region_scores(counts: Counts, objects: int, slots: int) -> Array:
    """J of each object with each slot."""
    table = np.zeros((len(counts.ids), slots), np.int64)
    table[:, counts.slots] = counts.table[0]
    shared, is_object = np.zeros((objects + 1, slots), np.int64), counts.ids <= objects
    shared[counts.ids[is_object]] = table[is_object]
    union = shared[1:].sum(1, keepdims=True) + table.sum(0) - shared[1:]
    return np.where(union, shared[1:] / np.maximum(union, 1), 1)


class TrackScores:
    """Takes a video's frames one by one, and keeps the sums of J and F for each possible pair.

    Args:
        most_slots: A video in which a later slot wins a pixel is refused.
    """

    def __init__(self, most_slots: int | None) -> None:
        self._most_slots, self._frames, self._used_slots = most_slots, 0, 0
        self._sums = np.zeros((2, 0, 0))  # J and F, by object and slot.

    def _begin(self, objects: int, slots: int) -> None:
        if max(objects, slots) > _MOST_IDS:
            raise ConfigError(
                f"J and F take ids up to {_MOST_IDS} and as many slots, but the first frame has "
                f"the id {objects}, and there are {slots} slots. Number the objects 1, 2, 3..."
            )
        self._sums = np.zeros((2, objects, max(objects, slots)))

    def add(self, counts: Counts, truth: Tensor, predicted: Tensor, ignore: Tensor | None) -> None:
        """A frame's counts, and the masks H,W that they are of."""
        pixels = counts.table.sum(0)
        if not self._frames:
            self._begin(int(counts.ids[pixels.any(1)].max(initial=0)), len(counts.slots))
        last_slot = int(counts.slots[pixels.any(0)].max(initial=-1))
        if self._most_slots and last_slot >= self._most_slots:
            raise ConfigError(
                f"The protocol takes at most {self._most_slots} proposals for a video, but slot "
                f"{last_slot}, counted from 0, is the best at some pixels. Give fewer slots, or "
                "use `dataclasses.replace(protocol, most_slots=None)`."
            )
        self._frames, self._used_slots = self._frames + 1, max(self._used_slots, last_slot + 1)
        objects, slots = self._sums.shape[1:]
        if not objects:
            return
        true, found = truth.cpu().numpy(), predicted.cpu().numpy() + np.uint8(1)
        if true.dtype != np.uint8:
            true = (true * (true <= objects)).astype(np.uint8)
        if ignore is not None:
            kept = ~ignore.cpu().numpy()
            true, found = true * kept, found * kept
        self._sums[0] += _region_scores(counts, objects, slots)
        self._sums[1] += boundary_scores(true, objects, found, slots)

    def fractions(self) -> dict[str, tuple[float, int]]:
        """Each score's sum over the objects under the best pairing, and their number.

        Slots after the last that wins a pixel take part only if an object would else have none.
        """
        objects = self._sums.shape[1]
        means = self._sums[:, :, : max(objects, self._used_slots)] / max(self._frames, 1)
        slots, paired = linear_sum_assignment(-means.mean(0).T)
        j, f = means[:, paired, slots].sum(1).tolist()
        return {"j": (j, objects), "f": (f, objects), "j_and_f": ((j + f) / 2, objects)}

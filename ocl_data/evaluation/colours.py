"""Paints the truth and the slots over a picture, a slot in the colour of its object."""

import colorsys

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment

from ocl_data.evaluation.panels import SamplePanels
from ocl_data.inspect.drawing import resized
from ocl_data.metrics.scores import overlaps
from ocl_data.types import Array

_SHORT_SIDE = 320  # Smaller masks are enlarged by a whole factor, so that outlines stay thin.
_FIRST = "e6194b 2f7de1 ffd21f 2db84b f58231 a032d0 3fd8f0 f542d4 b4e61e 0f9488 9a5b1e 2a2ac8"
_GREYS = (20, 215, 90, 175, 55, 135)
_TINT = 0.62
_LEAST_IOU = 0.05  # Else a slot of the sky would pass for a bird in it.


def _palette(count: int) -> Array:
    """RGB colours, of which the first are the easiest to tell apart."""
    first = [list(bytes.fromhex(code)) for code in _FIRST.split()]
    more = (
        colorsys.hsv_to_rgb(n * 0.618 % 1, (0.45, 1)[n % 2], (255, 170)[n % 2])
        for n in range(count)
    )
    return np.array([*first, *more][:count], float).reshape(-1, 3)


def matched_objects(truth: Array, slots: Array, ignored: Array) -> Array:
    """For each slot, the id that a pairing by IoU over all frames gives it, or -1 for none."""
    rows, columns = int(truth.max()) + 1, int(slots.max()) + 1
    cells = truth[~ignored].astype(np.int64) * columns + slots[~ignored]
    table = np.bincount(cells, minlength=rows * columns).reshape(rows, columns)
    iou, found = overlaps(table, table.sum(0)), np.full(columns, -1)
    iou[iou < _LEAST_IOU] = 0
    for row, column in zip(*linear_sum_assignment(iou, maximize=True), strict=True):
        if iou[row, column] > 0:
            found[column] = row
    return found


def _painted(pictures: Array, ids: Array, colours: Array, tints: Array) -> Array:
    """Over the picture in grey, so that its own colours do not shift the masks'."""
    ids = resized(ids.astype(np.int32), *pictures.shape[1:3])
    grey = 0.85 * (pictures @ [0.299, 0.587, 0.114])[..., None]  # Darker than the outlines.
    painted = grey + (colours[ids] - grey) * tints[ids][..., None]
    edge = np.zeros(ids.shape, bool)
    edge[:, 1:] |= ids[:, 1:] != ids[:, :-1]
    edge[:, :, 1:] |= ids[:, :, 1:] != ids[:, :, :-1]
    painted[edge] = 255
    return np.asarray(painted.round(), np.uint8)


def painted_rows(sample: SamplePanels) -> list[Array]:
    """The picture, the truth and each run's slots, as uint8 T,H,W,3 of one size.

    The slot that fits the background is left unpainted like it, and slots without an object are
    grey. Ignored pixels are hatched in the truth.
    """
    factor = -(-_SHORT_SIDE // min(sample.truth.shape[1:]))
    height, width = (factor * side for side in sample.truth.shape[1:])
    if sample.pictures is None:
        pictures = np.full((len(sample.truth), height, width, 3), 128, np.uint8)
    else:
        method = cv2.INTER_AREA if sample.pictures.shape[1] > height else cv2.INTER_CUBIC
        pictures = np.stack(
            [cv2.resize(one, (width, height), interpolation=method) for one in sample.pictures]
        )
    ids = np.union1d(sample.truth, [0])
    truth = ids.searchsorted(sample.truth)
    colours = np.zeros((len(ids), 3))
    by_area = np.argsort(-np.bincount(truth.ravel(), minlength=len(ids))[1:], kind="stable")
    colours[by_area + 1] = _palette(len(ids) - 1)
    rows = [pictures, _painted(pictures, truth, colours, np.where(ids == 0, 0, _TINT))]
    ignored = resized(sample.ignored.view(np.uint8), height, width).astype(bool)
    stripes = np.indices((height, width)).sum(0) % 8 < 4
    rows[1][ignored] = 255
    rows[1][ignored & stripes] = 0
    for slots in sample.slots:
        objects = matched_objects(truth, slots, sample.ignored)
        own = colours[objects]
        own[objects < 0] = np.resize(_GREYS, (objects < 0).sum())[:, None]
        rows.append(_painted(pictures, slots, own, np.where(objects == 0, 0, _TINT)))
    return rows

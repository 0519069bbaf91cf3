"""An object's outline and box, as COCO's and YouTube-VIS's formats have them."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from ocl_data.convert.formats import rle
from ocl_data.types import Array

_RELATIVE = 1.5  # No coordinate from 0 to 1 reaches it, and no real object ends before it.
_NEAR = 2  # Pixels by which a tool's box may differ from that of the drawn mask.


def is_outline(text: msgspec.Raw) -> bool:
    """Whether a segmentation holds anything but brackets and nulls, without parsing it."""
    return bool(re.search(rb"[^][{},\snul]", memoryview(text)))


def _points(outline: Any) -> Array:
    """N,2 of all polygons that enclose something."""
    return np.concatenate([np.zeros(0), *rle.polygons_of(outline)]).reshape(-1, 2)


def encloses(outline: Any) -> bool:
    """Whether it is run-length encoded, or has a polygon of three points or more."""
    return bool(outline) and (not isinstance(outline, list) or len(_points(outline)) > 0)


def stretched(outline: Any, x: float, y: float) -> list[list[float]]:
    """Polygons with their coordinates multiplied."""
    if not isinstance(outline, list):
        raise ValueError("its mask is run-length encoded, and has not the upright picture's size")
    return [(part.reshape(-1, 2) * (x, y)).ravel().tolist() for part in rle.polygons_of(outline)]


def fill_box(box: Array, mask: Array) -> None:
    left, top, right, bottom = np.round([*box[:2], *box[:2] + box[2:]]).clip(0).astype(int)
    mask[top:bottom, left:right] = 1


def box_of(mask: Array) -> Array:
    """The x, y, width and height of a mask that is not empty."""
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    return np.array([columns[0], rows[0], np.ptp(columns) + 1, np.ptp(rows) + 1])


def _check_place(corners: Array, what: str, mask: Array) -> None:
    height, width = mask.shape
    if 0 < np.abs(corners).max() < _RELATIVE:
        raise ValueError(
            f"its {what} has relative coordinates, from 0 to 1. They must be in pixels, so "
            f"multiply x by {width} and y by {height}"
        )
    if (corners.min(axis=0) > (width, height)).any() or (corners.max(axis=0) < 0).any():
        raise ValueError(f"its {what} lies outside the picture, which is {width}x{height}")


def check(outline: Any, box: Sequence[float] | None, mask: Array) -> None:
    """Raise a ValueError unless an object's coordinates are as the format defines them.

    `mask` is what was drawn of it.
    """
    if isinstance(outline, list) and len(points := _points(outline)):
        _check_place(points, "polygon", mask)
    if not box or not any(box):
        return
    given = np.array(box)
    if (given[2:] < 0).any():
        raise ValueError(f"its bbox {list(box)} has a negative width or height")
    drawn = box_of(mask) if encloses(outline) and mask.any() else None
    if drawn is not None and np.abs(given - drawn).max() <= _NEAR:
        return
    if 0 < np.abs(given).max() < _RELATIVE:
        _check_place(given.reshape(2, 2), "bbox", mask)
    _check_place(np.array([given[:2], given[:2] + given[2:]]), "bbox", mask)
    if drawn is not None:
        corners = np.array([*drawn[:2], *drawn[:2] + drawn[2:]])
        if np.abs(given - corners).max() <= _NEAR and np.abs(given - drawn).max() > 2 * _NEAR:
            raise ValueError(f"its bbox {list(box)} is two corners, and not x, y, width, height")

"""COCO's three forms of segmentation, as C-ordered masks with pycocotools' exact pixels."""

from typing import Any

import numpy as np

from ocl_data.types import Array

_POLYGON_NUMBERS = 6  # Fewer enclose nothing, and pycocotools would take four for a box.
_FAR = 1e6  # pycocotools allocates by the length of the outline.


def _parse_counts(text: str | bytes) -> Array:
    """Run lengths from the compressed form: five bits a character, as differences."""
    raw = text.encode() if isinstance(text, str) else text
    codes = np.frombuffer(raw, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 0x20 == 0)
    if not len(ends) or ends[-1] != len(codes) - 1:
        raise ValueError("its `counts` text is cut")
    starts = np.concatenate([[0], ends[:-1] + 1])
    lengths = ends - starts + 1
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, lengths))
    counts: Array = np.add.reduceat((codes & 0x1F) << shifts, starts)
    counts -= (codes[ends] >> 4 & 1) << 5 * lengths
    counts[1::2] = counts[1::2].cumsum()
    counts[2::2] = counts[2::2].cumsum()
    return counts


def _from_polygons(polygons: list[Any], height: int, width: int) -> Any:
    from pycocotools import mask as coco_mask

    nested = polygons if isinstance(polygons[0], list) else [polygons]
    parts = [np.array(polygon, np.float64).reshape(-1) for polygon in nested]
    parts = [part for part in parts if len(part) >= _POLYGON_NUMBERS]
    if any(len(part) % 2 or not np.abs(part).max() < _FAR for part in parts):
        raise ValueError("a polygon is not a list of x, y pairs in pixels")
    if not parts:
        return None
    return coco_mask.merge(coco_mask.frPyObjects([part.tolist() for part in parts], height, width))


def draw(segmentation: Any, out: Array) -> None:
    """Set the object's pixels to 1 in `out`, a zeroed uint8 H,W. No segmentation sets none."""
    import cv2

    height, width = out.shape
    if segmentation and isinstance(segmentation, list):
        segmentation = _from_polygons(segmentation, height, width)
    if not segmentation:
        return
    size = [int(side) for side in segmentation.get("size", out.shape)]
    if size != [height, width]:
        raise ValueError(f"its mask is {size[1]}x{size[0]} and the image is {width}x{height}")
    counts = segmentation["counts"]
    runs = _parse_counts(counts) if isinstance(counts, str | bytes) else np.array(counts, np.int64)
    if runs.sum() != height * width or runs.min() < 0:
        raise ValueError(f"its runs cover {runs.sum()} pixels and the image has {height * width}")
    # Runs go down the columns. Only the columns that the object touches are built and turned.
    first = int(runs[0]) // height
    runs[0] -= first * height
    if len(runs) % 2:
        runs[-1] %= height
    values = (np.arange(len(runs)) & 1).astype(np.uint8)
    columns = np.repeat(values, runs).reshape(-1, height)
    if len(columns):
        out[:, first : first + len(columns)] = cv2.transpose(columns)

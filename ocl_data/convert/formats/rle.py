"""COCO's three forms of segmentation, as C-ordered masks with pycocotools' exact pixels."""

from typing import Any

import numpy as np

from ocl_data.types import Array

_SHORTEST_POLYGON = 6  # Fewer enclose nothing, and pycocotools reads four as a box.
_LARGEST_COORDINATE = 1e6
_LONGEST_OUTLINE = 1e7  # pycocotools allocates by this length, and crashes if that fails.
_LONGEST_NUMBER = 12  # In characters of five bits. A longer one would overflow int64.


def _bad_run(pixels: int) -> ValueError:
    return ValueError(f"its `counts` hold a run that is not a whole number from 0 to {pixels}")


def _numbers(values: Any, what: str) -> Array:
    try:
        return np.array(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{what} is not a list of numbers") from None


def _parse_counts(text: str | bytes, pixels: int) -> Array:
    """Run lengths from the compressed form: five bits a character, as differences."""
    raw = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    codes = np.frombuffer(raw, np.uint8).astype(np.int64) - 48
    if ((codes < 0) | (codes > 63)).any():
        raise ValueError("its `counts` text has characters other than those from '0' to 'o'")
    ends = np.flatnonzero(codes & 0x20 == 0)
    if not len(ends) or ends[-1] != len(codes) - 1:
        raise ValueError("its `counts` text is cut")
    starts = np.concatenate([[0], ends[:-1] + 1])
    lengths = ends - starts + 1
    if lengths.max() > _LONGEST_NUMBER:
        raise _bad_run(pixels)
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, lengths))
    counts: Array = np.add.reduceat((codes & 0x1F) << shifts, starts)
    counts -= (codes[ends] >> 4 & 1) << 5 * lengths
    if np.abs(counts).max() > pixels:  # Checked before the sums, which could overflow.
        raise _bad_run(pixels)
    counts[1::2] = counts[1::2].cumsum()
    counts[2::2] = counts[2::2].cumsum()
    return counts


def _runs(counts: Any, pixels: int) -> Array:
    """Run lengths that cover the image exactly. `np.repeat` could crash on any others."""
    if isinstance(counts, str | bytes):
        runs = _parse_counts(counts, pixels)
    elif (runs := _numbers(counts, "its `counts`")).ndim != 1:
        raise ValueError("its `counts` is neither a text nor a list of run lengths")
    if not ((runs >= 0) & (runs <= pixels) & (runs == np.floor(runs))).all():
        raise _bad_run(pixels)
    runs = runs.astype(np.int64, copy=False)
    if runs.sum() != pixels:
        raise ValueError(f"its runs cover {runs.sum()} pixels and the image has {pixels}")
    return runs


def polygons_of(polygons: list[Any]) -> list[Array]:
    """The x, y pairs of each polygon that encloses something, flat."""
    nested = polygons if polygons and isinstance(polygons[0], list) else [polygons]
    parts = [_numbers(polygon, "a polygon").reshape(-1) for polygon in nested]
    parts = [part for part in parts if len(part) >= _SHORTEST_POLYGON]
    if any(len(part) % 2 or not np.abs(part).max() < _LARGEST_COORDINATE for part in parts):
        raise ValueError("a polygon is not a list of x, y pairs in pixels")
    if any(np.abs(part[2:] - part[:-2]).sum() > _LONGEST_OUTLINE for part in parts):
        raise ValueError(f"a polygon's outline is longer than {_LONGEST_OUTLINE:,.0f} pixels")
    return parts


def _from_polygons(polygons: list[Any], height: int, width: int) -> Any:
    from pycocotools import mask as coco_mask

    if not (parts := polygons_of(polygons)):
        return None
    return coco_mask.merge(coco_mask.frPyObjects([part.tolist() for part in parts], height, width))


def draw(segmentation: Any, out: Array) -> None:
    """Set the object's pixels to 1 in `out`, a zeroed uint8 H,W. No segmentation sets none.

    Every malformed segmentation raises a ValueError.
    """
    import cv2

    height, width = out.shape
    if segmentation and isinstance(segmentation, list):
        segmentation = _from_polygons(segmentation, height, width)
    if not segmentation:
        return
    if not isinstance(segmentation, dict) or "counts" not in segmentation:
        raise ValueError("its segmentation is neither a list of polygons nor a dict with `counts`")
    size = _numbers(segmentation.get("size", out.shape), "its `size`")
    if size.shape != (2,):
        raise ValueError("its `size` is not a height and a width")
    if size.tolist() != [height, width]:
        raise ValueError(f"its mask is {size[1]:g}x{size[0]:g} and the image is {width}x{height}")
    runs = _runs(segmentation["counts"], height * width)
    # Runs go down the columns. Only the columns that the object touches are built.
    first = int(runs[0]) // height
    runs[0] -= first * height
    if len(runs) % 2:
        runs[-1] %= height
    values = (np.arange(len(runs)) & 1).astype(np.uint8)
    columns = np.repeat(values, runs).reshape(-1, height)
    if len(columns):
        out[:, first : first + len(columns)] = cv2.transpose(columns)

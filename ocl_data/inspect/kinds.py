"""Tells pictures from masks, for the preview and for statistics alike."""

import re
from collections.abc import Callable, Collection
from typing import Any, Literal

import numpy as np

from ocl_data.types import Array

Kind = Literal["image", "mask"]
Shape = tuple[int, ...]

LABELLED = "labelled"  # The field that says which frames of a video have a mask.
MASK_NAME = re.compile(r"mask(?!ed)|segment", re.IGNORECASE)
IMAGE_NAME = re.compile(r"image|img|video", re.IGNORECASE)
_LABEL_NAME = re.compile(r"(?<![a-z])(seg|gt|labels?|annotations?)(?![a-z])", re.IGNORECASE)
_NO_COLOURS = re.compile(r"flow(?![a-rt-z])|depth|box|feature")
_MIN_SIDE = 12  # A smaller array is a table, unless its name says otherwise.
_FEW_IDS = 16


def has_channels_first(shape: Shape) -> bool:
    return len(shape) > 2 and shape[-1] not in (1, 3) and shape[-3] in (1, 3)


def image_shape(shape: Shape) -> Shape:
    """(T,)H,W,C, from that, (T,)C,H,W or H,W."""
    if has_channels_first(shape):
        return (*shape[:-3], *shape[-2:], shape[-3])
    return (*shape, 1) if len(shape) == 2 else shape


def channels_last(image: Array) -> Array:
    if has_channels_first(image.shape):
        return np.moveaxis(image, -3, -1)
    return image[..., None] if image.ndim == 2 else image


def packed_colours(mask: Array) -> Array:
    """...,3 to an id per pixel: the level of a grey mask, and else the colour as 0xRRGGBB."""
    if (mask == mask[..., :1]).all():
        return mask[..., 0]
    return np.asarray(mask.astype(np.int64) @ [1 << 16, 1 << 8, 1])


def _looks_like_ids(value: Array) -> bool:
    """A mask has few values, or regions of one value. A photograph has neither."""
    plane = channels_last(value)[..., 0]
    plane = plane[0] if plane.ndim == 3 else plane
    if len(np.unique(plane)) <= _FEW_IDS:
        return True
    left, right = plane[:, :-1], plane[:, 1:]
    return bool((left == right)[left != 0].sum() > 0.7 * np.count_nonzero(left))


def kind_of(
    name: str,
    dtype: np.dtype[Any],
    shape: Shape,
    values: Callable[[], Array | None],
    image_sizes: Collection[Shape] = (),
) -> Kind | None:
    """What an array shows, or None if it is neither a picture nor a mask.

    Args:
        values: Gives the array, or its first frames. It is called only if the name, the dtype and
            the shape leave it open whether it holds brightness or ids.
        image_sizes: The heights and widths of the pictures. Integers of such a size may be a mask
            even without an axis of channels.
    """
    if not 2 <= len(shape) <= 5 or dtype.kind not in "biuf":
        return None
    if MASK_NAME.search(name):
        return "mask"
    *frames, height, width, channels = image_shape(shape)
    named = bool(IMAGE_NAME.search(name))
    fits = len(frames) < 2 and channels in (1, 3, 4) and (named or len(shape) > 2)
    fits = fits and (name in ("image", "video") or min(height, width) >= _MIN_SIDE)
    if name in ("image", "video"):
        return "image" if fits and dtype.kind in "uf" else None
    covers = shape[-2:] in image_sizes or (shape[-1] == 1 and shape[-3:-1] in image_sizes)
    may_be_label = dtype.kind != "f" and bool(_LABEL_NAME.search(name))
    if _NO_COLOURS.search(name) and not may_be_label:
        return None
    if dtype.kind == "f" or (fits and channels > 1 and not may_be_label):
        return "image" if fits and dtype.kind in "uf" else None
    if not (fits or covers):
        return None
    is_label = may_be_label and channels == 1 and "gt" not in name.lower()  # Or a target image.
    if dtype.kind != "u" or len(shape) == 5 or is_label:
        return "mask"
    if (value := values()) is None:
        return None
    if _looks_like_ids(value if fits else value.reshape(-1, *value.shape[-2:])[0]):
        return "mask"
    return "image" if fits else None

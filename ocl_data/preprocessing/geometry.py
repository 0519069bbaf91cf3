"""The sizes, crops and sample positions that image and mask steps share with torchvision."""

import functools
import itertools
from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np
import torch

from ocl_data.errors import ConfigError, require_choice
from ocl_data.types import Array

Size = int | Sequence[int]
Offset = Literal["even", "floor"]
LongSide = Literal["floor", "round"]
INTERPOLATIONS = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
MOST_CHANNELS = 128  # That OpenCV takes at once.


def pair(size: Size) -> tuple[int, int]:
    sides = [size] if isinstance(size, int) else list(size)
    return sides[0], sides[-1]


def require_rounding(offset: Offset, long_side: LongSide) -> None:
    require_choice("offset", offset, ("even", "floor"))
    require_choice("long_side", long_side, ("floor", "round"))


def resized(
    shape: Sequence[int], size: Size, max_size: int | None = None, long_side: LongSide = "floor"
) -> tuple[int, int]:
    """The height and width after resizing to `size`: a pair, or the length of the short side."""
    height, width = shape
    if not isinstance(size, int) and len(size) == 2:
        return pair(size)
    short = pair(size)[0]
    long = int(short * max(height, width) / min(height, width))
    if long_side == "round":
        long = round(max(height, width) * (short / min(height, width)))
    if max_size is not None:
        if max_size <= short:
            raise ConfigError(f"max_size ({max_size}) must be greater than size ({short}).")
        if long > max_size:
            short, long = int(max_size * short / long), max_size
    return (long, short) if width <= height else (short, long)


def is_scaled(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Whether two sizes have the same proportions, but for rounding sides to even numbers."""
    return abs(shape[0] * other[1] - shape[1] * other[0]) <= 2 * max(*shape, *other)


def lacks_channels(shape: Sequence[int], extent: Sequence[int]) -> bool:
    """Whether a mask for pictures of this height and width is ...,H,W and not ...,H,W,1."""
    return tuple(shape[-2:]) == tuple(extent) and tuple(shape[-3:]) != (*extent, 1)


def centred(
    shape: Sequence[int], size: Size | Literal["square"], offset: Offset = "even"
) -> tuple[slice, slice]:
    """The rows and columns of a centre crop. The size "square" is the largest that fits.

    The offset is half the surplus, with a half rounded to "even" as in torchvision, or down.
    """
    if isinstance(size, str):
        require_choice("crop_first", size, ("square",))
        size = min(shape)
    (height, width), (rows, columns) = shape, pair(size)
    if rows > height or columns > width:
        raise ConfigError(f"Cannot crop {rows}x{columns} out of {height}x{width}. Crop less.")
    whole = round if offset == "even" else int
    top, left = whole((height - rows) / 2), whole((width - columns) / 2)
    return slice(top, top + rows), slice(left, left + columns)


@functools.lru_cache(maxsize=4096)
def nearest_exact(source: int, target: int) -> Array:
    """The source position of each target pixel. torch computes it, so it rounds as torch does."""
    ramp = torch.arange(source, dtype=torch.float32).view(1, 1, 1, -1)
    picked = torch.nn.functional.interpolate(ramp, (1, target), mode="nearest-exact")
    return picked.view(-1).long().numpy()


@functools.lru_cache(maxsize=4096)
def nearest_pillow(source: int, target: int) -> Array:
    """The same for Pillow, which adds up the step in float64."""
    steps = np.full(target, source / target)
    steps[0] /= 2
    return np.minimum(steps.cumsum().astype(np.int64), source - 1)


@functools.lru_cache(maxsize=4096)
def nearest_opencv(source: int, target: int) -> Array:
    """The same for OpenCV's `INTER_NEAREST`, which does not shift by half a pixel."""
    return np.minimum((np.arange(target) * (1 / (target / source))).astype(np.int64), source - 1)


NEAREST = {"exact": nearest_exact, "pillow": nearest_pillow, "opencv": nearest_opencv}


def pick(planes: Array, rows: Array, columns: Array) -> Array:
    """Those rows and columns of ...,H,W."""
    if planes.shape[-2:] == (len(rows), len(columns)) and columns[0] <= columns[-1]:
        whole = (rows == np.arange(len(rows))).all() and (columns == np.arange(len(columns))).all()
        if whole:
            return planes
    lines = planes.take(rows, axis=-2)
    if lines.dtype != np.uint8 or not lines.size:
        return lines.take(columns, axis=-1)
    # Most lines of a mask are empty, and NumPy copies whole rows far faster than single bytes.
    flat = lines.reshape(-1, lines.shape[-1])
    picked = np.zeros((*lines.shape[:-1], len(columns)), np.uint8)
    if len(used := np.flatnonzero(flat.max(axis=1))):
        transposed = cv2.transpose(flat.take(used, axis=0)).take(columns, axis=0)
        picked.reshape(-1, len(columns))[used] = cv2.transpose(transposed)
    return picked


def resize_image(image: Array, size: tuple[int, int], interpolation: str) -> Array:
    """...,H,W,C without antialiasing. On uint8 it is within one grey level of the float result."""
    if image.shape[-3:-1] == size:
        return image
    if image.shape[-1] > MOST_CHANNELS:
        starts = range(0, image.shape[-1], MOST_CHANNELS)
        groups = (image[..., start : start + MOST_CHANNELS] for start in starts)
        return np.concatenate([resize_image(group, size, interpolation) for group in groups], -1)
    made = np.empty((*image.shape[:-3], *size, image.shape[-1]), image.dtype)
    for frame in itertools.product(*map(range, image.shape[:-3])):
        method, target = INTERPOLATIONS[interpolation], made[frame]
        # OpenCV writes into `target` if it can, and NumPy then has nothing to copy.
        target[...] = cv2.resize(image[frame], size[::-1], target, 0, 0, method).reshape(*size, -1)
    return made


def resize_antialiased(image: Array, size: tuple[int, int], interpolation: str) -> Array:
    """...,H,W,C, as the `v2` of torchvision resizes it. Pillow is four times slower."""
    if image.shape[-3:-1] == size:
        return image
    frames = np.require(image, None, ["C", "W"]).reshape(-1, *image.shape[-3:])
    planes = torch.from_numpy(frames.transpose(0, 3, 1, 2))  # torch is slower to permute.
    made = torch.nn.functional.interpolate(planes, size, mode=interpolation, antialias=True).numpy()
    return np.ascontiguousarray(made.transpose(0, 2, 3, 1)).reshape(*image.shape[:-3], *size, -1)


def interpolation_name(interpolation: object) -> str:
    name = str(getattr(interpolation, "value", interpolation)).lower()
    require_choice("interpolation", name, INTERPOLATIONS)
    return name


def random_box(
    shape: Sequence[int], scale: Sequence[float], ratio: Sequence[float]
) -> tuple[int, int, int, int]:
    """Top, left, height and width, drawn as torchvision's `RandomResizedCrop` draws them."""
    from torchvision.transforms import RandomResizedCrop

    shaped = torch.empty(0, *shape)
    box: tuple[int, int, int, int] = RandomResizedCrop.get_params(shaped, list(scale), list(ratio))
    return box

"""The parts of shipped functions that `precompute` stores, and the parts that are left to run."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import torch

from ocl_data.errors import ConfigError
from ocl_data.preprocessing import geometry
from ocl_data.steps.halves import Drawn, Halves, key_of
from ocl_data.types import Array, Sample

if TYPE_CHECKING:
    from ocl_data.preprocessing.images import NormalizeImage, PrepareImage

_GEOMETRY = ("size", "crop", "crop_first", "interpolation", "antialias", "offset", "long_side")
_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class _FixedPixels:
    """Resizes and crops. It takes only what every `mean` and `std` would have resized as uint8."""

    move: "PrepareImage"
    is_grey: bool
    is_grey_video: bool
    both_sides: bool  # Give (T,)2,H,W,C: the picture as it is, and the mirrored one.

    def __call__(self, image: Any) -> Array:
        frames = np.asarray(image)
        if frames.ndim == 2 or (self.is_grey_video and frames.ndim == 3):
            frames = frames[..., None]
        channels = range(1 if self.is_grey else 2, geometry.MOST_CHANNELS + 1)
        if frames.dtype != np.uint8 or frames.shape[-1] not in channels:
            raise ConfigError(f"Only uint8 pixels are stored, not {frames.dtype} {frames.shape}.")
        if not self.both_sides:
            return np.asarray(self.move(frames))
        mirrored = np.ascontiguousarray(frames[..., ::-1, :])
        return np.stack([self.move(frames), self.move(mirrored)], -4)


@dataclass(frozen=True)
class _OneSide:
    """A flip before resizing gives other pixels than one after it, so both sides are stored."""

    rest: "PrepareImage"

    def __call__(self, sides: Array) -> Any:
        return self.rest(sides[..., int(torch.rand(1).item() < 0.5), :, :, :])


def _write_pixels(
    normalize: "NormalizeImage | None", flip: bool, pixels: Array, row: Array
) -> None:
    if pixels.ndim > 3:
        for frame, target in zip(pixels, row, strict=True):
            _write_pixels(normalize, flip, frame, target)
    elif normalize:
        normalize.into(cv2.flip(pixels, 1) if flip else pixels, row)
    elif flip:
        cv2.flip(pixels, 1, row)
    else:
        row[...] = pixels


def _draw(
    rest: "PrepareImage", both_sides: bool, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Drawn | None:
    """For a `rest` that neither crops nor resizes."""
    normalize, (*frames, height, width, channels) = rest._normalize, shape
    if channels > 4 or (rest.normalize and not normalize.is_quick_for(channels)):
        return None
    flip, side = (both_sides or rest.flip) and torch.rand(1).item() < 0.5, None
    if both_sides:
        frames, flip, side = frames[:-1], False, (-4, int(flip))
    write = functools.partial(_write_pixels, normalize if rest.normalize else None, flip)
    if rest.normalize:
        return Drawn((*frames, channels, height, width), _FLOAT32, write, side)
    return Drawn((*frames, height, width, channels), dtype, write, side)


def image_halves(step: "PrepareImage", is_grey: bool, is_grey_video: bool) -> Halves:
    """The key leaves out the flip and the statistics, so that recipes and splits share a column."""
    move, rest = copy.copy(step), copy.copy(step)
    move.flip = move.normalize = move._grey_video = rest._grey_video = False
    rest.crop_first = None
    if step.crop == "random_resized":
        move.size = move.crop = None
    elif step.crop == "random":  # `rest` finds the picture at its size, and only crops.
        move.crop = None
    else:
        rest.size = rest.crop = None
    both_sides = step.flip and step.flip_first
    rest.flip = step.flip and not both_sides
    first = _FixedPixels(move, is_grey, is_grey_video, both_sides)
    used = _GEOMETRY if move.size is not None else ("crop_first", "offset")
    settings = {name: getattr(move, name) for name in used}
    key = key_of(**settings, grey=[is_grey, is_grey_video], both_sides=both_sides)
    draw = functools.partial(_draw, rest, both_sides) if rest.size is None else None
    return Halves(key, first, _OneSide(rest) if both_sides else rest, framewise=True, draw=draw)


@dataclass(frozen=True)
class AsArray:
    """A function's mask as an array. Float planes of zeros and ones become uint8."""

    function: Callable[[Any], torch.Tensor]

    def __call__(self, value: Any) -> Array:
        mask = self.function(value).numpy()
        return mask.astype(np.uint8) if mask.dtype.kind == "f" else mask


@dataclass(frozen=True)
class AsTensors:
    """Makes tensors of these fields of a sample, where it has them."""

    fields: Sequence[str]

    def __call__(self, sample: Sample) -> Sample:
        return sample | {n: torch.from_numpy(sample[n]) for n in self.fields if n in sample}


def mask_halves(
    function: Callable[[Sample], Sample], key: str, makes: Sequence[str], **fields: Any
) -> Halves:
    """For a function of samples that draws nothing, and makes only masks, as tensors."""
    return Halves(key, function, AsTensors(makes), compress=True, makes=tuple(makes), **fields)

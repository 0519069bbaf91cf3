"""Images: the fast path from uint8 pixels to a normalised tensor, and OCLF's image steps."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import cv2
import numpy as np
import torch

from ocl_data.errors import ConfigError, require_choice, require_positive
from ocl_data.preprocessing import geometry
from ocl_data.preprocessing.geometry import LongSide, Offset, Size
from ocl_data.preprocessing.halves import image_halves
from ocl_data.steps import batch_rows
from ocl_data.steps.effect import Deterministic, Effect
from ocl_data.steps.fields import FieldInfo
from ocl_data.steps.halves import Halves
from ocl_data.types import Array, Sample


def _numbers(name: str, given: float | Sequence[float] | None, default: float) -> Array:
    values = np.ravel(default if given is None else given)
    if values.dtype.kind not in "iuf" or not values.size:
        raise ConfigError(f"`{name}` must be a number, or one for each channel, not {given!r}.")
    return values


class NormalizeImage(Deterministic):
    """uint8 ...,H,W,C to float32 ...,C,H,W: divided by 255, minus `mean`, divided by `std`.

    It takes an array or a tensor on any device, so it also serves in `device_transforms`.
    """

    framewise = keeps_geometry = True

    def __init__(
        self,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
    ) -> None:
        self.mean, self.std = mean, std
        given = _numbers("mean", mean, 0.0), _numbers("std", std, 1.0)
        if len({1, *map(len, given)}) > 2:
            raise ConfigError(f"`mean` and `std` differ in their channels: {mean} and {std}.")
        means, deviations = np.broadcast_arrays(*given)
        require_positive(std=float(deviations.min()))
        self._scales: list[float] = (1 / (255 * deviations)).tolist()
        self._shifts: list[float] = (-means / deviations).tolist()

    @property
    def constants(self) -> tuple[list[float], list[float]]:
        """For each channel, what a pixel is multiplied by, and what is then added."""
        return self._scales, self._shifts

    def is_quick_for(self, channels: int) -> bool:
        """Whether OpenCV can normalise uint8 with this many channels."""
        return channels <= geometry.MOST_CHANNELS and len(self._scales) in (1, channels)

    def _check(self, image: Array | torch.Tensor) -> None:
        channels = image.shape[-1]
        if image.dtype not in (np.uint8, torch.uint8) or len(self._scales) not in (1, channels):
            raise ConfigError(
                f"Expected uint8 pixels with {len(self._scales)} channel(s) last, but got "
                f"{image.dtype} of the shape {tuple(image.shape)}."
            )

    def __call__(self, image: Array | torch.Tensor) -> torch.Tensor:
        self._check(image)
        if isinstance(image, torch.Tensor) and not image.is_cpu:
            constants = torch.tensor([self._shifts, self._scales], device="cpu")
            # A blocking copy would wait for all the work that the GPU has still to do.
            constants = constants.to(image.device, non_blocking=image.is_cuda)
            planes = image.movedim(-1, -3).to(torch.float32, memory_format=torch.contiguous_format)
            return planes.mul_(constants[1, :, None, None]).add_(constants[0, :, None, None])
        pixels, channels = np.asarray(image), image.shape[-1]
        out = batch_rows.empty((*pixels.shape[:-3], channels, *pixels.shape[-3:-1]), np.float32)
        for frame in itertools.product(*map(range, pixels.shape[:-3])):
            self.into(pixels[frame], out[frame])
        return torch.from_numpy(out)

    def into(self, frame: Array, target: Array) -> None:
        """Normalise one H,W,C frame into a contiguous C,H,W."""
        for channel, plane in enumerate(cv2.split(frame)):
            at = channel % len(self._scales)
            scale, shift = self._scales[at], self._shifts[at]
            cv2.addWeighted(plane, scale, plane, 0, shift, target[channel], cv2.CV_32F)

    def of_floats(self, pixels: Array) -> torch.Tensor:
        """The same for float32 on a scale of 0 to 1. One grey channel serves for three colours."""
        channels = pixels.shape[-1]
        if len(self._scales) not in (1, channels) and channels != 1:
            raise ConfigError(
                f"The picture has {channels} bands, and `mean` and `std` are for "
                f"{len(self._scales)}. Give one number or {channels}, as in `pixels.mean=0.5 "
                "pixels.std=0.5` with a basic recipe."
            )
        scales, shifts = np.array([self._scales, self._shifts])[..., None, None]
        planes = np.moveaxis(pixels, -1, -3) * (255 * scales).astype(np.float32)
        return torch.from_numpy(np.ascontiguousarray(planes + shifts.astype(np.float32)))


class PrepareImage(Deterministic):
    """Crops, resizes and flips pixels (T,)H,W,C or H,W, then normalises them to float32 (T,)C,H,W.

    It replaces torchvision's `ToTensor`, `Resize`, a clamp, a crop, a flip and
    `Normalize`. It draws the same random numbers, and its pixels are within one grey level.

    Integers of 8 or 16 bits are divided by their type's largest value. Floats are taken as they are
    if the split stores them so. Other pixels need a `max_value`.

    Args:
        size: The short side, or height and width. None keeps the size.
        interpolation: "bilinear" or "bicubic".
        crop: After resizing, a "center" or "random" square of `size`, or None. "random_resized"
            is torchvision's `RandomResizedCrop`.
        flip: Mirror half of the samples.
        mean: Per channel, on a scale of 0 to 1.
        std: Per channel, on the same scale.
        crop_first: A centre crop before resizing: a size, or "square" for the largest square.
        scale: For "random_resized", the range of the area to keep.
        normalize: False gives uint8 (T,)H,W,C, for `NormalizeImage` to finish on the device.
        antialias: Resize as torchvision's `v2` does on uint8 with `antialias=True`. With
            "bilinear" that is within one grey level of Pillow.
        offset: How a centre crop rounds half a pixel: to "even" as torchvision does, or "floor".
        long_side: How the long side is rounded: "floor" as torchvision does, or "round".
        flip_first: Mirror before cropping and resizing, not after. It needs `flip`.
        scale_of: Whether `scale` is a share of the "image", or of its largest "square".
        max_value: The value that becomes 1, such as 4095 for 12 bits that are stored in 16.
    """

    _takes_floats = _grey = _grey_video = False
    checks_floats = False  # Without a `max_value`, refuse floats that are not from 0 to 1.
    _frame_axes = 1  # More in a window with nested offsets.

    def __init__(
        self,
        size: Size | None = None,
        interpolation: str = "bilinear",
        crop: Literal["center", "random", "random_resized"] | None = None,
        flip: bool = False,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        crop_first: Size | Literal["square"] | None = None,
        scale: Sequence[float] = (0.08, 1.0),
        normalize: bool = True,
        antialias: bool = False,
        offset: Offset = "even",
        long_side: LongSide = "floor",
        flip_first: bool = False,
        scale_of: Literal["image", "square"] = "image",
        max_value: float | None = None,
    ) -> None:
        require_positive(max_value=max_value)
        geometry.require_rounding(offset, long_side)
        require_choice("scale_of", scale_of, ("image", "square"))
        if isinstance(crop_first, str):
            require_choice("crop_first", crop_first, ("square",))
        require_choice("crop", crop, (None, "center", "random", "random_resized"))
        if crop and size is None:
            raise ConfigError(f"crop={crop!r} needs a `size`. Give one, or leave out `crop`.")
        self.size, self.interpolation = size, geometry.interpolation_name(interpolation)
        self.crop, self.flip, self.crop_first, self.scale = crop, flip, crop_first, scale
        self.mean, self.std, self.normalize = mean, std, normalize
        self.antialias, self.offset, self.long_side = antialias, offset, long_side
        self.flip_first, self.scale_of, self.max_value = flip_first, scale_of, max_value
        self._normalize = NormalizeImage(mean, std)

    @property
    def keeps_geometry(self) -> bool:
        return self.size is None and self.crop_first is None and not self.flip

    def for_field(self, info: FieldInfo) -> "PrepareImage":
        takes_floats = "float" in (info.stored_dtype or "")
        grey_video = bool(info.per_frame) and info.stored_axes == 2
        grey = info.stored_axes == 2 or info.stored_last_axis == 1
        frame_axes = info.frame_axes or 1
        if not (takes_floats or grey or frame_axes > 1):
            return self
        bound = copy.copy(self)
        bound._takes_floats, bound._grey, bound._grey_video = takes_floats, grey, grey_video
        bound._frame_axes = frame_axes
        return bound

    def effect(self) -> Effect:
        draws = self.flip or self.crop not in (None, "center")
        return replace(super().effect(), draws="torch" if draws else False)

    def halves(self) -> Halves | None:
        """None for pixels that are resized as floats."""
        if self._takes_floats or self.max_value not in (None, 255):
            return None
        if self._grey and self.normalize and not self._normalize.is_quick_for(1):
            return None
        return image_halves(self, self._grey, self._grey_video)

    def _random_box(self, shape: Sequence[int]) -> tuple[slice, slice]:
        share = min(shape) / max(shape) if self.scale_of == "square" else 1
        box = geometry.random_box(shape, [share * end for end in self.scale], (3 / 4, 4 / 3))
        return slice(box[0], box[0] + box[2]), slice(box[1], box[1] + box[3])

    def _kept(self, target: tuple[int, int]) -> tuple[slice, slice] | None:
        """The crop after resizing, if there is one."""
        if self.crop is None or self.size is None:
            return None
        height, width = geometry.pair(self.size)
        if target == (height, width):
            return None
        if self.crop == "center":
            return geometry.centred(target, self.size, self.offset)
        top = int(torch.randint(0, target[0] - height + 1, (1,)))
        left = int(torch.randint(0, target[1] - width + 1, (1,)))
        return slice(top, top + height), slice(left, left + width)

    def _resize(self, frames: Array) -> Array:
        assert self.size is not None
        shape = frames.shape[-3:-1]
        target = geometry.resized(shape, self.size, long_side=self.long_side)
        if self.crop == "random_resized":
            rows, columns = self._random_box(shape)
            frames = frames[..., rows, columns, :]
            target = geometry.pair(self.size)
        resize = geometry.resize_antialiased if self.antialias else geometry.resize_image
        frames = resize(frames, target, self.interpolation)
        kept = self._kept(target)
        return frames if kept is None else frames[..., kept[0], kept[1], :]

    def _flip(self, frames: Array) -> Array:
        if self.flip and torch.rand(1).item() < 0.5:
            if frames.shape[-1] > 4:
                return frames[..., ::-1, :]
            return cv2.flip(frames.reshape(-1, *frames.shape[-2:]), 1).reshape(frames.shape)
        return frames

    def _scaled(self, frames: Array, is_tensor: bool) -> Array:
        """As float32, on which 1 is white."""
        dtype, white = frames.dtype, self.max_value
        if white is None and dtype.kind in "iu" and dtype.itemsize <= 2:
            white = np.iinfo(dtype).max
        elif white is None and (dtype.kind == "b" or (self._takes_floats and not is_tensor)):
            white = 1
            if self.checks_floats and (frames.min() < -0.25 or frames.max() > 1.25):
                raise ConfigError(
                    f"The {dtype} pixels are from {frames.min():g} to {frames.max():g}, and not "
                    "from 0 to 1. Give the value of white as `max_value`, as in "
                    "`pixels.max_value=255` with a basic recipe, or 1 to take them as they are."
                )
        if white is None:
            raise ConfigError(
                f"PrepareImage does not know the range of {dtype} pixels. Put it before any step "
                "that makes floats, or give it the value of white as `max_value`, as in "
                "`pixels.max_value=255` with a basic recipe."
            )
        if not self.normalize:
            raise ConfigError(
                f"Only uint8 pixels can be normalised on the device, and these are {dtype} "
                f"{frames.shape} from 0 to {white}. Let PrepareImage normalise them."
            )
        return frames.astype(np.float32) / np.float32(white)

    def __call__(self, image: Array | torch.Tensor) -> Any:
        frames = np.asarray(image)
        if frames.ndim == 2 or (self._grey_video and frames.ndim == 2 + self._frame_axes):
            frames = frames[..., None]
        if not 3 <= frames.ndim <= 3 + self._frame_axes:
            raise ConfigError(f"PrepareImage takes H,W,C or T,H,W,C, not the shape {frames.shape}.")
        as_bytes = frames.dtype == np.uint8 and self.max_value in (None, 255)
        if as_bytes and (not self.normalize or self._normalize.is_quick_for(frames.shape[-1])):
            frames = self._moved(frames)
            return self._normalize(frames) if self.normalize else np.ascontiguousarray(frames)
        scaled = self._scaled(frames, isinstance(image, torch.Tensor))
        moved = self._moved(scaled)
        if self.interpolation == "bicubic":  # It overshoots at edges.
            moved = moved.clip(min(scaled.min(), 0), max(scaled.max(), 1))
        return self._normalize.of_floats(moved)

    def _moved(self, frames: Array) -> Array:
        if self.flip_first:
            frames = self._flip(frames)
        if self.crop_first is not None:
            rows, columns = geometry.centred(frames.shape[-3:-1], self.crop_first, self.offset)
            frames = frames[..., rows, columns, :]
        if self.size is not None:
            frames = self._resize(frames)
        return frames if self.flip_first else self._flip(frames)


class Denormalize(Deterministic, torch.nn.Module):
    """Multiplies ...,C,H,W by `std` and adds `mean`."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return image * self.std + self.mean


class OrigCenterCrop(Deterministic):
    """The largest centred square of a tensor ...,H,W."""

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        height, width = image.shape[-2:]
        rows, columns = geometry.centred((height, width), min(height, width))
        return image[..., rows, columns]


class AddImageSize(Deterministic):
    """Adds int64 [H, W] of the H,W,C entry `key`."""

    def __init__(self, key: str = "image", target_key: str = "image_size") -> None:
        self.key, self.target_key = key, target_key

    def effect(self) -> Effect:
        return replace(super().effect(), uses=(self.target_key,))

    def __call__(self, sample: Sample) -> Sample:
        return sample | {self.target_key: np.array(sample[self.key].shape[:2], np.int64)}

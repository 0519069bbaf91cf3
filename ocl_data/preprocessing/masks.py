"""Masks: conversions between ids, planes and bits."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ocl_data.errors import ConfigError
from ocl_data.steps.effect import Deterministic, Effect
from ocl_data.steps.halves import Halves, key_of
from ocl_data.types import Array, Sample, names


def without_channel(mask: Array) -> Array:
    if mask.shape[-1] != 1:
        raise ValueError(
            f"Expected a mask with a last axis of size 1, but got {tuple(mask.shape)}."
        )
    return np.asarray(mask)[..., 0]


def as_bytes(ids: Array, copy: bool = True) -> torch.Tensor:
    is_wide = ids.dtype != np.uint8 and ids.dtype.kind in "iu"
    if is_wide and (ids.min(initial=0) < 0 or ids.max(initial=0) > 255):
        raise ConfigError(
            f"The mask holds ids from {ids.min()} to {ids.max()}, which uint8 would change. Use "
            "`PrepareMask` with kind='map'."
        )
    return torch.from_numpy(ids.astype(np.uint8, copy=copy))


def split_dense(dense: Array) -> Array:
    """1,H,W,1 to K,H,W,1: a plane per non-zero value, ascending. All zeros give one plane."""
    pixels = dense.reshape(-1)
    run_ends = np.flatnonzero(pixels[1:] != pixels[:-1])  # Far fewer values to sort.
    values = np.unique(pixels[np.append(run_ends, len(pixels) - 1)])
    values = values[values != 0].reshape(-1, 1, 1, 1)
    if not len(values):
        return np.zeros_like(dense)
    planes: Array = (dense == values).view(np.uint8) * values
    return planes


def dense_categories(sample: Sample, key: str = "instance_category") -> Array:
    """The value with which each object fills its plane, as uint8.

    If ids pass 255 or begin at 0, `convert coco-json` stores those values as `instance_class`.
    """
    if key == "instance_category" and "instance_class" in sample:
        return np.ravel(sample["instance_class"])
    found = np.ravel(sample[key])
    if any(category < 1 or category > 255 for category in found.tolist()):
        raise ValueError(
            f"A dense mask holds categories from 1 to 255, not {found.tolist()}. Convert it "
            "again and add `instance_class` to the step's fields, or renumber them in a step."
        )
    return found.astype(np.uint8)


def one_hot(ids: Array, first: int, last: int, axis: int) -> Array:
    """Boolean planes for the ids from `first` to `last`, on a new axis."""
    if ids.size and (ids.max() > last or ids.min() < 0):
        raise IndexError(
            f"The mask holds ids from {ids.min()} to {ids.max()}, beyond 0 to {last}. Raise "
            "`max_instances`."
        )
    spread = np.expand_dims(ids, axis)
    shape = [1] * spread.ndim
    shape[axis] = -1
    values = np.arange(first, last + 1, dtype=np.min_scalar_type(last)).reshape(shape)
    planes: Array = spread == values
    return planes


def argmax_planes(planes: Array, axis: int) -> Array:
    """Boolean planes of the argmax along `axis`, where ties go to the lowest index."""
    best = planes == planes.max(axis, keepdims=True)
    taken = np.zeros_like(best.take(0, axis))
    for plane in np.moveaxis(best, axis, 0):  # Far faster than argmax across planes.
        plane &= ~taken
        taken |= plane
    return np.asarray(best)


def as_floats(planes: Array) -> torch.Tensor:
    return torch.from_numpy(planes.astype(np.float32))


class MaskToTensor(Deterministic):
    """An array ...,1 to float32 without its last axis: 1 where it is above 0."""

    def __init__(self, singleton_dim_last: bool = True) -> None:
        self.singleton_dim_last = singleton_dim_last

    def __call__(self, mask: Array) -> torch.Tensor:
        return as_floats((without_channel(mask) if self.singleton_dim_last else mask) > 0)


class DenseMaskToTensor(Deterministic):
    """An array ...,1 to uint8 without its last axis. Integers must fit."""

    def __call__(self, mask: Array) -> torch.Tensor:
        return as_bytes(without_channel(mask))


class MultiMaskToTensor(Deterministic):
    """An array ...,K,H,W,1 to the float32 one-hot ...,K,H,W of its argmax along `axis`."""

    def __init__(self, axis: int = -4) -> None:
        self.axis = axis

    def __call__(self, mask: Array) -> torch.Tensor:
        return as_floats(without_channel(argmax_planes(np.asarray(mask), self.axis)))


class IntegerToOneHotMask(Deterministic):
    """Integer ids to uint8 planes on a new axis, up to `max_instances` or the largest id.

    With `ignore_typical_background`, 0 and 255 get no plane. A tensor stays on its device.
    """

    def __init__(
        self,
        ignore_typical_background: bool = True,
        output_axis: int = -4,
        max_instances: int | None = None,
    ) -> None:
        self.ignore_typical_background = ignore_typical_background
        self.output_axis, self.max_instances = output_axis, max_instances

    @property
    def framewise(self) -> bool:
        """Without `max_instances`, a frame's planes depend on the other frames' ids."""
        return bool(self.max_instances) and -4 <= self.output_axis < 0

    def effect(self) -> Effect:
        kind = "planes" if self.ignore_typical_background else "planes:background"
        return replace(super().effect(), kinds=kind)

    def halves(self) -> Halves:
        return Halves(key_of(**vars(self)), self, framewise=self.framewise, saves_work=False)

    def __call__(self, mask: Any) -> Any:
        first = int(self.ignore_typical_background)
        if first:
            mask = mask * (mask != 255)
        last = self.max_instances or int(mask.max())
        if not isinstance(mask, torch.Tensor):
            return one_hot(mask, first, last, self.output_axis).view(np.uint8)
        torch._assert_async(mask.max().long() <= last, "The mask holds an id above max_instances.")
        values = torch.arange(first, last + 1, device=mask.device)
        planes = mask.unsqueeze(-1) == values
        return planes.movedim(-1, self.output_axis).contiguous().view(torch.uint8)


class CompressMask(Deterministic):
    """An array T,K,H,W to T,H,W in which plane j is bit j. Empty trailing planes are cut first."""

    def effect(self) -> Effect:
        return replace(super().effect(), kinds="array")

    def __call__(self, mask: Array) -> Array:
        on = mask != 0
        used = np.flatnonzero(on.any(axis=(0, 2, 3)))
        count = int(used[-1]) + 1 if len(used) else mask.shape[1]
        if count > 64:
            raise RuntimeError(f"Cannot pack {count} planes into 64 bits. Keep the mask as planes.")
        dtype = np.min_scalar_type((1 << count) - 1)
        bits = np.arange(count, dtype=dtype).reshape(-1, 1, 1)
        packed: Array = np.bitwise_or.reduce(on[:, :count].astype(dtype) << bits, axis=1)
        return packed


class CompressedMaskToTensor(Deterministic):
    """`CompressMask`'s (T,)H,W to float32 (T,)K,H,W, with as many planes as the top bit needs."""

    def effect(self) -> Effect:
        return replace(super().effect(), kinds="planes")

    def __call__(self, packed: Array) -> torch.Tensor:
        bits = np.arange(max(int(packed.max()).bit_length(), 1), dtype=packed.dtype)
        return as_floats(np.expand_dims(packed, -3) >> bits.reshape(-1, 1, 1) & 1)


class AddEmptyMasks(Deterministic):
    """Gives each absent key uint8 zeros 1,H,W,1, sized like the H,W,C entry `take_size_from`."""

    def __init__(self, mask_keys: str | Iterable[str], take_size_from: str = "image") -> None:
        self.mask_keys, self.take_size_from = names(mask_keys), take_size_from

    def effect(self) -> Effect:
        return replace(super().effect(), uses=self.mask_keys)

    def halves(self) -> Halves:
        key, shapes = key_of(**vars(self)), (self.take_size_from,)
        return Halves(key, self, saves_work=False, shapes=shapes, makes=self.mask_keys)

    def __call__(self, sample: Sample) -> Sample:
        shape = (1, *sample[self.take_size_from].shape[:2], 1)
        return sample | {k: np.zeros(shape, np.uint8) for k in self.mask_keys if k not in sample}


class InstanceMasksToDenseMasks(Deterministic):
    """Multiplies plane j of the K,H,W,1 mask by category j, as uint8. Skips samples without it."""

    def __init__(
        self, instance_mask_key: str = "instance_mask", category_key: str = "instance_category"
    ) -> None:
        self.instance_mask_key, self.category_key = instance_mask_key, category_key

    def __call__(self, sample: Sample) -> Sample:
        if self.instance_mask_key not in sample:
            return sample
        categories = dense_categories(sample, self.category_key).reshape(-1, 1, 1, 1)
        planes = sample[self.instance_mask_key].astype(np.uint8, copy=False)
        return sample | {self.instance_mask_key: planes * categories}


class AddSegmentationMaskFromInstanceMask(Deterministic):
    """Adds a plane per class of a dense instance mask, where the larger id wins an overlap."""

    def __init__(
        self, instance_mask_key: str = "instance_mask", target_key: str = "segmentation_mask"
    ) -> None:
        self.instance_mask_key, self.target_key = instance_mask_key, target_key

    def effect(self) -> Effect:
        return replace(super().effect(), kinds={self.target_key: "planes"})

    def __call__(self, sample: Sample) -> Sample:
        if self.instance_mask_key not in sample:
            return sample
        dense = sample[self.instance_mask_key].max(axis=0, keepdims=True, initial=0)
        return sample | {self.target_key: split_dense(dense)}

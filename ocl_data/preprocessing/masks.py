"""Masks: conversions between ids, planes and bits, and resizing."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from ocl_data.errors import ConfigError, require_choice
from ocl_data.preprocessing import geometry
from ocl_data.preprocessing.geometry import Size
from ocl_data.steps.effect import Deterministic, Effect
from ocl_data.steps.fields import FieldInfo, Fields
from ocl_data.types import Array, Sample, names

_MOST_PLANE_PIXELS = 1 << 26  # Of one frame's planes, which then take 256 MiB.


def _without_channel(mask: Array) -> Array:
    if mask.shape[-1] != 1:
        raise ValueError(
            f"Expected a mask with a last axis of size 1, but got {tuple(mask.shape)}."
        )
    return np.asarray(mask)[..., 0]


def _as_bytes(ids: Array, copy: bool = True) -> torch.Tensor:
    is_wide = ids.dtype != np.uint8 and ids.dtype.kind in "iu"
    if is_wide and (ids.min(initial=0) < 0 or ids.max(initial=0) > 255):
        raise ConfigError(
            f"The mask holds ids from {ids.min()} to {ids.max()}, which uint8 would change. Use "
            "`PrepareMask` with kind='map'."
        )
    return torch.from_numpy(ids.astype(np.uint8, copy=copy))


def _as_ids(ids: Array, copy: bool) -> torch.Tensor:
    return torch.from_numpy(ids.astype(np.uint8 if ids.dtype == np.uint8 else np.int64, copy=copy))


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


def _argmax_planes(planes: Array, axis: int) -> Array:
    """Boolean planes of the argmax along `axis`, where ties go to the lowest index."""
    best = planes == planes.max(axis, keepdims=True)
    taken = np.zeros_like(best.take(0, axis))
    for plane in np.moveaxis(best, axis, 0):  # Far faster than argmax across planes.
        plane &= ~taken
        taken |= plane
    return np.asarray(best)


def _floats(planes: Array) -> torch.Tensor:
    return torch.from_numpy(planes.astype(np.float32))


class MaskToTensor(Deterministic):
    """An array ...,1 to float32 without its last axis: 1 where it is above 0."""

    def __init__(self, singleton_dim_last: bool = True) -> None:
        self.singleton_dim_last = singleton_dim_last

    def __call__(self, mask: Array) -> torch.Tensor:
        return _floats((_without_channel(mask) if self.singleton_dim_last else mask) > 0)


class DenseMaskToTensor(Deterministic):
    """An array ...,1 to uint8 without its last axis. Integers must fit."""

    def __call__(self, mask: Array) -> torch.Tensor:
        return _as_bytes(_without_channel(mask))


class MultiMaskToTensor(Deterministic):
    """An array ...,K,H,W,1 to the float32 one-hot ...,K,H,W of its argmax along `axis`."""

    def __init__(self, axis: int = -4) -> None:
        self.axis = axis

    def __call__(self, mask: Array) -> torch.Tensor:
        return _floats(_without_channel(_argmax_planes(np.asarray(mask), self.axis)))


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


class ResizeNearestExact(Deterministic):
    """Resizes the last two axes of a tensor as torch's `nearest-exact` does, keeping its dtype."""

    def __init__(self, size: Size, max_size: int | None = None) -> None:
        self.size, self.max_size = size, max_size

    def __call__(self, mask: torch.Tensor) -> torch.Tensor:
        height, width = mask.shape[-2:]
        size = geometry.resized((height, width), self.size, self.max_size)
        if mask.dtype == torch.float64:  # torch then computes the positions in double precision.
            planes = mask.reshape(1, -1, height, width)
            resized = torch.nn.functional.interpolate(planes, size, mode="nearest-exact")
            return resized.reshape(*mask.shape[:-2], *size)
        rows = geometry.nearest_exact(height, size[0])
        columns = geometry.nearest_exact(width, size[1])
        if mask.is_cpu and mask.dtype != torch.bfloat16 and not mask.requires_grad:
            return torch.from_numpy(geometry.pick(mask.numpy(), rows, columns))
        return mask[..., torch.from_numpy(rows), :][..., torch.from_numpy(columns)]


class PrepareMask(Deterministic):
    """Crops and resizes an array ...,H,W,1 or H,W by `nearest-exact`, then converts it by `kind`.

    The result has no last axis. It equals that of converting first, bit for bit, which is slower.
    A declared field may lack that axis also with frames or planes.

    Args:
        size: The short side, or height and width. None keeps the size.
        kind: "dense" for `DenseMaskToTensor`, "binary" for `MaskToTensor`, "multi" for
            `MultiMaskToTensor`, "map" for the ids as they are, as uint8 or else int64, or "ids"
            for float32 planes of the ids 0 to `max_instances`. Void pixels are in none of those
            planes. They are those of the field's declared void value or, without a kind, 255.
        crop: "center" for a square of `size` after resizing.
        crop_first: A centre crop before resizing: a size, or "square" for the largest square.
        max_instances: For "ids". By default, the mask's largest id.
    """

    _void: int | None = 255
    _needs_channel = True

    def __init__(
        self,
        size: Size | None = None,
        kind: Literal["dense", "binary", "multi", "ids", "map"] = "dense",
        crop: Literal["center"] | None = None,
        crop_first: Size | Literal["square"] | None = None,
        max_instances: int | None = None,
    ) -> None:
        require_choice("kind", kind, ("dense", "binary", "multi", "ids", "map"))
        require_choice("crop", crop, (None, "center"))
        self.size, self.kind, self.crop = size, kind, crop
        self.crop_first, self.max_instances = crop_first, max_instances

    def for_field(self, info: FieldInfo) -> "PrepareMask":
        if self.kind in ("ids", "map") and info.holds("planes") and not info.assumed:
            raise ConfigError(
                f"The mask holds {info.kind}, not ids. Use kind='multi' or 'binary', as the "
                "recipes `basic` and `basic_coco` do."
            )
        void = info.kind.void if info.kind and info.holds("ids") else 255
        needs_channel = info.stored_axes != (3 if info.holds("planes") else 2)
        if (void, needs_channel) == (self._void, self._needs_channel):
            return self
        bound = copy.copy(self)
        bound._void, bound._needs_channel = void, needs_channel
        return bound

    def effect(self) -> Effect:
        return replace(super().effect(), kinds="planes:background" if self.kind == "ids" else {})

    def _planes_of(self, ids: Array, whole: Array) -> torch.Tensor:
        known = np.True_ if self._void is None else ids != self._void
        last = self.max_instances
        if not last:
            counted = np.True_ if self._void is None else whole != self._void
            last = int(whole.max(where=counted, initial=0))
            if last > 255 and last * ids.shape[-2] * ids.shape[-1] > _MOST_PLANE_PIXELS:
                raise ConfigError(
                    f"The mask holds the id {last}, too large for a plane per id. Keep the ids as "
                    "they are with kind='map', as recipe=basic_id_map does."
                )
        planes = one_hot(ids * known, 0, last, -3)
        return _floats(planes if self._void is None else planes & np.expand_dims(known, -3))

    def __call__(self, mask: Array) -> torch.Tensor:
        is_plain = mask.ndim == 2 or not (self._needs_channel or mask.shape[-1] == 1)
        whole = planes = np.asarray(mask) if is_plain else _without_channel(mask)
        if self.kind == "multi" and planes.ndim < 3:
            raise ConfigError(
                f"The mask has the shape {mask.shape}, so it holds ids and not K,H,W,1 planes. Use "
                "kind='ids' or 'dense', as the recipe `basic_ids` does."
            )
        if self.crop_first is not None:
            kept = geometry.centred(planes.shape[-2:], self.crop_first)
            planes = planes[..., kept[0], kept[1]]
        if self.size is not None:
            height, width = planes.shape[-2:]
            size = geometry.resized((height, width), self.size)
            kept = geometry.centred(size, self.size) if self.crop else (slice(None), slice(None))
            rows = geometry.nearest_exact(height, size[0])
            columns = geometry.nearest_exact(width, size[1])
            planes = geometry.pick(planes, rows[kept[0]], columns[kept[1]])
        if self.kind == "dense":
            return _as_bytes(planes, copy=np.may_share_memory(planes, whole))
        if self.kind in ("ids", "map") and planes.dtype.kind == "f" and (planes % 1).any():
            raise ConfigError("The mask holds fractions, which are no ids. Round or threshold it.")
        if self.kind == "map":
            return _as_ids(planes, copy=np.may_share_memory(planes, whole))
        if self.kind == "ids":
            return self._planes_of(planes, whole)
        return _floats(planes > 0 if self.kind == "binary" else _argmax_planes(planes, -3))


class PrepareClipMasks(Deterministic):
    """Resizes and crops a clip's masks of ids as `PrepareImage` will its frames. Run it first.

    Arrays T,H,W or T,H,W,1 become tensors T,H,W, by `nearest-exact`. They may be stored larger or
    smaller than the video. Ids stay as they are, the void id 255 too: uint8 stays uint8, and other
    integers become int64.

    Args:
        size: The short side, or height and width. None for the size of the video.
        crop: "center" for a square of `size` after resizing.
        keys: The masks. Those that a sample lacks are skipped.
        video_key: The clip, still as T,H,W,C.
    """

    def __init__(
        self,
        size: Size | None = None,
        crop: Literal["center"] | None = None,
        keys: str | Iterable[str] = "segmentations",
        video_key: str = "video",
    ) -> None:
        require_choice("crop", crop, (None, "center"))
        if crop and size is None:
            raise ConfigError(f"crop={crop!r} needs a `size`. Give one, or leave out `crop`.")
        self.size, self.crop, self.keys, self.video_key = size, crop, names(keys), video_key

    def for_fields(self, fields: Fields) -> "PrepareClipMasks":
        for key in self.keys:
            if (
                (info := fields.get(key))
                and info.read
                and info.holds("planes")
                and not info.assumed
            ):
                raise ConfigError(
                    f"{key!r} holds {info.kind}, not ids. Use `PrepareMask` on it, as "
                    "recipe=basic_video_planes does."
                )
        return self

    def __call__(self, sample: Sample) -> Sample:
        keys = (key for key in self.keys if key in sample)
        return sample | {k: self._prepare(k, sample[k], sample[self.video_key].shape) for k in keys}

    def _prepare(self, key: str, mask: Array, video: tuple[int, ...]) -> torch.Tensor:
        ids = np.asarray(mask)
        ids = ids[..., 0] if ids.shape[3:] == (1,) else ids
        fits = ids.ndim == 3 and len(video) in (3, 4) and len(ids) == video[0]
        if not (fits and ids.dtype.kind in "biu" and geometry.is_scaled(ids.shape[1:], video[1:3])):
            raise ConfigError(
                f"{key!r} is {ids.dtype} {tuple(mask.shape)}, and must be integer ids T,H,W with "
                f"the frames and proportions of {self.video_key!r}, T,H,W,C {tuple(video)}. "
                "Cut both into clips, and prepare the masks before the video."
            )
        size = video[1:3] if self.size is None else geometry.resized(video[1:3], self.size)
        kept = geometry.centred(size, self.size if self.crop and self.size else size)
        rows = geometry.nearest_exact(ids.shape[1], size[0])[kept[0]]
        columns = geometry.nearest_exact(ids.shape[2], size[1])[kept[1]]
        picked = geometry.pick(ids, rows, columns)
        return _as_ids(picked, copy=picked is ids)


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
        return _floats(np.expand_dims(packed, -3) >> bits.reshape(-1, 1, 1) & 1)


class AddEmptyMasks(Deterministic):
    """Gives each absent key uint8 zeros 1,H,W,1, sized like the H,W,C entry `take_size_from`."""

    def __init__(self, mask_keys: str | Iterable[str], take_size_from: str = "image") -> None:
        self.mask_keys, self.take_size_from = names(mask_keys), take_size_from

    def effect(self) -> Effect:
        return replace(super().effect(), uses=self.mask_keys)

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

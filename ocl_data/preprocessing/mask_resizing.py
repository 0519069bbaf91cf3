"""Resizes and crops masks by picking pixels, so that no id is blended."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from ocl_data.errors import ConfigError, require_choice
from ocl_data.preprocessing import geometry
from ocl_data.preprocessing.geometry import Size
from ocl_data.preprocessing.halves import AsArray, mask_halves
from ocl_data.preprocessing.masks import (
    argmax_planes,
    as_bytes,
    as_floats,
    one_hot,
    without_channel,
)
from ocl_data.steps.effect import Deterministic, Effect
from ocl_data.steps.fields import FieldInfo, Fields
from ocl_data.steps.halves import Halves, key_of
from ocl_data.types import Array, Sample, names

_MOST_PLANE_PIXELS = 1 << 26  # Of one frame's planes, which then take 256 MiB.


def _as_ids(ids: Array, copy: bool) -> torch.Tensor:
    return torch.from_numpy(ids.astype(np.uint8 if ids.dtype == np.uint8 else np.int64, copy=copy))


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

    def halves(self) -> Halves:
        settings = (
            "size",
            "kind",
            "crop",
            "crop_first",
            "max_instances",
            "_void",
            "_needs_channel",
        )
        key = key_of(**{name.lstrip("_"): getattr(self, name) for name in settings})
        rest = torch.from_numpy if self.kind in ("dense", "map") else as_floats
        framewise = self.kind != "ids" or bool(self.max_instances)
        return Halves(key, AsArray(self), rest, framewise=framewise, compress=True)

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
        return as_floats(planes if self._void is None else planes & np.expand_dims(known, -3))

    def __call__(self, mask: Array) -> torch.Tensor:
        is_plain = mask.ndim == 2 or not (self._needs_channel or mask.shape[-1] == 1)
        whole = planes = np.asarray(mask) if is_plain else without_channel(mask)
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
            return as_bytes(planes, copy=np.may_share_memory(planes, whole))
        if self.kind in ("ids", "map") and planes.dtype.kind == "f" and (planes % 1).any():
            raise ConfigError("The mask holds fractions, which are no ids. Round or threshold it.")
        if self.kind == "map":
            return _as_ids(planes, copy=np.may_share_memory(planes, whole))
        if self.kind == "ids":
            return self._planes_of(planes, whole)
        return as_floats(planes > 0 if self.kind == "binary" else argmax_planes(planes, -3))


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

    def halves(self) -> Halves:
        key = key_of(size=self.size, crop=self.crop, video_key=self.video_key)
        return mask_halves(self, key, self.keys, shapes=(self.video_key,), framewise=True)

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

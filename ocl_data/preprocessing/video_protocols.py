"""Frames and true masks as VideoSAUR and SlotContrast prepare them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import cv2
import numpy as np
import torch

from ocl_data.errors import ConfigError, DataError, require_choice, require_count, require_positive
from ocl_data.preprocessing import geometry
from ocl_data.preprocessing.halves import AsTensors
from ocl_data.steps.effect import Deterministic, Effect
from ocl_data.steps.halves import Halves, key_of
from ocl_data.types import Array, Sample


def _resized(shape: Sequence[int], short_side: int | None) -> tuple[int, int]:
    """The papers divide first, so some long sides are a pixel shorter than torchvision's."""
    height, width = shape
    if short_side is None:
        return height, width
    long_side = math.floor(max(shape) / min(shape) * short_side)
    return (long_side, short_side) if width < height else (short_side, long_side)


@functools.lru_cache(maxsize=16)
def _sources(shape: tuple[int, int], size: tuple[int, int]) -> Array:
    """For `cv2.remap`: the x and y of the pixel that each pixel of the result copies."""
    rows, columns = map(geometry.nearest_exact, shape, size)
    return np.stack(np.meshgrid(columns, rows), axis=-1).astype(np.int16)


class ResizeFramesNearest(Deterministic):
    """Resizes an array T,H,W,3 to a short side by `nearest-exact`, as VideoSAUR stores its videos.

    Args:
        short_side: None keeps the size.
    """

    framewise = True

    def __init__(self, short_side: int | None) -> None:
        require_count(short_side=short_side)
        require_positive(short_side=short_side)
        self.short_side = short_side

    def halves(self) -> Halves:
        return Halves(key_of(short_side=self.short_side), self, framewise=True)

    def __call__(self, video: Array) -> Array:
        frames = np.asarray(video)
        if frames.ndim != 4 or frames.shape[-1] != 3:
            raise ConfigError(f"Expected frames T,H,W,3, but got the shape {frames.shape}.")
        shape = frames.shape[1:3]
        if (size := _resized(shape, self.short_side)) == shape:
            return frames
        made = np.empty((len(frames), *size, 3), frames.dtype)
        for frame, target in zip(frames, made, strict=True):
            cv2.remap(frame, _sources(shape, size), np.empty(0), cv2.INTER_NEAREST, target)
        return made


class PrepareVideoTruth(Deterministic):
    """Turns a clip's `segmentations` into the ids T,S,S that `ObjectDiscovery` scores.

    Masks are cut to their central square and resized by `nearest-exact`. 0 is the background. It
    adds `labelled`, bool T and all true, so that the frames which autopadding adds are false.

    Args:
        size: The side S.
        kind: "ids" takes T,H,W,1, as in MOVi, and keeps its ids. "tracks" takes T,K,H,W,1 and
            `instance_iscrowd`, as in YouTube-VIS: crowds become background, and the other tracks
            are numbered from 1. It is an error if two of those share a pixel of the result.
        short_side: First resize the masks as `ResizeFramesNearest` does the frames.
        planes: Also give `segmentation_planes`, bool T,planes,S,S. Plane 0 is the background for
            "ids", and the first track for "tracks".
    """

    def __init__(
        self,
        size: int,
        kind: Literal["ids", "tracks"],
        short_side: int | None = None,
        planes: int | None = None,
    ) -> None:
        require_choice("kind", kind, ("ids", "tracks"))
        require_count(size=size, short_side=short_side, planes=planes)
        require_positive(size=size, short_side=short_side, planes=planes)
        if size is None or isinstance(planes, bool):
            raise ConfigError(f"`size` and `planes` are numbers, not {size!r} and {planes!r}.")
        self.size, self.kind, self.short_side, self.planes = size, kind, short_side, planes

    def effect(self) -> Effect:
        kinds = {"segmentations": "ids", "labelled": "array"}
        if self.planes is not None:
            kinds["segmentation_planes"] = "planes:background" if self.kind == "ids" else "planes"
        return replace(super().effect(), kinds=kinds, per_frame=dict.fromkeys(kinds, True))

    def halves(self) -> Halves:
        masks = (
            ("segmentations",) if self.planes is None else ("segmentations", "segmentation_planes")
        )
        drops = ("instance_iscrowd",) if self.kind == "tracks" else ()
        key, makes = key_of(**vars(self)), (*masks, "labelled")
        rest = AsTensors(masks)
        return Halves(key, self, rest, framewise=True, compress=True, makes=makes, drops=drops)

    def _picked(self, masks: Array) -> Array:
        """T,H,W to T,S,S. Both resizes and the crop only choose pixels, so they are one look-up."""
        between = _resized(masks.shape[1:], self.short_side)
        square = geometry.centred(between, min(between))
        last = geometry.nearest_exact(min(between), self.size)
        rows, columns = (
            geometry.nearest_exact(stored, resized)[kept][last]
            for stored, resized, kept in zip(masks.shape[1:], between, square, strict=True)
        )
        return geometry.pick(masks, rows, columns)

    def _numbered(self, masks: Array, tracks: Array, sample: Sample) -> Array:
        dtype = np.uint8 if len(tracks) < 256 else np.int64
        ids: Array = np.zeros((len(masks), self.size, self.size), dtype)
        for number, track in enumerate(tracks.tolist(), 1):
            covered = self._picked(masks[:, track]) != 0
            if ids[covered].any():
                frame, row, column = np.argwhere(covered & (ids != 0))[0]
                other = tracks[ids[frame, row, column] - 1]
                frame = sample.get("frame_index", range(len(masks)))[frame]
                raise DataError(
                    f"The tracks {other} and {track} of {sample.get('__key__')!r} overlap in frame "
                    f"{frame}, and the protocol gives a pixel one object. Correct the masks, or "
                    "leave such clips out with `dataset.on_error=skip`."
                )
            ids[covered] = number
        return ids

    def __call__(self, sample: Sample) -> Sample:
        made, masks = dict(sample), np.asarray(sample["segmentations"])
        axes = "T,H,W,1" if self.kind == "ids" else "T,K,H,W,1"
        if masks.ndim != len(axes.split(",")) or masks.shape[-1] != 1:
            raise ConfigError(f"'segmentations' is {masks.shape}, and must be {axes}.")
        if self.kind == "ids":
            ids = self._picked(masks[..., 0]).astype(np.uint8 if masks.dtype == np.uint8 else int)
            first, needed = 0, int(masks.max()) + 1 if self.planes else 0
        else:
            tracks = np.flatnonzero(np.logical_not(made.pop("instance_iscrowd")))
            ids, first, needed = self._numbered(masks[..., 0], tracks, sample), 1, len(tracks)
        if self.planes is not None:
            if needed > self.planes:
                raise ConfigError(
                    f"{sample.get('__key__')!r} needs {needed} planes, and `planes` is "
                    f"{self.planes}. Raise it, as in `evaluation.planes={needed}`."
                )
            numbers = np.arange(first, first + self.planes)[:, None, None]
            made["segmentation_planes"] = torch.from_numpy(ids[:, None] == numbers)
        return made | {"segmentations": torch.from_numpy(ids), "labelled": np.ones(len(ids), bool)}

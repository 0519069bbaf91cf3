"""Bounding boxes."""

from collections.abc import Iterable

import numpy as np
import torch

from ocl_data.errors import require_choice
from ocl_data.steps.effect import Deterministic
from ocl_data.types import Array, Sample, names


class AddEmptyBboxes(Deterministic):
    """Gives each absent key one float32 box of `empty_value`."""

    def __init__(
        self, keys: str | Iterable[str] = "instance_bbox", empty_value: float = -1.0
    ) -> None:
        self.keys, self.empty_value = names(keys), empty_value

    def __call__(self, sample: Sample) -> Sample:
        absent = (key for key in self.keys if key not in sample)
        return sample | {key: np.full((1, 4), self.empty_value, np.float32) for key in absent}


class CanonicalizeBboxes(Deterministic):
    """Turns K,4 boxes in "xywh" or "yxyx" into x1, y1, x2, y2. Skips samples without them."""

    def __init__(self, key: str = "instance_bbox", format: str = "xywh") -> None:
        require_choice("format", format, ("xywh", "yxyx"))
        self.key, self.format = key, format

    def __call__(self, sample: Sample) -> Sample:
        if self.key not in sample:
            return sample
        boxes = sample[self.key]
        if self.format == "yxyx":
            return sample | {self.key: boxes[..., [1, 0, 3, 2]]}
        corners = np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)
        return sample | {self.key: corners}


class RescaleBboxes(Deterministic):
    """Multiplies relative x1, y1, x2, y2 by the size of the H,W,C entry `take_size_from`."""

    def __init__(self, key: str = "instance_bbox", take_size_from: str = "image") -> None:
        self.key, self.take_size_from = key, take_size_from

    def __call__(self, sample: Sample) -> Sample:
        if self.key not in sample:
            return sample
        height, width = sample[self.take_size_from].shape[:2]
        return sample | {self.key: sample[self.key] * np.array([width, height] * 2, np.float32)}


def _extent(occupied: Array) -> tuple[torch.Tensor, torch.Tensor]:
    """The relative centre and length between the first and last set entry of the last axis."""
    size = occupied.shape[-1]
    low = torch.from_numpy(occupied.argmax(-1)).float()
    high = torch.from_numpy(size - 1 - occupied[..., ::-1].argmax(-1)).float()
    return (low + high) / 2 / size, (high - low) / size


class AddBBoxFromInstanceMasks(Deterministic):
    """Adds relative centre-x, centre-y, width, height for planes 1 and up of a T,K,H,W,1 mask.

    It also adds a class, 0, and an id, the plane minus 1. An empty plane gets -1s and a zero box.
    """

    def __init__(
        self,
        instance_mask_key: str = "mask",
        video_id_key: str = "__key__",
        target_box_key: str = "instance_bbox",
        target_cls_key: str = "instance_cls",
        target_id_key: str = "instance_id",
    ) -> None:
        self.instance_mask_key, self.video_id_key = instance_mask_key, video_id_key
        self.target_box_key, self.target_cls_key = target_box_key, target_cls_key
        self.target_id_key = target_id_key

    def __call__(self, sample: Sample) -> Sample:
        if self.instance_mask_key not in sample:
            return sample
        on = sample[self.instance_mask_key][:, 1:, :, :, 0] > 0
        (x, width), (y, height) = _extent(on.any(axis=2)), _extent(on.any(axis=3))
        present = torch.from_numpy(on.any(axis=(2, 3)))
        boxes = torch.stack([x, y, width, height], dim=-1)
        return sample | {
            self.target_box_key: torch.where(present[..., None], boxes, 0),
            self.target_cls_key: torch.where(present, 0, -1),
            self.target_id_key: torch.where(present, torch.arange(on.shape[1]), -1),
        }

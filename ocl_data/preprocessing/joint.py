"""Random crops that move an image together with its masks, boxes and flow."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torchvision.transforms import InterpolationMode, RandomResizedCrop, functional

from ocl_data.errors import ConfigError, require_choice
from ocl_data.preprocessing import geometry
from ocl_data.preprocessing.geometry import Size
from ocl_data.preprocessing.masks import DenseMaskToTensor, ResizeNearestExact
from ocl_data.steps.effect import Effect
from ocl_data.types import Array, Sample, names


class JointAugment:
    """One random crop, resize and flip for all of a sample's fields, in their stored layouts.

    A sample must have the first of `images`. Other fields that it lacks are skipped. All frames
    of a clip get the same crop and flip.

    Args:
        size: Height and width of the result, or one number for both.
        images: Arrays (T,)H,W,C.
        masks: Arrays ...,H,W,1 or ...,H,W, resized with `nearest-exact`.
        boxes: Arrays ...,4 in pixels, clipped to the crop. One that lies outside gets no area,
            so that boxes still line up with masks. Padding of -1 stays.
        flows: Float arrays (T,)H,W,2 in pixels. Their vectors are scaled and mirrored too.
        scale: The range of the area to keep.
        ratio: The range of the crop's width over its height.
        flip: The chance of mirroring.
        interpolation: For images: "bilinear" or "bicubic".
        box_format: "xywh", as COCO's are stored, or "xyxy".
        flow_order: "yx" for (row, column), as MOVi's is stored, or "xy".
    """

    def __init__(
        self,
        size: Size,
        images: Iterable[str] = ("image",),
        masks: Iterable[str] = (),
        boxes: Iterable[str] = (),
        flows: Iterable[str] = (),
        scale: Sequence[float] = (0.5, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        flip: float = 0.5,
        interpolation: str = "bilinear",
        box_format: Literal["xywh", "xyxy"] = "xywh",
        flow_order: Literal["yx", "xy"] = "yx",
    ) -> None:
        require_choice("box_format", box_format, ("xywh", "xyxy"))
        require_choice("flow_order", flow_order, ("yx", "xy"))
        self.size, self.scale, self.ratio, self.flip = geometry.pair(size), scale, ratio, flip
        self.images, self.masks = names(images), names(masks)
        self.boxes, self.flows = names(boxes), names(flows)
        self.interpolation = geometry.interpolation_name(interpolation)
        self.box_format, self.flow_order = box_format, flow_order

    def __call__(self, sample: Sample) -> Sample:
        extent = tuple(sample[self.images[0]].shape[-3:-1])
        top, left, height, width = geometry.random_box(extent, self.scale, self.ratio)
        step = -1 if torch.rand(1).item() < self.flip else 1
        zoom = np.array([self.size[1] / width, self.size[0] / height], np.float32)  # x, y
        made = dict(sample)
        for name in (n for n in (*self.images, *self.masks, *self.flows) if n in sample):
            value = np.asarray(sample[name])
            is_plain = name in self.masks and geometry.lacks_channels(value.shape, extent)
            value = value[..., None] if is_plain else value
            if value.shape[-3:-1] != extent:
                raise ConfigError(
                    f"{name!r} has the shape {value.shape}, and must be ...,H,W,C with the size "
                    f"{extent} of {self.images[0]!r}. Augment before resizing or making tensors."
                )
            value = value[..., top : top + height, left : left + width, :]
            if name in self.masks:
                rows = geometry.nearest_exact(height, self.size[0])
                value = value.take(rows, -3).take(geometry.nearest_exact(width, self.size[1]), -2)
            elif name in self.flows:
                value = self._flow(name, value, zoom * np.array([step, 1], np.float32))
            else:
                value = geometry.resize_image(value, self.size, self.interpolation)
            made[name] = np.ascontiguousarray(value[..., ::step, 0 if is_plain else slice(None)])
        for name in (name for name in self.boxes if name in sample):
            made[name] = self._boxes(np.asarray(sample[name]), (left, top), zoom, step < 0)
        return made

    def effect(self) -> Effect:
        return Effect(keeps_results=False)

    def _flow(self, name: str, flow: Array, factors: Array) -> Array:
        if flow.dtype.kind != "f":
            raise ConfigError(
                f"{name!r} is {flow.dtype}, not pixels. Run `Dequantize` on it first."
            )
        ordered = factors[::-1] if self.flow_order == "yx" else factors
        resized = geometry.resize_image(flow.astype(np.float32), self.size, "bilinear")
        return np.asarray(resized * ordered)

    def _boxes(self, boxes: Array, origin: tuple[int, int], zoom: Array, flipped: bool) -> Array:
        corners = boxes.astype(np.float32).reshape(*boxes.shape[:-1], 2, 2)
        if self.box_format == "xywh":
            corners[..., 1, :] += corners[..., 0, :]
        corners = np.clip((corners - origin) * zoom, 0, self.size[::-1]).astype(np.float32)
        if flipped:
            corners[..., 0] = self.size[1] - corners[..., ::-1, 0]
        if self.box_format == "xywh":
            corners[..., 1, :] -= corners[..., 0, :]
        padding = (boxes == -1).all(axis=-1, keepdims=True)
        return np.where(padding, np.float32(-1), corners.reshape(boxes.shape))


class JointRandomResizedCropwithParameters(RandomResizedCrop):  # type: ignore[misc]
    """Crops an image tensor and a dict of masks by one random box, without antialiasing.

    Returns the image, the masks, and the box as top, left, height and width.
    """

    def __init__(
        self,
        size: int,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: InterpolationMode = InterpolationMode.BILINEAR,
    ) -> None:
        super().__init__(size, scale, ratio, interpolation, antialias=False)

    def forward(
        self, img: torch.Tensor, masks: Mapping[str, Any] | None = None
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor], tuple[int, int, int, int]]:
        box = self.get_params(img, self.scale, self.ratio)
        image = functional.resized_crop(img, *box, self.size, self.interpolation, antialias=False)
        resize, cropped = ResizeNearestExact(self.size), {}
        for name, mask in (masks or {}).items():
            tensor = mask if isinstance(mask, torch.Tensor) else DenseMaskToTensor()(mask)
            cropped[name] = resize(functional.crop(tensor, *box))
        return image, cropped, box


class MultiCrop:
    """Adds a teacher view of an image and its masks, and a student view cropped from that one.

    `params` is the student's box within the teacher view.
    """

    def __init__(
        self,
        size: int = 224,
        input_key: str = "image",
        teacher_key: str = "teacher",
        student_key: str = "student",
        global_scale: Sequence[float] = (0.8, 1.0),
        local_scale: Sequence[float] = (0.7, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        mask_keys: Iterable[str] | None = None,
    ) -> None:
        self.input_key, self.mask_keys = input_key, names(mask_keys or ())
        self.size, self.teacher_key, self.student_key = size, teacher_key, student_key
        self.global_scale, self.local_scale, self.ratio = global_scale, local_scale, ratio
        self._views = [
            (teacher_key, JointRandomResizedCropwithParameters(size, global_scale, ratio)),
            (student_key, JointRandomResizedCropwithParameters(size, local_scale, ratio)),
        ]

    def __call__(self, sample: Sample) -> Sample:
        if self.input_key not in sample:
            raise ConfigError(f"MultiCrop needs the field {self.input_key!r}. Add it to `fields`.")
        made, image = dict(sample), functional.to_tensor(sample[self.input_key])
        masks = {name: sample[name] for name in self.mask_keys}
        for view, crop in self._views:
            image, masks, box = crop(image, masks)
            made |= {view: image} | {f"{view}_{name}": mask for name, mask in masks.items()}
        return made | {"params": torch.tensor(box, dtype=torch.float32)}

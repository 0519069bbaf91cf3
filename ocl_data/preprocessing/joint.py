"""Random crops that move an image together with its masks, boxes and flow."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torchvision.transforms import InterpolationMode, RandomResizedCrop, functional

from ocl_data.errors import ConfigError, require_choice
from ocl_data.preprocessing import geometry
from ocl_data.preprocessing.geometry import Size
from ocl_data.preprocessing.mask_resizing import ResizeNearestExact
from ocl_data.preprocessing.masks import DenseMaskToTensor
from ocl_data.steps.effect import Effect
from ocl_data.steps.fields import Fields
from ocl_data.types import Array, Sample, names


def _of_kind(fields: Fields, kinds: Sequence[str], pictures: Sequence[str]) -> tuple[str, ...]:
    """Those that are read, but for a step's copies and for what belongs to another picture."""
    return tuple(
        name
        for name, info in fields.items()
        if info.kind and info.holds(*kinds) and info.kind.of in (None, *pictures)
        if info.read and not info.copied
    )


class JointAugment:
    """One random crop, resize and flip for all of a sample's fields, in their stored layouts.

    Each of the four lists defaults to the fields of its kinds that are read, and `images` to
    `image` if there are none. A sample must have the first of `images`. Other fields that it lacks
    are skipped. All frames of a clip get the same crop and flip.

    Args:
        size: Height and width of the result, or one number for both.
        images: Arrays (T,)H,W,C or H,W.
        masks: Ids, planes or depth ...,H,W,1 or ...,H,W, resized with `nearest-exact`.
        boxes: Arrays ...,4 in pixels, clipped to the crop. One that lies outside gets no area,
            so that boxes still line up with masks. Padding of -1 stays.
        flows: Float arrays (T,)H,W,2 in pixels. Their vectors are scaled and mirrored too.
        scale: The range of the area to keep.
        ratio: The range of the crop's width over its height.
        flip: The chance of mirroring.
        interpolation: For images: "bilinear" or "bicubic".
        box_format: "xywh", as COCO's are stored, or "xyxy". A kind does not say which, so
            boxes that are found by their kind need it. For listed ones it defaults to "xywh".
        flow_order: "yx" for (row, column), as MOVi's is stored, or "xy". Likewise, "yx".
    """

    def __init__(
        self,
        size: Size,
        images: Iterable[str] | None = None,
        masks: Iterable[str] | None = None,
        boxes: Iterable[str] | None = None,
        flows: Iterable[str] | None = None,
        scale: Sequence[float] = (0.5, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        flip: float = 0.5,
        interpolation: str = "bilinear",
        box_format: Literal["xywh", "xyxy"] | None = None,
        flow_order: Literal["yx", "xy"] | None = None,
    ) -> None:
        require_choice("box_format", box_format, ("xywh", "xyxy", None))
        require_choice("flow_order", flow_order, ("yx", "xy", None))
        self.size, self.scale, self.ratio, self.flip = geometry.pair(size), scale, ratio, flip
        self.images, self.masks = names(images or "image"), names(masks or ())
        self.boxes, self.flows = names(boxes or ()), names(flows or ())
        lists = {"images": images, "masks": masks, "boxes": boxes, "flows": flows}
        self._by_kind = {name for name, listed in lists.items() if listed is None}
        self._moved: tuple[str, ...] = ()  # Those of the four that the loader reads.
        self._grey_videos: dict[str, int] = {}  # With their axes.
        self.interpolation = geometry.interpolation_name(interpolation)
        self.box_format, self.flow_order = box_format, flow_order

    def for_fields(self, fields: Fields) -> "JointAugment":
        bound = copy.copy(self)
        listed = {*self.masks, *self.boxes, *self.flows}
        if "images" in self._by_kind:
            found = [name for name in _of_kind(fields, ["image"], ()) if name not in listed]
            if not found or "image" in found or ("image" in fields and fields["image"].read):
                found.insert(0, "image")
            bound.images = tuple(dict.fromkeys(found))
        listed.update(bound.images)
        by_kind = {"masks": ["ids", "planes", "depth"], "boxes": ["boxes"], "flows": ["flow"]}
        for name, kinds in by_kind.items():
            if name in self._by_kind:
                found = [f for f in _of_kind(fields, kinds, bound.images) if f not in listed]
                setattr(bound, name, tuple(found))
        for name, setting in (("boxes", "box_format"), ("flows", "flow_order")):
            if name in self._by_kind and getattr(bound, name) and not getattr(self, setting):
                raise ConfigError(
                    f"{list(getattr(bound, name))} must move with the picture, in pixels. Give "
                    f"JointAugment their `{setting}`, or {name}=[] to leave them as they are."
                )
        chosen = (*bound.images, *bound.masks, *bound.boxes, *bound.flows)
        read = {name: fields[name] for name in chosen if name in fields and fields[name].read}
        bound._moved = tuple(read)
        grey = {name: i for name, i in read.items() if i.per_frame and i.stored_axes == 2}
        bound._grey_videos = {name: 2 + (info.frame_axes or 1) for name, info in grey.items()}
        return bound

    def _is_grey(self, name: str, image: Any) -> bool:
        """Whether a picture or a video lacks the axis of channels."""
        return image.ndim in (2, self._grey_videos.get(name))

    def __call__(self, sample: Sample) -> Sample:
        first = sample[self.images[0]]
        extent = tuple(
            first.shape[-2:] if self._is_grey(self.images[0], first) else first.shape[-3:-1]
        )
        top, left, height, width = geometry.random_box(extent, self.scale, self.ratio)
        step = -1 if torch.rand(1).item() < self.flip else 1
        zoom = np.array([self.size[1] / width, self.size[0] / height], np.float32)  # x, y
        made = dict(sample)
        for name in (n for n in (*self.images, *self.masks, *self.flows) if n in sample):
            value = np.asarray(sample[name])
            if name in self.masks:
                is_plain = geometry.lacks_channels(value.shape, extent)
            else:
                is_plain = self._is_grey(name, value)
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
        return Effect(self._moved, keeps_results=False, moves_pixels="together", kinds={})

    def _flow(self, name: str, flow: Array, factors: Array) -> Array:
        if flow.dtype.kind != "f":
            raise ConfigError(
                f"{name!r} is {flow.dtype}, not pixels. Run `Dequantize` on it first."
            )
        ordered = factors if self.flow_order == "xy" else factors[::-1]
        resized = geometry.resize_image(flow.astype(np.float32), self.size, "bilinear")
        return np.asarray(resized * ordered)

    def _boxes(self, boxes: Array, origin: tuple[int, int], zoom: Array, flipped: bool) -> Array:
        corners = boxes.astype(np.float32).reshape(*boxes.shape[:-1], 2, 2)
        if self.box_format != "xyxy":
            corners[..., 1, :] += corners[..., 0, :]
        corners = np.clip((corners - origin) * zoom, 0, self.size[::-1]).astype(np.float32)
        if flipped:
            corners[..., 0] = self.size[1] - corners[..., ::-1, 0]
        if self.box_format != "xyxy":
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

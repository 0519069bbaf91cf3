"""Steps that know the label conventions of COCO and Pascal VOC."""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from ocl_data.preprocessing.geometry import Size
from ocl_data.preprocessing.halves import mask_halves
from ocl_data.preprocessing.mask_resizing import PrepareMask
from ocl_data.preprocessing.masks import dense_categories, split_dense
from ocl_data.steps.effect import Deterministic, Effect
from ocl_data.steps.halves import Halves, key_of
from ocl_data.types import Array, Sample

_OTHER, _FIRST_STUFF, _VOID = 183, 92, 255
# The class ids of superclasses 1 to 28: COCO's and COCO-Stuff's supercategories, in OCLF's order.
_SUPERCLASSES = (
    "1; 2-9; 10-11 13-15; 16-25; 27-28 31-33; 34-43; 44 46-51; 52-61; 62-65 67 70; 72-77; 78-82; "
    "84-90; 92-93 104-105 109 131 137 141 152 167-168; 94 97 119 124 129 134 142 163 169; "
    "95-96 128 151 158 166; 98 107-108 110 112 123 130 133 156 161 165; 99 113 138 146 164; "
    "100 132 139 143; 101 114-118; 102-103; 106 157; "
    "111 125-126 136 140 144-145 147 149 154 159; 120 148 155 178-179; 121-122 153 170; 171-177; "
    "180-181; 127 135 150 160 162 182; 183"
)


class ConvertToCocoSuperclasses(Deterministic):
    """A dense K,H,W,1 mask of COCO classes to uint8 planes of their superclasses."""

    def __init__(self) -> None:
        self._table = np.zeros(_OTHER + 1, np.uint8)
        for superclass, spans in enumerate(_SUPERCLASSES.split(";"), 1):
            for span in spans.split():
                first, _, last = span.partition("-")
                self._table[int(first) : int(last or first) + 1] = superclass

    def __call__(self, mask: Array) -> Array:
        superclasses = self._table[mask.max(axis=(1, 2, 3), keepdims=True)]
        return split_dense(((mask != 0) * superclasses).max(axis=0, keepdims=True))


class MergeCocoThingsAndStuff(Deterministic):
    """Adds planes of the stuff classes, with things where the stuff mask says "other".

    With `include_crowd`, things also fill the pixels that the stuff mask leaves unlabelled.
    """

    def __init__(
        self,
        output_key: str,
        things_key: str = "instance_mask",
        stuff_key: str = "stuff_mask",
        include_crowd: bool = False,
    ) -> None:
        self.output_key, self.things_key, self.stuff_key = output_key, things_key, stuff_key
        self.include_crowd = include_crowd

    def effect(self) -> Effect:
        return replace(super().effect(), kinds={self.output_key: "planes"})

    def __call__(self, sample: Sample) -> Sample:
        stuff = sample[self.stuff_key].max(axis=0, keepdims=True)
        things = np.zeros_like(stuff)
        if self.things_key in sample:
            things = sample[self.things_key].max(axis=0, keepdims=True)
        open_pixels = (stuff == _OTHER) | (self.include_crowd & (stuff == 0))
        return sample | {self.output_key: split_dense(np.where(open_pixels, things, stuff))}


class ConvertCocoStuff164kMasks(Deterministic):
    """Adds planes of COCO ids from a COCO-Stuff-164k map, and a mask of its unlabelled pixels."""

    def __init__(
        self,
        output_key: str,
        stuffthings_key: str = "stuffthings_mask",
        ignore_key: str = "ignore_mask",
        drop_stuff: bool = False,
    ) -> None:
        self.output_key, self.stuffthings_key = output_key, stuffthings_key
        self.ignore_key, self.drop_stuff = ignore_key, drop_stuff

    def effect(self) -> Effect:
        return replace(super().effect(), kinds={self.output_key: "planes"})

    def __call__(self, sample: Sample) -> Sample:
        stored = sample[self.stuffthings_key][None, :, :, :1]
        ids = (stored + 1) * (stored != _VOID)
        if self.drop_stuff:
            ids *= ids < _FIRST_STUFF
        return sample | {self.output_key: split_dense(ids), self.ignore_key: stored == _VOID}


class VOCInstanceMasksToDenseMasks(Deterministic):
    """Fills VOC's instance planes with their classes. Adds those, and a mask of void pixels."""

    def __init__(
        self,
        instance_mask_key: str = "segmentation-instance",
        class_mask_key: str = "segmentation-class",
        classes_key: str = "instance_category",
        ignore_mask_key: str = "ignore_mask",
        instance_axis: int = -4,
    ) -> None:
        self.instance_mask_key, self.class_mask_key = instance_mask_key, class_mask_key
        self.classes_key, self.ignore_mask_key = classes_key, ignore_mask_key
        self.instance_axis = instance_axis

    def effect(self) -> Effect:
        uses = self.instance_mask_key, self.class_mask_key, self.classes_key, self.ignore_mask_key
        return replace(super().effect(), uses=uses)

    def halves(self) -> Halves:
        makes = self.instance_mask_key, self.classes_key, self.ignore_mask_key
        key, uses = key_of(**vars(self)), (self.class_mask_key,)
        return Halves(key, self, saves_work=False, uses=uses, makes=makes)

    def __call__(self, sample: Sample) -> Sample:
        class_map = np.expand_dims(sample[self.class_mask_key], self.instance_axis)
        dense = sample[self.instance_mask_key] * class_map
        planes = np.moveaxis(dense, self.instance_axis, 0)
        classes = np.array([plane.max() for plane in planes], dense.dtype)
        for number, (plane, label) in enumerate(zip(planes, classes, strict=True)):
            if label in (0, _VOID) or ((plane != 0) & (plane != label)).any():
                raise ValueError(
                    f"Instance {number + 1} covers the classes {np.unique(plane)[1:].tolist()}, "
                    "and must cover exactly one other than 255. Correct its masks."
                )
        return sample | {
            self.instance_mask_key: dense,
            self.classes_key: classes,
            self.ignore_mask_key: class_map == _VOID,
        }


class PrepareInstanceMasks(Deterministic):
    """Resizes a sample's K,H,W,1 `instance_mask`, and then fills in and merges its classes.

    It gives two uint8 tensors of class ids: `instance_mask` with a plane per object, and
    `segmentation_mask` with one per class. They equal, bit for bit, those of
    `InstanceMasksToDenseMasks`, `AddSegmentationMaskFromInstanceMask`, `AddEmptyMasks` and then
    `PrepareMask`. `instance_category` is dropped. So is `instance_class`, which takes its place
    where the sample has it, and makes the tensors int32 if ids pass 255.

    Args:
        size: The short side, or height and width. None keeps the size.
        crop: "center" for a square of `size` after resizing.
        ignore_key: A 1,H,W,1 mask of void pixels. Where a sample has it, it is resized and cropped
            with the others, to a boolean tensor 1,H,W.
    """

    def __init__(
        self,
        size: Size | None = None,
        crop: Literal["center"] | None = None,
        ignore_key: str | None = None,
    ) -> None:
        self.size, self.crop, self.ignore_key = size, crop, ignore_key
        self._resize = PrepareMask(size, "dense", crop)

    def effect(self) -> Effect:
        kinds = {"instance_mask": "planes", "segmentation_mask": "planes"}
        uses = (*kinds, "instance_category", "instance_class", *filter(None, [self.ignore_key]))
        return replace(super().effect(), kinds=kinds, uses=uses)

    def halves(self) -> Halves:
        key = key_of(size=self._resize.size, crop=self._resize.crop, ignore_key=self.ignore_key)
        makes = (*filter(None, [self.ignore_key]), "instance_mask", "segmentation_mask")
        drops = "instance_category", "instance_class"
        return mask_halves(self, key, makes, shapes=("image",), drops=drops)

    def __call__(self, sample: Sample) -> Sample:
        made = {k: v for k, v in sample.items() if k not in ("instance_category", "instance_class")}
        if self.ignore_key and self.ignore_key in sample:
            made[self.ignore_key] = self._resize(sample[self.ignore_key]).bool()
        if "instance_mask" not in sample:
            empty = self._resize(np.zeros((1, *sample["image"].shape[:2], 1), np.uint8))
            return made | {"instance_mask": empty, "segmentation_mask": empty.clone()}
        planes, categories = sample["instance_mask"], dense_categories(sample)
        objects = (self._resize(planes).numpy() != 0).view(np.uint8) * categories[:, None, None]
        merged, classes = objects.max(axis=0, initial=0), []
        for category in sorted(set(categories.tolist())):
            plane = merged == category
            # A class gets a plane if it is visible at full size, even if resizing removes it.
            if plane.any() or _is_visible(planes, categories, category):
                classes.append(plane.view(np.uint8) * categories.dtype.type(category))
        stacked = torch.from_numpy(np.stack(classes or [merged]))
        return made | {"instance_mask": torch.from_numpy(objects), "segmentation_mask": stacked}


def _is_visible(planes: Array, categories: Array, category: int) -> bool:
    """Whether the class has a pixel that no object of a higher class id covers."""
    higher = np.flatnonzero(categories > category)[:, None]
    for number in np.flatnonzero(categories == category):
        pixels = np.flatnonzero(planes[number] != 0)
        if not planes.reshape(len(planes), -1)[higher, pixels].any(axis=0).all():
            return True
    return False

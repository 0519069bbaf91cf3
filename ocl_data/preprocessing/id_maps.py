"""The true masks that `ObjectDiscovery` reads, from COCO's, COCO panoptic's and VOC's fields."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import cv2
import numpy as np
import torch

from ocl_data.effect import Effect
from ocl_data.errors import ConfigError, require_choice, require_positive
from ocl_data.preprocessing import geometry
from ocl_data.preprocessing.mask_grid import MaskGrid, Patch, paint, patches_of, positions
from ocl_data.preprocessing.masks import dense_categories
from ocl_data.types import Array, Sample

_VOID = 255
_UNUSED_IN_COCO = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_BY_RANK = [n for n in range(1, 91) if n not in _UNUSED_IN_COCO] + list(_UNUSED_IN_COCO)
_COCO_RANK = {category: rank for rank, category in enumerate(_BY_RANK, 1)}
_NO_CROWDS = (
    "its crowds were removed, and this protocol counts them as objects. Use dataset=coco, or "
    "another recipe."
)


def _effect(needed: Sequence[str], source: str, *also: str) -> Effect:
    needs = dict.fromkeys(needed, f"These masks are made from a labelled split of {source}.")
    return Effect((*needed, *also), draws=False, keeps_results=False, needs=needs)


def _masks_of(effect: Effect) -> tuple[str, ...]:
    """Of the image, these steps take only the shape."""
    return tuple(field for field in effect.reads if field != "image")


def _planes(sample: Sample, key: str, per_object: Sequence[str]) -> Array:
    """K,H,W. A sample with none of the fields has no objects."""
    extent = sample["image"].shape[:2]
    if not any(field in sample for field in (key, *per_object)):
        return np.zeros((0, *extent), np.uint8)
    planes = np.asarray(sample[key])
    if planes.shape[3:] != (1,) or not geometry.is_scaled(planes.shape[1:3], extent):
        raise ConfigError(
            f"{key!r} is {planes.shape}, and must be K,H,W,1 with the proportions of the H,W,C "
            f"image, which is {tuple(sample['image'].shape)}. Prepare the masks before the image."
        )
    for field in per_object:
        if (count := np.asarray(sample[field]).size) != len(planes):
            raise ConfigError(
                f"{key!r} has {len(planes)} planes, but {field!r} has {count} entries. A step "
                "that removes objects must remove them from both."
            )
    return planes[..., 0]


def _look_up(table: Sequence[int], ids: Array, dtype: np.dtype[Any]) -> Array:
    if dtype == ids.dtype == np.uint8:  # OpenCV is ten times faster than NumPy.
        return cv2.LUT(ids, np.frombuffer(bytes(table).ljust(256), np.uint8))
    return np.array(table, dtype).take(ids)


def _in_stored_order(top: Array, order: list[int]) -> Array:
    """Ids that count objects in the `order` in which they were painted, counted as stored."""
    stored = sorted(order)
    if order == stored:
        return top
    if order == stored[::-1]:  # Arithmetic is faster than a table.
        return np.asarray((top.dtype.type(len(order)) - top + 1) * (top > 0).view(np.uint8))
    ids = {number: place for place, number in enumerate(stored, 1)}
    return _look_up([0, *map(ids.__getitem__, order)], top, top.dtype)


def _renumbered(ids: Array) -> Array:
    """With the values 0, 1, 2... in their order."""
    starts = np.flatnonzero(ids.ravel()[1:] != ids.ravel()[:-1]) + 1  # Far fewer values to sort.
    values = np.unique(ids.ravel()[np.append(starts, 0)])
    if ids.dtype != np.uint8:
        return values.searchsorted(ids).astype(ids.dtype)
    return _look_up(values.searchsorted(np.arange(256)).tolist(), ids, ids.dtype)


def _stacked(patches: Sequence[Patch], count: int, shape: Sequence[int]) -> Array:
    if len(patches) > count:
        raise ConfigError(
            f"The sample has {len(patches)} objects, but `planes` is {count}. Raise `planes`."
        )
    planes = np.zeros((count, *shape), bool)
    for plane, (box, pixels) in zip(planes, patches, strict=False):
        plane[box] = pixels
    return planes


def _replaced(sample: Sample, used: Sequence[str], masks: dict[str, Array]) -> Sample:
    kept = {name: value for name, value in sample.items() if name not in used}
    return kept | {name: torch.from_numpy(mask) for name, mask in masks.items()}


@dataclass(eq=False)
class PrepareCocoMasks:
    """Replaces COCO's planes of objects by id maps H,W, in which 0 is the background.

    `instance_mask` numbers the objects from 1 in their stored order, as uint8 or, past 255, int32.
    `class_mask` has their classes, and the boolean `ignore_mask` marks overlaps. An image without
    annotations has no objects.

    Args:
        grid: The resize and crop. None keeps the size.
        crowds: Whether a crowd is an object. If so, COCO's split `val_nocrowd` is refused.
        overlap: Which object keeps a shared pixel: "first", "last", or "highest_class".
        classes: What `class_mask` holds: the "category", or its "rank" from 1 among COCO's 80.
            The ten ids that COCO leaves out get 81 to 90. None gives no `class_mask`.
        renumber: Renumber each map's values 0, 1, 2... Without background, an object becomes 0.
        planes: Also give `instance_planes`: this many boolean planes, one for each object with
            its overlaps, and then empty ones.
    """

    grid: MaskGrid | None = None
    crowds: bool = False
    overlap: Literal["first", "last", "highest_class"] = "last"
    classes: Literal["category", "rank"] | None = "category"
    renumber: bool = False
    planes: int | None = None

    def __post_init__(self) -> None:
        require_choice("overlap", self.overlap, ("first", "last", "highest_class"))
        require_choice("classes", self.classes, ("category", "rank", None))
        require_positive(planes=self.planes)

    @property
    def _per_object(self) -> list[str]:
        by_class = bool(self.classes) or self.overlap == "highest_class"
        return ["instance_iscrowd"] * (not self.crowds) + ["instance_category"] * by_class

    def effect(self) -> Effect:
        source = "dataset=coco, or of your own `ocl-data convert coco-json`"
        optional = ["instance_class"] * ("instance_category" in self._per_object)
        own = _effect(["instance_mask", *self._per_object], source, "image", *optional)
        return replace(own, refuses={"val_nocrowd": _NO_CROWDS} if self.crowds else {})

    def _values_used(self) -> tuple[str, ...]:
        return _masks_of(self.effect())

    def __call__(self, sample: Sample) -> Sample:
        planes = _planes(sample, "instance_mask", self._per_object)
        kept, classes = list(range(len(planes))), np.zeros(0, np.uint8)
        if kept and not self.crowds:
            kept = np.flatnonzero(np.ravel(sample["instance_iscrowd"]) == 0).tolist()
        if kept and "instance_category" in self._per_object:
            classes = dense_categories(sample)
        categories = classes.tolist()
        order = kept[::-1] if self.overlap == "first" else kept
        if self.overlap == "highest_class":
            order = sorted(kept, key=categories.__getitem__)
        rows, columns = positions(self.grid, planes.shape[1:])
        patches = patches_of(planes, rows, columns)
        top, overlaps = paint([patches[n] for n in order], (len(rows), len(columns)))
        masks = {"instance_mask": _in_stored_order(top, order)}
        if self.classes:
            ranks = _COCO_RANK if self.classes == "rank" else {}
            table = [0, *(ranks.get(categories[n], categories[n]) for n in order)]
            masks["class_mask"] = _look_up(table, top, classes.dtype)
        if self.renumber:
            masks = {name: _renumbered(mask) for name, mask in masks.items()}
        if self.planes:
            masks["instance_planes"] = _stacked([patches[n] for n in kept], self.planes, top.shape)
        used = [*self._per_object, "instance_class"]
        return _replaced(sample, used, masks | {"ignore_mask": overlaps})


@dataclass(eq=False)
class PreparePanopticMasks:
    """Replaces the `panoptic_...` fields by the id map `instance_mask` and by `ignore_mask`.

    Both are H,W. Unlabelled pixels are ignored, and have the id 0.

    Args:
        grid: The resize and crop. None keeps the size.
        background: What else has the id 0. With "stuff", the visible things are numbered from 1 by
            ascending segment id, crowds too. With "crowds", all other segments are, as stored.
        planes: Also give `instance_planes`: this many boolean planes, for the ids from 1.
    """

    grid: MaskGrid | None = None
    background: Literal["stuff", "crowds"] = "stuff"
    planes: int | None = None

    def __post_init__(self) -> None:
        require_choice("background", self.background, ("stuff", "crowds"))
        require_positive(planes=self.planes)

    @property
    def _per_object(self) -> list[str]:
        by_thing = self.background == "stuff"
        return ["panoptic_isthing", "panoptic_id"] if by_thing else ["panoptic_iscrowd"]

    def effect(self) -> Effect:
        return _effect(["panoptic_mask", *self._per_object], "dataset=coco_panoptic", "image")

    def _values_used(self) -> tuple[str, ...]:
        return _masks_of(self.effect())

    def __call__(self, sample: Sample) -> Sample:
        planes = _planes(sample, "panoptic_mask", self._per_object)
        rows, columns = positions(self.grid, planes.shape[1:])
        patches = patches_of(planes, rows, columns)
        if self.background == "stuff":
            things = np.flatnonzero(sample.get("panoptic_isthing", ()))
            things = things[np.ravel(sample.get("panoptic_id", ()))[things].argsort()]
            objects = [patches[n] for n in things if patches[n].pixels.any()]
        else:
            crowds = np.ravel(sample.get("panoptic_iscrowd", ()))
            objects = [patches[n] for n in np.flatnonzero(crowds == 0)]
        ids, _ = paint(objects, (len(rows), len(columns)))
        labelled = np.zeros(ids.shape, bool)
        for box, pixels in patches:
            labelled[box] |= pixels
        masks = {"instance_mask": ids, "ignore_mask": ~labelled}
        if self.planes:
            masks["instance_planes"] = _stacked(objects, self.planes, ids.shape)
        return _replaced(sample, ["panoptic_mask", *self._per_object], masks)


@dataclass(eq=False)
class PrepareVocMasks:
    """Replaces VOC's two masks by the id maps `instance_mask` and `class_mask`, H,W.

    Void (255) becomes background, so `ignore_mask` is all false.

    Args:
        grid: The resize and crop. None keeps the size.
        planes: Also give `instance_planes`: this many boolean planes, for the ids from 1.
    """

    grid: MaskGrid | None = None
    planes: int | None = None
    _FIELDS = (("instance_mask", "segmentation-instance"), ("class_mask", "segmentation-class"))

    def __post_init__(self) -> None:
        require_positive(planes=self.planes)

    def effect(self) -> Effect:
        return _effect([field for _, field in self._FIELDS], "dataset=voc2012_trainaug")

    def _values_used(self) -> tuple[str, ...]:
        return _masks_of(self.effect())

    def __call__(self, sample: Sample) -> Sample:
        masks = {}
        for name, field in self._FIELDS:
            stored = np.asarray(sample[field])
            if stored.shape[2:] != (1,):
                raise ConfigError(f"{field!r} is {stored.shape}. Leave it as ids H,W,1.")
            ids = geometry.pick(stored[..., 0], *positions(self.grid, stored.shape[:2]))
            masks[name] = (ids * (ids != _VOID)).astype(ids.dtype if ids.itemsize == 1 else "i4")
        ids = masks["instance_mask"]
        if self.planes:
            whole = slice(None), slice(None)
            objects = [Patch(whole, ids == n + 1) for n in range(ids.max())]
            masks["instance_planes"] = _stacked(objects, self.planes, ids.shape)
        masks["ignore_mask"] = np.zeros(ids.shape, bool)
        return _replaced(sample, [field for _, field in self._FIELDS], masks)

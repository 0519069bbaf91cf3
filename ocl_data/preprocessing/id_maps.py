"""The true masks that `ObjectDiscovery` reads, from COCO's, COCO panoptic's and VOC's fields."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from ocl_data.errors import ConfigError, require_choice, require_positive
from ocl_data.preprocessing import geometry
from ocl_data.preprocessing.halves import mask_halves
from ocl_data.preprocessing.mask_grid import MaskGrid, positions
from ocl_data.preprocessing.masks import dense_categories
from ocl_data.preprocessing.painting import Canvas
from ocl_data.shards.codecs.runs import Runs
from ocl_data.steps.effect import Effect
from ocl_data.steps.halves import Halves, key_of
from ocl_data.types import Array, Sample

_VOID = 255
_UNUSED_IN_COCO = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_BY_RANK = [n for n in range(1, 91) if n not in _UNUSED_IN_COCO] + list(_UNUSED_IN_COCO)
_COCO_RANK = {category: rank for rank, category in enumerate(_BY_RANK, 1)}
_NO_CROWDS = (
    "its crowds were removed, and this protocol counts them as objects. Use dataset=coco, or "
    "another recipe."
)


def _effect(
    needed: Sequence[str], source: str, also: Sequence[str], has_classes: bool, has_planes: bool
) -> Effect:
    reads = (*needed, *also)
    kinds = {"instance_mask": "ids", "ignore_mask": "ids"}
    if has_classes:
        kinds["class_mask"] = "ids"
    if has_planes:
        kinds["instance_planes"] = "planes"
    return Effect(
        reads,
        draws=False,
        keeps_results=False,
        needs=dict.fromkeys(needed, f"These masks are made from a labelled split of {source}."),
        kinds=dict.fromkeys(needed) | kinds,
        per_frame=dict.fromkeys(kinds, False),
        uses=tuple(field for field in reads if field != "image"),  # Of that, only the shape.
    )


def _halves(function: Any, has_classes: bool, **fields: tuple[str, ...]) -> Halves | None:
    if function.grid is not None and type(function.grid) is not MaskGrid:
        return None  # Its fields need not tell which pixels it picks.
    makes = ["instance_mask"]
    if has_classes:
        makes.append("class_mask")
    if function.planes:
        makes.append("instance_planes")
    return mask_halves(function, key_of(**asdict(function)), [*makes, "ignore_mask"], **fields)


def _canvas(sample: Sample, key: str, per_object: Sequence[str], grid: MaskGrid | None) -> Canvas:
    """A sample with none of the fields has no objects."""
    extent = sample["image"].shape[:2]
    if not any(field in sample for field in (key, *per_object)):
        return Canvas(Runs.of(np.zeros((0, *extent, 1))), grid)
    planes = sample[key] if isinstance(sample[key], Runs) else np.asarray(sample[key])
    if planes.shape[3:] != (1,) or not geometry.is_scaled(planes.shape[1:3], extent):
        raise ConfigError(
            f"{key!r} is {planes.shape}, and must be K,H,W,1 with the proportions of the H,W,C "
            f"image, which is {tuple(sample['image'].shape)}. Prepare the masks before the image."
        )
    for field in per_object:
        if (count := np.asarray(sample[field]).size) != planes.shape[0]:
            raise ConfigError(
                f"{key!r} has {planes.shape[0]} planes, but {field!r} has {count} entries. A step "
                "that removes objects must remove them from both."
            )
    return Canvas(planes if isinstance(planes, Runs) else Runs.of(planes), grid)


def _id_dtype(objects: int) -> type:
    return np.uint8 if objects < 256 else np.int32


def _renumbered(ids: Array, lengths: Array) -> Array:
    """The ids of stretches, with the values 0, 1, 2... in the order of those that have pixels."""
    return np.unique(ids[lengths > 0]).searchsorted(ids).astype(ids.dtype)


def _require_room(objects: int, planes: int) -> None:
    if objects > planes:
        raise ConfigError(
            f"The sample has {objects} objects, but `planes` is {planes}. Raise `planes`."
        )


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
        fields = [] if self.crowds else ["instance_iscrowd"]
        if self.classes or self.overlap == "highest_class":
            fields.append("instance_category")
        return fields

    def effect(self) -> Effect:
        source = "dataset=coco, or of your own `ocl-data convert coco-json`"
        also = ["image", "instance_class"] if "instance_category" in self._per_object else ["image"]
        needed = ["instance_mask", *self._per_object]
        own = _effect(needed, source, also, bool(self.classes), bool(self.planes))
        refuses = {"val_nocrowd": _NO_CROWDS} if self.crowds else {}
        return replace(own, refuses=refuses, takes_runs=("instance_mask",))

    def halves(self) -> Halves | None:
        drops = (*self._per_object, "instance_class")
        return _halves(self, bool(self.classes), shapes=("image",), drops=drops)

    def __call__(self, sample: Sample) -> Sample:
        canvas = _canvas(sample, "instance_mask", self._per_object, self.grid)
        kept, classes = list(range(canvas.count)), np.zeros(0, np.uint8)
        if kept and not self.crowds:
            kept = np.flatnonzero(np.ravel(sample["instance_iscrowd"]) == 0).tolist()
        if kept and "instance_category" in self._per_object:
            classes = dense_categories(sample)
        categories = classes.tolist()
        order = kept[::-1] if self.overlap == "first" else kept
        if self.overlap == "highest_class":
            order = sorted(kept, key=categories.__getitem__)
        ids = {number: place for place, number in enumerate(kept, 1)}
        numbers = [0, *(ids[n] for n in order)]
        tables: dict[str, Array] = {"instance_mask": np.array(numbers, _id_dtype(len(kept)))}
        if self.classes:
            ranks = _COCO_RANK if self.classes == "rank" else {}
            table = [0, *(ranks.get(categories[n], categories[n]) for n in order)]
            tables["class_mask"] = np.array(table, classes.dtype)
        top, is_shared = canvas.paint(order)
        values = {name: table.take(top) for name, table in tables.items()}
        if self.renumber:
            values = {name: _renumbered(found, canvas.lengths) for name, found in values.items()}
        masks = {name: canvas.pixels(found) for name, found in values.items()}
        if self.planes:
            _require_room(len(kept), self.planes)
            masks["instance_planes"] = canvas.planes(kept, self.planes)
        masks["ignore_mask"] = canvas.pixels(is_shared)
        return _replaced(sample, [*self._per_object, "instance_class"], masks)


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
        needed = ["panoptic_mask", *self._per_object]
        own = _effect(needed, "dataset=coco_panoptic", ["image"], False, bool(self.planes))
        return replace(own, takes_runs=("panoptic_mask",))

    def halves(self) -> Halves | None:
        return _halves(self, False, shapes=("image",), drops=("panoptic_mask", *self._per_object))

    def __call__(self, sample: Sample) -> Sample:
        canvas = _canvas(sample, "panoptic_mask", self._per_object, self.grid)
        if self.background == "stuff":
            things = np.flatnonzero(sample.get("panoptic_isthing", ()))
            things = things[np.ravel(sample.get("panoptic_id", ()))[things].argsort()]
            objects = things[canvas.visible()[things]].tolist()
        else:
            objects = np.flatnonzero(np.ravel(sample.get("panoptic_iscrowd", ())) == 0).tolist()
        (ids, _), (labelled, _) = canvas.paint(objects), canvas.paint(range(canvas.count))
        masks = {
            "instance_mask": canvas.pixels(ids.astype(_id_dtype(len(objects)))),
            "ignore_mask": canvas.pixels(labelled == 0),
        }
        if self.planes:
            _require_room(len(objects), self.planes)
            masks["instance_planes"] = canvas.planes(objects, self.planes)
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
        needed = [field for _, field in self._FIELDS]
        return _effect(needed, "dataset=voc2012_trainaug", (), True, bool(self.planes))

    def halves(self) -> Halves | None:
        return _halves(self, True, drops=tuple(field for _, field in self._FIELDS))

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
            _require_room(int(ids.max()), self.planes)
            masks["instance_planes"] = ids == np.arange(1, self.planes + 1)[:, None, None]
        masks["ignore_mask"] = np.zeros(ids.shape, bool)
        return _replaced(sample, [field for _, field in self._FIELDS], masks)

"""Decides what `ocl-data stats` measures in which field."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ocl_data.errors import ConfigError
from ocl_data.inspect import counting, kinds
from ocl_data.inspect.reading import Split, is_image_file, is_video_file
from ocl_data.shards.codecs import codec_of
from ocl_data.shards.codecs.base import unwrapped
from ocl_data.shards.read.catalog import missing_field
from ocl_data.types import Array

_GEOMETRY = ("normal", "object_coordinates")  # MOVi's, which have three channels but no colours.
_OBJECT_IDS = re.compile(r"instance|object|^segmentations$", re.IGNORECASE)
_CLASS_IDS = re.compile(r"class|stuff|semantic", re.IGNORECASE)


@dataclass
class Plan:
    images: list[str] = field(default_factory=list)
    id_maps: list[str] = field(default_factory=list)
    sparse: list[str] = field(default_factory=list)  # Id maps in which frames may be unlabelled.
    planes: list[str] = field(default_factory=list)
    soft_masks: list[str] = field(default_factory=list)  # They hold fractions, so are not counted.
    classes: list[str] = field(default_factory=list)  # Small fields, and entries of those.
    class_maps: list[str] = field(default_factory=list)  # The id maps whose ids are listed.
    objects: str = ""  # The field in which they are counted.
    rule: counting.Rule | None = None  # None if that field is a mask.
    background: int = 0  # How many of its planes may be the background.
    per_slot: list[str] = field(default_factory=list)  # Classes that go with `visibility`.
    small: set[str] = field(default_factory=set)  # The stored fields that are read of every sample.
    large: list[str] = field(default_factory=list)  # Those that are read of the drawn samples.


class _Planner:
    def __init__(self, split: Split, fields: Sequence[str] | None, index_only: bool) -> None:
        self._split, self._fields, self._index_only = split, fields, index_only
        self._example = functools.cache(split.example)

    def holder(self, name: str) -> str:
        return name if name in self._split.stored else name.partition(".")[0]

    def is_chosen(self, name: str) -> bool:
        return self._fields is None or name in self._fields or self.holder(name) in self._fields

    def can_read(self, name: str) -> bool:
        stored = self._split.stored.get(self.holder(name))
        if stored is None or any(codec_of(member).runs_code for member in stored.members):
            return False
        return stored.in_index or not self._index_only

    def value(self, name: str) -> Any:
        """The first value of a field or an entry, or None if there is none that may be read."""
        if not self.can_read(name):
            return None
        return counting.entry({self.holder(name): self._example(self.holder(name))}, name)

    def _array(self, name: str) -> Array | None:
        value = unwrapped(self.value(name))
        return value if isinstance(value, np.ndarray) else None

    def _is_soft(self, name: str) -> bool:
        value = self._array(name)
        return value is not None and bool((value != value.round()).any())

    def layout(self, name: str) -> tuple[np.dtype[Any], kinds.Shape] | None:
        stored = self._split.stored[name]
        if stored.shapes:
            return np.dtype(stored.dtype), max(stored.shapes, key=lambda s: (0 not in s, len(s)))
        if is_video_file(name):
            return np.dtype(np.uint8), (1, 64, 64, 3)  # Any size: only decoding tells the true one.
        if is_image_file(name):
            return np.dtype(np.uint8), (64, 64, 3)
        named = kinds.MASK_NAME.search(name) or kinds.IMAGE_NAME.search(name)
        value = self._array(name) if named else None
        return None if value is None else (value.dtype, value.shape)

    def sort_arrays(self, plan: Plan, images: Collection[str], masks: Collection[str]) -> None:
        layouts = {n: known for n in self._split.stored if (known := self.layout(n))}
        for name in (*images, *masks):
            if name not in layouts or len(layouts[name][1]) < 2:
                raise ConfigError(f"{name!r} holds no arrays of pixels, so it is no image or mask.")
        found: dict[str, kinds.Kind | None] = dict.fromkeys(_GEOMETRY)
        found |= dict.fromkeys(images, "image")
        found |= dict.fromkeys(masks, "mask")
        sizes: set[kinds.Shape] = set()
        for name in sorted(layouts, key=lambda name: not kinds.IMAGE_NAME.search(name)):
            if name not in found:
                chosen = self.is_chosen(name)
                values = functools.partial(self._array, name) if chosen else lambda: None
                found[name] = kinds.kind_of(name, *layouts[name], values, sizes)
            if found[name] == "image":
                sizes.update(kinds.image_shape(s)[-3:-1] for s in self._split.stored[name].shapes)
        has_videos = any(found[n] == "image" and len(s) == 4 for n, (_, s) in layouts.items())
        for name in filter(self.is_chosen, layouts):
            shape = layouts[name][1]
            if found[name] == "image":
                plan.images.append(name)
            elif found[name] == "mask" and layouts[name][0].kind == "f" and self._is_soft(name):
                plan.soft_masks.append(name)
            elif found[name] == "mask":
                axes = len(shape) - (len(shape) > 2 and shape[-1] in (1, 3))
                is_video = has_videos or name == "segmentations" or is_video_file(name)
                (plan.planes if axes > 2 + is_video else plan.id_maps).append(name)

    def find_classes(self, plan: Plan) -> None:
        stored = self._split.stored
        named = filter(counting.CLASS_NAME.fullmatch, [*stored, *counting.RULES])
        slots = stored["visibility"].shapes if "visibility" in stored else None
        asked = [name for name in self._fields or () if name not in counting.RULES]
        for name in dict.fromkeys([*named, *self._split.labels, *["shape"] * bool(slots), *asked]):
            shapes = stored[name].shapes if name in stored else ()
            if not self.is_chosen(name) or any(len(shape) > 1 for shape in shapes):
                continue
            value = self.value(name)
            is_there = value is not None or (name in stored and self.can_read(name))
            if is_there and counting.classes_in(value) is not None:
                if slots and shapes == slots:
                    if not self.can_read("visibility"):
                        continue
                    plan.per_slot.append(name)
                plan.classes.append(name)

    def find_objects(self, plan: Plan) -> None:
        boxes = [name for name in self._split.stored if "box" in name and "stuff" not in name]
        for name, rule in (counting.RULES | dict.fromkeys(boxes, counting.BOXES)).items():
            if not self.is_chosen(name) or (value := self.value(name)) is None:
                continue
            if isinstance(value, str | bytes | dict):
                continue
            if name in boxes and np.shape(value)[-1:] not in ((4,), (0,)):
                continue
            if name != "visibility" or np.ndim(value) == 1:
                plan.objects, plan.rule = name, rule
                return
        masks = [] if self._index_only else [*plan.planes, *plan.id_maps]
        masks = [name for name in masks if name != "stuffthings_mask"]  # Its 0 is a class.
        if masks:
            plan.objects = min(
                masks, key=lambda n: (bool(_CLASS_IDS.search(n)), not _OBJECT_IDS.search(n))
            )
        if plan.objects == "mask":  # In Objects Room: the sky, the floor and two walls.
            plan.background = 4 if any("objects_room" in c for c in self._split.commands) else 1


def plan_of(
    split: Split,
    where: str,
    fields: Sequence[str] | None,
    images: Sequence[str],
    masks: Sequence[str],
    index_only: bool,
) -> Plan:
    """`images` and `masks` name fields that are such, whatever they look like."""
    planner, plan = _Planner(split, fields, index_only), Plan()
    for name in (*(fields or ()), *images, *masks):
        is_entry = name not in (*images, *masks) and planner.holder(name) in split.stored
        is_entry = is_entry and (not planner.can_read(name) or planner.value(name) is not None)
        if name not in split.stored and not is_entry:
            raise missing_field(name, list(split.stored), where)
    for name in sorted(set(images) & set(masks)):
        raise ConfigError(f"{name!r} is in both --images and --masks. Take it out of one.")
    planner.sort_arrays(plan, images, masks)
    if kinds.LABELLED in split.stored:
        plan.sparse = [name for name in plan.id_maps if name == "segmentations"]
    planner.find_classes(plan)
    planner.find_objects(plan)
    small = [*plan.classes, *[plan.objects] * bool(plan.rule), *["visibility"] * len(plan.per_slot)]
    plan.small = set(map(planner.holder, small))
    if not index_only:
        plan.class_maps = [
            n for n in plan.id_maps if n in split.labels or not _OBJECT_IDS.search(n)
        ]
        counted = [plan.objects] if plan.objects and not plan.rule else []
        plan.large = list(dict.fromkeys([*plan.images, *plan.class_maps, *counted]))
    return plan

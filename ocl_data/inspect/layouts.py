"""What the shipped converters' fields mean, beyond their kinds. docs/statistics.md lists them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ocl_data.types import Kind

Names = dict[str, dict[int, str]]  # The names of classes, by field and then by id.
LABELLED = "labelled"  # The field that says which frames of a video have a mask.
NO_OBJECTS = ("stuff_bbox", "stuff_mask", "stuffthings_mask")  # COCO's stuff is not counted.
# COCO stores an image without objects without these fields.
ABSENT_IF_EMPTY = ("instance_category", "instance_class", "instance_bbox", "instance_mask")
# The fields in which the class of each box, plane or id may be.
CLASSES_OF = {
    f"{group}_{part}": (f"{group}_category",)
    for group in ("instance", "stuff", "panoptic")
    for part in ("bbox", "mask")
} | {
    "objects.bbox": ("objects.label",),
    "instance_bboxes": ("instances.category",),
    "segmentations": ("instance_category", "instances.category"),
    "mask": ("instance_category",),
}


class BoxFormat(NamedTuple):
    """COCO's, by default."""

    order: str = "xywh"
    is_relative: bool = False


BOX_FORMATS = dict.fromkeys(("objects.bbox", "instance_bboxes"), BoxFormat("yxyx", True))

_VOID = 255
_IDS = Kind("ids", void=_VOID)
_CONVERTED = {
    field: kind
    for kind, fields in {
        Kind("planes"): "instance_mask stuff_mask panoptic_mask",
        _IDS: "stuffthings_mask segmentation-instance segmentation-class",
        Kind("boxes"): "instance_bbox stuff_bbox panoptic_bbox instance_bboxes objects.bbox",
        Kind("depth"): "depth",
        Kind("flow"): "forward_flow backward_flow",
        Kind("label"): "label shape instance_category instance_class instances.category",
    }.items()
    for field in fields.split()
}


def converted_kinds(source: Mapping[str, Any], axes: Mapping[str, int]) -> dict[str, Kind]:
    """The kinds in a split whose manifest names the converter that wrote it, but has none."""
    verb, _, converter = str(source.get("command", "")).partition(" ")
    if verb != "convert" or converter == "webdataset":
        return {}
    if converter == "folder":
        masks = str(source.get("options", {}).get("masks") or "")
        return {name.strip(): _IDS for name in masks.split(",") if name}
    return _CONVERTED | {
        "mask": Kind("planes", background=True) if axes.get("mask", 0) > 3 else _IDS,
        "segmentations": Kind("planes") if axes.get("segmentations", 0) > 4 else _IDS,
    }


def background_planes(source: Mapping[str, Any]) -> int:
    """In planes with a background. Objects Room has the sky, the floor and two walls."""
    return 4 if source.get("command") == "convert objects_room" else 1


def common_entries(mappings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The entries on which several splits agree. Any other would be wrong for some samples."""
    first, *rest = mappings or [{}]
    return {key: value for key, value in first.items() if all(r.get(key) == value for r in rest)}


def class_names(labels: Mapping[str, Any]) -> Names:
    """`labels` by integer id, with the fields of VOC and COCO that share another field's names."""
    names: Names = {}
    for field, table in labels.items():
        if isinstance(table, Mapping):
            numbered = (pair for pair in table.items() if str(pair[0]).lstrip("-").isdecimal())
            names[field] = {int(number): str(name) for number, name in numbered}
        elif isinstance(table, list | tuple):
            names[field] = dict(enumerate(map(str, table)))
    shared: Names = {}
    if voc := names.get("labels"):
        shared = {"labels_no_difficult": voc, "objects.label": voc}
        shifted = {number + 1: name for number, name in voc.items()}
        shared["segmentation-class"] = {0: "background", **shifted, _VOID: "void"}
    if coco := names.get("stuff_category", {}) | names.get("instance_category", {}):
        shifted = {number - 1: name for number, name in coco.items()}
        shared["stuffthings_mask"] = shifted | {_VOID: "void"}
    return shared | names

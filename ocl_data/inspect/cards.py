"""Decides, from names and shapes, how each field of a sample is shown."""

import functools
import itertools
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ocl_data.errors import DataError
from ocl_data.inspect import drawing, kinds
from ocl_data.inspect.counting import classes_in, entry
from ocl_data.inspect.names import VOID, Names, class_names, listed
from ocl_data.shards.codecs import video_codec
from ocl_data.types import Array

HEIGHT = 192
_MAX_FRAMES, _MAX_VIDEO_BYTES = 48, 320 << 20
_CLASSES_OF = {  # Otherwise, the classes of `x_bbox` and `x_mask` are in `x_category`.
    "objects.bbox": ("objects.label",),
    "instance_bboxes": ("instances.category",),
    "segmentations": ("instance_category", "instances.category"),
    "mask": ("instance_category",),
}


@dataclass
class Hints:
    """What values do not show: what a chain did to fields, and the names of their class ids."""

    statistics: dict[str, tuple[Sequence[float], Sequence[float]]] = field(default_factory=dict)
    box_formats: dict[str, str] = field(default_factory=dict)
    names: Names = field(default_factory=dict)


class Card(NamedTuple):
    """One sample as it is shown: a picture for each field that has one, and text for the rest."""

    key: str
    panels: dict[str, Array]  # Each is uint8 T,HEIGHT,W,3.
    notes: dict[str, str]


def _entries(sample: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in sample.items():
        if isinstance(value, Mapping) and "bbox" in value:
            yield from _entries(value, f"{name}.")
        elif hasattr(value, "detach"):
            value = value.detach().cpu()
            yield prefix + name, (value.float() if value.is_floating_point() else value).numpy()
        else:
            is_file = isinstance(value, bytes) and video_codec(name)
            yield prefix + name, _video_frames(value) if is_file else value


def frames_shown(frame_bytes: int) -> int:
    """The most frames of a video that are decoded for a card."""
    return min(max(_MAX_VIDEO_BYTES // max(frame_bytes, 1), 1), _MAX_FRAMES)


def _video_frames(data: bytes) -> Array | str:
    """The first frames of a video file, or why there are none."""
    from ocl_data.video.decoding import pixels_of

    try:
        first = next(frames := pixels_of(data))
        return np.stack([first, *itertools.islice(frames, frames_shown(first.size) - 1)])
    except DataError as error:
        return f"{len(data):,} bytes; {error}"


def _kinds(arrays: Mapping[str, Array]) -> dict[str, kinds.Kind | None]:
    found, sizes = {}, set[kinds.Shape]()
    for name, value in arrays.items():
        values = functools.partial(arrays.get, name)
        kind = kinds.kind_of(name, value.dtype, value.shape, values, sizes) if value.size else None
        found[name] = kind
        if kind == "image":
            sizes.add(kinds.image_shape(value.shape)[-3:-1])
    return found


def _pixels(name: str, value: Array, hints: Hints) -> Array:
    """An image or a video as (T,)H,W,3 in uint8."""
    value = kinds.channels_last(value)[..., :3]
    value = value[:_MAX_FRAMES] if value.ndim == 4 else value
    if value.dtype == np.uint8:
        return value if value.shape[-1] == 3 else value.repeat(3, axis=-1)
    if value.dtype.kind == "u":
        value = value / np.iinfo(value.dtype).max
    elif name in hints.statistics:
        value = value * hints.statistics[name][1] + hints.statistics[name][0]
    elif value.min() < 0 or value.max() > 1:
        value = (value - value.min()) / (np.ptp(value) or 1)
    pixels = (255 * np.nan_to_num(value).clip(0, 1)).round().astype(np.uint8)
    return np.asarray(pixels.repeat(3 // pixels.shape[-1], axis=-1))


def _object_names(name: str, sample: Mapping[str, Any], hints: Hints) -> list[str]:
    """The class of each object whose boxes or masks are in the field. Empty if that is unknown."""
    for field_name in _CLASSES_OF.get(name, (re.sub("(b?box(es)?|masks?)$", "category", name),)):
        names = hints.names.get(field_name) if field_name != name else None
        if names and (ids := classes_in(entry(sample, field_name))):
            return [names.get(n, "") if isinstance(n, int) else n for n in ids]
    return []


def _mask_ids(
    name: str, mask: Array, image: Array, sample: Mapping[str, Any], hints: Hints
) -> tuple[Array, dict[int, str]] | None:
    """T,H,W of ids, from any layout of ids or planes, and the class names of those ids."""
    mask = mask[:_MAX_FRAMES] if image.ndim == 4 else mask
    if mask.ndim > 2 and mask.shape[-1] == 3 and mask.dtype.kind == "u":  # Read from an image.
        mask = kinds.packed_colours(mask)
    elif mask.shape[:-1] == image.shape[:-1] and mask.shape[-1] > 1:  # Tracks last.
        mask = np.moveaxis(mask, -1, -3)
    elif mask.shape[-1] == 1:
        mask = mask[..., 0]
    mask = mask if image.ndim == 4 else mask[None]
    objects = _object_names(name, sample, hints)
    classes = hints.names.get(name, {}) if mask.dtype.kind in "iu" else {}
    if mask.ndim == 4 and mask.shape[1] == 1 and len(np.unique(mask)) > 2:  # An axis of channels.
        mask, objects = mask[:, 0], []
    if mask.ndim == 3:  # MOVi's id n is its n-th object.
        by_id = dict(enumerate(objects, 1)) if "instances" in sample else {}
        return mask, {n: text for n, text in (classes or by_id).items() if text}
    if mask.ndim != 4:
        return None
    has_planes = name == "mask" and mask.shape[1] > 1
    first = int(has_planes and not (objects or classes) and (mask > 0).any(axis=1).mean() > 0.8)
    if classes:  # Each plane holds its class id.
        objects = [classes.get(n, "") if n else "" for n in mask.max(axis=(0, 2, 3)).tolist()]
    named = len(objects) == mask.shape[1] < 255
    names = {n: text for n, text in enumerate(objects, 1) if named and text}
    return drawing.ids_of_planes(mask[:, first:]), names


def _unlabelled(name: str, ids: Array, arrays: Mapping[str, Array]) -> Array:
    """For each frame of a video's mask, whether it has no labels."""
    flags = arrays.get(kinds.LABELLED, np.zeros(0))
    if flags.dtype == bool and flags.ndim == 1 and len(flags[:_MAX_FRAMES]) == len(ids):
        return ~flags[:_MAX_FRAMES]
    return np.asarray((ids == VOID).all(axis=(1, 2)) & (name == "segmentations"))


def _mask_panel(ids: Array, names: dict[int, str], image: Array, unlabelled: Array) -> Array:
    under = _fitted(image if image.ndim == 4 else image[None])
    aspects = ids.shape[2] / ids.shape[1], image.shape[-2] / image.shape[-3]
    if len(ids) != len(under) or abs(aspects[0] / aspects[1] - 1) > 0.02:  # Cropped apart.
        under = _fitted(np.full((*ids.shape, 3), 64, np.uint8))
    drawn = drawing.with_masks(under, ids)
    drawn = drawing.with_tags(drawn, drawing.mask_tags(ids, names)) if names else drawn
    if unlabelled.any():
        drawn[unlabelled] = drawing.as_unlabelled(under[unlabelled])
    return drawn


def _fitted(frames: Array) -> Array:
    width = min(max(round(frames.shape[2] * HEIGHT / frames.shape[1]), 1), 4 * HEIGHT)
    return drawing.resized(frames[:_MAX_FRAMES], HEIGHT, width)


def _overlay(
    name: str, value: Array, image: Array, sample: Mapping[str, Any], hints: Hints
) -> Array | None:
    if not value.size:
        return None
    video = image.ndim == 4
    under = _fitted(image if video else image[None])
    if "box" in name and value.shape[-1:] == (4,) and value.ndim in (2, 2 + video):
        stored = "yxyx" if name in ("objects.bbox", "instance_bboxes") else "xywh"
        boxes = drawing.corners(value, hints.box_formats.get(name, stored), *image.shape[-3:-1])
        each = boxes[: len(under)] if boxes.ndim == 3 else np.stack([boxes] * len(under))
        drawn = drawing.with_boxes(under[: len(each)], each)
        if len(names := _object_names(name, sample, hints)) == each.shape[1]:
            return drawing.with_tags(drawn, drawing.box_tags(each, names))
        return drawn
    if value.ndim < 2:
        return None
    if "depth" in name:
        plain = value[..., 0] if value.shape[-1] == 1 else value
        return _fitted(drawing.depth_colours(plain.reshape(-1, *plain.shape[-2:]).astype(float)))
    if "flow" in name and value.ndim >= 3 and 2 in (value.shape[-1], value.shape[-3]):
        flow = (value if value.shape[-1] == 2 else np.moveaxis(value, -3, -1)).astype(float)
        if flow.max() > 4096 or value.dtype.kind == "u":  # Quantised, so 0 is not standstill.
            low, high = sample.get("metadata", {}).get(f"{name}_range", (None, None))
            flow = (
                flow - np.median(flow)
                if low is None
                else flow / 65535 * float(high - low) + float(low)
            )
        return _fitted(drawing.flow_colours(flow.reshape(-1, *flow.shape[-3:])))
    return None


def _note(value: Any) -> str:
    if isinstance(value, np.ndarray):
        small = not value.ndim or (value.size <= 12 and value.dtype.kind != "f")
        return str(value.tolist()) if small else f"{value.dtype} {list(value.shape)}"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(item.strip() for item in value)
    return value if isinstance(value, str) else textwrap.shorten(repr(value), 120)


def _class_notes(sample: Mapping[str, Any], masks: Collection[str], names: Names) -> dict[str, str]:
    """For each field that holds ids with names, those names."""
    notes = {}
    for name, table in names.items():
        value = entry(sample, name)
        if name in masks and value.dtype.kind in "iu":
            value = [n for n in np.unique(value).tolist() if n or n in table]
        ids = [n for n in classes_in(value) or () if isinstance(n, int)]
        if any(n in table for n in ids):
            notes[name] = listed(ids, table)
    return notes


def card(sample: Mapping[str, Any], hints: Hints | None = None) -> Card:
    """Without `hints`, class names are those that a sample from `open_shards` carries."""
    hints = hints or Hints(names=class_names(getattr(sample, "labels", {})))
    entries = dict(_entries(sample))
    key = str(entries.pop("__key__", ""))
    ordered = sorted(entries, key=lambda name: name not in ("image", "video"))
    arrays = {name: entries[name] for name in ordered if isinstance(entries[name], np.ndarray)}
    kind = _kinds(arrays)
    images = {name: _pixels(name, arrays[name], hints) for name in arrays if kind[name] == "image"}
    panels = {name: _fitted(image.reshape(-1, *image.shape[-3:])) for name, image in images.items()}
    base = next(iter(images.values()), np.full((HEIGHT, HEIGHT, 3), 64, np.uint8))
    masks = [name for name in arrays if kind[name] == "mask"]
    for name in (name for name in arrays if name not in images):
        if name in masks and (found := _mask_ids(name, arrays[name], base, sample, hints)):
            panels[name] = _mask_panel(*found, base, _unlabelled(name, found[0], arrays))
        elif (drawn := _overlay(name, arrays[name], base, sample, hints)) is not None:
            panels[name] = drawn
    named = _class_notes(entries, masks, hints.names)
    rest = sorted(entries.keys() - {*panels, *named}, key=lambda name: (name in arrays, name))
    return Card(key, panels, named | {name: _note(entries[name]) for name in rest})

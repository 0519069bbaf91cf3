"""Decides, from names and shapes, how each field of a sample is shown."""

import contextlib
import io
import itertools
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ocl_data.errors import import_extra
from ocl_data.inspect import drawing
from ocl_data.types import Array

HEIGHT = 192
_MAX_FRAMES = 48
_NO_IMAGE = re.compile(r"mask|segment|flow(?![a-rt-z])|depth|box|feature")


@dataclass
class Hints:
    """What a chain did to fields, which their values do not show."""

    statistics: dict[str, tuple[Sequence[float], Sequence[float]]] = field(default_factory=dict)
    box_formats: dict[str, str] = field(default_factory=dict)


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
            yield prefix + name, _video_frames(value) if name.endswith(".mp4") else value


def _video_frames(data: bytes) -> Any:
    with contextlib.suppress(Exception), import_extra("av", "video").open(io.BytesIO(data)) as file:
        frames = itertools.islice(file.decode(video=0), _MAX_FRAMES)
        return np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
    return data  # Shown by its size.


def _pixels(name: str, value: Array, hints: Hints) -> Array | None:
    """(T,)H,W,3 in uint8, if the field is an image or a video."""
    if value.ndim == 2 and re.search("image|img", name):
        value = value[..., None]
    if value.ndim not in (3, 4) or value.dtype.kind not in "uf" or _NO_IMAGE.search(name):
        return None
    if value.shape[-1] not in (1, 3) and value.shape[-3] in (1, 3):
        value = np.moveaxis(value, -3, -1)
    value = value[..., :3] if value.shape[-1] == 4 else value
    if value.shape[-1] not in (1, 3) or min(value.shape[-3:-1]) < 12 or not value.size:
        return None
    if value.dtype.kind == "u":
        value = value / np.iinfo(value.dtype).max
    elif name in hints.statistics:
        value = value * hints.statistics[name][1] + hints.statistics[name][0]
    elif value.min() < 0 or value.max() > 1:
        value = (value - value.min()) / (np.ptp(value) or 1)
    pixels = (255 * np.nan_to_num(value).clip(0, 1)).round().astype(np.uint8)
    return np.asarray(pixels.repeat(3 // pixels.shape[-1], axis=-1))


def _mask_ids(name: str, mask: Array, image: Array) -> Array | None:
    """T,H,W of ids, from any layout of ids or planes."""
    if mask.shape[:-1] == image.shape[:-1] and mask.shape[-1] > 1:  # Channels, or tracks, last.
        same = (mask == mask[..., :1]).all() and mask.shape[-1] == 3
        mask = mask[..., 0] if same else np.moveaxis(mask, -1, -3)
    mask = mask[..., 0] if mask.shape[-1] == 1 else mask
    mask = mask if image.ndim == 4 else mask[None]
    if mask.ndim == 4:
        has_planes = name == "mask" and mask.shape[1] > 1
        has_background = has_planes and (mask > 0).any(axis=1).mean() > 0.8
        return drawing.ids_of_planes(mask[:_MAX_FRAMES, int(has_background) :])
    return mask[:_MAX_FRAMES] if mask.ndim == 3 else None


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
        return drawing.with_boxes(under[: len(each)], each)
    if value.ndim < 2:
        return None
    if re.search("mask|segment", name) and (ids := _mask_ids(name, value, image)) is not None:
        aspects = ids.shape[2] / ids.shape[1], image.shape[-2] / image.shape[-3]
        if len(ids) != len(under) or abs(aspects[0] / aspects[1] - 1) > 0.02:  # Cropped apart.
            under = _fitted(np.full((*ids.shape, 3), 64, np.uint8))
        return drawing.with_masks(under, ids)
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


def card(sample: Mapping[str, Any], hints: Hints | None = None) -> Card:
    hints, entries = hints or Hints(), dict(_entries(sample))
    key = str(entries.pop("__key__", ""))
    arrays = {name: value for name, value in entries.items() if isinstance(value, np.ndarray)}
    ordered = sorted(arrays, key=lambda name: name not in ("image", "video"))
    pixels = {name: _pixels(name, arrays[name], hints) for name in ordered}
    images = {name: found for name, found in pixels.items() if found is not None}
    panels = {name: _fitted(image.reshape(-1, *image.shape[-3:])) for name, image in images.items()}
    base = next(iter(images.values()), np.full((HEIGHT, HEIGHT, 3), 64, np.uint8))
    for name in (name for name in ordered if name not in images):
        if (drawn := _overlay(name, arrays[name], base, sample, hints)) is not None:
            panels[name] = drawn
    notes = sorted(entries.keys() - panels.keys(), key=lambda name: (name in arrays, name))
    return Card(key, panels, {name: _note(entries[name]) for name in notes})

"""Draws each field of a sample as its kind says, and describes the others."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ocl_data.errors import DataError
from ocl_data.inspect import drawing, layouts
from ocl_data.inspect.counting import classes_in, entry
from ocl_data.inspect.kinds import PICTURE_FIELDS, channels_last, default_kinds, without_channels
from ocl_data.inspect.layouts import BoxFormat, Names
from ocl_data.inspect.plots import plot
from ocl_data.shards.codecs import video_codec
from ocl_data.types import Array, Kind

HEIGHT = 192
_MAX_FRAMES, _MAX_VIDEO_BYTES, _MAX_PLOTS = 48, 320 << 20, 4


@dataclass
class Hints:
    """What values do not show: the fields' kinds and class names, and what a chain did to them."""

    kinds: dict[str, Kind] = field(default_factory=dict)
    per_frame: Collection[str] = ()
    names: Names = field(default_factory=dict)
    statistics: dict[str, tuple[Sequence[float], Sequence[float]]] = field(default_factory=dict)
    box_formats: dict[str, BoxFormat] = field(default_factory=layouts.BOX_FORMATS.copy)
    steps: Sequence[int] = ()  # Of an episode: the one that each frame of its cameras shows.
    asked: Collection[str] = ()  # Fields that the user named.

    def is_plotted(self, name: str, axes: int) -> bool:
        """A vector for each step is. A single number for each is only if it was asked for."""
        fits = axes == 2 or (axes == 1 and name in self.asked)
        return fits and name in self.per_frame and self.kinds.get(name) == Kind("array")

    @classmethod
    def of(cls, sample: Mapping[str, Any]) -> "Hints":
        """What a sample from `open_shards` carries of its split."""
        source = getattr(sample, "source", {})
        axes = {name: value.ndim for name, value in sample.items() if hasattr(value, "ndim")}
        found = default_kinds(axes, getattr(sample, "members", ()), source)
        names = layouts.class_names(source.get("labels", {}))
        return cls(found | dict(getattr(sample, "kinds", {})), names=names)


class Card(NamedTuple):
    """One sample as it is shown: a picture for each field that has one, and text for the rest."""

    key: str
    panels: dict[str, Array]  # Each is uint8 T,HEIGHT,W,3.
    notes: dict[str, str]
    plots: Collection[str] = ()  # The panels whose frames differ only in a cursor.


def _entries(sample: Mapping[str, Any], kinds: Mapping[str, Kind]) -> Iterator[tuple[str, Any]]:
    """Tensors and video files become arrays, and a dict with boxes gives its entries."""
    for name, value in sample.items():
        if isinstance(value, Mapping) and kinds.get(f"{name}.bbox"):
            yield from _entries({f"{name}.{key}": one for key, one in value.items()}, kinds)
        elif hasattr(value, "detach"):
            value = value.detach().cpu()
            array = (value.float() if value.is_floating_point() else value).numpy()
            is_picture = kinds.get(name) == Kind("image") and array.ndim > 2
            has_bands_first = is_picture and max(array.shape[-3], 4) < array.shape[-1]
            yield name, np.moveaxis(array, -3, -1) if has_bands_first else array
        elif name not in ("__kinds__", "__shapes__"):
            is_file = isinstance(value, bytes) and video_codec(name)
            yield name, _video_frames(value) if is_file else value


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


def _pixels(name: str, value: Array, hints: Hints) -> Array | None:
    """An image or a video as (T,)H,W,3 in uint8. Of more bands, the first three are shown."""
    value = channels_last(value, name in hints.per_frame)
    if value.ndim > 4 and name in hints.per_frame:  # A window with nested offsets.
        value = value.reshape(-1, *value.shape[-3:])
    if value.ndim not in (3, 4):
        return None
    value = value[:_MAX_FRAMES] if value.ndim == 4 else value
    if value.dtype.kind == "f" and name in hints.statistics:
        value = value * hints.statistics[name][1] + hints.statistics[name][0]
    value = value[..., :3] if value.shape[-1] > 2 else value[..., :1].repeat(3, axis=-1)
    if value.dtype == np.uint8:
        return value
    white = 2 ** (8 * value.itemsize) - 1 if value.dtype.kind == "u" else 1
    value = np.nan_to_num(value / float(white), posinf=0, neginf=0)
    if name not in hints.statistics and (value.min() < 0 or value.max() > 1):
        value = (value - value.min()) / (np.ptp(value) or 1)
    return np.asarray((255 * value.clip(0, 1)).round(), np.uint8)


def _object_names(name: str, sample: Mapping[str, Any], hints: Hints) -> list[str]:
    """The class of each object whose boxes or masks are in the field. Empty if that is unknown."""
    for holder in layouts.CLASSES_OF.get(name, ()):
        if (names := hints.names.get(holder)) and (ids := classes_in(entry(sample, holder))):
            return [names.get(n, "") if isinstance(n, int) else n for n in ids]
    return []


def _mask_ids(
    name: str, kind: Kind, sample: Mapping[str, Any], hints: Hints
) -> tuple[Array, dict[int, str]] | None:
    """T,H,W of ids, in which void is -1, and the class names of those ids."""
    mask, objects, classes = sample[name], _object_names(name, sample, hints), hints.names.get(name)
    if kind.name == "ids":
        mask = without_channels(mask)
        ids = mask.reshape(-1, *mask.shape[-2:])[:_MAX_FRAMES].astype(np.int64)
        by_id = dict(enumerate(objects, 1)) if "instances" in sample else {}  # As in MOVi.
        names = {n: text for n, text in (classes or by_id).items() if text}
        return np.where(ids == kind.void, -1, ids), names
    mask = mask[..., 0] if mask.shape[-1] == 1 else mask
    if mask.ndim < 3:
        return None
    planes = mask.reshape(-1, *mask.shape[-3:])[:_MAX_FRAMES, int(kind.background) :]
    if classes and mask.dtype.kind in "iu":  # Each plane holds its class id.
        objects = [classes.get(n, "") if n else "" for n in planes.max(axis=(0, 2, 3)).tolist()]
    named = len(objects) == planes.shape[1] < 255
    names = {n: text for n, text in enumerate(objects, 1) if named and text}
    return drawing.ids_of_planes(planes), names


def _unlabelled(ids: Array, sample: Mapping[str, Any]) -> Array:
    """For each frame of a mask, whether it has no labels."""
    flags = np.asarray(sample.get(layouts.LABELLED, ()))
    if flags.dtype == bool and flags.ndim == 1 and len(flags[:_MAX_FRAMES]) == len(ids):
        return ~flags[:_MAX_FRAMES]
    return np.asarray((ids < 0).all(axis=(1, 2)))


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


def _boxes(name: str, image: Array, sample: Mapping[str, Any], hints: Hints) -> Array | None:
    value, is_video = sample[name], image.ndim == 4
    if value.shape[-1] != 4 or value.ndim > 2 + is_video:
        return None
    under = _fitted(image if is_video else image[None])
    boxes = drawing.corners(value, hints.box_formats.get(name, BoxFormat()), *image.shape[-3:-1])
    each = boxes[: len(under)] if boxes.ndim == 3 else np.stack([boxes] * len(under))
    drawn = drawing.with_boxes(under[: len(each)], each)
    if len(names := _object_names(name, sample, hints)) == each.shape[1]:
        return drawing.with_tags(drawn, drawing.box_tags(each, names))
    return drawn


def _flow(name: str, sample: Mapping[str, Any]) -> Array | None:
    value = sample[name]
    if value.ndim < 3 or 2 not in (value.shape[-1], value.shape[-3]):
        return None
    flow = value if value.shape[-1] == 2 else np.moveaxis(value, -3, -1)
    flow = flow.reshape(-1, *flow.shape[-3:])[:_MAX_FRAMES].astype(float)
    if value.dtype.kind == "u":  # Quantised, so 0 is not standstill.
        metadata = sample.get("metadata")
        if isinstance(metadata, Mapping) and f"{name}_range" in metadata:
            low, high = map(float, metadata[f"{name}_range"])
            flow = flow / 65535 * (high - low) + low
        else:
            flow -= np.median(flow)
    return _fitted(drawing.flow_colours(flow))


def _panel(
    name: str, kind: Kind, image: Array, sample: Mapping[str, Any], hints: Hints
) -> Array | None:
    """None if the field is of no kind that can be drawn, or its axes do not fit its kind."""
    if kind.name in ("ids", "planes") and (found := _mask_ids(name, kind, sample, hints)):
        return _mask_panel(*found, image, _unlabelled(found[0], sample))
    if kind.name == "boxes":
        return _boxes(name, image, sample, hints)
    if kind.name == "depth":
        depth = without_channels(sample[name])
        frames = depth.reshape(-1, *depth.shape[-2:])[:_MAX_FRAMES]
        return _fitted(drawing.depth_colours(frames.astype(float)))
    return _flow(name, sample) if kind.name == "flow" else None


def _plots(sample: Mapping[str, Any], hints: Hints) -> dict[str, Array]:
    """Of the first few vectors in the order of their names, or of all that were asked for."""
    arrays = {n: v for n, v in sorted(sample.items()) if isinstance(v, np.ndarray) and v.size}
    found = [n for n, v in arrays.items() if v.dtype.kind in "biuf" and hints.is_plotted(n, v.ndim)]
    found = [name for name in found if arrays[name].dtype != bool or name in hints.asked]
    return {
        name: plot(arrays[name].reshape(len(arrays[name]), -1), HEIGHT, hints.steps)
        for name in (found if hints.asked else found[:_MAX_PLOTS])
    }


def _note(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.dtype.kind == "U" and value.size > 12:
        runs = itertools.groupby(value.ravel().tolist())  # Such as the task of each step.
        return "\n".join(text for text, _ in itertools.islice(runs, 12))
    if isinstance(value, np.ndarray):
        small = not value.ndim or (value.size <= 12 and value.dtype.kind != "f")
        return str(value.tolist()) if small else f"{value.dtype} {list(value.shape)}"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(item.strip() for item in value)
    return value if isinstance(value, str) else textwrap.shorten(repr(value), 120)


def _counted(number: int, count: int, names: Mapping[int, str]) -> str:
    """Such as `3 x person (1)`."""
    text = f"{names[number]} ({number})" if number in names else str(number)
    return f"{count} x {text}" if count > 1 else text


def _class_notes(sample: Mapping[str, Any], masks: Collection[str], names: Names) -> dict[str, str]:
    """For each field that holds ids with names, those names."""
    notes = {}
    for name, table in names.items():
        value = entry(sample, name)
        if name in masks and value.dtype.kind in "iu":
            value = [n for n in np.unique(value).tolist() if n or n in table]
        ids = [n for n in classes_in(value) or () if isinstance(n, int)]
        if any(n in table for n in ids):
            notes[name] = ", ".join(_counted(n, k, table) for n, k in Counter(ids).items())
    return notes


def _is_drawable(value: Any) -> bool:
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return is_numeric and value.ndim > 1 and value.size > 0


def card(sample: Mapping[str, Any], hints: Hints | None = None) -> Card:
    hints = hints or Hints.of(sample)
    files = [name for name, value in sample.items() if isinstance(value, bytes)]
    kinds = dict.fromkeys((*PICTURE_FIELDS, *files), Kind("image")) | hints.kinds
    entries = dict(_entries(sample, kinds))
    key = str(entries.pop("__key__", ""))
    arrays = [name for name in entries if name in kinds and _is_drawable(entries[name])]
    arrays.sort(key=lambda name: name not in PICTURE_FIELDS)
    pictures = ((n, _pixels(n, entries[n], hints)) for n in arrays if kinds[n].name == "image")
    images = {name: image for name, image in pictures if image is not None}
    panels = {name: _fitted(image.reshape(-1, *image.shape[-3:])) for name, image in images.items()}
    first = next(iter(images.values()), np.full((HEIGHT, HEIGHT, 3), 64, np.uint8))
    for name in arrays:
        under = images.get(kinds[name].of or "", first)
        if (drawn := _panel(name, kinds[name], under, entries, hints)) is not None:
            panels[name] = drawn
    masks = [name for name in arrays if kinds[name].name in ("ids", "planes")]
    panels |= (plots := _plots(entries, hints))
    named = _class_notes(entries, masks, hints.names)
    rest = sorted(entries.keys() - {*panels, *named})
    rest.sort(key=lambda name: isinstance(entries[name], np.ndarray))
    rest.sort(key=lambda name: kinds.get(name) != Kind("text"))
    return Card(key, panels, named | {name: _note(entries[name]) for name in rest}, list(plots))

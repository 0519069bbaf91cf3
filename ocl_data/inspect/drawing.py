"""Draws masks, boxes, flow and depth. Everything here is uint8 T,H,W,3."""

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ocl_data.inspect.layouts import BoxFormat
from ocl_data.types import Array

_PALETTE = np.array(
    [colorsys.hsv_to_rgb(n * 0.618 % 1, (0.9, 0.6)[n // 8 % 2], 1) for n in range(256)]
)
_PALETTE = (255 * _PALETTE).astype(np.uint8)
_PALETTE[255] = 255  # The id of pixels that are left unlabelled.


class Tag(NamedTuple):
    """A class name, centred on a point whose coordinates run from 0 to 1."""

    text: str
    x: float
    y: float
    colour: int  # An index of the palette.


def resized(frames: Array, height: int, width: int) -> Array:
    shrinks = frames.ndim == 4 and height < frames.shape[1]
    method = cv2.INTER_AREA if shrinks else cv2.INTER_NEAREST_EXACT
    return np.stack([cv2.resize(frame, (width, height), interpolation=method) for frame in frames])


def ids_of_planes(planes: Array) -> Array:
    """T,K,H,W to T,H,W, where plane k has the id k + 1 and smaller objects lie on top."""
    on, ids = planes > 0, np.zeros((len(planes), *planes.shape[2:]), np.uint8)
    for plane in np.argsort(-on.sum(axis=(0, 2, 3)), kind="stable"):
        ids[on[:, plane]] = plane % 254 + 1
    return ids


def palette_ids(ids: Array) -> Array:
    """Any ids as uint8, with negative ones as void. If some do not fit, all are numbered anew."""
    if ids.max() > 254:
        ids = np.where(ids > 0, np.unique(ids[ids > 0]).searchsorted(ids) % 254 + 1, ids)
    return np.where(ids < 0, np.uint8(255), ids).astype(np.uint8)


def with_masks(frames: Array, ids: Array) -> Array:
    """Tints every id but 0, and draws its outline in full colour."""
    ids = resized(palette_ids(ids), *frames.shape[1:3])
    neighbours = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    edges = np.stack([cv2.morphologyEx(frame, cv2.MORPH_GRADIENT, neighbours) for frame in ids])
    share = np.where(ids == 0, 0, np.where(edges, 1, 0.55))[..., None]
    dimmed = frames * np.where(ids == 0, 0.6, 1)[..., None]
    return np.asarray(dimmed * (1 - share) + _PALETTE[ids] * share, np.uint8)


def mask_tags(ids: Array, names: dict[int, str]) -> list[list[Tag]]:
    """For each frame of T,H,W: a tag deep inside each named id, the largest region first."""
    tags: list[list[Tag]] = []
    for frame, colours in zip(ids, palette_ids(ids), strict=True):
        found, areas = np.unique(frame, return_counts=True)
        tags.append([])
        for number in (n for n in found[np.argsort(-areas, kind="stable")].tolist() if n in names):
            inside = np.pad(frame == number, 1).view(np.uint8)
            depth = cv2.distanceTransform(inside, cv2.DIST_L2, 3)[1:-1, 1:-1]
            y, x = divmod(int(depth.argmax()), depth.shape[1])
            tags[-1].append(Tag(names[number], x / frame.shape[1], y / len(frame), colours[y, x]))
    return tags


def box_tags(boxes: Array, names: Sequence[str]) -> list[list[Tag]]:
    """For each frame of relative corners T,K,4: a tag on top of each box, the largest first."""
    tags: list[list[Tag]] = []
    for found in boxes:
        areas = (found[:, 2:] - found[:, :2]).clip(0).prod(axis=1)
        shown = [n for n in np.argsort(-areas, kind="stable") if areas[n] > 0 and names[n]]
        tags.append([Tag(names[n], found[n, ::2].mean(), found[n, 1], n % 254 + 1) for n in shown])
    return tags


def with_tags(frames: Array, tags: Sequence[Sequence[Tag]]) -> Array:
    """A tag that would cover an earlier one is left out."""
    font, drawn, (height, width) = ImageFont.load_default(11), [], frames.shape[1:3]
    for frame, some in zip(frames, tags, strict=True):
        picture, taken = Image.fromarray(frame), np.zeros((height, width), bool)
        pen = ImageDraw.Draw(picture)
        for tag in some:
            text = " ".join(tag.text.split())
            wide, high = int(font.getlength(text)) + 4, 13
            left = max(min(round(tag.x * width - wide / 2), width - wide), 0)
            top = max(min(round(tag.y * height - high / 2), height - high), 0)
            if not (place := taken[top : top + high, left : left + wide]).any():
                place[:] = True
                colour = tuple((_PALETTE[tag.colour] // 2 + 128).tolist())
                pen.rectangle((left, top, left + wide - 1, top + high - 1), colour)
                pen.text((left + 2, top - 1), text, "black", font)
        drawn.append(np.asarray(picture))
    return np.stack(drawn)


def as_unlabelled(frames: Array) -> Array:
    """Grey, hatched and named, so that a frame without a mask cannot pass for an empty one."""
    rows, columns = np.indices(frames.shape[1:3])
    grey = frames.mean(axis=-1) * 0.5 + np.where((rows + columns) % 16 < 2, 112, 32)
    hatched = grey.astype(np.uint8)[..., None].repeat(3, axis=-1)
    return with_tags(hatched, [[Tag("unlabelled", 0.5, 0.5, 255)]] * len(frames))


def corners(boxes: Array, stored: BoxFormat, height: int, width: int) -> Array:
    """...,4 as x1, y1, x2, y2 from 0 to 1."""
    boxes = boxes.astype(float)
    if stored.order == "yxyx":
        boxes = boxes[..., [1, 0, 3, 2]]
    if stored.order == "cxcywh":
        boxes[..., :2] -= boxes[..., 2:] / 2
    if stored.order.endswith("wh"):
        boxes[..., 2:] += boxes[..., :2]
    return boxes if stored.is_relative else boxes / [width, height, width, height]


def with_boxes(frames: Array, boxes: Array) -> Array:
    """`boxes` are relative corners, T,K,4."""
    drawn = frames.copy()
    for frame, found in zip(drawn, boxes * (frames.shape[2:0:-1] * 2), strict=True):
        for number, (left, top, right, bottom) in enumerate(found.round().astype(int).tolist()):
            if right > max(left, 0) and bottom > top:
                colour = _PALETTE[number % 254 + 1].tolist()
                cv2.rectangle(frame, (left, top), (right, bottom), colour, 2)
    return drawn


def flow_colours(flow: Array) -> Array:
    """T,H,W,2 as hue for the direction and saturation for the speed, so that rest is white."""
    speed = np.hypot(flow[..., 0], flow[..., 1])
    hue = np.arctan2(flow[..., 0], flow[..., 1]) % (2 * np.pi) * 90 / np.pi
    hsv = np.stack([hue, 255 * speed / (speed.max() or 1), np.full_like(hue, 255)], axis=-1)
    return np.stack([cv2.cvtColor(frame, cv2.COLOR_HSV2RGB) for frame in hsv.astype(np.uint8)])


def depth_colours(depth: Array) -> Array:
    """T,H,W from warm for near to cold for far."""
    near, far = np.percentile(depth, [1, 99])
    levels = 255 * (1 - np.clip((depth - near) / (far - near or 1), 0, 1))
    maps = (cv2.applyColorMap(frame, cv2.COLORMAP_TURBO) for frame in levels.astype(np.uint8))
    return np.stack([frame[..., ::-1] for frame in maps])

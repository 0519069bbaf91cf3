"""Reads labelme's JSON files, and draws their shapes as labelme's own export does."""

import base64
import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from PIL import Image, ImageDraw

from ocl_data.convert.files import Files
from ocl_data.convert.formats import pictures
from ocl_data.convert.formats.text import decode_text, read_json
from ocl_data.errors import DataError
from ocl_data.types import Array

BACKGROUND, IGNORE = "_background_", "__ignore__"
_POINTS = {  # The fewest and the most that each type of shape has.
    "polygon": (3, math.inf),
    "oriented_rectangle": (4, 4),
    "rectangle": (2, 2),
    "circle": (2, 2),
    "line": (2, 2),
    "linestrip": (2, math.inf),
    "point": (1, 1),
    "mask": (2, 2),
}
_LINE_WIDTH, _POINT_RADIUS = 10, 5
_FARTHEST = 1 << 20  # Pillow takes time in proportion to a shape's extent.


class LabelmeShape(msgspec.Struct):
    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: str | None = None


class LabelmeFile(msgspec.Struct, rename="camel"):
    shapes: list[LabelmeShape]
    image_data: str | None = None
    image_height: int | None = None
    image_width: int | None = None

    @property
    def size(self) -> pictures.Size | None:
        if self.image_height and self.image_width:
            return self.image_height, self.image_width
        return None

    def numbers(self) -> Iterator[int]:
        """Each shape's object, from 1. Shapes of one label and one group are one object."""
        found: dict[Any, int] = {}
        for place, shape in enumerate(self.shapes):
            group = place if shape.group_id is None else (shape.label, shape.group_id)
            yield found.setdefault(group, len(found) + 1)


def is_labelme(files: Files, path: str) -> bool:
    found: Any = read_json(files.parse(path, decode_text).strip("\x1a"), files.where(path), Any)
    return isinstance(found, dict) and {"shapes", "imagePath"} <= found.keys()


def read_labelme(files: Files, path: str) -> LabelmeFile:
    where = files.where(path)
    found: LabelmeFile = read_json(files.parse(path, decode_text), where, LabelmeFile)
    for number, shape in enumerate(found.shapes, 1):
        shape.label = shape.label.strip()
        kind, place = shape.shape_type or "polygon", f"{where}: shape {number} ({shape.label!r})"
        if kind not in _POINTS:
            raise DataError(f"{place} has the type {kind!r}, which has no area. Remove it.")
        if not _POINTS[kind][0] <= len(shape.points) <= _POINTS[kind][1]:
            raise DataError(f"{place} is a {kind} of {len(shape.points)} points. Draw it again.")
        if np.abs(shape.points).max() > _FARTHEST:
            raise DataError(f"{place} lies far outside the picture. Draw it again.")
    return found


def from_base64(text: str | None, where: str) -> bytes:
    with pictures.decoding(where):
        return base64.b64decode(text or "")


def draw(shape: LabelmeShape, size: pictures.Size, where: str) -> Array:
    """H,W, true where the shape lies."""
    image = Image.new("L", size[::-1])
    pen, points, kind = ImageDraw.Draw(image), shape.points, shape.shape_type
    (x, y), (left, top), (right, bottom) = points[0], np.min(points, 0), np.max(points, 0)
    if kind in ("circle", "point"):
        radius = math.dist(*points) if kind == "circle" else _POINT_RADIUS
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), 1, 1)
    elif kind == "rectangle":
        pen.rectangle((left, top, right, bottom), 1, 1)
    elif kind in ("line", "linestrip"):
        pen.line(points, 1, _LINE_WIDTH, "curve")
    elif kind == "mask":
        where = f"{where}: the mask of {shape.label!r}"
        with pictures.opened(from_base64(shape.mask, where), where) as patch:
            image.paste(patch.convert("L"), (round(x), round(y)))
    else:
        pen.polygon(points, 1, 1)
    return np.asarray(image).astype(bool)

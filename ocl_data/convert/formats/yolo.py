"""Reads YOLO's polygons and its YAML file, and draws the polygons as Ultralytics does."""

from typing import Any, NamedTuple

import numpy as np
import yaml

from ocl_data.convert.files import Files
from ocl_data.convert.formats.pictures import Size
from ocl_data.convert.formats.text import decode_text, read_lines
from ocl_data.errors import DataError
from ocl_data.types import Array

_MOST_CLASSES = 65_000  # With the background, their ids fit 16 bits.
_AS_TEXT = "To store the labels as text, pass `--layout paired`."


class Polygon(NamedTuple):
    category: int
    points: Array  # N,2 of x and y, as shares of the width and the height.


def read_settings(files: Files, path: str) -> dict[str, Any]:
    """The YAML file's entries, with every value as text: a class may be called `no` or `007`."""
    try:
        found = yaml.load(files.parse(path, decode_text).strip("\x1a"), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(
            f"{files.where(path)} is not valid YAML: {' '.join(str(error).split())}. Correct it, "
            "or leave it out with --ignore."
        ) from None
    return found if isinstance(found, dict) else {}


def class_names(settings: dict[str, Any], where: str) -> list[str]:
    if "kpt_shape" in settings:
        raise DataError(f"{where} is of a dataset of keypoints, which give no masks. {_AS_TEXT}")
    names = settings["names"]
    if isinstance(names, dict):
        numbered = {int(key): name for key, name in names.items() if key.isdecimal()}
        names = [numbered.get(number) for number in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise DataError(f"{where}: `names` must list the classes, or number them from 0 on.")
    if settings.get("nc", str(len(names))) != str(len(names)):
        raise DataError(f"{where} has {len(names)} names, but another `nc`. Correct one.")
    return names


def _numbers(line: str) -> Array | None:
    try:
        return np.array(line.split(), np.float32)
    except ValueError:
        return None


def looks_like_labels(files: Files, path: str) -> bool | None:
    """Whether its first line is a class with a polygon. None for an empty file."""
    line = next(filter(None, files.parse(path, read_lines)), None)
    if line is None:
        return None
    return (values := _numbers(line)) is not None and len(values) > 5 and len(values) % 2 == 1


def read_polygons(files: Files, path: str, classes: int | None) -> list[Polygon]:
    """`classes` is their number, if it is known. A repeated line counts once."""
    found = {}
    for number, line in enumerate(files.parse(path, read_lines), 1):
        if not line or line.startswith("#"):
            continue
        place, values = f"{files.where(path)}, line {number},", _numbers(line)
        if values is not None and len(values) == 5:
            raise DataError(
                f"{place} is a box, which has no outline and gives no mask. Export polygons. "
                + _AS_TEXT
            )
        if values is None or len(values) < 7 or len(values) % 2 == 0:
            raise DataError(
                f"{place} is {line[:40]!r}. Write a class, and the x and y of three or more "
                "points, with spaces between and with decimal points."
            )
        if not (values[0].is_integer() and 0 <= values[0] < (classes or _MOST_CLASSES)):
            known = f"from 0 to {classes - 1}, as their names are" if classes else "from 0 on"
            raise DataError(f"{place} has the class {line.split()[0]}. Number them {known}.")
        if not (np.abs(values[1:] - 0.5) < 1.5).all():  # CVAT lets a shape overhang the picture.
            raise DataError(
                f"{place} has coordinates up to {np.abs(values[1:]).max():g}. Write them as shares "
                "of the picture's width and height, from 0 to 1."
            )
        found[values.tobytes()] = Polygon(int(values[0]), values[1:].reshape(-1, 2))
    return list(found.values())


def draw(polygon: Polygon, size: Size) -> Array:
    """H,W, true where the polygon lies."""
    import cv2

    corners = (polygon.points * np.array(size[::-1], np.float32)).astype(np.int32)
    return np.asarray(cv2.fillPoly(np.zeros(size, np.uint8), [corners], (1,)), bool)

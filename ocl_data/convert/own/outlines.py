"""Draws a folder's polygons, from labelme or in YOLO's format, as masks of objects and classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocl_data.convert.files import Files
from ocl_data.convert.formats import labelme, yolo
from ocl_data.convert.formats.pictures import Size
from ocl_data.errors import DataError
from ocl_data.types import Array

OBJECTS, CLASSES = "mask", "classes"  # The fields.


@dataclass(frozen=True)
class Outlines:
    """`field` holds the polygons, `names` are the classes from 0, and no id is above `highest`."""

    files: Files
    tool: str
    field: str
    names: tuple[str, ...]
    highest: int

    @classmethod
    def of_yolo(
        cls, files: Files, field: str, paths: Sequence[str], names: Sequence[str]
    ) -> "Outlines":
        """YOLO's class n gets the id n + 1, since 0 is the background."""
        most, classes = 0, len(names)
        for path in paths:
            found = yolo.read_polygons(files, path, len(names) or None)
            most = max(most, len(found))
            classes = max([classes, *(polygon.category + 1 for polygon in found)])
        names = ("background", *(names or map(str, range(classes))))
        return cls(files, "yolo", field, names, max(most, classes))

    @classmethod
    def of_labelme(
        cls, files: Files, field: str, paths: Sequence[str], listed: Sequence[str] | None
    ) -> "Outlines":
        """Classes are numbered as they are `listed`, or else in sorted order."""
        most, seen, special = 0, set[str](), (labelme.BACKGROUND, labelme.IGNORE)
        for path in paths:
            found = labelme.read_labelme(files, path)
            most = max(most, len(found.shapes))
            seen.update(shape.label for shape in found.shapes)
            if listed and (unknown := sorted(seen.difference(listed, special))):
                raise DataError(
                    f"{files.where(path)} has the label {unknown[0]!r}, which labels.txt lacks. "
                    "Add it, or leave that list out with --ignore."
                )
        names = [name for name in listed or sorted(seen) if name not in special]
        return cls(files, "labelme", field, (labelme.BACKGROUND, *names), max(most, len(names)))

    @property
    def _dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(self.highest + 1)

    @property
    def void(self) -> int | None:
        return int(np.iinfo(self._dtype).max) if self.tool == "labelme" else None

    def blank(self, size: Size) -> dict[str, Array]:
        return {name: np.zeros((*size, 1), self._dtype) for name in (OBJECTS, CLASSES)}

    def from_yolo(self, path: str, size: Size) -> dict[str, Array]:
        """Objects are numbered by their lines, and a smaller one lies over a larger."""
        polygons, made = yolo.read_polygons(self.files, path, None), self.blank(size)
        areas = [np.count_nonzero(yolo.draw(polygon, size)) for polygon in polygons]
        for n in sorted(range(len(polygons)), key=lambda n: -areas[n]):
            covered = self._on_the_picture(yolo.draw(polygons[n], size), path, n)
            made[OBJECTS][covered], made[CLASSES][covered] = n + 1, polygons[n].category + 1
        return made

    def from_labelme(self, found: labelme.LabelmeFile, path: str, size: Size) -> dict[str, Array]:
        """A later shape lies over an earlier one."""
        made, where = self.blank(size), self.files.where(path)
        for n, (shape, number) in enumerate(zip(found.shapes, found.numbers(), strict=True)):
            covered = self._on_the_picture(labelme.draw(shape, size, where), path, n)
            if shape.label == labelme.IGNORE:
                made[OBJECTS][covered] = made[CLASSES][covered] = self.void
            else:
                made[CLASSES][covered] = category = self.names.index(shape.label)
                made[OBJECTS][covered] = number if category else 0
        return made

    def _on_the_picture(self, covered: Array, path: str, number: int) -> Array:
        if not covered.any():
            raise DataError(
                f"{self.files.where(path)}: shape {number + 1} covers no pixel of its picture. "
                "Correct or remove it."
            )
        return covered

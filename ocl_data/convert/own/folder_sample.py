"""Makes one sample of its files in a user's folder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocl_data.convert import notes
from ocl_data.convert.files import Files
from ocl_data.convert.formats import labelme
from ocl_data.convert.formats.masks import MaskReader
from ocl_data.convert.formats.pictures import Annotated, Picture, picture_of, read_picture
from ocl_data.convert.formats.text import as_utf8_json, decode_text
from ocl_data.convert.own import layouts
from ocl_data.convert.own.outlines import Outlines
from ocl_data.convert.own.survey import SampleFiles
from ocl_data.convert.source import as_key
from ocl_data.errors import DataError
from ocl_data.shards.codecs import codec_of
from ocl_data.shards.write.encoding import TextFile
from ocl_data.types import Array, Sample


def _other_file(files: Files, field: str, path: str) -> tuple[str, Any]:
    data, extension, where = files.read(path), layouts.split_extension(path)[1], files.where(path)
    name = extension if extension.partition(".")[0] == field else f"{field}.{extension}"
    kind = "" if extension.endswith(".gz") else codec_of(name).kind
    if kind in ("text", "int"):
        return name, TextFile(re.sub("\r\n?", "\n", decode_text(data, where)).encode())
    return name, as_utf8_json(data, where) if kind == "json" else data


@dataclass(frozen=True)
class MakeFolderSample:
    """`picture` is the field that outlines lie on, and `blank` the label that needs no mask."""

    files: Files
    exif: str | None
    masks: Mapping[str, MaskReader]
    check_sizes: bool
    classes: Mapping[str, int]
    picture: str
    outlines: Outlines | None
    blank: str | None

    def __call__(self, given: SampleFiles) -> Sample:
        sample: Sample = {"__key__": as_key(given.key)}
        paths, annotations, noted = {}, list[Annotated](), []
        for field, path in given.paths.items():
            if field in self.masks:
                sample[f"{field}.npy.gz"], annotated, note = self.masks[field](path)
                annotations.append(annotated if self.check_sizes else Annotated(annotated.what))
                noted.append(note)
            elif layouts.is_picture(path):
                paths[field] = path
            else:
                sample.update([_other_file(self.files, field, path)])
                if layouts.kind_by_name(field) != "text":  # It may hold coordinates.
                    annotations.append(Annotated(path))
        pictures: dict[str, Picture] = {}
        if self.outlines:
            pictures, drawn = self._outlined(self.outlines, given, annotations)
            sample |= {f"{name}.npy.gz": ids for name, ids in drawn.items()}
        for field, path in paths.items():
            others = [Annotated(other) for other in paths.values() if other != path]
            if field not in pictures:
                pictures[field] = read_picture(self.files, path, self.exif, annotations + others)
        for field, picture in pictures.items():
            sample[f"{field}.{picture.extension}"] = picture.data
            noted.append(picture.note)
        if given.label is not None:
            sample["label.cls"] = self.classes[given.label]
            if given.label == self.blank and self.picture in pictures:
                for field in self.masks.keys() - given.paths.keys():
                    size = pictures[self.picture].size
                    sample[f"{field}.npy.gz"] = np.zeros((*size, 1), np.uint8)
        return sample | {"__origin__": notes.origin(", ".join(given.paths.values()), *noted)}

    def _outlined(
        self, outlines: Outlines, given: SampleFiles, annotations: list[Annotated]
    ) -> tuple[dict[str, Picture], dict[str, Array]]:
        """The picture and its masks. Both tools show a picture upright."""
        path, source = given.paths.get(self.picture), given.paths.get(outlines.field)
        exif = self.exif or "apply"
        if outlines.tool == "yolo" and path:
            picture = read_picture(self.files, path, exif, annotations)
            size = picture.size
            drawn = outlines.from_yolo(source, size) if source else outlines.blank(size)
            return {self.picture: picture}, drawn
        if outlines.tool == "yolo" or source is None:
            return {}, {}
        found, where = labelme.read_labelme(self.files, source), self.files.where(source)
        annotations = [*annotations, Annotated(f"its annotation {source}", found.size)]
        if path:
            picture = read_picture(self.files, path, exif, annotations)
        elif found.image_data:
            where = f"The picture in {where}"
            picture = picture_of(
                labelme.from_base64(found.image_data, where), where, exif, annotations
            )
        else:
            raise DataError(f"{where} holds no picture, and none has its name. Put it beside it.")
        return {self.picture: picture}, outlines.from_labelme(found, source, picture.size)

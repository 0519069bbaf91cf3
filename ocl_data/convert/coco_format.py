"""COCO's annotation format, shared by COCO itself and by users' exports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ocl_data.convert import pictures, rle
from ocl_data.convert.files import Files
from ocl_data.convert.source import as_key
from ocl_data.convert.text import read_json
from ocl_data.errors import DataError
from ocl_data.shards.codecs.image import image_size
from ocl_data.types import Sample

METADATA = ("instance_category", "instance_area", "instance_iscrowd", "stuff_category")
Id = int | str


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    height: int | None = None
    width: int | None = None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    id: Id | None = None
    category_id: int | None = None
    iscrowd: bool | float | None = None
    area: float | None = None
    bbox: tuple[float, ...] | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")  # Parsed by the worker that draws it.
    caption: str | None = None


class Category(msgspec.Struct):
    id: int
    name: str = ""


class _File(msgspec.Struct):
    images: list[Image]
    annotations: list[Annotation] | None = None
    categories: list[Category] | None = None


class Record(NamedTuple):
    """One image with its annotations by field prefix: `instance`, `stuff` or `caption`."""

    image: Image
    annotations: dict[str, list[Annotation]]
    category_dtype: str = "uint8"


class Annotations:
    """The images and annotations of one or more files."""

    def __init__(self) -> None:
        self.images: dict[str, Image] = {}
        self.categories: dict[int, str] = {}
        self._by_image: dict[str, dict[str, list[Annotation]]] = {}
        self._ids: set[int] = set()

    def add(self, text: str, where: str, prefix: str = "instance", crowds: bool = True) -> None:
        file: _File = read_json(text, where, _File)
        own = {str(image.id): image for image in file.images}
        if len(own) != len(file.images):
            twice = next(image.id for image in file.images if own[str(image.id)] is not image)
            raise DataError(f"{where} has two images with the id {twice!r}. Renumber one.")
        self.images = own | self.images
        self.categories |= {category.id: category.name for category in file.categories or ()}
        for number, entry in enumerate(file.annotations or ()):
            at = f"{where}: annotation {number}"
            if str(entry.image_id) not in own:
                raise DataError(
                    f"{at} is of the image {entry.image_id!r}, which `images` does not list. "
                    "Add the image or remove the annotation."
                )
            if entry.category_id is None and entry.caption is None:
                raise DataError(f"{at} has neither `category_id` nor `caption`. Add one.")
            kinds = self._by_image.setdefault(str(entry.image_id), {})
            if entry.caption is not None:
                kinds.setdefault("caption", []).append(entry)
            if entry.category_id is not None and (crowds or not entry.iscrowd):
                kinds.setdefault(prefix, []).append(entry)
                self._ids.add(entry.category_id)

    def records(self, images: Sequence[Image]) -> list[Record]:
        small = all(0 <= number <= 255 for number in self._ids | set(self.categories))
        dtype = "uint8" if small else "int64"
        return [Record(image, self._by_image.get(str(image.id), {}), dtype) for image in images]


@dataclass(frozen=True)
class MakeSample:
    """Makes a sample of a record, whose image lies in `folder` of `files`."""

    files: Files
    folder: str = ""

    def __call__(self, record: Record) -> Sample:
        image = record.image
        path = "/".join(filter(None, (self.folder, image.file_name.replace("\\", "/"))))
        where = self.files.where(path)
        name, data = pictures.image_entry("image", path, self.files.read(path), where)
        sample: Sample = {"__key__": as_key(image.id), "__origin__": path, name: data}
        for prefix, entries in record.annotations.items():
            if prefix == "caption":
                sample["caption"] = [entry.caption for entry in entries]
                continue
            if image.height and image.width:
                pictures.check_size(data, image.height, image.width, where)
            objects = _objects(entries, image_size(data), record.category_dtype, where)
            sample |= {f"{prefix}_{field}": value for field, value in objects.items()}
        sample.pop("stuff_iscrowd", None)
        return sample


def _objects(
    entries: Sequence[Annotation], size: tuple[int, int], dtype: str, where: str
) -> Mapping[str, Any]:
    masks = np.zeros((len(entries), *size), np.uint8)
    boxes = np.zeros((len(entries), 4), np.float32)
    for entry, mask, box in zip(entries, masks, boxes, strict=True):
        try:
            rle.draw(msgspec.json.decode(entry.segmentation), mask)
            if entry.bbox and len(entry.bbox) != 4:
                raise ValueError(f"its bbox {entry.bbox} is not x, y, width, height")
        except (ValueError, msgspec.DecodeError) as error:
            raise DataError(
                f"{where}: annotation {entry.id!r} cannot be used: {error}. Correct or remove it."
            ) from error
        if entry.bbox:
            box[:] = entry.bbox
        elif mask.any():
            rows, columns = np.nonzero(mask)
            box[:] = columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1
    areas = [m.sum() if e.area is None else e.area for e, m in zip(entries, masks, strict=True)]
    return {
        "mask.npy.gz": masks[..., None],
        "bbox": boxes,
        "category": np.array([entry.category_id for entry in entries], dtype),
        "area": np.array(areas, np.float32),
        "iscrowd": np.array([bool(entry.iscrowd) for entry in entries]),
    }

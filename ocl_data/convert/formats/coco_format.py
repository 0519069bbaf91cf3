"""COCO's annotation format, shared by COCO itself and by users' exports."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated as Bounded
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ocl_data.convert import notes
from ocl_data.convert.files import Files
from ocl_data.convert.formats import rle
from ocl_data.convert.formats.pictures import Annotated, read_picture
from ocl_data.convert.formats.text import read_json
from ocl_data.convert.source import as_key
from ocl_data.errors import DataError
from ocl_data.shards.codecs import codec_of
from ocl_data.shards.codecs.runs import Runs
from ocl_data.types import Array, Sample

log = logging.getLogger(__name__)
METADATA = ("instance_category", "instance_area", "instance_iscrowd", "stuff_category")
Id = int | str
CategoryId = Bounded[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]  # Stored as int64.


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    height: int | None = None
    width: int | None = None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    id: Id | None = None
    category_id: CategoryId | None = None
    iscrowd: bool | float | None = None
    area: float | None = None
    bbox: tuple[float, ...] | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")  # Parsed by the worker that draws it.
    caption: str | None = None


class Category(msgspec.Struct):
    id: CategoryId
    name: str | None = None
    type: Any = None  # In EntitySeg, `thing` or `stuff`.


class _File(msgspec.Struct):
    images: list[Image]
    annotations: list[Annotation] | None = None
    categories: list[Category] | None = None


class Record(NamedTuple):
    """One image with its annotations by field prefix: `instance`, `stuff` or `caption`."""

    image: Image
    annotations: dict[str, list[Annotation]]
    category_dtype: str = "uint8"
    zero_class: int | None = None  # If set, `instance_class` is stored, with this for category 0.


def _dtype_for(largest: int) -> type:
    return np.uint8 if largest <= 255 else np.int32 if largest < 1 << 31 else np.int64


def is_outline(text: msgspec.Raw) -> bool:
    return len(text) > 64 or bool(re.search(rb"\d|counts", bytes(text)))


class Annotations:
    """The images and annotations of one or more files."""

    def __init__(self) -> None:
        self.images: dict[str, Image] = {}
        self.categories: dict[int, str] = {}
        self._by_image: dict[str, dict[str, list[Annotation]]] = {}
        self._types: dict[str, str] = {}
        self._ids: set[int] = set()
        self.objects = self.outlined = 0

    def add(self, text: str, where: str, prefix: str = "instance", crowds: bool = True) -> None:
        file: _File = read_json(text, where, _File)
        own = {str(image.id): image for image in file.images}
        if len(own) != len(file.images):
            twice = next(image.id for image in file.images if own[str(image.id)] is not image)
            raise DataError(f"{where} has two images with the id {twice!r}. Renumber one.")
        self.images = own | self.images
        self.categories |= {category.id: category.name or "" for category in file.categories or ()}
        for category in file.categories or ():
            if category.type in ("thing", "stuff"):
                self._types[str(category.id)] = category.type
            if category.name and category.name != (name := self.categories[category.id]):
                log.warning(
                    "%s: the categories %r and %r both have the id %d, which is taken for %r.",
                    *(where, category.name, name, category.id, name),
                )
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
                self.objects += 1
                self.outlined += is_outline(entry.segmentation)

    @property
    def zero_class(self) -> int | None:
        """The number for category 0 in masks, where 0 is the background. It follows all others.

        None if every category is from 1 to 255, so that it can fill a mask as it is.
        """
        last = max(self._ids | set(self.categories), default=0)
        return (
            last + 1 if (0 in self._ids or last > 255) and min(self._ids, default=0) >= 0 else None
        )

    @property
    def unlisted(self) -> list[int]:
        """The categories that objects have, and that `categories` lacks."""
        return sorted(self._ids - self.categories.keys())

    def labels(self) -> dict[str, dict[str, str]]:
        named = {str(number): name for number, name in self.categories.items()}
        found = {"instance_category": named}
        if (zero := self.zero_class) is not None:
            found["instance_class"] = {str(n or zero): name for n, name in self.categories.items()}
        return found | ({"category_type": self._types} if self._types else {})

    def records(self, images: Sequence[Image]) -> list[Record]:
        small = all(0 <= number <= 255 for number in self._ids | set(self.categories))
        dtype, zero = "uint8" if small else "int64", self.zero_class
        return [Record(one, self._by_image.get(str(one.id), {}), dtype, zero) for one in images]


@dataclass(frozen=True)
class MakeSample:
    """Makes a sample of a record, whose image lies in `folder` of `files`."""

    files: Files
    folder: str = ""
    exif: str | None = "ignore"
    fill_boxes: bool = False  # An object without an outline gets its box as its mask.
    notes_empty: bool = False  # Note an object that should have pixels, and has none.

    def __call__(self, record: Record) -> Sample:
        image, kinds = record.image, dict(record.annotations)
        path = "/".join(filter(None, (self.folder, image.file_name.replace("\\", "/"))))
        captions = kinds.pop("caption", None)
        size = (image.height, image.width) if image.height and image.width else None
        annotated = [Annotated("its annotation", size)] if kinds else []
        found = read_picture(self.files, path, self.exif, annotated)
        sample: Sample = {"__key__": as_key(image.id), f"image.{found.extension}": found.data}
        if captions:
            sample["caption"] = [entry.caption for entry in captions]
        is_lost = False
        for prefix, entries in kinds.items():
            where = self.files.where(path)
            objects = _objects(entries, found.size, record.category_dtype, self.fill_boxes, where)
            is_lost |= self.notes_empty and any(
                (self.fill_boxes or is_outline(entry.segmentation)) and not mask.any()
                for entry, mask in zip(entries, objects["mask.npy.gz"], strict=True)
            )
            if (zero := record.zero_class) is not None:
                classes = [entry.category_id or zero for entry in entries]
                objects["class.npy"] = np.array(classes, _dtype_for(zero))
            sample |= {f"{prefix}_{field}": value for field, value in objects.items()}
        sample.pop("stuff_iscrowd", None)
        return sample | {"__origin__": notes.origin(path, found.note, notes.NO_PIXELS * is_lost)}


def with_runs(make: Callable[[Any], Sample], member: str, record: Any) -> Sample:
    """The sample that `make` gives, with the runs of a member's planes for the index to keep.

    It is for the splits that papers score. A training split's index would grow by 250 MB.
    """
    sample = make(record)
    if (planes := sample.get(member)) is None:
        return sample
    blob = codec_of(member).encode(planes, False)
    return sample | {member: blob._replace(runs=Runs.of(planes).to_bytes())}


def fill_box(box: Array, mask: Array) -> None:
    left, top, right, bottom = np.round([*box[:2], *box[:2] + box[2:]]).clip(0).astype(int)
    mask[top:bottom, left:right] = 1


def box_of(mask: Array) -> Array:
    """The x, y, width and height of a mask that is not empty."""
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1])


def _objects(
    entries: Sequence[Annotation], size: tuple[int, int], dtype: str, fill_boxes: bool, where: str
) -> dict[str, Any]:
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
            if fill_boxes and not is_outline(entry.segmentation):
                fill_box(box, mask)
        elif mask.any():
            box[:] = box_of(mask)
    areas = [m.sum() if e.area is None else e.area for e, m in zip(entries, masks, strict=True)]
    return {
        "mask.npy.gz": masks[..., None],
        "bbox": boxes,
        "category": np.array([entry.category_id for entry in entries], dtype),
        "area": np.array(areas, np.float32),
        "iscrowd": np.array([bool(entry.iscrowd) for entry in entries]),
    }

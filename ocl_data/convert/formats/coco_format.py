"""COCO's annotation format, shared by COCO itself and by users' exports."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated as Bounded
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ocl_data.convert import notes
from ocl_data.convert.files import Files
from ocl_data.convert.formats import outlines, rle
from ocl_data.convert.formats.pictures import Annotated, Picture, Size, read_picture
from ocl_data.convert.formats.text import read_json
from ocl_data.convert.source import as_key
from ocl_data.errors import DataError
from ocl_data.shards.codecs import codec_of
from ocl_data.shards.codecs.runs import Runs
from ocl_data.shards.limits import LimitError, Limits
from ocl_data.types import Array, Sample

METADATA = ("instance_category", "instance_area", "instance_iscrowd", "stuff_category")
KINDS = {
    "image": "image",
    "caption": "text",
    **dict.fromkeys(("instance_mask", "stuff_mask"), "planes"),
    **dict.fromkeys(("instance_bbox", "stuff_bbox"), "boxes:of=image"),
    **dict.fromkeys(("instance_category", "instance_class", "stuff_category"), "label"),
}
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
    attributes: Any = None  # CVAT's addition to the format.


class Category(msgspec.Struct):
    id: CategoryId
    name: str | None = None
    type: Any = None  # In EntitySeg, `thing` or `stuff`.


class _CocoFile(msgspec.Struct):
    images: list[Image]
    annotations: list[Annotation] | None = None
    categories: list[Category] | None = None
    info: Any = None


class CocoRecord(NamedTuple):
    """One image with its annotations by field prefix: `instance`, `stuff` or `caption`."""

    image: Image
    annotations: dict[str, list[Annotation]]
    category_dtype: str = "uint8"
    zero_class: int | None = None  # If set, `instance_class` is stored, with this for category 0.


def _dtype_for(largest: int) -> type:
    return np.uint8 if largest <= 255 else np.int32 if largest < 1 << 31 else np.int64


def category_names(categories: Iterable[Category], where: str) -> dict[int, str]:
    found: dict[int, str] = {}
    for category in categories:
        name = found[category.id] = found.get(category.id) or category.name or ""
        if category.name and category.name != name:
            raise DataError(
                f"{where}: the categories {name!r} and {category.name!r} both have the id "
                f"{category.id}. Give each its own, in `categories` and in the annotations."
            )
    return found


def require_listed(used: Collection[int], names: Mapping[int, str], where: str) -> None:
    """An id that the table lacks is the only sign that all names may be off by one."""
    if names and (unlisted := sorted(set(used) - names.keys())):
        raise DataError(
            f"{where}: objects have the categories {unlisted[:10]}, which `categories` does not "
            f"list. Objects use the ids {min(used)} to {max(used)}, and the table has {min(names)} "
            f"to {max(names)}. If one counts from 0 and the other from 1, renumber the table. "
            "Otherwise add the missing categories to it."
        )


def require_room(shape: Sequence[int], where: str) -> None:
    """Refuse planes that no reader would decode, before they are drawn."""
    try:
        Limits().check("member_bytes", math.prod(shape))
    except LimitError as error:
        raise LimitError(f"{where} has {shape[0]:,} masks, of too many bytes: {error}") from None


class CocoAnnotations:
    """The images and annotations of one or more files."""

    def __init__(self) -> None:
        self.images: dict[str, Image] = {}
        self.categories: dict[int, str] = {}
        self._by_image: dict[str, dict[str, list[Annotation]]] = {}
        self._types: dict[str, str] = {}
        self._ids: set[int] = set()
        self.contributor = ""  # A labelling tool may name itself there.

    def add(self, text: str, where: str, prefix: str = "instance", crowds: bool = True) -> None:
        file: _CocoFile = read_json(text, where, _CocoFile)
        own = {str(image.id): image for image in file.images}
        if len(own) != len(file.images):
            twice = next(image.id for image in file.images if own[str(image.id)] is not image)
            raise DataError(f"{where} has two images with the id {twice!r}. Renumber one.")
        self.images = own | self.images
        self.categories |= category_names(file.categories or (), where)
        if isinstance(file.info, dict):
            self.contributor = str(file.info.get("contributor", ""))
        for category in file.categories or ():
            if category.type in ("thing", "stuff"):
                self._types[str(category.id)] = category.type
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

    @property
    def objects(self) -> list[Annotation]:
        groups = (pair for kinds in self._by_image.values() for pair in kinds.items())
        return [entry for prefix, entries in groups if prefix != "caption" for entry in entries]

    @property
    def zero_class(self) -> int | None:
        """The number for category 0 in masks, where 0 is the background. It follows all others.

        None if every category is from 1 to 255, so that it can fill a mask as it is.
        """
        last = max(self._ids | set(self.categories), default=0)
        return (
            last + 1 if (0 in self._ids or last > 255) and min(self._ids, default=0) >= 0 else None
        )

    def labels(self) -> dict[str, dict[str, str]]:
        named = {str(number): name for number, name in self.categories.items()}
        found = {"instance_category": named}
        if (zero := self.zero_class) is not None:
            found["instance_class"] = {str(n or zero): name for n, name in self.categories.items()}
        return found | ({"category_type": self._types} if self._types else {})

    def records(self, images: Sequence[Image]) -> list[CocoRecord]:
        small = all(0 <= number <= 255 for number in self._ids | set(self.categories))
        dtype, zero = "uint8" if small else "int64", self.zero_class
        return [CocoRecord(one, self._by_image.get(str(one.id), {}), dtype, zero) for one in images]


@dataclass(frozen=True)
class MakeCocoSample:
    """Makes a sample of a record, whose image lies in `folder` of `files`."""

    files: Files
    folder: str = ""
    exif: str | None = "ignore"
    fill_boxes: bool = False  # An object without an outline gets its box as its mask.
    checks: bool = False  # Refuse coordinates that are not as the format defines them.
    label_studio: bool = False  # It is that tool's export.

    def _picture(self, path: str, size: Size | None, is_annotated: bool) -> Picture:
        annotated = [Annotated("its annotation", size)] if is_annotated else []
        if not self.label_studio or self.exif == "ignore":
            return read_picture(self.files, path, self.exif, annotated)
        # Label Studio shows a photo upright, but may list the size of its stored pixels.
        upright = read_picture(self.files, path, "apply")
        if size not in (None, upright.size):
            read_picture(self.files, path, "ignore", annotated)  # Refuses any other size.
        return upright

    def __call__(self, record: CocoRecord) -> Sample:
        image, kinds = record.image, dict(record.annotations)
        path = "/".join(filter(None, (self.folder, image.file_name.replace("\\", "/"))))
        captions = kinds.pop("caption", None)
        size = (image.height, image.width) if image.height and image.width else None
        found = self._picture(path, size, bool(kinds))
        sample: Sample = {"__key__": as_key(image.id), f"image.{found.extension}": found.data}
        if captions:
            sample["caption"] = [entry.caption for entry in captions]
        noted = [found.note]
        for prefix, entries in kinds.items():
            objects = self._objects(entries, found.size, size or found.size, self.files.where(path))
            objects["category"] = np.array([e.category_id for e in entries], record.category_dtype)
            if self.checks and not all(mask.any() for mask in objects["mask.npy.gz"]):
                noted.append(notes.NO_PIXELS)
            if (zero := record.zero_class) is not None:
                classes = [entry.category_id or zero for entry in entries]
                objects["class.npy"] = np.array(classes, _dtype_for(zero))
            sample |= {f"{prefix}_{field}": value for field, value in objects.items()}
        sample.pop("stuff_iscrowd", None)
        return sample | {"__origin__": notes.origin(path, *noted)}

    def _objects(
        self, entries: Sequence[Annotation], size: Size, listed: Size, where: str
    ) -> dict[str, Any]:
        require_room((len(entries), *size), where)
        masks = np.zeros((len(entries), *size), np.uint8)
        boxes = np.zeros((len(entries), 4), np.float32)
        for entry, mask, box in zip(entries, masks, boxes, strict=True):
            try:
                box[:] = self._draw(entry, mask, listed)
            except (ValueError, msgspec.DecodeError) as error:
                raise DataError(
                    f"{where}: annotation {entry.id!r} cannot be used: {error}. Correct or remove "
                    "it."
                ) from error
        areas = [m.sum() if e.area is None else e.area for e, m in zip(entries, masks, strict=True)]
        return {
            "mask.npy.gz": masks[..., None],
            "bbox": boxes,
            "area": np.array(areas, np.float32),
            "iscrowd": np.array([bool(entry.iscrowd) for entry in entries]),
        }

    def _draw(self, entry: Annotation, mask: Array, listed: Size) -> Any:
        """Fill an object's mask, and return its box."""
        outline, box = msgspec.json.decode(entry.segmentation), entry.bbox
        if listed != mask.shape and outlines.encloses(outline):
            # Label Studio scales polygons and their boxes by the listed size, but not rectangles.
            y, x = np.divide(mask.shape, listed)
            outline, box = outlines.stretched(outline, x, y), None
        rle.draw(outline, mask)
        if box and len(box) != 4:
            raise ValueError(f"its bbox {box} is not x, y, width, height")
        if self.checks:
            outlines.check(outline, box, mask)
            if not outlines.encloses(outline):
                self._fill(entry, mask)
        return box or (outlines.box_of(mask) if mask.any() else 0)

    def _fill(self, entry: Annotation, mask: Array) -> None:
        if not entry.bbox:
            raise ValueError("it has neither an outline of three points or more, nor a box")
        if not self.fill_boxes:
            raise ValueError(
                "it has no outline of three points or more, and only --fill-boxes would take its "
                "box as its mask"
            )
        if isinstance(entry.attributes, dict) and entry.attributes.get("rotation"):
            raise ValueError("its box has a `rotation`, so export it as a polygon or a mask")
        outlines.fill_box(np.array(entry.bbox, np.float32), mask)


def with_runs(make: Callable[[Any], Sample], member: str, record: Any) -> Sample:
    """The sample that `make` gives, with the runs of a member's planes for the index to keep.

    It is for the splits that papers score. A training split's index would grow by 250 MB.
    """
    sample = make(record)
    if (planes := sample.get(member)) is None:
        return sample
    blob = codec_of(member).encode(planes, False)
    return sample | {member: blob._replace(runs=Runs.of(planes).to_bytes())}

"""COCO panoptic 2017 (Kirillov et al., 2019), with the field names of CTRL-O."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated as Bounded
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np

from ocl_data.convert import notes
from ocl_data.convert.files import Files, extract
from ocl_data.convert.formats.coco_format import Id, Image, require_room, with_runs
from ocl_data.convert.formats.pictures import Annotated, opened, read_picture
from ocl_data.convert.formats.text import decode_text, read_json
from ocl_data.convert.published.coco import COUNTS, coco_zip, in_oclf_order
from ocl_data.convert.source import Download, Job, Raw, Source, as_key
from ocl_data.errors import DataError, NotFoundError
from ocl_data.types import Array, Sample

_METADATA = ("panoptic_category", "panoptic_area", "panoptic_iscrowd", "panoptic_isthing")
_CategoryId = Bounded[int, msgspec.Meta(ge=1, le=255)]  # Stored as uint8.


class _Segment(msgspec.Struct, gc=False):
    id: Bounded[int, msgspec.Meta(ge=1, lt=1 << 24)]  # 0 is for unlabelled pixels.
    category_id: _CategoryId
    iscrowd: bool
    area: float
    bbox: tuple[float, float, float, float]


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    file_name: str
    segments_info: list[_Segment]


class _Category(msgspec.Struct):
    id: _CategoryId
    name: str
    isthing: bool


class _PanopticFile(msgspec.Struct):
    images: list[Image]
    annotations: list[_Annotation]
    categories: list[_Category]


class _PanopticRecord(NamedTuple):
    image: Image
    annotation: _Annotation
    isthing: list[bool]  # For each segment.


def _segment_ids(data: bytes, where: str) -> Array:
    """The id of each pixel, int32 H,W."""
    with opened(data, where) as png:
        colours = np.asarray(png.convert("RGB"), np.int32)
    return np.asarray(colours[..., 0] | colours[..., 1] << 8 | colours[..., 2] << 16)


def _planes(pixels: Array, ids: Array, where: str) -> Array:
    """A boolean plane for each of `ids`, which must be exactly the ids that `pixels` holds."""
    require_room((len(ids), *pixels.shape), where)
    planes = pixels == ids[:, None, None]
    faults = {
        "has the segment ids {}, which its `segments_info` does not list": np.unique(
            pixels[(pixels != 0) & ~planes.any(axis=0)]
        ),
        "has no pixel of the segments {}, which its `segments_info` lists": ids[
            ~planes.any(axis=(1, 2))
        ],
    }
    for fault, found in faults.items():
        if len(found):
            raise DataError(
                f"{where} {fault.format(found[:10].tolist())}. Take the PNGs and the JSON from "
                "the same download."
            )
    return np.asarray(planes)


def _make(images: Files, subset: str, pngs: Files, folder: str, record: _PanopticRecord) -> Sample:
    image, segments = record.image, record.annotation.segments_info
    png = f"{folder}/{record.annotation.file_name}"
    pixels, where = pngs.parse(png, _segment_ids), pngs.where(png)
    height, width = pixels.shape
    if (image.height or height, image.width or width) != (height, width):
        raise DataError(
            f"{where} is {width}x{height}, but the JSON gives {image.width}x{image.height} for its "
            "image. Take the PNGs and the JSON from the same download."
        )
    path = f"{subset}/{image.file_name}"
    found = read_picture(images, path, "ignore", [Annotated(f"its mask {where}", (height, width))])
    ids = np.array([segment.id for segment in segments], np.int32)
    return {
        "__key__": as_key(image.id),
        "__origin__": notes.origin(path, found.note),
        f"image.{found.extension}": found.data,
        "panoptic_mask.npy.gz": _planes(pixels, ids, where).view(np.uint8)[..., None],
        "panoptic_bbox": np.array([s.bbox for s in segments], np.float32).reshape(-1, 4),
        "panoptic_area": np.array([s.area for s in segments], np.float32),
        "panoptic_category": np.array([s.category_id for s in segments], np.uint8),
        "panoptic_iscrowd": np.array([s.iscrowd for s in segments], np.uint8),
        "panoptic_isthing": np.array(record.isthing, np.uint8),
        "panoptic_id": ids,
    }


def _joined(file: _PanopticFile, where: str) -> list[_PanopticRecord]:
    """Each image with its one annotation, in the order that `convert coco` gives."""
    remedy = "Correct it, or fetch the file again."
    annotations = {str(entry.image_id): entry for entry in file.annotations}
    isthing = {category.id: category.isthing for category in file.categories}
    records = []
    for image in in_oclf_order(file.images):
        if (entry := annotations.pop(str(image.id), None)) is None:
            raise DataError(f"{where} has no annotation of its own for image {image.id}. {remedy}")
        segments = entry.segments_info
        if len({segment.id for segment in segments}) < len(segments):
            raise DataError(f"{where} lists a segment id twice for {entry.file_name}. {remedy}")
        if unknown := {segment.category_id for segment in segments} - isthing.keys():
            raise DataError(
                f"{where} gives {entry.file_name} the categories {sorted(unknown)}, which "
                f"`categories` does not list. {remedy}"
            )
        records.append(_PanopticRecord(image, entry, [isthing[s.category_id] for s in segments]))
    used = {id(record.annotation) for record in records}
    if unused := [entry for entry in file.annotations if id(entry) not in used]:
        raise DataError(
            f"{where} has an annotation of image {unused[0].image_id}, which has another one or "
            f"is not in `images`. {remedy}"
        )
    return records


def _pngs(files: Files, subset: str) -> tuple[Files, str, str]:
    """Where the PNGs are, their folder in there, and their stamp. They may be in an inner zip."""
    name = f"panoptic_{subset}"
    folder, inner = f"annotations/{name}", f"annotations/{name}.zip"
    if files.list(folder):
        return files, folder, files.stamp(folder)
    if not files.exists(inner):
        raise NotFoundError(
            f"{files.where(inner)} is missing, and so is the folder {folder} that it unpacks to. "
            "Restore one of them from panoptic_annotations_trainval2017.zip."
        )
    path = extract(files.root, inner) if files.root.is_file() else files.root / inner
    return Files(path), name, files.stamp(inner)


@dataclass(frozen=True)
class CocoPanoptic(Source):
    """COCO 2017 with panoptic segments: things and stuff that do not overlap."""

    name = "coco_panoptic"
    folder = "coco2017_panoptic"
    raw_folder = "coco"  # The images are those of `convert coco`.
    splits = ("train", "val")
    field_kinds: ClassVar[Mapping[str, str]] = {
        "image": "image",
        "panoptic_mask": "planes",
        "panoptic_bbox": "boxes:of=image",
        "panoptic_category": "label",
    }

    def downloads(self, split: str) -> Sequence[Download]:
        subset = f"{split}2017"
        json = f"annotations/panoptic_{subset}.json"
        return [
            coco_zip("zips", subset, subset),
            coco_zip("annotations", "panoptic_annotations_trainval2017", json),
        ]

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        for split in splits:
            subset, downloads = f"{split}2017", self.downloads(split)
            images, files = map(raw.open, downloads)
            json = downloads[1].provides
            pngs, folder, stamp = _pngs(files, subset)
            make = functools.partial(_make, images, subset, pngs, folder)
            if split == "val":
                make = functools.partial(with_runs, make, "panoptic_mask.npy.gz")
            labels: dict[str, Any] = {}  # Filled when the annotations are read, which is slow.
            yield Job.of(
                split,
                functools.partial(self._records, raw, files, json, COUNTS[subset], labels),
                make,
                [images.stamp(subset), files.stamp(json), stamp],
                samples_per_shard=500,
                metadata_fields=_METADATA,
                labels=labels,
                kinds=self.field_kinds,
            )

    def _records(
        self, raw: Raw, files: Files, json: str, count: int, labels: dict[str, Any]
    ) -> list[_PanopticRecord]:
        where = files.where(json)
        file: _PanopticFile = read_json(files.parse(json, decode_text), where, _PanopticFile)
        labels["panoptic_category"] = {str(one.id): one.name for one in file.categories}
        raw.expect(len(file.images), count, where)
        return _joined(file, where)

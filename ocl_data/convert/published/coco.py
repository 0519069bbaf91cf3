"""COCO 2017 and the COCO20k subset of 2014 (Lin et al., 2014; Caesar et al., 2018)."""

import functools
import logging
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

from ocl_data.convert.files import Files
from ocl_data.convert.formats import coco_format
from ocl_data.convert.formats.coco_format import CocoAnnotations, CocoRecord, Image, MakeCocoSample
from ocl_data.convert.formats.pictures import Annotated, read_picture
from ocl_data.convert.formats.text import decode_text
from ocl_data.convert.source import PICTURES, Download, Job, Raw, Source, choose, option
from ocl_data.errors import DataError
from ocl_data.types import Sample

log = logging.getLogger(__name__)
_ORDER_SEED = 23894734  # OCLF's, so that samples come in its order.
_HOST = "http://images.cocodataset.org"
_MAPS = Download(  # COCO-Stuff's class id of each pixel.
    "http://calvin.inf.ed.ac.uk/wp-content/uploads/data/cocostuffdataset/"
    "stuffthingmaps_trainval2017.zip",
    provides="val2017",
    into="stuffthingmaps",
    optional=True,
)
COUNTS = {"train2017": 118287, "val2017": 5000, "test2017": 40670, "unlabeled2017": 123403}
COUNTS["train2014"] = 19817  # The images of COCO20k.
_PUBLISHED = {  # Size and checksum. The SHA-256s are official, the MD5s from third parties.
    "train2017": (19336861798, "69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929"),
    "val2017": (815585330, "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05"),
    "test2017": (6646970404, "c7908c3c9f94ba2f3340ebbeec58c25db6be8774f18d68c2f15d0e369d95baba"),
    "unlabeled2017": (20126613414, "7ebc562819fdb32847aab79530457326"),
    "train2014": (13510573713, "ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775"),
    "annotations_trainval2017": (
        252907541,
        "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
    ),
    "stuff_annotations_trainval2017": (1148688564, "2a27c15a2dfcbd2e1c9276dc23cac101"),
    "panoptic_annotations_trainval2017": (
        860725834,
        "c05f76d2129b6b561eb70efe16e7006df62f73fb92889132d373b9d90e31a370",
    ),
    "image_info_test2017": (
        1144034,
        "e52f412dd7195ac8f98d782b44c6dd30ea10241e9f42521f67610fbe055a74f8",
    ),
    "image_info_unlabeled2017": (4902013, "ede38355d5c3e5251bb7f8b68e2c068f"),
    "annotations_trainval2014": (
        252872794,
        "031296bbc80c45a1d1f76bf9a90ead27e94e99ec629208449507a4917a3bf009",
    ),
}


def coco_zip(folder: str, name: str, provides: str) -> Download:
    size, digest = _PUBLISHED[name]
    official = len(digest) == 64
    checksum = f"{'sha256' if official else 'md5'}:{digest}"
    return Download(f"{_HOST}/{folder}/{name}.zip", size, checksum, provides, official=official)


def in_oclf_order(images: Iterable[Image]) -> list[Image]:
    ordered = sorted(images, key=lambda image: (len(str(image.id)), str(image.id)))
    random.Random(_ORDER_SEED).shuffle(ordered)
    return ordered


def _make_with_class_map(make: MakeCocoSample, maps: Files, record: CocoRecord) -> Sample:
    image = record.image
    size = (image.height, image.width) if image.height and image.width else None
    path = f"val2017/{image.file_name.rpartition('.')[0]}.png"
    found = read_picture(maps, path, "ignore", [Annotated("its annotation", size)])
    return make(record) | {"stuffthings_mask.png": found.data}


@dataclass(frozen=True)
class Coco(Source):
    """COCO 2017 with instances, stuff and captions."""

    name = "coco"
    folder = "coco2017"
    aliases = ("coco2017", "coco_nocrowd")
    splits = ("train", "val", "val_nocrowd", "test", "unlabeled")
    on_request = ("unlabeled",)
    picture_options = PICTURES
    field_kinds = coco_format.KINDS | {"stuffthings_mask": "ids:void=255"}

    annotations: str | None = option(
        None, "Any of instances,stuff,captions, or none. Default: all that can be had."
    )

    def _subset(self, split: str) -> str:
        return split.removesuffix("_nocrowd") + "2017"

    def _annotation_files(self, split: str) -> dict[str, Download]:
        subset = self._subset(split)
        year = subset[-4:]
        if split in ("test", "unlabeled"):
            archives = {"image_info": f"image_info_{subset}"}
        else:
            archives = dict.fromkeys(("instances", "captions"), f"annotations_trainval{year}")
            if year == "2017":
                archives["stuff"] = "stuff_annotations_trainval2017"
            if self.annotations is not None:
                chosen = choose(self.annotations, [*archives, "none"], "kind of annotation")
                archives = {kind: name for kind, name in archives.items() if kind in chosen}
        return {
            kind: replace(
                coco_zip("annotations", name, f"annotations/{kind}_{subset}.json"),
                optional=self.annotations is None or kind == "image_info",
            )
            for kind, name in archives.items()
        }

    def downloads(self, split: str) -> Sequence[Download]:
        images = coco_zip("zips", self._subset(split), self._subset(split))
        maps = [_MAPS] if split == "val_nocrowd" else []
        return [images, *self._annotation_files(split).values(), *maps]

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        for split in splits:
            subset = self._subset(split)
            images = raw.open(self.downloads(split)[0])
            found = {}
            for kind, file in self._annotation_files(split).items():
                if not file.optional or (raw.has(file) and raw.open(file).exists(file.provides)):
                    found[kind] = raw.open(file), file.provides
                elif kind != "image_info":
                    log.warning("%s has no %s; converting without it.", raw.root, file.provides)
            inputs = [images.stamp(subset), {k: f.stamp(path) for k, (f, path) in found.items()}]
            make: Any = MakeCocoSample(images, subset, raw.exif)
            if split == "val_nocrowd" and raw.has(_MAPS):
                maps = raw.open(_MAPS)
                make = functools.partial(_make_with_class_map, make, maps)
                inputs.append(maps.stamp("val2017"))
            elif split == "val_nocrowd":
                log.warning("%s has no %s; converting without its masks.", raw.root, _MAPS.name)
            if subset == "val2017":
                make = functools.partial(coco_format.with_runs, make, "instance_mask.npy.gz")
            labels: dict[str, Any] = {}  # Filled when the annotations are read, which is slow.
            records = functools.partial(self._records, raw, split, images, found, labels)
            metadata = coco_format.METADATA
            yield Job.of(
                split,
                records,
                make,
                inputs,
                500,
                metadata_fields=metadata,
                labels=labels,
                kinds=self.field_kinds,
            )

    def _records(
        self,
        raw: Raw,
        split: str,
        images: Files,
        found: dict[str, tuple[Files, str]],
        labels: dict[str, Any],
    ) -> list[CocoRecord]:
        subset, annotations = self._subset(split), CocoAnnotations()
        for kind, (files, path) in found.items():
            prefix = "stuff" if kind == "stuff" else "instance"
            crowds, where = split != "val_nocrowd", files.where(path)
            annotations.add(files.parse(path, decode_text), where, prefix, crowds)
            if kind in ("instances", "stuff"):
                labels[f"{prefix}_category"] = annotations.labels()["instance_category"]
                annotations.categories = {}
        listed = annotations.images.values() if found else _images_by_file_name(images, subset)
        kept = self._keep(in_oclf_order(listed))
        raw.expect(len(kept), COUNTS[subset], images.where(subset))
        return annotations.records(kept)

    def _keep(self, images: list[Image]) -> list[Image]:
        return images


def _images_by_file_name(images: Files, subset: str) -> Iterator[Image]:
    """Without any annotation file, an image's id is the number in its name."""
    for path in images.list(subset):
        if not (match := re.search(r"(\d+)\.\w+$", path)):
            raise DataError(f"{images.where(path)} is not named by a COCO image id. Remove it.")
        yield Image(int(match[1]), path.removeprefix(f"{subset}/"))


class Coco20k(Coco):
    """COCO20k, the object discovery subset of COCO 2014 (Vo, Pérez and Ponce, 2020)."""

    name = "coco2014_20k"
    folder = "coco2014"
    splits = ("20k",)  # type: ignore[assignment]

    def _subset(self, split: str) -> str:
        return "train2014"

    def _keep(self, images: list[Image]) -> list[Image]:
        lines = resources.files(__package__).joinpath("coco20k_ids.txt").read_text().splitlines()
        ids = {word for line in lines if not line.startswith("#") for word in line.split()}
        return [image for image in images if str(image.id) in ids]

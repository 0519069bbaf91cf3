"""A user's own export in COCO's format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ocl_data.convert.files import Files
from ocl_data.convert.formats.coco_format import (
    KINDS,
    METADATA,
    Annotation,
    CocoAnnotations,
    MakeCocoSample,
    require_listed,
)
from ocl_data.convert.formats.outlines import is_outline
from ocl_data.convert.formats.text import decode_text
from ocl_data.convert.own.export_paths import locate
from ocl_data.convert.questions import ChoiceError, Reading
from ocl_data.convert.source import PICTURES, Job, OwnSource, Raw, option
from ocl_data.errors import ConfigError, DataError, NotFoundError, require_choice

_ISCROWD = (
    Reading("--iscrowd masks", "they are single objects that were painted, as CVAT marks them"),
    Reading("--iscrowd crowds", "they are crowds, which COCO's protocols do not score"),
)
_LABEL_STUDIO = ("Label Studio", "Label Studio Converter")  # As `info.contributor` of its exports.


@dataclass(frozen=True)
class CocoJson(OwnSource):
    """Your own images with annotations in COCO's format, keyed by image id."""

    name, revision, picture_options = "coco-json", 3, PICTURES
    field_kinds = KINDS
    example = "--annotations train.json --images images --out outputs/mine/train"

    annotations: str | None = option(None, "The JSON file.")
    images: str | None = option(None, "The folder or zip that holds the files that it names.")
    fill_boxes: bool = option(False, "An object without an outline fills its box.", added=True)
    search: bool = option(False, "Find an image by its name in any subfolder.", added=True)
    iscrowd: str | None = option(
        None, "What iscrowd=1 marks: crowds, as in COCO, or masks, as in CVAT.", added=True
    )

    def place_in(self, raw: Raw) -> str:
        return str(self.annotations)

    def _read(self, raw: Raw) -> tuple[Path, Files, CocoAnnotations]:
        if self.annotations is None or self.images is None:
            raise ConfigError("`convert coco-json` needs --annotations FILE and --images DIR.")
        path, files = Path(self.annotations).resolve(), Files(Path(self.images).resolve())
        if not (path.is_file() and files.root.exists()):
            raise NotFoundError(f"{files.root if path.is_file() else path} does not exist.")
        if "annotations" not in raw.found:
            found = CocoAnnotations()
            found.add(decode_text(path.read_bytes(), str(path)), str(path))
            if not found.images:
                raise DataError(f"{path} lists no images. Check that it is the right file.")
            self._settle(found, str(path))
            images = found.images.values()
            names = locate(files, [i.file_name for i in images], str(path), int(self.search))
            for image, name in zip(images, names, strict=True):
                image.file_name = name
            raw.found["annotations"] = found
        return path, files, raw.found["annotations"]

    def _settle(self, found: CocoAnnotations, where: str) -> None:
        """Refuse what has no right reading, or two."""
        objects = found.objects
        require_listed({entry.category_id or 0 for entry in objects}, found.categories, where)
        if not self.fill_boxes and (bare := [e for e in objects if not is_outline(e.segmentation)]):
            raise DataError(
                f"{where}: {len(bare):,} of {len(objects):,} objects, such as one of image "
                f"{bare[0].image_id!r}, have no outline. Pass --fill-boxes to take their boxes as "
                "their masks."
            )
        self._settle_crowds(objects, where)

    def _settle_crowds(self, objects: Sequence[Annotation], where: str) -> None:
        crowds = [entry for entry in objects if entry.iscrowd]
        if self.iscrowd is not None:
            require_choice("--iscrowd", self.iscrowd, ("crowds", "masks"))
        elif crowds and (len(crowds) == len(objects) or any(e.attributes for e in crowds)):
            raise ChoiceError(
                f"{where}: {len(crowds):,} of {len(objects):,} objects have `iscrowd` set, which "
                "can mean two things.",
                _ISCROWD,
            )
        if self.iscrowd == "masks":
            for entry in crowds:
                entry.iscrowd = False

    def describe(self, raw: Raw) -> Iterator[str]:
        _, files, found = self._read(raw)
        first = next(iter(found.images.values())).file_name
        yield f"Images: {len(found.images):,}, such as {files.where(first)}"
        objects = found.objects
        yield f"Objects: {len(objects):,} in {len(found.categories):,} named categories"
        if crowds := sum(bool(entry.iscrowd) for entry in objects):
            yield f"Crowds: {crowds:,} of them. If they are single objects, pass --iscrowd masks"
        if found.zero_class is not None:
            yield f"In masks of classes, 0 is the background and category 0 is {found.zero_class}"

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        path, files, found = self._read(raw)
        images = list(found.images.values())
        label_studio = found.contributor in _LABEL_STUDIO
        make = MakeCocoSample(
            files, "", raw.exif, self.fill_boxes, checks=True, label_studio=label_studio
        )
        yield Job.of(
            "",
            lambda: found.records(images),
            make,
            [Files(path).stamp(), files.stamp(*(i.file_name.replace("\\", "/") for i in images))],
            samples_per_shard=500,
            metadata_fields=METADATA,
            labels=found.labels(),
            kinds=KINDS,
        )

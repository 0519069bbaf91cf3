"""A user's own export in COCO's format."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ocl_data.convert.files import Files
from ocl_data.convert.formats.coco_format import METADATA, Annotations, MakeSample
from ocl_data.convert.formats.text import decode_text
from ocl_data.convert.own.export_paths import locate
from ocl_data.convert.source import PICTURES, Job, OwnSource, Raw, option
from ocl_data.errors import ConfigError, DataError, NotFoundError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CocoJson(OwnSource):
    """Your own images with annotations in COCO's format, keyed by image id."""

    name, revision, picture_options = "coco-json", 2, PICTURES
    example = "--annotations train.json --images images --out outputs/mine/train"

    annotations: str | None = option(None, "The JSON file.")
    images: str | None = option(None, "The folder or zip that holds the files that it names.")
    fill_boxes: bool = option(False, "An object without an outline fills its box.", added=True)
    search: bool = option(False, "Find an image by its name in any subfolder.", added=True)

    def _read(self, raw: Raw) -> tuple[Path, Files, Annotations]:
        if self.annotations is None or self.images is None:
            raise ConfigError("`convert coco-json` needs --annotations FILE and --images DIR.")
        path, files = Path(self.annotations).resolve(), Files(Path(self.images).resolve())
        if not (path.is_file() and files.root.exists()):
            raise NotFoundError(f"{files.root if path.is_file() else path} does not exist.")
        if "annotations" not in raw.found:
            found = raw.found["annotations"] = Annotations()
            found.add(decode_text(path.read_bytes(), str(path)), str(path))
            if not found.images:
                raise DataError(f"{path} lists no images. Check that it is the right file.")
            images = found.images.values()
            names = locate(files, [i.file_name for i in images], str(path), int(self.search))
            for image, name in zip(images, names, strict=True):
                image.file_name = name
        return path, files, raw.found["annotations"]

    def describe(self, raw: Raw) -> Iterator[str]:
        path, files, found = self._read(raw)
        first = next(iter(found.images.values())).file_name
        yield f"Images: {len(found.images):,}, such as {files.where(first)}"
        yield f"Objects: {found.objects:,} in {len(found.categories):,} named categories"
        if found.zero_class is not None:
            yield f"In masks of classes, 0 is the background and category 0 is {found.zero_class}"
        if found.categories and found.unlisted:
            log.warning(
                "%s: objects have the categories %s, which `categories` does not list. If its ids "
                "are shifted against the objects', all class names are wrong.",
                *(path, found.unlisted[:10]),
            )
        if found.outlined < found.objects and not self.fill_boxes:
            log.warning(
                "%s: %d of %d objects have no outline, so their masks are empty. With "
                "--fill-boxes, their boxes become their masks.",
                *(path, found.objects - found.outlined, found.objects),
            )

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        path, files, found = self._read(raw)
        images = list(found.images.values())
        yield Job.of(
            "",
            lambda: found.records(images),
            MakeSample(files, "", raw.exif, self.fill_boxes, notes_empty=True),
            [Files(path).stamp(), files.stamp(*(i.file_name.replace("\\", "/") for i in images))],
            samples_per_shard=500,
            metadata_fields=METADATA,
            labels=found.labels(),
        )

"""A user's own export in COCO's format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ocl_data.convert.coco_format import METADATA, Annotations, MakeSample
from ocl_data.convert.files import Files
from ocl_data.convert.source import Job, OwnSource, Raw, option
from ocl_data.convert.text import decode_text
from ocl_data.errors import ConfigError, DataError, NotFoundError


@dataclass(frozen=True)
class CocoJson(OwnSource):
    """Your own images with annotations in COCO's format, keyed by image id."""

    name = "coco-json"
    example = "--annotations train.json --images images --out outputs/mine/train"

    annotations: str | None = option(None, "The JSON file.")
    images: str | None = option(None, "The folder or zip that its file names are relative to.")

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        if self.annotations is None or self.images is None:
            raise ConfigError("`convert coco-json` needs --annotations FILE and --images DIR.")
        path, files = Path(self.annotations).resolve(), Files(Path(self.images).resolve())
        if not (path.is_file() and files.root.exists()):
            raise NotFoundError(f"{files.root if path.is_file() else path} does not exist.")
        found = Annotations()
        found.add(decode_text(path.read_bytes(), str(path)), str(path))
        if not (images := list(found.images.values())):
            raise DataError(f"{path} lists no images. Check that it is the right file.")
        yield Job.of(
            "",
            lambda: found.records(images),
            MakeSample(files),
            [Files(path).stamp(), files.stamp(*(i.file_name.replace("\\", "/") for i in images))],
            samples_per_shard=500,
            metadata_fields=METADATA,
            labels={"instance_category": {str(n): name for n, name in found.categories.items()}},
        )

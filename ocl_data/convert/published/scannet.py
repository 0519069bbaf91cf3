"""ScanNet and YCB, as cut to 128x128 by Yang and Yang (2022) for UnsupObjSeg."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import ClassVar

from ocl_data.convert import notes
from ocl_data.convert.files import Files
from ocl_data.convert.formats.masks import MaskReader
from ocl_data.convert.formats.pictures import read_picture
from ocl_data.convert.source import PICTURES_AND_MASKS, Download, Job, Raw, Source, as_key
from ocl_data.errors import NotFoundError
from ocl_data.types import Sample

_PAGE = "https://www.dropbox.com/sh/u1p1d6hysjxqauy/AACgEh0K5ANipuIeDnmaC5mQa?dl=0"
_COUNTS = {"train": 10_000, "test": 2_000}


def _make(masks: MaskReader, split: str, name: str) -> Sample:
    mask, path = masks(f"{split}/mask/{name}"), f"{split}/image/{name}"
    image = read_picture(masks.files, path, masks.exif, [mask.annotated])
    origin = notes.origin(path, image.note, mask.note)
    named = {"__key__": as_key(PurePosixPath(name).stem), "__origin__": origin}
    return named | {f"image.{image.extension}": image.data, "mask.npy.gz": mask.ids}


def _open(raw: Raw, file: Download) -> Files:
    """Both datasets unpack to the same paths, so what bears the dataset's name comes first."""
    named = raw.root / file.name.removesuffix(".zip")
    if (named / file.provides).is_dir():
        return Files(named)
    return Files(raw.path(file)) if raw.packed(file) else raw.open(file)


class ScanNet(Source):
    """UnsupObjSeg's ScanNet, with a black background. It must be fetched by hand."""

    name, splits, picture_options = "scannet", tuple(_COUNTS), PICTURES_AND_MASKS
    field_kinds: ClassVar[Mapping[str, str]] = {"image": "image", "mask": "ids"}
    title: ClassVar[str] = "ScanNet"

    def downloads(self, split: str) -> Sequence[Download]:
        path = f"{self.title}/PNG/{self.title}_{split}.zip"
        return [Download(path, provides=f"{split}/image", by_hand=f"{_PAGE} (in {self.title}/PNG)")]

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        for split in splits:
            files = _open(raw, *self.downloads(split))
            folders = f"{split}/image", f"{split}/mask"
            names = sorted({path[len(f) + 1 :] for f in folders for path in files.list(f)})
            if not names:
                raise NotFoundError(f"{files.where(folders[0])} has no pictures. Restore them.")
            raw.expect(len(names), _COUNTS[split], files.where(split))
            make = functools.partial(_make, raw.mask_reader(files, files.list(folders[1])), split)
            yield Job.of(split, names.copy, make, files.stamp(*folders), kinds=self.field_kinds)


class Ycb(ScanNet):
    """UnsupObjSeg's YCB, with a black background. It must be fetched by hand."""

    name, title = "ycb", "YCB"

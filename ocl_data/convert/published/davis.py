"""DAVIS 2017 at 480p (Perazzi et al., 2016; Pont-Tuset et al., 2017)."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from ocl_data.convert import notes
from ocl_data.convert.formats.masks import MaskReader
from ocl_data.convert.formats.pictures import read_picture, video_entry
from ocl_data.convert.formats.text import read_list
from ocl_data.convert.source import PICTURES_AND_MASKS, Download, Job, Raw, Source, as_key
from ocl_data.errors import DataError, NotFoundError
from ocl_data.types import Sample

_HOST = "https://data.vision.ee.ethz.ch/csergi/share/davis"
_COUNTS = {"train": 60, "val": 30}


def _make(masks: MaskReader, annotations: str, sequence: str) -> Sample:
    files, folder = masks.files, f"DAVIS/JPEGImages/480p/{sequence}"
    if not (paths := files.list(folder)):
        raise NotFoundError(f"{files.where(folder)} has no frames, but is listed. Restore it.")
    frames, found = [], []
    for number, path in enumerate(paths):
        if path != f"{folder}/{number:05d}.jpg":
            raise DataError(f"{files.where(folder)} lacks frame {number:05d}.jpg. Restore it.")
        found.append(masks(f"{annotations}/{sequence}/{number:05d}.png"))
        frames.append(
            read_picture(files, path, masks.exif, [found[0].annotated, found[-1].annotated])
        )
    origin = notes.origin(folder, *(one.note for one in (*frames, *found)))  # type: ignore[attr-defined]
    named = {"__key__": as_key(sequence), "__origin__": origin}
    ids = np.stack([mask.ids for mask in found])
    return named | video_entry("video", frames, files.where(folder)) | {"segmentations": ids}


class Davis(Source):
    """DAVIS 2017 with the masks of its semi-supervised task."""

    name, splits, picture_options = "davis", tuple(_COUNTS), PICTURES_AND_MASKS
    field_kinds: ClassVar[Mapping[str, str]] = {"video": "image", "segmentations": "ids:void=255"}
    archive: ClassVar[Download] = Download(
        f"{_HOST}/DAVIS-2017-trainval-480p.zip",
        832766765,
        "sha256:e3d0b5b77c3d031b000a19e0e25e3e2cac65d183755601bc2cf066df1a2aa492",
        "DAVIS/Annotations/480p",
    )

    def downloads(self, split: str) -> Sequence[Download]:
        return [self.archive]

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        files = raw.open(self.archive)
        masks = raw.mask_reader(files, files.list(self.archive.provides))
        make, inputs = functools.partial(_make, masks, self.archive.provides), files.stamp("DAVIS")
        for split in splits:
            path = f"DAVIS/ImageSets/2017/{split}.txt"
            sequences = files.parse(path, read_list)
            raw.expect(len(sequences), _COUNTS[split], files.where(path))
            yield Job.of(
                split, sequences.copy, make, inputs, 10, ("segmentations",), kinds=self.field_kinds
            )


class DavisUnsupervised(Davis):
    """DAVIS 2017 with the masks of its unsupervised task, as VideoSAUR uses it."""

    name = "davis_unsupervised"
    archive = Download(
        f"{_HOST}/DAVIS-2017-Unsupervised-trainval-480p.zip",
        provides="DAVIS/Annotations_unsupervised/480p",
    )

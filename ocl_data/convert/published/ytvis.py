"""YouTube-VIS (Yang, Fan and Xu, 2019). All splits come from its train file, the labelled one."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from ocl_data.convert.files import Files
from ocl_data.convert.formats.text import decode_text
from ocl_data.convert.formats.ytvis_format import KINDS, MakeYtvisSample, YtvisAnnotations
from ocl_data.convert.source import PICTURES, Download, Job, Raw, Source
from ocl_data.errors import DataError, NotFoundError

_PAGE = "https://youtube-vos.org/dataset/vis/"
_ARCHIVE = Download(f"{_PAGE}train.zip", provides="train/JPEGImages", login=f"{_PAGE} (CodaLab)")
_ALL_FRAMES = Download("train_all_frames.zip", provides="train_all_frames/JPEGImages")


class Ytvis2021(Source):
    """YouTube-VIS 2021, in VideoSAUR's splits. It must be fetched by hand."""

    name, picture_options, field_kinds = "ytvis2021", PICTURES, KINDS
    archive: ClassVar[Download] = _ARCHIVE
    splits: ClassVar[tuple[str, ...]] = ("train", "val")
    counts: ClassVar[Mapping[str, int]] = {"train": 2685, "val": 300}
    annotations: ClassVar[str] = "train/instances.json"

    def downloads(self, split: str) -> Sequence[Download]:
        return [self.archive]

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        files = raw.open(archive := raw.chosen(self.archive))
        holder = files if files.exists(self.annotations) else Files(raw.root)
        where = holder.where(self.annotations)
        if not holder.exists(self.annotations):
            raise NotFoundError(f"{where} is missing. Get it at {_PAGE} and put it there.")
        found = YtvisAnnotations(holder.parse(self.annotations, decode_text), where)
        if not found.has_annotations:
            raise DataError(f"{where} has no `annotations`. Replace it with the labelled file.")
        left = found.records(labelled=True)
        make = MakeYtvisSample(files, archive.provides, raw.exif, inspects=False)
        inputs = [files.stamp(archive.provides), holder.stamp(self.annotations)]
        total = sum(self.counts.values())
        raw.expect(len(left), total, where)
        sizes = {split: count * len(left) // total for split, count in self.counts.items()}
        sizes["val"] = max(sizes["val"], len(left) > 1)  # An excerpt is divided in proportion.
        sizes["train"] += len(left) - sum(sizes.values())
        for split, size in sizes.items():
            chosen, left = left[:size], left[size:]
            if split in splits:
                yield found.job(split, chosen, make, inputs)


class Ytvis2019(Ytvis2021):
    """YouTube-VIS 2019, in splits of VideoSAUR's sizes. It must be fetched by hand."""

    name, splits, annotations = "ytvis2019", ("train", "val", "test"), "train.json"
    archive = dataclasses.replace(_ARCHIVE, alternatives=(_ALL_FRAMES,))
    counts: ClassVar[Mapping[str, int]] = {"train": 1838, "val": 200, "test": 200}

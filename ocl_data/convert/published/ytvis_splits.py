"""Published datasets in YouTube-VIS's format: what `ytvis-json` reads, at stated paths."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from ocl_data.convert.files import Files
from ocl_data.convert.formats import ytvis_format
from ocl_data.convert.formats.text import decode_text
from ocl_data.convert.formats.ytvis_format import MakeYtvisSample, YtvisAnnotations
from ocl_data.convert.source import PICTURES, Download, Job, Raw, Source
from ocl_data.errors import DataError, NotFoundError


class SplitFiles(NamedTuple):
    """The raw files of one split.

    Attributes:
        frames: The archive that `provides` the folder of the videos.
        labels: The JSON file, or an archive that `provides` it.
        videos: How many it has, if the publisher says.
        labelled: Whether the file must have tracks.
    """

    frames: Download
    labels: Download
    videos: int | None = None
    labelled: bool = True


def _labels(raw: Raw, file: Download) -> tuple[Files, str]:
    if not raw.unpacked(file) and file.name.endswith(".json"):
        return Files(raw.path(file).parent), file.name
    if not (files := raw.open(file)).exists(file.provides):
        raise NotFoundError(
            f"{files.where(file.provides)} is missing. Put that file at "
            f"{raw.root / file.into / file.provides}."
        )
    return files, file.provides


class YtvisSplits(Source):
    """A subclass states the `files` of each split."""

    picture_options, field_kinds = PICTURES, ytvis_format.KINDS
    files: ClassVar[Mapping[str, SplitFiles]]

    def downloads(self, split: str) -> Sequence[Download]:
        return [self.files[split].frames, self.files[split].labels]

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        for split in splits:
            holder, path = _labels(raw, (stated := self.files[split]).labels)
            found = YtvisAnnotations(holder.parse(path, decode_text), where := holder.where(path))
            if stated.labelled and not found.tracks:
                raise DataError(f"{where} has no tracks. Replace it with the file of labels.")
            if stated.videos:
                raw.expect(len(found.videos), stated.videos, where)
            frames = raw.chosen(stated.frames)
            make = MakeYtvisSample(raw.open(frames), frames.provides, raw.exif)
            inputs = [make.files.stamp(make.folder), holder.stamp(path)]
            yield found.job(split, found.records(bool(found.tracks)), make, inputs)

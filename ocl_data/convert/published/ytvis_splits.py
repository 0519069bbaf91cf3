"""A published dataset that has a file in YouTube-VIS's format for each split."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from ocl_data.convert.files import Files
from ocl_data.convert.formats.text import decode_text
from ocl_data.convert.formats.ytvis_format import Annotations, MakeSample
from ocl_data.convert.source import PICTURES, Download, Job, Raw, Source
from ocl_data.errors import DataError, NotFoundError

log = logging.getLogger(__name__)


class Part(NamedTuple):
    """The raw files of one split.

    Attributes:
        frames: Archives of which any one will do. Each `provides` the folder of the videos.
        labels: The JSON file, or an archive that `provides` it.
        videos: How many it has, if that is known.
        certain: False for a count whose mismatch only warns.
        labelled: Whether the file must have tracks.
    """

    frames: tuple[Download, ...]
    labels: Download
    videos: int | None = None
    certain: bool = True
    labelled: bool = True


def _labels(raw: Raw, file: Download) -> tuple[Files, str]:
    if not raw.unpacked(file) and file.name.endswith(".json"):
        return Files(raw.path(file).parent), file.name
    files = raw.open(file)
    if files.exists(file.provides):
        return files, file.provides
    found = [path for path in files.list() if path.endswith(f"/{file.provides}")]
    if len(found) != 1:
        raise NotFoundError(
            f"{files.root} has {len(found)} files called {file.provides}. Put the right one at "
            f"{raw.root / file.into / file.provides}."
        )
    return files, found[0]


def _frames(raw: Raw, part: Part, found: Annotations) -> MakeSample:
    """For the first place that holds any of the videos. Archives differ in their top folder."""
    places = [
        MakeSample(raw.open(file), folder, raw.exif)
        for file in filter(raw.has, part.frames)
        for name in (other.provides for other in (file, *part.frames))
        for folder in (name, f"{name}/{name}", "")
    ]
    holding = (p for p in places if any(p.files.exists(p.paths(v)[0]) for v in found.videos))
    return next(holding, places[0])


class YtvisSplits(Source):
    """A subclass declares its `parts`."""

    picture_options = PICTURES
    parts: ClassVar[Mapping[str, Part]]

    def downloads(self, split: str) -> Sequence[Download]:
        """With a choice of archives none is required, and `_unmet` says what is missing."""
        part = self.parts[split]
        files = dict.fromkeys((*part.frames, part.labels))
        return [dataclasses.replace(file, optional=len(part.frames) > 1) for file in files]

    def _unmet(self, raw: Raw, split: str) -> Mapping[Download, str]:
        part, unmet = self.parts[split], {}
        if len(part.frames) == 1:
            return {}
        if not any(map(raw.has, part.frames)):
            first, *rest = part.frames
            others = dict.fromkeys(n for file in rest for n in (file.name, f"{file.provides}/"))
            unmet[first] = f"{raw.absent(first)} Any of these will do too: {', '.join(others)}."
        if not raw.has(part.labels):
            unmet[part.labels] = str(raw.absent(part.labels))
        return unmet

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        for split in splits:
            holder, path = _labels(raw, (part := self.parts[split]).labels)
            found = Annotations(holder.parse(path, decode_text), where := holder.where(path))
            if part.labelled and not found.tracks:
                raise DataError(f"{where} has no tracks. Replace it with the file of labels.")
            if part.videos and part.certain:
                raw.expect(len(found.videos), part.videos, where)
            elif part.videos not in (None, len(found.videos)) and not raw.partial:
                log.warning(
                    "%s has %d videos, and others report %d.", where, len(found.videos), part.videos
                )
            make = _frames(raw, part, found)
            inputs = [make.files.stamp(make.folder), holder.stamp(path)]
            yield found.job(split, found.records(bool(found.tracks)), make, inputs)

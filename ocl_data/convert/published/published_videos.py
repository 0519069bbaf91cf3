"""Published datasets of videos: what `convert videos` stores, from stated layouts."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ocl_data.convert.files import Files
from ocl_data.convert.own import sequences
from ocl_data.convert.own.video_survey import VideoPaths
from ocl_data.convert.source import Download, Job, Raw, Source, option
from ocl_data.errors import DataError, NotFoundError
from ocl_data.types import Sample

if TYPE_CHECKING:
    from ocl_data.convert.own.video_sample import MakeVideo

_SHARD_BYTES = 100e6
Found = tuple[Files, str, list[re.Match[str]]]


def find(raw: Raw, file: Download, pattern: str) -> Found:
    """The paths of a download that end in `pattern`, and the one top folder that holds them."""
    files = raw.open(file)
    if file not in raw.found.setdefault("paths", {}):
        raw.found["paths"][file] = files.list(file.provides if raw.unpacked(file) else "")
    whole, tops = re.compile(f"(?P<top>(?:.*/)?){pattern}"), defaultdict(list)
    for match in filter(None, map(whole.fullmatch, raw.found["paths"][file])):
        tops[match["top"]].append(match)
    if not tops:
        raise NotFoundError(
            f"{raw.unpacked(file) or raw.packed(file)} has no files that are named as {pattern}. "
            "Restore them, or choose other --splits."
        )
    if len(tops) > 1:
        both = " and ".join(files.where(found[0][0]) for found in tops.values())
        raise DataError(f"The same split seems to be there twice: {both}. Move one away.")
    [(top, matches)] = tops.items()
    return files, top, matches


@dataclass(frozen=True)
class PublishedVideos(Source):
    """A dataset whose videos are stored as `convert videos` stores them."""

    _keep_shards = ("skip_damaged",)
    field_kinds: ClassVar[Mapping[str, str]] = {"video": "image"}
    skip_damaged: bool = option(False, "Leave out videos that cannot be read, with a warning.")

    def _reader(self, raw: Raw, files: Files) -> "MakeVideo":
        from ocl_data.convert.own.video_sample import MakeVideo  # It loads FFmpeg.

        return MakeVideo(files, raw.exif, self.skip_damaged, keep_pixels=True)

    def _job(self, raw: Raw, split: str) -> Job:
        raise NotImplementedError

    def jobs(self, raw: Raw, splits: Sequence[str]) -> list[Job]:
        return [self._job(raw, split) for split in splits]


@dataclass(frozen=True)
class WithFields:
    """Makes a sample from a video and its other fields, such as labels."""

    make: Callable[[VideoPaths], Sample | None]

    def __call__(self, record: tuple[VideoPaths, Mapping[str, object]]) -> Sample | None:
        return (sample := self.make(record[0])) and {**sample, **record[1]}


@dataclass(frozen=True)
class FrameFolders(PublishedVideos):
    """A dataset of `<split>/<video>/<frame>`, in which frames are numbered without a gap.

    Attributes:
        archive: Its download.
        video: A pattern for the names of the videos' folders.
        frame: A pattern for a frame's name, with its number as the group `frame`.
        first: The number of the first frame.
        length: The frames of each video, if that is known.
        planes: The names of a frame's binary masks, with `{frame}` for its number.
        labelled: The splits that must have masks. In others, all videos have them or none.
    """

    archive: ClassVar[Download]
    video: ClassVar[str] = "[^/]+"
    frame: ClassVar[str]
    first: ClassVar[int] = 0
    length: ClassVar[int | None] = None
    planes: ClassVar[tuple[str, ...]] = ()
    labelled: ClassVar[tuple[str, ...]] = ()

    def downloads(self, split: str) -> Sequence[Download]:
        return [self.archive]

    def _video(
        self, raw: Raw, files: Files, matches: list[re.Match[str]], masked: bool
    ) -> VideoPaths:
        folder = matches[0][0].rpartition("/")[0]
        frames = sorted((int(m["frame"]), m[0]) for m in matches if m["frame"])
        numbers = [number for number, _ in frames]
        count = self.length if self.length and not raw.partial else len(frames) or 1
        if numbers != (wanted := list(range(self.first, self.first + count))):
            absent = sorted(set(wanted) - set(numbers))
            problem = f"lacks frame {absent[0]}" if absent else f"has {len(frames)} frames"
            raise DataError(
                f"{files.where(folder)} {problem}, and should have the frames {wanted[0]} to "
                f"{max(wanted[-1], *numbers, 0) if absent else wanted[-1]}. Restore the folder."
            )
        planes = self.planes if masked else ()
        names = [name.format(frame=number) for number in numbers for name in planes]
        masks, present = [f"{folder}/{name}" for name in names], {m[0] for m in matches}
        if lacking := [path for path in masks if path not in present]:
            raise NotFoundError(f"{files.where(lacking[0])} is missing. Restore it.")
        if unknown := present - {*masks, *(path for _, path in frames)}:
            raise DataError(f"{files.where(min(unknown))} is no known frame or mask. Move it away.")
        return VideoPaths(matches[0]["video"], folder, [path for _, path in frames], masks)

    def _job(self, raw: Raw, split: str) -> Job:
        from ocl_data.convert.formats.masks import MaskReader
        from ocl_data.convert.own.video_sample import WithPlanes

        pattern = rf"{split}/(?P<video>{self.video})/(?:{self.frame}|[^/]+\.png)"
        files, top, matches = find(raw, self.archive, pattern)
        by_video = defaultdict(list)
        for match in matches:
            by_video[match["video"]].append(match)
        masked = split in self.labelled or not all(match["frame"] for match in matches)
        names = sequences.in_order(by_video)
        videos = [self._video(raw, files, by_video[name], masked) for name in names]
        make: Callable[[VideoPaths], Sample | None] = self._reader(raw, files)
        if videos[0].masks:
            values = raw.choices.get("mask_values", "ids")
            make = WithPlanes(make, MaskReader.of(files, [], raw.exif, values))
        size = sum(len(files.read(path)) for path in videos[0].frames)
        per_shard = min(math.ceil(_SHARD_BYTES / (size or 1)), 1000)
        fields = ("video", "segmentations") if videos[0].masks else ("video",)
        return Job.of(
            split,
            videos.copy,
            make,
            files.stamp(top + split),
            per_shard,
            fields,
            kinds=self.field_kinds,
        )

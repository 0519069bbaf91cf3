"""A user's own videos: files, or a folder of frames for each."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from rich.filesize import decimal as size_text

from ocl_data.convert import splitting
from ocl_data.convert.files import Files
from ocl_data.convert.formats.masks import MaskReader
from ocl_data.convert.notes import some
from ocl_data.convert.own import layouts
from ocl_data.convert.own.video_survey import (
    VideoPaths,
    VideoSurvey,
    require_one_sequence,
    survey_videos,
)
from ocl_data.convert.source import PICTURES_AND_MASKS, Job, OwnSource, Raw, as_key, option
from ocl_data.errors import ConfigError, DataError
from ocl_data.shards import manifest
from ocl_data.shards.read.catalog import open_index
from ocl_data.storage import urls
from ocl_data.types import Kind

log = logging.getLogger(__name__)
_MASKS = "segmentations"
_SHARD_BYTES = 100e6
_FEWEST_SHARDS = 16  # A worker writes a whole shard, so even a few videos should make several.


@dataclass(frozen=True)
class Videos(OwnSource):
    """Your own videos, as files or as a folder of frames each, with masks for any frames."""

    name, picture_options, _keep_shards = "videos", PICTURES_AND_MASKS, ("skip_damaged",)
    revision = 2
    field_kinds: ClassVar[Mapping[str, str]] = {"video": "image", "segmentations": "ids:void=255"}
    example = "--raw clips --out outputs/mine --ratios train=0.9,val=0.1 --reencode 256"

    masks: str | None = option(None, "A folder with a subfolder of masks for each video, or none.")
    ratios: str | None = option(None, "Divide the videos into splits, such as train=0.9,val=0.1.")
    seed: int = option(0, "The seed of that division.")
    group: str | None = option(None, splitting.GROUP_HELP)
    split_folders: bool | None = option(None, "Whether the subfolders are splits.")
    fps: float | None = option(None, "Keep at most this many frames a second.")
    reencode: int | None = option(None, "Store H.264 with this short side, for fast clips.")
    first_frame: int | None = option(None, "The number of a file's first frame in masks' names.")
    ignore: str | None = option(None, "Leave out these, such as 'old,*.gif'.")
    skip_damaged: bool = option(False, "Leave out videos that cannot be read, and list them.")
    keep_pixels: bool = option(False, "Take HDR and non-square pixels as stored.", added=True)
    join_frames: bool = option(False, "A folder is one video, whatever its numbers.", added=True)

    def _check_options(self) -> None:
        from ocl_data.video.encoding import require_short_side  # It loads FFmpeg.

        if self.reencode is not None:
            require_short_side(self.reencode, "--reencode")
        if self.fps is not None and not 0 < self.fps < math.inf:
            raise ConfigError(f"--fps is {self.fps}. Give a positive number.")
        if self.group and not self.ratios:
            raise ConfigError("--group says what --ratios keeps together. Give both or neither.")

    def _survey(self, raw: Raw) -> VideoSurvey:
        if "survey" not in raw.found:
            self._check_options()
            ignore = [pattern.strip() for pattern in (self.ignore or "").split(",") if pattern]
            found = survey_videos(
                raw.root, self.masks, ignore, self.split_folders, bool(self.reencode)
            )
            folders = [video for video in found.videos if video.frames]
            if not self.join_frames:
                require_one_sequence(found.files, folders)
            if self.fps and folders:
                raise ConfigError(
                    f"--fps needs the frames' times, and {found.files.where(folders[0].path)} is "
                    "a folder of pictures. Leave it out, and give clips a `stride` instead."
                )
            if raw.choices.get("mask_values") and not found.mask_files:
                raise ConfigError("--mask-values says how to read masks. Name them with --masks.")
            found.videos = self._divided(found.videos) if self.ratios else found.videos
            raw.found["survey"] = found
        result: VideoSurvey = raw.found["survey"]
        return result

    def _divided(self, videos: list[VideoPaths]) -> list[VideoPaths]:
        ratios = splitting.parse_ratios(self.ratios or "")
        divided = splitting.split_to_divide({video.split for video in videos}, ratios)
        own = [video for video in videos if video.split == divided]
        groups = splitting.groups_of([video.key for video in own], self.group or "none")
        splits = splitting.assign_groups(groups, ratios, self.seed)
        dealt = [video._replace(split=split) for video, split in zip(own, splits, strict=True)]
        dealt.sort(key=lambda video: list(ratios).index(video.split))
        return dealt + [video for video in videos if video.split != divided]

    def splits_in(self, raw: Raw) -> Sequence[str]:
        return list(dict.fromkeys(video.split for video in self._survey(raw).videos))

    def _mask_reader(self, raw: Raw, files: Files) -> tuple[MaskReader, Kind]:
        """With the kind of its ids, which have a void for frames without a mask."""
        paths = [path for video in self._survey(raw).videos for path in video.masks]
        declared, values = self.kinds.get(_MASKS), raw.choices.get("mask_values")
        if declared and declared.name != "ids":
            raise ConfigError(f"--kind makes `{_MASKS}` {declared}, but masks of videos are ids.")
        reader = MaskReader.of(files, paths, raw.exif, values, kind=declared)
        unused = 255 if len(reader.palette) < 256 else -1
        return reader, declared or Kind("ids", unused if reader.void is None else reader.void)

    def _first_frame(self, found: VideoSurvey) -> int | None:
        """As given, or 0 if some mask has that number. The names of all masks are checked."""
        from ocl_data.convert.own import video_masks

        first = self.first_frame
        for video in found.videos:
            if found.mask_files and video.frames:
                video_masks.by_stem(found.mask_files, video)
            elif found.mask_files and 0 in video_masks.by_name_number(found.mask_files, video):
                first = 0 if first is None else first
        return first

    def describe(self, raw: Raw) -> Iterator[str]:
        found = self._survey(raw)
        kinds = Counter(
            "folder(s) of frames" if video.frames else layouts.split_extension(video.path)[1]
            for video in found.videos
        )
        yield f"Videos: {', '.join(f'{count:,} {kind}' for kind, count in sorted(kinds.items()))}"
        if found.mask_files:
            counts = [len(video.masks) for video in found.videos if video.masks]
            first = self._first_frame(found)
            numbered = "" if first is None else f", counting frames from {first}"
            yield f"Masks: {sum(counts):,}, for {len(counts):,} video(s){numbered}"
        for split in self.splits_in(raw):
            count = sum(video.split == split for video in found.videos)
            yield f"{f'Split {split}' if split else 'One split'}: {count:,} video(s)"
        if found.hidden or found.ignored:
            yield f"Left out: {found.hidden:,} hidden files, and {found.ignored:,} by --ignore"
        for reason, paths in found.left_out.items():
            if paths:
                more = f", as are {some(paths[1:])}" if len(paths) > 1 else ""
                log.warning("%s %s and is left out%s.", paths[0], reason, more)

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        from ocl_data.convert.formats.frame_members import SOURCE_FRAME
        from ocl_data.convert.own.video_sample import MakeVideo, size_of

        found, masks = self._survey(raw), None
        inputs, fields = [found.files.stamp()], ["video", SOURCE_FRAME] if self.fps else ["video"]
        ids = Kind("ids")
        if found.mask_files:
            masks, ids = self._mask_reader(raw, found.mask_files)
            inputs += [found.mask_files.stamp(), str(ids)]
            fields += [_MASKS, "labelled"]
        kinds: dict[str, str | Kind] = {**self.field_kinds, _MASKS: ids}
        make = MakeVideo(
            found.files,
            raw.exif,
            self.skip_damaged,
            keep_pixels=self.keep_pixels,
            fps=self.fps,
            short_side=self.reencode,
            masks=masks,
            void=ids.void,
            first_frame=self._first_frame(found),
            first_frame_given=self.first_frame is not None,
        )
        for split in splits:
            videos = [video for video in found.videos if video.split == split]
            size = sum(size_of(found.files, video) for video in videos)
            shards = max(size / _SHARD_BYTES, _FEWEST_SHARDS)
            per_shard = min(math.ceil(len(videos) / shards), 1000)
            yield Job.of(split, videos.copy, make, inputs, per_shard, tuple(fields), kinds=kinds)

    def _conclude(self, raw: Raw, folders: Mapping[str, str]) -> Iterator[str]:
        from ocl_data.convert.own.video_sample import REENCODED

        results, videos = [], self._survey(raw).videos
        for split, folder in folders.items():
            index = open_index(raw.store, folder, manifest.require(raw.store, folder).base.index)
            own = [video for video in videos if video.split == split]
            if absent := [video.path for video in own if not index.find(as_key(video.key))]:
                yield f"Skipped as damaged, and absent from {folder}: {', '.join(absent)}"
            if not len(index):
                raise DataError(f"{urls.redact(folder)} is empty, as no video could be read.")
            for origin in (index.text("origins", row) for row in range(len(index))):
                if note := REENCODED.search(origin):
                    path = origin.partition(" [")[0]
                    results.append((float(note[3]), path, int(note[1]), int(note[2])))
        if results:
            psnrs, _, before, after = zip(*results, strict=True)
            yield (
                f"Re-encoded: {size_text(sum(before))} to {size_text(sum(after))}. PSNR against "
                f"the resized originals: {statistics.median(psnrs):.1f} dB in the median, and "
                f"{min(psnrs):.1f} dB at worst, in {min(results)[1]}"
            )

"""Finds the videos in a user's folder, with their splits and the files of their masks."""

import contextlib
import itertools
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ocl_data.convert.files import Files, is_junk
from ocl_data.convert.formats import pictures
from ocl_data.convert.own import layouts, sequences, split_folders
from ocl_data.convert.own.survey import matches, split_depth
from ocl_data.convert.questions import ChoiceError, Reading
from ocl_data.errors import ConfigError, DataError, NotFoundError
from ocl_data.shards.codecs.video import EXTENSIONS
from ocl_data.storage import urls

# Containers that FFmpeg reads, but readers of shards do not take for videos.
_OTHER_VIDEOS = ("flv", "wmv", "asf", "ogv", "3gp", "3g2", "mxf", "vob", "y4m", "h264", "hevc")
_FRAMES, _ANNOTATIONS = "JPEGImages", "Annotations"  # As in DAVIS and YouTube-VOS.
_MASK_WORD = re.compile(r"(^|[/_ -])(mask|annotation|segmentation|label|gt)s?(/|$)", re.IGNORECASE)
# Sound, subtitles and arrays. Like documents, they cannot be a video or a frame.
_COMPANIONS = ("wav", "mp3", "m4a", "aac", "flac", "srt", "vtt", "npy", "npz", "pkl", "h5", "hdf5")


class VideoPaths(NamedTuple):
    """Paths are relative to `--raw`, and those of masks to the folder of masks."""

    key: str
    path: str  # Of its file, or of its folder.
    frames: Sequence[str]  # In order. Empty for a file.
    masks: Sequence[str] = ()
    split: str = ""


@dataclass
class VideoSurvey:
    files: Files
    mask_files: Files | None = None
    videos: list[VideoPaths] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # By reason.
    hidden: int = 0
    ignored: int = 0


def stem(path: str) -> str:
    return layouts.split_extension(path.rpartition("/")[2])[0]


def _extension(path: str) -> str:
    return layouts.split_extension(path)[1]


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _is_file_of_video(path: str) -> bool:
    return _extension(path) in (*EXTENSIONS, *_OTHER_VIDEOS)


def _is_in(folder: str, path: str) -> bool:
    return folder in path.split("/")[:-1]


def _without(folder: str, path: str) -> str:
    """A video's path without a folder of the DAVIS layout, unless that is the video's own."""
    *above, name = path.split("/")
    return "/".join([*(part for part in above if part != folder), name])


def _folder(given: Path, flag: str) -> Files:
    if not given.exists():
        raise NotFoundError(f"{given} does not exist. Name a folder with {flag}.")
    if not given.is_dir():
        raise ConfigError(
            f"{flag} is the file {given}. Name a folder, and unpack an archive first."
        )
    return Files(given)


def _by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for path in paths:
        found[_parent(path)].append(path)
    return found


def _in_order(files: Files, paths: Sequence[str]) -> list[str]:
    """The pictures of one folder, which must be named alike but for their numbers."""
    by_stem: dict[str, str] = {}
    pattern = re.sub(r"\d+", "0", stem(paths[0]))
    for path in paths:
        other = by_stem.setdefault(stem(path), path)
        if other != path or re.sub(r"\d+", "0", stem(path)) != pattern:
            raise DataError(
                f"{files.where(paths[0] if other == path else other)} and {path} are not named as "
                "two frames of one video, which differ only in their numbers. Rename them, move "
                "masks to the folder of --masks, or leave files out with --ignore."
            )
    return [by_stem[name] for name in sequences.in_order(by_stem)]


def varying_numbers(frames: Sequence[str]) -> list[tuple[int, ...]]:
    """For each number that changes in the names of a folder's frames, its values."""
    numbers = (map(int, re.findall(r"\d+", stem(path))) for path in frames)
    return [values for values in zip(*numbers, strict=False) if len(set(values)) > 1]


def require_one_sequence(files: Files, videos: Iterable[VideoPaths]) -> None:
    for video in videos:
        if len(varying_numbers(video.frames)) > 1:
            raise ConfigError(
                f"The frames in {files.where(video.path)}, from {stem(video.frames[0])} to "
                f"{stem(video.frames[-1])}, differ in several numbers. If they are several videos, "
                "give each its own folder. If they are one, as with dates and times, pass "
                "--join-frames to order them by all numbers from left to right."
            )


def _videos(found: VideoSurvey, paths: Sequence[str], any_container: bool) -> list[VideoPaths]:
    files, videos = found.files, []
    for path in filter(_is_file_of_video, paths):
        if _extension(path) in _OTHER_VIDEOS and not any_container:
            raise DataError(
                f"{files.where(path)} is in a container that cannot be stored as it is. Pass "
                "--reencode, copy its stream into an MKV file, or leave it out with --ignore."
            )
        videos.append(VideoPaths(_without(_FRAMES, layouts.split_extension(path)[0]), path, ()))
    beside_videos = {"", *(_parent(video.path) for video in videos)}
    named_as_video = {layouts.split_extension(video.path)[0] for video in videos}
    rest, loose = [path for path in paths if not _is_file_of_video(path)], list[str]()
    for path in (path for path in rest if not layouts.is_picture(path)):
        if not (layouts.is_document(path) or _extension(path).removesuffix(".gz") in _COMPANIONS):
            raise DataError(
                f"{files.where(path)} is of no format that is known for videos or frames. Save it "
                f"in one, or leave it out with --ignore '*.{path.rpartition('.')[2]}'."
            )
        found.left_out["is no video or frame"].append(path)
    for folder, own in _by_folder(filter(layouts.is_picture, rest)).items():
        if folder in beside_videos:
            found.left_out["is the cover of a video"] += own
            loose += [p for p in own if layouts.split_extension(p)[0] not in named_as_video]
        else:
            videos.append(VideoPaths(_without(_FRAMES, folder), folder, _in_order(files, own)))
    if not videos:
        raise DataError(
            f"{files.root} holds no video file, and no subfolder of frames. If its pictures are "
            "the frames of one video, name the folder around it."
        )
    if loose:
        raise DataError(
            f"{files.where(loose[0])} lies in no folder of a video's frames. Give frames a "
            "subfolder that holds no video file, or leave it out with --ignore."
        )
    return sorted(videos)


def _require_distinct_keys(files: Files, videos: Sequence[VideoPaths]) -> None:
    for one, other in itertools.pairwise(videos):
        if one.key == other.key:
            raise DataError(
                f"{files.where(one.path)} and {other.path} would both have the key {one.key!r}. "
                "Rename one, or leave it out with --ignore."
            )


def _has_one_channel(files: Files, video: VideoPaths) -> bool:
    with (
        contextlib.suppress(DataError),  # Raised when the video is converted.
        pictures.opened(files.read(video.frames[0]), video.path) as image,
    ):
        return len(image.getbands()) == 1
    return False


def _refuse_masks_among(files: Files, videos: Sequence[VideoPaths], by_channels: bool) -> None:
    """Some folders look like masks, by their names or their palette or grey files, and some not."""
    folders = [v for v in videos if v.frames and _extension(v.frames[0]) not in ("jpg", "jpeg")]
    named = [v for v in folders if _MASK_WORD.search(v.key)] or [
        v for v in videos if v.frames and layouts.kind_by_name(_parent(v.key)) == "ids"
    ]
    plain = [video for video in folders if by_channels and _has_one_channel(files, video)]
    for doubtful in named, plain:
        if 0 < len(doubtful) < len(videos):
            path = doubtful[0].path
            top = path.partition("/")[0]
            problem = f"{files.where(path)} may hold masks, but would be stored as a video."
            if sum(f"{v.path}/".startswith(f"{top}/") for v in videos) == len(doubtful):
                masks = Reading(f"--masks {shlex.quote(files.where(top))}", "they are masks")
                raise ChoiceError(problem, [masks, Reading("--masks none", "they are videos")])
            raise ConfigError(
                f"{problem} Name the masks' folder with --masks, or leave it out with --ignore. "
                "If there are no masks, pass `--masks none`."
            )


def _key_of_masks(folder: str, keys: Collection[str]) -> str:
    if not folder and len(keys) == 1:  # The masks of the only video need no subfolder.
        return next(iter(keys))
    if folder in keys:
        return folder
    if folder.rpartition("/")[2] == _ANNOTATIONS:  # The frames lie directly in theirs too.
        return folder.removesuffix(_ANNOTATIONS) + _FRAMES
    return _without(_ANNOTATIONS, folder)


def _around_all(keys: Collection[str]) -> str:
    """The top folder that holds every video, with its slash."""
    tops = {"".join(key.partition("/")[:2]) if "/" in key else "" for key in keys}
    return tops.pop() if len(tops) == 1 else ""


def _with_masks(
    found: VideoSurvey, paths: Sequence[str], ignored: Sequence[str]
) -> list[VideoPaths]:
    """The masks of `a/b.mp4`, or of the frames in `a/b`, are in the folder `a/b`."""
    assert found.mask_files is not None
    files, by_key = found.mask_files, {video.key: video for video in found.videos}
    unwanted = {_without(_FRAMES, layouts.split_extension(path)[0]) for path in ignored}
    unwanted |= set(map(_parent, unwanted)) - {""} - by_key.keys()
    masks = [path for path in paths if layouts.is_picture(path) or _extension(path) == "npy"]
    found.left_out["is no mask"] += sorted(set(paths) - set(masks))
    if not masks:
        raise DataError(f"{files.root} holds no masks. They are pictures or .npy files.")
    around = _around_all(by_key)
    for folder, own in _by_folder(masks).items():
        key = _key_of_masks(folder, by_key)
        if key not in by_key and (around + key in by_key or around + key in unwanted):
            key = around + key  # masks/a beside frames/a.
        if key in by_key:
            kept = [p for p in own if not by_key[key].frames or f"{key}/{stem(p)}" not in unwanted]
            by_key[key] = by_key[key]._replace(masks=kept)
        elif key not in unwanted:
            example = found.videos[0]
            raise DataError(
                f"{files.where(own[0])} belongs to no video. The masks of "
                f"{found.files.where(example.path)} go into a folder {example.key!r} of --masks. "
                "Correct --raw or --masks, or leave it out with --ignore."
            )
    return list(by_key.values())


def _in_splits(files: Files, videos: Sequence[VideoPaths], wanted: bool | None) -> list[VideoPaths]:
    depth = split_depth(files, [f"{video.key}.mp4" for video in videos], None, wanted)
    placed = []
    for video in videos:
        if (place := split_folders.take_out(video.key, depth)) is None:
            raise ConfigError(
                f"{files.where(video.path)} lies in no split's folder, as the other videos do. "
                "Move it, leave it out with --ignore, or pass --no-split-folders."
            )
        placed.append(video._replace(split=place[0], key=place[1]))
    return placed


def survey_videos(
    root: Path, masks: str | None, ignore: Sequence[str], splits: bool | None, any_container: bool
) -> VideoSurvey:
    """Each file is in a video, in `left_out`, or counted as hidden or ignored."""
    found = VideoSurvey(_folder(root, "--raw"))
    everything = found.files.walk()[0]
    visible = [path for path in everything if not is_junk(path)]
    mask_paths = []
    found.hidden = len(everything) - len(visible)
    if masks not in (None, "none"):
        found.mask_files = _folder(Path(urls.normalise(str(masks))), "--masks")
        if (inside := os.path.relpath(found.mask_files.root.resolve(), root.resolve())) == ".":
            raise ConfigError("--masks is the folder of --raw. Give the masks one of their own.")
        mask_paths = found.mask_files.list()
        visible = [path for path in visible if not path.startswith(f"{inside}/")]
    ignored = [path for path in visible if matches(ignore, path)] if ignore else []
    paths = sorted(set(visible) - set(ignored))
    if any(_is_in(_FRAMES, path) for path in paths):
        if masks is None:
            mask_paths = [
                p for p in paths if _is_in(_ANNOTATIONS, p) and not layouts.is_document(p)
            ]
            found.mask_files = found.files if mask_paths else None
        outside = {p for p in paths if not _is_in(_FRAMES, p) and not _is_file_of_video(p)}
        taken = mask_paths if masks is None else ()
        found.left_out[f"lies outside {_FRAMES}"] += sorted(outside.difference(taken))
        paths = [path for path in paths if path not in outside]
    found.videos = _videos(found, paths, any_container)
    _require_distinct_keys(found.files, found.videos)
    if masks != "none":
        _refuse_masks_among(found.files, found.videos, by_channels=found.mask_files is None)
    wanted = [path for path in mask_paths if not matches(ignore, path)]
    found.ignored = len(ignored) + len(mask_paths) - len(wanted)
    if found.mask_files is not None:
        found.videos = _with_masks(found, wanted, ignored)
    found.videos = _in_splits(found.files, found.videos, splits)
    return found

"""Pairs a video's mask files with its frames, and stores them as one array."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ocl_data.convert.files import Files
from ocl_data.convert.formats.frame_members import array_member
from ocl_data.convert.formats.masks import MaskReader
from ocl_data.convert.formats.pictures import Size
from ocl_data.convert.own.video_survey import VideoPaths, stem
from ocl_data.errors import DataError
from ocl_data.shards.codecs import Blob
from ocl_data.types import Array, Sample


def _distinct(files: Files, pairs: Sequence[tuple[int, str]]) -> dict[int, str]:
    found: dict[int, str] = {}
    for number, path in pairs:
        if found.setdefault(number, path) != path:
            raise DataError(
                f"{files.where(found[number])} and {path} are masks of the same frame. Keep one "
                "file for each frame, with the ids of all its objects."
            )
    return found


def by_stem(files: Files, video: VideoPaths) -> dict[int, str]:
    """The masks of a folder of frames, by the position of the frame that has the same name."""
    positions = {stem(path): number for number, path in enumerate(video.frames)}
    if alone := [path for path in video.masks if stem(path) not in positions]:
        raise DataError(
            f"{files.where(alone[0])} has no frame of the same name in {video.path}, whose first "
            f"is {stem(video.frames[0])}. Rename it, or leave it out with --ignore."
        )
    return _distinct(files, [(positions[stem(path)], path) for path in video.masks])


def by_name_number(files: Files, video: VideoPaths) -> dict[int, str]:
    """The masks of a video file, by the last number in their names."""
    numbers = {path: re.findall(r"\d+", stem(path)) for path in video.masks}
    if unnumbered := [path for path, found in numbers.items() if not found]:
        raise DataError(
            f"{files.where(unnumbered[0])} has no frame number in its name. Name it like 0.png."
        )
    return _distinct(files, [(int(found[-1]), path) for path, found in numbers.items()])


def by_frame(files: Files, video: VideoPaths, count: int, first: int | None) -> dict[int, str]:
    """The masks of a file of `count` frames, whose first has the number `first`, if known."""
    named = by_name_number(files, video)
    if first is None and named and sorted(named) != list(range(1, count + 1)):
        raise DataError(
            f"The masks of {video.path} begin with {files.where(named[min(named)])}, which does "
            "not tell whether they count its frames from 0 or from 1. Pass --first-frame 0 or "
            "--first-frame 1."
        )
    first = 1 if first is None else first
    if outside := [number for number in named if not first <= number < first + count]:
        number = min(outside)
        raise DataError(
            f"{files.where(named[number])} is the mask of frame {number}, but {video.path} has "
            f"the frames {first} to {first + count - 1}. Correct --first-frame or the masks' names."
        )
    return {number - first: path for number, path in named.items()}


def require_one_rate(masks: Mapping[int, str], count: int, video: str) -> None:
    """Masks 0 to 9 of a file of 30 frames may have been drawn on every third."""
    if 1 < len(masks) < count and max(masks) == len(masks) - 1:
        raise DataError(
            f"{video} has {count} frames, and masks that are numbered as its first {len(masks)}. "
            "If they were drawn on frames taken at a lower rate, give them those frames' numbers "
            "in the file. If they do belong to the first frames, pass --first-frame with the "
            "number of the first mask."
        )


class _LargeIdError(Exception):
    """An id does not fit the array that was begun."""


def mask_fields(
    read: MaskReader,
    paths: Sequence[str | None],
    size: Size,
    resize: Callable[[Array], Array] | None,
    void: int | None,
    video: str,
) -> tuple[Sample, list[str]]:
    """`segmentations` and `labelled`, from each frame's mask or None, and notes on them."""
    noted: dict[str, None] = {}
    if void is None and None in paths:
        raise DataError(
            f"{video} has frames without a mask, and its ids have no void value to mark them with. "
            "Name an unused id, as in `--kind segmentations=ids:void=-1`."
        )

    def ids_of(path: str) -> Array:
        ids, _, note = read(path)
        noted[note] = None
        if ids.shape[:2] != size:
            turned = " Masks must lie on the upright frames." if ids.shape[1::-1] == size else ""
            raise DataError(
                f"{read.files.where(path)} is {ids.shape[1]}x{ids.shape[0]}, but {video} is "
                f"{size[1]}x{size[0]}.{turned} Save the masks at that size."
            )
        if not -(2**31) <= ids.min() <= ids.max() < 2**31:
            raise DataError(f"{read.files.where(path)} has ids beyond 32 bits. Number them anew.")
        return ids

    def frames(dtype: type[np.integer]) -> Iterator[Array]:
        def stored(ids: Array) -> Array:
            if dtype is np.uint8 and not 0 <= ids.min() <= ids.max() <= 255:
                raise _LargeIdError
            return (resize(ids) if resize else ids).astype(dtype)

        unlabelled = stored(np.full((*size, 1), void if None in paths else 0, np.int32))
        return (unlabelled if path is None else stored(ids_of(path)) for path in paths)

    try:
        member = array_member("segmentations", frames(np.uint8), len(paths))
    except _LargeIdError:
        member = array_member("segmentations", frames(np.int32), len(paths))
    labelled = np.array([path is not None for path in paths])
    return {"segmentations": member, "labelled.npy": labelled}, list(noted)


def planes_member(read: MaskReader, video: VideoPaths, count: int, size: Size) -> Blob:
    """Planes of 0 and 1, from `video.masks`, which lists each frame's binary masks in turn."""

    def plane(path: str) -> Array:
        ids, where = read(path).ids, read.files.where(path)
        if ids.shape[:2] != size:
            raise DataError(
                f"{where} is {ids.shape[1]}x{ids.shape[0]}, but its frame is {size[1]}x{size[0]}. "
                "Save the masks at that size."
            )
        if (top := ids.max()) not in (0, 1, 255) or ((ids != 0) & (ids != top)).any():
            raise DataError(
                f"{where} holds the values {np.unique(ids).tolist()[:8]}, and is no binary mask. "
                "Pass `--mask-values threshold` to take the bright half for the object, or "
                "`--mask-values binary` to take all but 0."
            )
        return np.asarray(ids != 0, np.uint8)

    each = len(video.masks) // count
    paths = (video.masks[start : start + each] for start in range(0, len(video.masks), each))
    return array_member("segmentations", (np.stack(list(map(plane, p))) for p in paths), count)

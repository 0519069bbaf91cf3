"""YouTube-VIS's annotation format, shared by the published datasets and by users' exports."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated as Bounded
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ocl_data.convert import notes
from ocl_data.convert.files import Files
from ocl_data.convert.formats import outlines, rle
from ocl_data.convert.formats.coco_format import (
    Category,
    CategoryId,
    Id,
    category_names,
    require_room,
)
from ocl_data.convert.formats.frame_members import array_member
from ocl_data.convert.formats.pictures import Annotated, read_picture, video_entry
from ocl_data.convert.formats.text import read_json
from ocl_data.convert.source import Job, as_key
from ocl_data.errors import DataError, NotFoundError
from ocl_data.types import Array, Sample

KINDS = {
    "video": "image",
    "segmentations": "planes",
    "instance_bbox": "boxes:of=video",
    "instance_category": "label",
}


class YtvisVideo(msgspec.Struct):
    id: Id
    height: int
    width: int
    file_names: Bounded[list[str], msgspec.Meta(min_length=1)]


class Track(msgspec.Struct):
    video_id: Id
    category_id: CategoryId
    segmentations: list[msgspec.Raw] | None = None  # Parsed by the worker that draws them.
    bboxes: list[tuple[float, float, float, float] | None] | None = None
    iscrowd: bool | float | None = None

    def has_bare_box(self) -> bool:
        """Whether some frame has a box of it, and no outline."""
        pairs = zip(self.bboxes or (), self.segmentations or itertools.repeat(None), strict=False)
        return any(
            box and any(box) and not (text and outlines.is_outline(text)) for box, text in pairs
        )


class _YtvisFile(msgspec.Struct):
    videos: list[YtvisVideo]
    annotations: list[Track] | None = None
    categories: list[Category] | None = None


class YtvisRecord(NamedTuple):
    video: YtvisVideo
    tracks: list[Track] | None  # None in an unlabelled split.
    category_dtype: str


class YtvisAnnotations:
    """The videos and tracks of one file. It is unlabelled if it has no track at all."""

    def __init__(self, text: str, where: str) -> None:
        file: _YtvisFile = read_json(text, where, _YtvisFile)
        self.where, self.videos, self.tracks = where, file.videos, file.annotations or []
        self.has_annotations = file.annotations is not None
        self.categories = category_names(file.categories or (), where)
        self._by_video: dict[str, list[Track]] = {}
        if not self.videos:
            raise DataError(f"{where} lists no videos. Check that it is the right file.")
        for video in self.videos:
            if str(video.id) in self._by_video:
                raise DataError(f"{where} has two videos with the id {video.id!r}. Renumber one.")
            self._by_video[str(video.id)] = []
        for track in self.tracks:
            if str(track.video_id) not in self._by_video:
                raise DataError(
                    f"{where} has a track of the unlisted video {track.video_id}. Remove it."
                )
            self._by_video[str(track.video_id)].append(track)

    def records(self, labelled: bool) -> list[YtvisRecord]:
        ids = {track.category_id for track in self.tracks} | self.categories.keys()
        dtype = "uint8" if all(0 <= number <= 255 for number in ids) else "int64"
        return [
            YtvisRecord(video, self._by_video[str(video.id)] if labelled else None, dtype)
            for video in self.videos
        ]

    def job(
        self, split: str, records: Sequence[YtvisRecord], make: "MakeYtvisSample", inputs: Any
    ) -> Job:
        def checked() -> Sequence[YtvisRecord]:
            """A missing frame stops a split before it starts, and not hours into it."""
            files, paths = make.files, (p for one in records for p in make.paths(one.video))
            if missing := [path for path in paths if not files.exists(files.spelled(path))]:
                raise NotFoundError(
                    f"{files.where(missing[0])} is missing, the first of {len(missing):,} such "
                    f"frame(s) that {self.where} names. Restore them, or remove their videos."
                )
            return records

        labelled = any(record.tracks is not None for record in records) or not records
        return Job.of(
            split,
            checked,
            make,
            inputs,
            samples_per_shard=32,
            frame_fields=("segmentations",) if labelled else (),
            labels={"instance_category": {str(n): name for n, name in self.categories.items()}},
            kinds=KINDS,
        )


@dataclass(frozen=True)
class MakeYtvisSample:
    """Makes a sample of a record, whose frames lie in `folder` of `files`."""

    files: Files
    folder: str
    exif: str | None
    fill_boxes: bool = False  # Where a track has a box and no outline, the box is its mask.
    inspects: bool = True  # Take a missing box from the mask, and note a polygon without pixels.
    checks: bool = False  # Refuse coordinates that are not as the format defines them.

    def paths(self, video: YtvisVideo) -> list[str]:
        names = (name.replace("\\", "/").removeprefix("./") for name in video.file_names)
        return [f"{self.folder}/{name}" if self.folder else name for name in names]

    def __call__(self, record: YtvisRecord) -> Sample:
        video, paths = record.video, self.paths(record.video)
        annotated = [Annotated("its annotation", (video.height, video.width))]
        frames = [read_picture(self.files, path, self.exif, annotated) for path in paths]
        folder, noted = paths[0].rpartition("/")[0], [frame.note for frame in frames]
        sample: Sample = {"__key__": as_key(video.id)}
        sample |= video_entry("video", frames, self.files.where(folder))
        if record.tracks is not None:
            tracks = record.tracks or [Track(video.id, 0, [msgspec.Raw(b"null")] * len(frames))]
            boxes = np.zeros((len(frames), len(tracks), 4), np.float32)
            require_room((len(tracks), video.height, video.width), self.files.where(folder))
            masks = self._masks(video, tracks, boxes, noted)
            categories = [track.category_id for track in tracks]
            sample |= {
                "segmentations": array_member("segmentations", masks, len(frames)),
                "instance_bbox": boxes,
                "instance_category": np.array(categories, record.category_dtype),
                "instance_iscrowd": np.array([bool(track.iscrowd) for track in tracks]),
            }
        return sample | {"__origin__": notes.origin(folder, *noted)}

    def _masks(
        self, video: YtvisVideo, tracks: Sequence[Track], boxes: Array, noted: list[str]
    ) -> Iterator[Array]:
        """K,H,W,1 for one frame at a time. It fills `boxes` and adds to `noted` as it goes."""
        for frame, name in enumerate(video.file_names):
            masks = np.zeros((len(tracks), video.height, video.width), np.uint8)
            for number, track in enumerate(tracks):
                try:
                    noted.append(self._draw(track, frame, masks[number], boxes[:, number]))
                except (ValueError, msgspec.DecodeError) as error:
                    raise DataError(
                        f"Track {number} of video {video.id} cannot be used: {error} (at {name}). "
                        "Correct or remove it."
                    ) from error
            yield masks[..., None]

    def _draw(self, track: Track, frame: int, mask: Array, boxes: Array) -> str:
        """Fill a track's mask and its box in one frame, and return a note on them."""
        if not (track.segmentations or (self.fill_boxes and track.bboxes)):
            raise ValueError("it has no `segmentations`")
        for entries in (track.segmentations, track.bboxes):
            if entries and len(entries) != len(boxes):
                raise ValueError(f"it covers {len(entries)} of {len(boxes)} frames")
        outline = msgspec.json.decode(track.segmentations[frame]) if track.segmentations else None
        rle.draw(outline, mask)
        box = track.bboxes[frame] if track.bboxes else None
        if self.checks:
            outlines.check(outline, box, mask)
            if (
                any(outline or ())
                and not outlines.encloses(outline)
                and not (self.fill_boxes and box)
            ):
                raise ValueError(
                    "its polygon has fewer than three points, and only --fill-boxes would take a "
                    "box as its mask"
                )
        if box:
            boxes[frame] = box
            if self.fill_boxes and not outlines.encloses(outline):
                outlines.fill_box(boxes[frame], mask)
        elif self.inspects and outline and mask.any():
            boxes[frame] = outlines.box_of(mask)
        is_polygon = self.inspects and isinstance(outline, list) and any(outline)
        return notes.NO_PIXELS if is_polygon and not mask.any() else ""

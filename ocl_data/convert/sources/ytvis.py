"""YouTube-VIS (Yang, Fan and Xu, 2019). All splits come from its train file, the labelled one."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import msgspec
import numpy as np

from ocl_data.convert import notes, rle
from ocl_data.convert.coco_format import Category
from ocl_data.convert.files import Files
from ocl_data.convert.pictures import Annotated, read_picture, video_entry
from ocl_data.convert.source import PICTURES, Download, Job, Raw, Source
from ocl_data.convert.text import decode_text, read_json
from ocl_data.errors import DataError, NotFoundError
from ocl_data.types import Sample

_PAGE = "https://youtube-vos.org/dataset/vis/"
_ARCHIVE = Download(f"{_PAGE}train.zip", provides="train/JPEGImages", login=f"{_PAGE} (CodaLab)")


class _Video(msgspec.Struct):
    id: int
    height: int
    width: int
    file_names: list[str]


class _Track(msgspec.Struct):
    video_id: int
    category_id: int
    segmentations: list[msgspec.Raw]
    bboxes: list[tuple[float, float, float, float] | None] = []
    iscrowd: bool | float | None = None


class _File(msgspec.Struct):
    videos: list[_Video]
    annotations: list[_Track]
    categories: list[Category] = []


def _make(files: Files, exif: str | None, record: tuple[_Video, list[_Track]]) -> Sample:
    video, tracks = record
    paths = [f"train/JPEGImages/{name}" for name in video.file_names]
    annotated = [Annotated("its annotation", (video.height, video.width))]
    frames = [read_picture(files, path, exif, annotated) for path in paths]
    folder = paths[0].rpartition("/")[0]
    tracks = tracks or [_Track(video.id, 0, [msgspec.Raw(b"null")] * len(frames))]
    masks = np.zeros((len(frames), len(tracks), video.height, video.width), np.uint8)
    boxes = np.zeros((len(frames), len(tracks), 4), np.float32)
    for number, track in enumerate(tracks):
        try:
            if not 0 <= track.category_id <= 255:
                raise ValueError(f"its category {track.category_id} is not from 0 to 255")
            for entries in (track.segmentations, track.bboxes or frames):
                if len(entries) != len(frames):
                    raise ValueError(f"it covers {len(entries)} of {len(frames)} frames")
            for mask, segmentation in zip(masks[:, number], track.segmentations, strict=True):
                rle.draw(msgspec.json.decode(segmentation), mask)
            if track.bboxes:
                boxes[:, number] = [box or (0, 0, 0, 0) for box in track.bboxes]
        except (ValueError, msgspec.DecodeError) as error:
            raise DataError(
                f"Track {number} of video {video.id} cannot be used: {error}. Correct or remove it."
            ) from error
    return {
        "__key__": str(video.id),
        "__origin__": notes.origin(folder, *(frame.note for frame in frames)),
        **video_entry("video", frames, files.where(folder)),
        "segmentations": masks[..., None],
        "instance_bbox": boxes,
        "instance_category": np.array([track.category_id for track in tracks], np.uint8),
        "instance_iscrowd": np.array([bool(track.iscrowd) for track in tracks]),
    }


class Ytvis2021(Source):
    """YouTube-VIS 2021, in VideoSAUR's splits. It must be fetched by hand."""

    name, picture_options = "ytvis2021", PICTURES
    splits: ClassVar[tuple[str, ...]] = ("train", "val")
    counts: ClassVar[Mapping[str, int]] = {"train": 2685, "val": 300}
    annotations: ClassVar[str] = "train/instances.json"

    def downloads(self, split: str) -> Sequence[Download]:
        return [_ARCHIVE]

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        files = raw.open(_ARCHIVE)
        holder = files if files.exists(self.annotations) else Files(raw.root)
        where = holder.where(self.annotations)
        if not holder.exists(self.annotations):
            raise NotFoundError(f"{where} is missing. Get it at {_PAGE} and put it there.")
        found: _File = read_json(holder.parse(self.annotations, decode_text), where, _File)
        tracks: dict[int, list[_Track]] = {video.id: [] for video in found.videos}
        for track in found.annotations:
            if track.video_id not in tracks:
                raise DataError(
                    f"{where} has a track of the unlisted video {track.video_id}. Remove it."
                )
            tracks[track.video_id].append(track)
        left = [(video, tracks[video.id]) for video in found.videos]
        total = sum(self.counts.values())
        raw.expect(len(left), total, where)
        sizes = {split: count * len(left) // total for split, count in self.counts.items()}
        sizes["val"] = max(sizes["val"], len(left) > 1)  # An excerpt is divided in proportion.
        sizes["train"] += len(left) - sum(sizes.values())
        for split, size in sizes.items():
            chosen, left = left[:size], left[size:]
            if split in splits:
                yield Job.of(
                    split,
                    chosen.copy,
                    functools.partial(_make, files, raw.exif),
                    inputs=[files.stamp(_ARCHIVE.provides), holder.stamp(self.annotations)],
                    samples_per_shard=32,
                    frame_fields=("segmentations",),
                    labels={
                        "instance_category": {str(c.id): c.name or "" for c in found.categories}
                    },
                )


class Ytvis2019(Ytvis2021):
    """YouTube-VIS 2019, in splits of VideoSAUR's sizes. It must be fetched by hand."""

    name, splits, annotations = "ytvis2019", ("train", "val", "test"), "train.json"
    counts: ClassVar[Mapping[str, int]] = {"train": 1838, "val": 200, "test": 200}

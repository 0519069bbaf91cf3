"""Draws the masks that a detector found in each frame of a CLEVRER video."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from ocl_data.convert.files import Files
from ocl_data.convert.formats import rle
from ocl_data.convert.formats.frame_members import array_member
from ocl_data.convert.formats.text import as_utf8_json, read_json
from ocl_data.errors import DataError
from ocl_data.shards.codecs import parse_layout
from ocl_data.shards.codecs.video import VideoFile
from ocl_data.types import Array, Sample


class _Object(msgspec.Struct):
    mask: dict[str, Any]


class _Frame(msgspec.Struct):
    frame_index: int
    objects: list[_Object]


class _File(msgspec.Struct):
    video_index: int
    frames: list[_Frame]


def proposal_fields(files: Files, top: str, sample: Sample) -> Sample:
    """An id is 1 plus the place in that frame's list. The first mask that covers a pixel wins."""
    number = sample["annotation"]["scene_index"]
    path = f"{top}proposal_{number:05d}.json"
    data, where = files.parse(path, as_utf8_json), files.where(path)
    found: _File = read_json(data.decode(), where, _File)
    if found.video_index != number:
        raise DataError(f"{where} describes video {found.video_index}. Restore it.")
    layout = VideoFile("video.mp4", "video", False).describe(sample["video.mp4"]).layout
    count, height, width = parse_layout(layout)[1][:3]
    frames: dict[int, list[_Object]] = {}
    for frame in found.frames:
        if frame.frame_index in frames or not 0 <= frame.frame_index < count:
            raise DataError(
                f"{where} has a record too many, for frame {frame.frame_index}. The video has the "
                f"frames 0 to {count - 1}. Restore the file."
            )
        frames[frame.frame_index] = frame.objects

    def drawn() -> Iterator[Array]:
        for index in range(count):
            ids = np.zeros((height, width), np.uint8)
            for place, one in reversed(list(enumerate(frames.get(index, ()), 1))):
                try:
                    if place > 254:
                        raise ValueError("ids end at 254")
                    rle.draw(one.mask, mask := np.zeros_like(ids))
                except ValueError as error:
                    raise DataError(
                        f"Object {place} of frame {index} in {where} cannot be used: {error}. "
                        "Restore the file."
                    ) from error
                ids[mask.view(bool)] = place
            yield ids[..., None]

    return {"proposal_ids": array_member("proposal_ids", drawn(), count), "proposals.json": data}

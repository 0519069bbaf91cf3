"""The masks that CLEVRER's authors detected in each frame: neither ground truth nor tracks."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ocl_data.convert.files import Files
from ocl_data.convert.formats import rle
from ocl_data.convert.formats.frame_members import array_member
from ocl_data.convert.formats.text import as_utf8_json, read_json
from ocl_data.errors import DataError, NotFoundError
from ocl_data.shards.codecs import parse_layout
from ocl_data.shards.codecs.video import VideoFile
from ocl_data.types import Array, Sample

_ARCHIVE = "http://data.csail.mit.edu/clevrer/derender_proposals.zip"
_NAME = re.compile(r"(.*/|)proposal_\d{5}\.json")


class _Proposal(msgspec.Struct):
    mask: dict[str, Any]


class _FrameProposals(msgspec.Struct):
    frame_index: int
    objects: list[_Proposal]


class _VideoProposals(msgspec.Struct):
    video_index: int
    frames: list[_FrameProposals]


def _proposal_fields(files: Files, top: str, sample: Sample) -> Sample:
    """An id is 1 plus the place in that frame's list. The first mask that covers a pixel wins."""
    number = sample["annotation"]["scene_index"]
    path = f"{top}proposal_{number:05d}.json"
    data, where = files.parse(path, as_utf8_json), files.where(path)
    found: _VideoProposals = read_json(data.decode(), where, _VideoProposals)
    if found.video_index != number:
        raise DataError(f"{where} describes video {found.video_index}. Restore it.")
    layout = VideoFile("video.mp4", "video", False).describe(sample["video.mp4"]).layout
    count, height, width = parse_layout(layout)[1][:3]
    frames: dict[int, list[_Proposal]] = {}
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


class ClevrerMasks:
    """Adds `proposal_ids`, T,H,W,1, and the published `proposals` to a sample of `clevrer`.

    Args:
        path: derender_proposals.zip, or a folder with its files.
    """

    def __init__(self, path: str) -> None:
        self.path = path

    @functools.cached_property
    def _place(self) -> tuple[Files, str]:
        """The archive or folder, and the one folder in it that holds the proposals."""
        root = Path(self.path).expanduser().absolute()
        if not root.exists() and root.with_suffix("").is_dir():  # It was unpacked in place.
            root = root.with_suffix("")
        paths = Files(root).list() if root.exists() else []
        tops = sorted({match[1] for match in map(_NAME.fullmatch, paths) if match})
        if not tops:
            raise NotFoundError(
                f"There are no files such as proposal_00000.json at {root}. Download {_ARCHIVE} "
                "(0.4 GB) to data/clevrer, or set CLEVRER_PROPOSALS to your copy."
            )
        if len(tops) > 1:
            raise DataError(
                f"{root} has proposals in both {tops[0] or '.'} and {tops[1]}. Move one away."
            )
        return Files(root), tops[0]

    def current_revision(self) -> str:
        files, top = self._place
        return files.stamp(top.rstrip("/"))

    def __call__(self, sample: Sample) -> Sample:
        return sample | _proposal_fields(*self._place, sample)

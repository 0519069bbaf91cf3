"""The masks that CLEVRER's authors detected: neither ground truth nor tracks."""

import functools
from collections.abc import Iterator, Sequence

from ocl_data.convert.files import Files
from ocl_data.convert.published.published_videos import find
from ocl_data.convert.source import Column, Download, Job, Raw, Source
from ocl_data.types import Sample

_ARCHIVE = Download(
    "http://data.csail.mit.edu/clevrer/derender_proposals.zip",
    396807825,
    provides="derender_proposals",
    official=False,
)


def _fields(files: Files, top: str, sample: Sample) -> Sample:
    from ocl_data.convert.published.proposals import proposal_fields  # It loads FFmpeg.

    return proposal_fields(files, top, sample)


class ClevrerMasks(Source):
    """Adds a detector's masks to the converted `clevrer`, as the column `proposals`."""

    name, splits, _column = "clevrer_masks", ("train", "validation"), "proposals"
    folder = raw_folder = "clevrer"

    @classmethod
    def options_for(cls, folder: str) -> None:
        return None

    def downloads(self, split: str) -> Sequence[Download]:
        return [_ARCHIVE]

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Sequence[Job]:
        return ()

    def _columns(self, raw: Raw) -> Iterator[Column]:
        files, top, _ = find(raw, _ARCHIVE, r"proposal_\d{5}\.json")
        make, inputs = functools.partial(_fields, files, top), files.stamp(top.rstrip("/"))
        yield Column(self._column, ("video.mp4", "annotation"), make, inputs, ("proposal_ids",))

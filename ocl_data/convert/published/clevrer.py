"""CLEVRER (Yi et al., 2020)."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from ocl_data.convert.files import Files
from ocl_data.convert.formats.text import as_utf8_json
from ocl_data.convert.source import Download, Job, Raw, Source
from ocl_data.types import Sample

_HOST = "http://data.csail.mit.edu/clevrer"
_NUMBERS = {"train": range(10000), "validation": range(10000, 15000), "test": range(15000, 20000)}
_SIZES = {  # In bytes, as third parties recorded them.
    "video_train": 12354893389,
    "video_validation": 6206059321,
    "video_test": 6149404859,
    "annotation_train": 156761889,
    "annotation_validation": 78386966,
}


def _make(videos: Files, annotations: Files | None, record: tuple[int, str]) -> Sample:
    position, path = record
    sample = {"__key__": str(position), "__origin__": path, "video.mp4": videos.read(path)}
    if annotations is not None:
        json_path = path.replace("video_", "annotation_").removesuffix("mp4") + "json"
        sample["annotation.json"] = annotations.parse(json_path, as_utf8_json)
    return sample


class Clevrer(Source):
    """CLEVRER's videos, with their annotations."""

    name, splits, on_request = "clevrer", tuple(_NUMBERS), ("test",)
    field_kinds: ClassVar[Mapping[str, str]] = {"video": "image"}

    def downloads(self, split: str) -> Sequence[Download]:
        first = f"{_NUMBERS[split][0]:05d}-{_NUMBERS[split][1000]:05d}"
        return [
            Download(
                f"{_HOST}/{kind}s/{split}/{kind}_{split}.zip",
                _SIZES[f"{kind}_{split}"],
                provides=f"{kind}_{first}",
                official=False,
            )
            for kind in (("video",) if split == "test" else ("video", "annotation"))
        ]

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        for split in splits:
            videos, *rest = opened = list(map(raw.open, self.downloads(split)))
            found = (re.search(r"video_(\d+)\.mp4$", path) for path in videos.list())
            paths = [match.string for match in found if match and int(match[1]) in _NUMBERS[split]]
            raw.expect(len(paths), len(_NUMBERS[split]), str(videos.root))
            make = functools.partial(_make, videos, rest[0] if rest else None)
            inputs = [files.stamp() for files in opened]
            yield Job.of(
                split, list(enumerate(paths)).copy, make, inputs, 64, kinds=self.field_kinds
            )

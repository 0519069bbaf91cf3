"""YouTube-VIS 2022, which is 2021 with more and longer videos in val and test."""

from collections.abc import Mapping
from typing import ClassVar

from ocl_data.convert.published.ytvis_splits import SplitFiles, YtvisSplits
from ocl_data.convert.source import Download

_PAGE = "https://codalab.lisn.upsaclay.fr/competitions/3410"


def _file(name: str, provides: str, into: str = "") -> Download:
    return Download(name, provides=provides, into=into, login=_PAGE)


class Ytvis2022(YtvisSplits):
    """YouTube-VIS 2022, in its official splits, all labelled. It must be fetched by hand."""

    name = "ytvis2022"
    # `valid` and `test` hold an `instances.json` too, which has no labels.
    files: ClassVar[Mapping[str, SplitFiles]] = {
        "train": SplitFiles(
            _file("train.zip", "train/JPEGImages"),
            _file("train.zip", "train/instances.json"),
            2985,
        ),
        "val": SplitFiles(
            _file("valid.zip", "valid/JPEGImages"),
            _file("validation_gt.zip", "gt.json", into="valid"),
            492,
        ),
        "test": SplitFiles(
            _file("test.zip", "test/JPEGImages"),
            _file("test_gt.json", "test_gt.json", into="test"),
            None,  # 542 are documented, and its archive has 569 folders.
        ),
    }

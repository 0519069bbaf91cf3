"""OVIS, Occluded Video Instance Segmentation (Qi et al., 2022)."""

from collections.abc import Mapping
from typing import ClassVar

from ocl_data.convert.published.ytvis_splits import SplitFiles, YtvisSplits
from ocl_data.convert.source import Download

_PAGE = "http://songbai.site/ovis/"


def _files(name: str) -> SplitFiles:
    """The archives' published names are not known, so they are called after their folders."""
    other = Download(f"{name}_images.zip", provides=f"{name}_images")
    frames = Download(f"{name}.zip", provides=name, by_hand=_PAGE, alternatives=(other,))
    labels = Download(f"annotations_{name}.json", by_hand=_PAGE)
    return SplitFiles(frames, labels, labelled=name == "train")


class Ovis(YtvisSplits):
    """OVIS, of which only train is labelled. It must be fetched by hand."""

    name, on_request = "ovis", ("val", "test")
    files: ClassVar[Mapping[str, SplitFiles]] = {
        "train": _files("train"),
        "val": _files("valid"),
        "test": _files("test"),
    }

"""OVIS, Occluded Video Instance Segmentation (Qi et al., 2022)."""

from collections.abc import Mapping
from typing import ClassVar

from ocl_data.convert.published.ytvis_splits import Part, YtvisSplits
from ocl_data.convert.source import Download

_PAGE = "http://songbai.site/ovis/"


def _part(name: str, count: int) -> Part:
    """The archives' published names are not known, so they are called after their folders."""
    folders = name, f"{name}_images"
    frames = tuple(Download(f"{one}.zip", provides=one, by_hand=_PAGE) for one in folders)
    labels = Download(f"annotations_{name}.json", by_hand=_PAGE)
    return Part(frames, labels, count, certain=False, labelled=name == "train")


class Ovis(YtvisSplits):
    """OVIS, of which only train is labelled. It must be fetched by hand."""

    name, on_request = "ovis", ("val", "test")
    parts: ClassVar[Mapping[str, Part]] = {
        "train": _part("train", 607),
        "val": _part("valid", 140),
        "test": _part("test", 154),
    }

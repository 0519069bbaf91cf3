"""MOVi-Solid and MOVi-Tex (Singh, Wu and Ahn, 2022), which are not in Kubric's format."""

from collections.abc import Mapping
from typing import ClassVar

from ocl_data.convert.published.published_videos import FrameFolders
from ocl_data.convert.source import PICTURES_AND_MASKS, Download

_PAGE = "https://drive.google.com/drive/folders/1R-2M4V1MeFu5Ycig1ofynbxxmLKc3wgM"


def _archive(name: str) -> Download:
    """The published name is not known, so the user gives the archive or its folder this one."""
    return Download(f"{_PAGE}/{name}.tar.gz", provides=name, by_hand=_PAGE)


class MoviSolid(FrameFolders):
    """MOVi-Solid, with ten mask planes a frame. It must be fetched by hand."""

    name, picture_options = "movi_solid", PICTURES_AND_MASKS
    archive = _archive("MOVi-Solid")
    field_kinds: ClassVar[Mapping[str, str]] = {"video": "image", "segmentations": "planes"}
    frame, length, labelled = r"(?P<frame>\d{8})_image\.png", 24, ("test",)
    planes = tuple(f"{{frame:08d}}_mask_{plane:02d}.png" for plane in range(10))


class MoviTex(MoviSolid):
    """MOVi-Tex, with ten mask planes a frame. It must be fetched by hand."""

    name, archive = "movi_tex", _archive("MOVi-Tex")

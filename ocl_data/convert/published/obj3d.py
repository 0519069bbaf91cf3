"""OBJ3D (Lin et al., 2020)."""

from ocl_data.convert.published.published_videos import FrameFolders
from ocl_data.convert.source import PICTURES, Download

_PAGE = "https://drive.google.com/file/d/1XSLW3qBtcxxvV-5oiRruVTlDlQ_Yatzm/view"


class Obj3d(FrameFolders):
    """OBJ3D's videos, which have no masks. It must be fetched by hand."""

    name, picture_options = "obj3d", PICTURES
    archive = Download(f"{_PAGE}/OBJ3D.zip", provides="OBJ3D", by_hand=_PAGE)
    video, frame, first = r"\d+", r"test_(?P<frame>\d+)\.png", 1  # `test_` in every split.

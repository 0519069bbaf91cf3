"""HQ-YTVIS (Ke et al., 2022): finer masks for the train videos of YouTube-VIS 2019."""

from collections.abc import Mapping
from typing import ClassVar

from ocl_data.convert.published.ytvis_splits import SplitFiles, YtvisSplits
from ocl_data.convert.source import Download

_LABELS = "https://drive.google.com/drive/folders/1ZU8_qO8HnJ_-vvxIAn8-_kJ4xtOdkefh"
_LOGIN = "https://youtube-vos.org/dataset/vis/ (CodaLab, the 2019 version)"
_FRAMES = Download(  # Of all three splits.
    "train_all_frames.zip",
    provides="train_all_frames/JPEGImages",
    login=_LOGIN,
    alternatives=(
        Download("train.zip", provides="train/JPEGImages"),
        Download("JPEGImages.zip", provides="JPEGImages"),
    ),
)


class HqYtvis(YtvisSplits):
    """HQ-YTVIS, on the frames of YouTube-VIS 2019. It must be fetched by hand."""

    name = "hq_ytvis"
    files: ClassVar[Mapping[str, SplitFiles]] = {
        split: SplitFiles(_FRAMES, Download(f"ytvis_hq-{split}.json", by_hand=_LABELS))
        for split in YtvisSplits.splits
    }

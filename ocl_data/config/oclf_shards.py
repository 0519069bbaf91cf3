"""The brace ranges and sizes in OCLF's dataset configs, and the folders that replace them."""

import re
from typing import NamedTuple

# Each folder's last shard number and declared size, as OCLF's configs give them at 0a97292.
_SPLITS = {
    "clevr_with_masks/train": (114, 70000),
    "clevr_with_masks/val": (24, 15000),
    "clevr_with_masks/test": (24, 15000),
    "cater_with_masks/train": (152, 35427),
    "cater_with_masks/val": (16, 3937),
    "cater_with_masks/test": (73, 17100),
    "clevrer/train": (129, 10000),
    "clevrer/validation": (65, 5000),  # OCLF only names parts of it. This is the published size.
    "coco2017/train": (412, 118287),
    "coco2017/val": (17, 5000),
    "coco2017/val_nocrowd": (17, 5000),
    "coco2017/test": (126, 40670),
    "coco2014/20k": (64, 19820),
    "movi_c/train": (298, 9737),
    "movi_c/val": (7, 250),
    "movi_e/train": (679, 9749),
    "movi_e/val": (17, 250),
    "voc2012_detection/train": (21, 5717),
    "voc2012_detection/val": (22, 5823),
    "voc2012_detection/test": (41, 10991),
    "voc2012/trainaug": (40, 10582),
    "voc2012/val": (11, 1449),
}
FILES = re.compile(r"/shard-(?:\{(\d+)\.\.(\d+)\}|[^/\s\"']*)\.tar")


class Range(NamedTuple):
    """What a shard location selects. `size` is that of the whole split."""

    size: int = 0
    problem: str | None = None  # Why its folder cannot stand for it.


def read_range(location: str) -> Range:
    files = FILES.search(location)
    folder = files and re.search(r"(?<![\w.-])\w+/\w+$", location[: files.start()])
    if not files or not folder or folder[0] not in _SPLITS:
        return Range(problem=f"{location} is none of OCLF's splits, so it may be a part of one")
    last, size = _SPLITS[folder[0]]
    if files[1] is None or (int(files[1]), int(files[2])) != (0, last):
        return Range(problem=f"{location} is not the whole split, which has shards 0 to {last}")
    return Range(size)

"""Segmentations in COCO's and YouTube-VIS's files: drawn as pycocotools does, or refused."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from ocl_data.convert.formats import rle
from tests.support.data import convert, picture


def as_text(counts):
    """COCO's compressed form, also of runs that pycocotools would not write."""
    text = ""
    for number, count in enumerate(counts):
        rest, more = count - (counts[number - 2] if number > 2 else 0), True
        while more:
            bits, rest = rest & 31, rest >> 5
            more = rest != -(bits >> 4)
            text += chr(48 + bits + 32 * more)
    return text


MALFORMED = [
    *(
        {"size": [8, 8], "counts": counts}
        for counts in (
            [0, *[2**62] * 4, 64],
            as_text([0, *[2**58] * 64, 64]),
            as_text([2**64 + 20, 44]),
            [2**70],
            [10**400],
            [70, -6],
            [20.5, 44.5],
            [[20, 44]],
            [None],
            [],
            64,
            None,
            {"a": 1},
            "",
            "\xb0P2",
        )
    ),
    {"size": [8, 8]},
    {"size": 8, "counts": [64]},
    {"size": [8], "counts": [64]},
    {"size": [8.5, 8], "counts": [64]},
    [[-999_999, 0, 999_999, 1] * 3000],
    [[1, 2, 3, 4, 5, 10**400]],
    [{"counts": [64]}],
    "text",
    5,
]


@pytest.mark.parametrize("segmentation", MALFORMED, ids=lambda value: str(value)[:50])
def test_a_malformed_segmentation_is_named(tmp_path, segmentation):
    (tmp_path / "train/JPEGImages").mkdir(parents=True)
    (tmp_path / "train/JPEGImages/a.jpg").write_bytes(picture(8, 8))
    file = tmp_path / "train/instances.json"
    entry = {"id": 47, "image_id": 1, "video_id": 1, "category_id": 1}
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "videos": [{"id": 1, "height": 8, "width": 8, "file_names": ["a.jpg"]}],
        "annotations": [entry | {"segmentation": segmentation, "segmentations": [segmentation]}],
    }
    file.write_text(json.dumps(content))
    images, out = tmp_path / "train/JPEGImages", tmp_path / "out"
    said = convert("coco-json", False, annotations=file, images=images, out=out / "coco")
    assert "annotation 47 cannot be used" in said
    said = convert("ytvis2021", False, raw=tmp_path, out=out, partial=True)
    assert "Track 0 of video 1 cannot be used" in said


@given(st.lists(st.integers(0, 35), max_size=8))
def test_sound_runs_give_the_pixels_of_pycocotools(bounds):
    runs = np.diff([0, *sorted(bounds), 35]).tolist()
    wanted = coco_mask.decode(coco_mask.frPyObjects({"size": [5, 7], "counts": runs}, 5, 7))
    for counts in (runs, list(map(float, runs)), as_text(runs)):
        rle.draw({"size": [5, 7], "counts": counts}, mask := np.zeros((5, 7), np.uint8))
        np.testing.assert_array_equal(mask, wanted)


NUMBERS = st.integers(-1, 4) | st.sampled_from([2**31, 2**62, 2**63, -(2**63), 2**64, 0.5])
VALUES = st.recursive(NUMBERS | st.none() | st.text("01:Pop", max_size=15), st.lists, max_leaves=9)


@settings(max_examples=300)
@given(VALUES | st.fixed_dictionaries({"counts": VALUES}, optional={"size": VALUES}))
def test_any_other_json_is_drawn_or_raises_a_value_error(segmentation):
    mask = np.zeros((2, 2), np.uint8)
    with contextlib.suppress(ValueError):
        rle.draw(segmentation, mask)
    assert mask.max() <= 1


def test_half_of_a_surrogate_pair_is_a_wrong_character():
    with pytest.raises(ValueError, match="characters other than"):
        rle.draw({"counts": "\ud800"}, np.zeros((5, 7), np.uint8))

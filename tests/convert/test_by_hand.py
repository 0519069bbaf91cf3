"""Downloads by hand for which other files would do too."""

import json
import re

import pytest

from ocl_data import open_shards
from tests.support.data import cli, convert, picture, write


def planned(name, raw):
    said = cli("convert", name, "--raw", raw, "--dry-run", "--no-download").output
    return re.findall(r"fetch by hand (\S+) at http", said)


@pytest.mark.parametrize(
    ("name", "wanted", "other"),
    [
        ("ytvis2019", ["train.zip"], "train_all_frames/JPEGImages/a/0.jpg"),
        ("movi_tex", ["MOVi-Tex.tar.gz"], "MOVi-Tex/train/0/00000000_image.png"),
        ("ovis", ["train.zip", "annotations_train.json"], "train_images/a/0.jpg"),
        (
            "hq_ytvis",
            ["train_all_frames.zip", *(f"ytvis_hq-{s}.json" for s in ("train", "val", "test"))],
            "JPEGImages/a/0.jpg",
        ),
    ],
)
def test_a_dry_run_names_a_file_until_another_stands_in(tmp_path, name, wanted, other):
    assert planned(name, tmp_path) == wanted
    assert planned(name, write(tmp_path, {other: b""})) == wanted[1:]


def test_labels_that_one_split_lacks_stop_no_other(tmp_path):
    video = {"id": 1, "height": 12, "width": 16, "file_names": ["a/0.jpg"]}
    track = {"video_id": 1, "category_id": 1, "segmentations": [[[0, 0, 8, 0, 8, 8]]]}
    labels = json.dumps({"videos": [video], "annotations": [track]}).encode()
    raw = write(tmp_path / "raw", {"JPEGImages/a/0.jpg": picture(), "ytvis_hq-val.json": labels})
    said = convert("hq_ytvis", False, raw=raw, out=tmp_path / "out")
    assert "Not converted: hq_ytvis train, hq_ytvis test." in said
    assert len(list(open_shards(str(tmp_path / "out/hq_ytvis/val")))) == 1

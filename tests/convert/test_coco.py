import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from ocl_data import open_shards
from ocl_data.convert.formats import rle
from tests.support.data import ROOT, assert_described, convert, snapshot, stock_samples


@pytest.mark.parametrize("split", ["train", "val"])
def test_it_matches_oclf_for_us_and_for_stock_webdataset(shared, coco, split):
    expected = json.loads((shared / "coco/expected.json").read_text())[split]
    ours, stock = list(open_shards(coco / split)), stock_samples(coco / split)
    assert [s["__key__"] for s in ours] == [s["__key__"] for s in stock] == expected["order"]
    with tarfile.open(coco / split / "shard-000000.tar") as tar:
        for sample, theirs in zip(ours, stock, strict=True):
            fields = expected["samples"][sample["__key__"]]
            extra = {"instance_iscrowd"} if "instance_mask" in fields else set()
            assert set(sample) == {"__key__", *fields, *extra}
            for name, entry in fields.items():
                assert_described(sample[name], entry, name)
                assert_described(theirs[entry["member"]], entry, name)
            stored = tar.extractfile(f"{sample['__key__']}.image.jpg").read()
            assert hashlib.sha256(stored).hexdigest() == fields["image"]["file_sha256"]


def test_crowds_are_flagged_and_left_out_of_val_nocrowd(coco):
    val, clean = open_shards(coco / "val"), open_shards(coco / "val_nocrowd")
    crowded = {s["__key__"] for s in val if s.get("instance_iscrowd", np.zeros(1)).any()}
    assert crowded == {"87038", "296649", "329323", "386912", "463730"}
    with_crowd, without = val.by_key("87038"), clean.by_key("87038")
    kept = with_crowd["instance_mask"][~with_crowd["instance_iscrowd"]]
    np.testing.assert_array_equal(without["instance_mask"], kept)
    assert without["stuffthings_mask"].shape == (*without["image"].shape[:2], 1)


def test_zips_are_read_in_place_with_any_workers(shared, coco, tmp_path):
    for name, pattern in {
        "val2017": "val2017/*",
        "annotations_trainval2017": "annotations/[ic]*",
        "stuff_annotations_trainval2017": "annotations/stuff*",
    }.items():
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            for path in (shared / "coco").glob(pattern):
                archive.write(path, path.relative_to(shared / "coco"))
    before = snapshot(tmp_path)
    out = tmp_path.with_suffix(".out")
    convert("COCO", raw=tmp_path, out=out, partial=True, splits="val", workers=2)
    assert snapshot(tmp_path) == before
    assert open_shards(out / "coco2017/val").fingerprint == open_shards(coco / "val").fingerprint
    assert "is not the published file" in convert(
        "coco", False, raw=tmp_path, out=out, splits="val"
    )


@pytest.fixture
def tree(shared, tmp_path):
    for folder in ("val2017", "annotations"):
        shutil.copytree(
            shared / "coco" / folder, tmp_path / "raw" / folder, copy_function=shutil.copy
        )
    subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)
    return {"raw": tmp_path / "raw", "out": tmp_path / "out", "splits": "val", "partial": True}


@pytest.mark.parametrize("kept", [["captions"], ["stuff"], []])
def test_each_kind_of_annotation_is_optional(tree, coco, kept):
    for path in (tree["raw"] / "annotations").iterdir():
        if path.name.split("_")[0] not in kept:
            path.unlink()
    convert("coco", **tree)
    shards = open_shards(tree["out"] / "coco2017/val")
    assert {field.split("_")[0] for field in shards.fields} == {
        "image",
        *(k.rstrip("s") for k in kept),
    }
    assert shards.metadata() == open_shards(coco / "val").metadata()


def test_a_missing_image_and_malformed_json_are_named(tree):
    (tree["raw"] / "val2017/000000006818.jpg").unlink()
    assert "val2017/000000006818.jpg is missing" in convert("coco", False, **tree, workers=2)
    path = tree["raw"] / "annotations/captions_val2017.json"
    path.write_bytes(path.read_bytes()[:500])
    assert "captions_val2017.json, line 1, is not valid JSON" in convert("coco", False, **tree)


def test_an_excerpt_needs_partial(tree):
    del tree["partial"]
    assert "has 50 samples, and the published data has 5,000" in convert("coco", False, **tree)


def test_the_script_works_from_any_folder(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = ROOT / "scripts/datasets/download_and_convert.sh"
    command = ["bash", script, "shapes", "--samples", "16", "--workers", "0"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=100)
    assert len(open_shards(tmp_path / "outputs/shapes/train")) == 16


@given(st.integers(1, 40), st.integers(1, 40), st.floats(0, 1), st.integers(0, 99))
def test_run_lengths_decode_as_in_pycocotools(height, width, density, seed):
    wanted = (np.random.default_rng(seed).random((height, width)) < density**4).astype(np.uint8)
    got = np.zeros_like(wanted)
    rle.draw(coco_mask.encode(np.asfortranarray(wanted)), got)
    np.testing.assert_array_equal(got, wanted)

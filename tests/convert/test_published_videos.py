"""Physion, OBJ3D, MOVi-Solid, MOVi-Tex and CLEVRER's masks, from raw files to a batch."""

import csv
import io
import json
import zipfile

import numpy as np
import pytest
from PIL import Image

from ocl_data import from_config, open_shards
from ocl_data.convert.files import Files
from ocl_data.convert.formats.tables import read_truths
from ocl_data.convert.published import physion
from ocl_data.errors import DataError
from tests.support.data import convert, make_tar, picture, write
from tests.support.videos import encode, moving, played

HEADER = ",ground truth outcome\n"
VAL = "pilot_towers_nb4_fr015_SJ000_gr01_mono0_dis1_occ1_tdwroom_0054"
READOUT_VAL = "pilot_towers_nb4_SJ025_mono1_dis1_occ1_boxroom_0054"
LEDGE = "pilot_it2_rollingSliding_simple_ledge_box_1_dis_1_occ"
ALL = [
    "physion/train",
    "physion/val",
    "physion_readout/train",
    "physion_readout/val",
    "physion/test",
]


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path / "out"))
    return tmp_path / "out"


def batch(dataset, recipe, split, *more):
    small = "dataset.num_workers=0", "dataset.batch_size=1", "dataset.image_size=16"
    data = from_config(f"dataset={dataset}", f"recipe={recipe}", *small, *more)
    loader = getattr(data, f"{split}_dataloader")()
    assert loader.planned
    return next(iter(loader))


def make_zip(path, members):
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def physion_files(raw, videos, packed):
    names = VAL, READOUT_VAL
    train = {
        f"Support_{subset}_MP4s/{name}_img.mp4": videos[number]
        for number, subset in enumerate(["training", "readout"])
        for name in names
    }
    test = {f"Roll/mp4s-redyellow/{LEDGE}-redyellow_000{n}_img.mp4": videos[2] for n in (2, 3)}
    test[f"Roll/mp4s/{LEDGE}_0002_img.mp4"] = videos[0]
    test["labels.csv"] = f"{HEADER}{LEDGE}_0003_img,True\n{LEDGE}_0002_img,False\n".encode()
    write(raw, {"readout_labels.csv": f"{HEADER}{VAL},True\n{READOUT_VAL},False\n".encode()})
    if packed:
        make_tar(raw / "PhysionTrainMP4s.tar.gz", {f"a/{k}": v for k, v in train.items()}, "w:gz")
        make_zip(raw / "Physion.zip", {f"b/{name}": data for name, data in test.items()})
    else:
        write(raw / "PhysionTrainMP4s", train), write(raw / "PhysionTestMP4s", test)
    return raw


@pytest.mark.parametrize("packed", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_physion_keeps_its_subsets_apart(tmp_path, out, packed):
    videos = [encode(moving(6, 16, 16, seed)) for seed in range(3)]
    raw = physion_files(tmp_path / "raw", videos, packed)
    assert "15,200" in convert("physion", False, raw=raw, out=out)
    convert("physion_readout", raw=raw, out=out, partial=True)
    found = {split: list(open_shards(out / split)) for split in ALL}
    assert {s: [(x["__key__"], x.get("label")) for x in found[s]] for s in found} == {
        "physion/train": [(f"training_{READOUT_VAL}", None)],
        "physion/val": [(f"training_{VAL}", None)],
        "physion_readout/train": [(f"readout_{VAL}", 1)],
        "physion_readout/val": [(f"readout_{READOUT_VAL}", 0)],
        "physion/test": [(f"test_{LEDGE}_0002", 0), (f"test_{LEDGE}_0003", 1)],
    }
    assert [(x["bad_stimulus"], x["scenario"]) for x in found["physion/test"]] == [
        (True, 6),
        (False, 6),
    ]
    for split, video in zip([ALL[1], *ALL[3:]], videos, strict=True):
        assert np.array_equal(found[split][0]["video"], played(video))
    assert videos[2] in next((out / "physion/test").glob("*.tar")).read_bytes()
    assert batch("physion", "basic_video", "train")["video"].shape == (1, 4, 3, 16, 16)
    assert batch("physion_readout", "basic_video", "train")["label"].tolist() == [1]
    assert batch("physion_readout", "basic_video", "test")["label"].tolist() == [1]
    (raw / "readout_labels.csv").write_text(f"{HEADER}{VAL},True\n")
    said = convert("physion_readout", False, raw=raw, out=out, partial=True, splits="val")
    assert f"no row for {READOUT_VAL}" in said


def test_physions_real_lists_labels_and_videos(shared, tmp_path, out):
    root = shared / "physion"
    for name in ("training_val", "readout_val"):
        paths = np.concatenate([*json.loads((root / f"lists/{name}.json").read_text()).values()])
        assert physion._listed(name) == {p.split("/")[-1].removesuffix("_img.mp4") for p in paths}
    rows = csv.DictReader((root / "lists/test.csv").read_text().splitlines())
    tests = {physion._trial(row["file"]) for row in rows}
    bad = set(map(physion._trial, (root / "lists/bad_stimuli.txt").read_text().split()))
    assert (len(tests), len(tests & bad), physion._listed("bad_stimuli")) == (1200, 29, bad)
    labels = read_truths(Files(root), "readout_labels.csv", "ground truth outcome", physion._trial)
    assert (len(labels), sum(labels.values())) == (8005, 4171)
    assert physion._listed("readout_val") < labels.keys()
    expected = json.loads((root / "expected.json").read_text())
    raw = physion_files(tmp_path / "raw", [(root / "videos" / n).read_bytes() for n in expected], 1)
    convert("physion_readout", raw=raw, out=out, partial=True, splits="val,test")
    for split, wanted in zip([ALL[1], *ALL[3:]], expected.values(), strict=True):
        video = open_shards(out / split)[0]["video"]
        assert video.shape == (wanted["frames"], 256, 256, 3)
        means = video[[0, -1]].reshape(2, 2, 128, 2, 128, 3).mean((2, 4, 5)).ravel()
        assert means == pytest.approx(wanted["first_quadrants"] + wanted["last_quadrants"], abs=1.5)


def test_a_table_is_read_as_spreadsheets_save_it_and_doubts_are_errors(tmp_path):
    def read(text):
        return read_truths(Files(write(tmp_path, {"t.csv": text.encode()})), "t.csv", "hit", str)

    assert read('\ufeffTitle\r\n;Hit\r\n"a";TRUE\r\n;\r\nb; false\r\n') == {"a": True, "b": False}
    assert read("hit,,name\n1,,a\n0,,b") == {"a": True, "b": False}
    for text, message in [("a,", "line 2, has ''"), ("a,1\na,0", "line 3, contradicts")]:
        with pytest.raises(DataError, match=message):
            read(f",hit\n{text}")


def test_obj3d_sorts_numbers_drops_alpha_and_names_damage(tmp_path, out):
    frames = np.random.default_rng(0).integers(0, 256, (11, 16, 16, 4), np.uint8)
    files = {
        f"OBJ3D/{split}/{video}/test_{number}.png": png(frame)
        for split in ("train", "val", "test")
        for video in ("10", "2", "notes")
        for number, frame in enumerate(frames, 1)
    }
    raw = tmp_path / "raw"
    said = convert("obj3d", False, raw=raw, out=out)
    assert str(raw / "OBJ3D.zip") in said and "drive.google.com" in said
    make_zip(raw / "OBJ3D.zip", files)
    convert("obj3d", raw=raw, out=out)
    stored = list(open_shards(out / "obj3d/train"))
    assert [sample["__key__"] for sample in stored] == ["2", "10"]
    assert np.array_equal(stored[0]["video"], frames[..., :3])
    assert batch("obj3d", "basic_video", "val")["video"].shape == (1, 4, 3, 16, 16)
    name = "OBJ3D/val/2/test_3.png"
    make_zip(raw / "OBJ3D.zip", files | {name: files[name][:200]})
    assert name in convert("obj3d", False, raw=raw, out=out, splits="val")
    convert("obj3d", raw=raw, out=out, splits="val", skip_damaged=True)
    assert len(open_shards(out / "obj3d/val")) == 1
    del files[name]
    make_zip(raw / "OBJ3D.zip", files)
    assert "lacks frame 3" in convert("obj3d", False, raw=raw, out=out, splits="val")


def movi_files(planes):
    files = {}
    for number, masks in enumerate(planes):
        for split in ("train", "val", "test"):
            files[f"{split}/00000007/{number:08d}_image.png"] = picture(16, 16, "PNG", seed=number)
        for plane, mask in enumerate(masks):
            files[f"test/00000007/{number:08d}_mask_{plane:02d}.png"] = png(mask * 255)
    return files


@pytest.mark.parametrize("name", ["movi_solid", pytest.param("movi_tex", marks=pytest.mark.slow)])
def test_movi_keeps_all_ten_planes(tmp_path, out, name):
    planes = np.random.default_rng(0).integers(0, 2, (24, 10, 16, 16), np.uint8)
    planes[:, 8], planes[:, 9] = 1, 0
    raw, files = tmp_path / "raw", movi_files(planes)
    assert "drive.google.com" in convert(name, False, raw=raw, out=out)
    if name == "movi_tex":
        write(raw / "MOVi-Tex", files)
        assert "MOVi-Solid.tar.gz" in convert("movi_solid", False, raw=raw, out=out)
    else:
        make_tar(raw / "MOVi-Solid.tar.gz", {f"top/{path}": v for path, v in files.items()}, "w:gz")
    convert(name, raw=raw, out=out)
    test = open_shards(out / name / "test")[0]
    assert np.array_equal(test["segmentations"], planes[..., None]) and len(test["video"]) == 24
    assert open_shards(out / name / "test").kinds == {"video": "image", "segmentations": "planes"}
    assert "segmentations" not in open_shards(out / name / "val")[0]
    found = batch(name, "basic_video_planes", "val")
    assert np.array_equal(found["segmentations"][0], planes[:4])
    assert batch(name, "basic_video_planes", "train")["video"].shape == (1, 4, 3, 16, 16)
    masked = batch(name, "basic_video_planes", "train", f"dataset.train_shards={out}/{name}/test")
    assert "segmentations" not in masked


def test_movi_refuses_short_videos_and_absent_or_grey_masks(tmp_path, out):
    files = movi_files(np.ones((2, 10, 16, 16), np.uint8))
    raw, mask = tmp_path / "raw", "MOVi-Tex/test/00000007/00000001_mask_04.png"
    write(raw / "MOVi-Tex", files)
    assert "lacks frame 2" in convert("movi_tex", False, raw=raw, out=out)
    write(raw, {mask: png(np.full((16, 16), 7, np.uint8))})
    assert "no binary mask" in convert("movi_tex", False, raw=raw, out=out, partial=True)
    (raw / mask).unlink()
    assert f"{mask} is missing" in convert("movi_tex", False, raw=raw, out=out, partial=True)

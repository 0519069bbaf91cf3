import json
import tracemalloc
import zipfile

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from ocl_data import from_config, open_shards
from ocl_data.convert.files import Files
from ocl_data.convert.formats.ytvis_format import MakeYtvisSample, YtvisAnnotations
from tests.support.data import assert_same, convert, picture, snapshot, write

BLOCK = np.zeros((12, 16), np.uint8)
BLOCK[2:6, 3:9] = 1
BOX = [3, 2, 6, 4]
TEXT = {"size": [12, 16], "counts": coco_mask.encode(np.asfortranarray(BLOCK))["counts"].decode()}
RUNS = {"size": [12, 16], "counts": [38, *[4, 8] * 5, 4, 90]}
POLYGON = [[3, 2, 9, 2, 9, 6, 3, 6]]


def frames(folder="", tag="v"):
    return {f"{folder}{tag}{v}/{t}.jpg": picture(seed=4 * v + t) for v in (1, 2) for t in range(4)}


def labels(tag="v", category=3):
    """Video 1 has two tracks that overlap, and video 2 has none."""
    videos = [
        {"id": v, "height": 12, "width": 16, "file_names": [f"{tag}{v}/{t}.jpg" for t in range(4)]}
        for v in (1, 2)
    ]
    track = {"video_id": 1, "category_id": category, "occlusion": ["no_occlusion"] * 4}
    tracks = [
        track | {"segmentations": [RUNS, TEXT, POLYGON, None], "bboxes": [BOX, BOX, BOX, None]},
        track | {"segmentations": [None, RUNS, None, None], "iscrowd": 1},
    ]
    return {
        "videos": videos,
        "annotations": tracks,
        "categories": [{"id": category, "name": "cat"}],
    }


def dump(content, **changes):
    return json.dumps(content | changes).encode()


def pack(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def own(root, content, ok=True, files=None, **options):
    write(root, {"a.json": dump(content)} | (files or frames("images/")))
    paths = {"annotations": root / "a.json", "images": root / "images", "out": root / "out"}
    said = convert("ytvis-json", ok, **paths, **options)
    return open_shards(root / "out") if ok else said


def assert_tracks(shards, category=3):
    first, second = shards
    present = np.array([[1, 0], [1, 1], [1, 0], [0, 0]], np.uint8)
    assert (first["__key__"], first["video"].shape) == ("1", (4, 12, 16, 3))
    assert_same(first["segmentations"], present[..., None, None, None] * BLOCK[..., None])
    assert_same(first["instance_bbox"], present[..., None] * np.float32(BOX))
    assert first["instance_category"].tolist() == [category] * 2
    assert first["instance_iscrowd"].tolist() == [False, True]
    assert_same(second["segmentations"], np.zeros((4, 1, 12, 16, 1), np.uint8))
    assert shards.labels["instance_category"] == {str(category): "cat"}


def batch(name, split, *more):
    small = "dataset.batch_size=2", "dataset.num_workers=0", "dataset.image_size=12"
    made = from_config(f"dataset={name}", "recipe=basic_ytvis", *small, *more)
    return next(iter(getattr(made, f"{split}_dataloader")()))


def assert_masked(found):
    assert found["image"].shape == (1, 4, 3, 12, 12)
    assert found["mask"].sum((-2, -1)).tolist() == [[[24, 0], [24, 24], [24, 0], [0, 0]]]


@pytest.fixture
def raw(tmp_path, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    return tmp_path / "raw"


@pytest.mark.parametrize("category", [0, 3, 1196])
def test_runs_text_polygons_and_null_frames(tmp_path, category):
    assert_tracks(own(tmp_path, labels(category=category)), category)


def test_the_samples_are_those_of_ytvis2021(tmp_path):
    content = labels()
    content["annotations"].pop()
    write(tmp_path, frames("train/JPEGImages/") | {"train/instances.json": dump(content)})
    convert("ytvis2021", raw=tmp_path, out=tmp_path, partial=True)
    wanted = [s for split in ("train", "val") for s in open_shards(tmp_path / "ytvis2021" / split)]
    for got, sample in zip(own(tmp_path, content), wanted, strict=True):
        assert got.keys() == sample.keys()
        for field in got.keys() - {"__url__", "__origin__"}:
            assert_same(got[field], sample[field])


def test_ytvis2019_takes_the_archive_of_all_frames(raw):
    pack(raw / "train_all_frames.zip", frames("train_all_frames/JPEGImages/"))
    write(raw, {"train.json": dump(labels())})
    convert("ytvis2019", raw=raw, partial=True, splits="train")
    assert open_shards(raw.parent / "ytvis2019/train")[0]["video"].shape == (4, 12, 16, 3)


def test_workers_write_the_same_bytes(tmp_path):
    for workers in (0, 1):
        own(tmp_path / str(workers), labels(), workers=workers)
    tars = [[v for k, v in snapshot(tmp_path / n).items() if k.endswith(".tar")] for n in "01"]
    assert tars[0] == tars[1] != []


@pytest.mark.parametrize("tracks", [{}, {"annotations": None}, {"annotations": []}])
def test_an_unlabelled_file_gives_no_masks(tmp_path, tracks):
    for sample in own(tmp_path, {"videos": labels()["videos"]} | tracks):
        assert [field for field in sample if not field.startswith("__")] == ["video"]


@pytest.mark.parametrize("outlines", [None, [None, [], None, None]])
def test_tracks_of_boxes_need_fill_boxes(tmp_path, outlines):
    content = labels()
    content["annotations"][1] |= {"segmentations": outlines, "bboxes": [None, BOX, None, None]}
    assert "--fill-boxes" in own(tmp_path, content, False)
    assert_tracks(own(tmp_path, content, fill_boxes=True))


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("videos", {"id": 1}, "two videos with the id 1"),
        ("videos", {"file_names": []}, "videos[1].file_names"),
        ("videos", {"height": 10}, "its annotation is 16x10"),
        ("videos", {"file_names": ["v2/0.jpg", "v2/7.jpg", "v2/8.jpg"]}, "v2/7.jpg is missing"),
        ("annotations", {"video_id": 9}, "unlisted video 9"),
        ("annotations", {"segmentations": [RUNS]}, "covers 1 of 4 frames"),
        ("annotations", {"bboxes": [None, BOX, None, None, BOX]}, "covers 5 of 4 frames"),
        ("annotations", {"segmentations": None}, "has no `segmentations`"),
        ("annotations", {"segmentations": [None, {"counts": [5]}] * 2}, "(at v1/1.jpg)"),
    ],
)
def test_mistakes_are_named(tmp_path, kind, change, message):
    content = labels()
    content[kind][1] |= change
    assert message in own(tmp_path, content, False)


def test_paths_from_another_machine_and_search(tmp_path):
    assert_tracks(own(tmp_path / "a", labels("C:\\clips\\v")))
    files = frames("images/part/") | {"images/other/9.jpg": picture()}
    content = labels()
    assert "v1/0.jpg is missing" in own(tmp_path, content, False, files)
    assert_tracks(own(tmp_path, content, files=files, search=True))
    content["videos"][1]["file_names"] = ["v2/9.jpg"]  # Never the frame of another video.
    assert "v2/9.jpg is missing" in own(tmp_path, content, False, files, search=True)


def test_the_masks_of_a_long_video_are_not_held(tmp_path):
    write(tmp_path, {"0.jpg": picture(100, 100)})
    video = {"id": 1, "height": 100, "width": 100, "file_names": ["0.jpg"] * 100}
    track = {"video_id": 1, "category_id": 1, "segmentations": [None] * 100}
    found = YtvisAnnotations(json.dumps({"videos": [video], "annotations": [track] * 30}), "")
    make, [record] = MakeYtvisSample(Files(tmp_path), "", None), found.records(True)
    make(record._replace(tracks=[]))  # Imports are not measured.
    tracemalloc.start()
    make(record)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6e6  # The masks have 30 MB.


@pytest.mark.parametrize("packed", [False, True])
def test_ytvis2022_takes_its_labels_from_the_ground_truth(raw, packed):
    for name in ("train", "valid", "test"):
        listed = dump(labels(name)) if name == "train" else dump(labels(name), annotations=None)
        files = frames(f"{name}/JPEGImages/", name) | {f"{name}/instances.json": listed}
        pack(raw / f"{name}.zip", files) if packed else write(raw, files)
    said = convert("ytvis2022", False, raw=raw, splits="val,test")
    assert "valid/gt.json" in said and "test/test_gt.json" in said and "valid.zip" not in said
    truth = {"gt.json": dump(labels("valid")), "gt_short.json": dump(labels("valid", 9))}
    if packed:
        pack(raw / "validation_gt.zip", truth)
    else:
        write(raw / "valid", truth)
    place = raw if packed else raw / "test"
    write(place, {"test_gt.json": dump(labels("test"), annotations=None)})
    assert "published data has 2,985" in convert("ytvis2022", False, raw=raw, splits="train")
    assert "has no tracks" in convert("ytvis2022", False, raw=raw, splits="test")
    write(place, {"test_gt.json": dump(labels("test"))})
    convert("ytvis2022", raw=raw, partial=True)
    for split in ("train", "val", "test"):
        assert_tracks(open_shards(raw.parent / "ytvis2022" / split))
    assert_masked(batch("ytvis2022", "val"))


@pytest.mark.parametrize("place", ["train_all_frames.zip", "train.zip", "train/", ""])
def test_hq_ytvis_takes_all_frames_from_2019s_train(raw, place):
    folder, files = place.removesuffix(".zip").rstrip("/") + "/" * bool(place), {}
    for split in ("train", "val", "test"):
        write(raw, {f"ytvis_hq-{split}.json": dump(labels(split))})
        files |= frames(f"{folder}JPEGImages/", split)
    write(raw, dict.fromkeys(frames("valid/JPEGImages/", "val"), b"not these"))
    lacking = {name: data for name, data in files.items() if not name.endswith("val2/3.jpg")}
    for some in (lacking, files):
        pack(raw / place, some) if place.endswith(".zip") else write(raw, some)
        said = convert("hq_ytvis", some is files, raw=raw)
        assert ("val2/3.jpg" in said) == (some is lacking)
    assert_tracks(open_shards(raw.parent / "hq_ytvis/test"))
    assert_masked(batch("hq_ytvis", "val"))


@pytest.mark.parametrize(
    ("archive", "folder"),
    [("", "{}/"), ("", "{}_images/"), ("{}.zip", "{}/"), ("{}_images.zip", "{}_images/")],
)
def test_ovis_has_labels_only_in_train(raw, archive, folder):
    for name in ("train", "valid", "test"):
        content = labels(name) | ({} if name == "train" else {"annotations": None})
        write(raw, {f"annotations_{name}.json": dump(content)})
        files = frames(folder.format(name), name)
        pack(raw / archive.format(name), files) if archive else write(raw, files)
    convert("ovis", raw=raw, splits="train,val,test")
    assert_tracks(open_shards(raw.parent / "ovis/train"))
    assert "segmentations" not in open_shards(raw.parent / "ovis/val").by_key("1")
    assert batch("ovis", "train")["image"].shape == (2, 2, 3, 12, 12)
    assert_masked(batch("ovis", "val", f"dataset.val_shards={raw.parent}/ovis/train"))


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("ytvis2022", "train.zip valid.zip validation_gt.zip test.zip test_gt.json"),
        ("hq_ytvis", "train_all_frames.zip ytvis_hq-train.json ytvis_hq-val.json"),
        ("ovis", "train.zip annotations_train.json"),
        ("scannet", "ScanNet_train.zip ScanNet_test.zip"),
        ("ycb", "YCB_train.zip YCB_test.zip"),
    ],
)
def test_all_files_to_fetch_by_hand_are_named_at_once(raw, name, wanted):
    said = convert(name, False, raw=raw)
    assert "http" in said and all(said.count(f"as {raw / n}") == 1 for n in wanted.split())

"""Folders as people have them, converted and loaded with the lines that the command prints."""

import ast
import json

import numpy as np
import pytest
from PIL import Image, ImageFilter

from ocl_data import from_config, open_shards
from tests.convert.test_folder_trees import commands_in, kinds_of, read_back
from tests.convert.test_pictures_and_masks import IDS, ONE, saved
from tests.support.data import assert_same, cli, convert, picture, write

PNG = picture(format="PNG")


def run(tmp_path, files, *flags, source="folder", ok=True):
    raw = write(tmp_path / "raw", files)
    where = "--raw", raw, "--out", tmp_path / "out", "--workers", 0
    return cli("convert", source, *where, *flags, ok=ok).output


def printed(said):
    return ast.literal_eval(said.rpartition("Load it: ocl_data.from_config")[2].strip())


def first_batch(said):
    data = from_config(*printed(said), "dataset.num_workers=0", "dataset.batch_size=1")
    return next(iter(data.val_dataloader()))


@pytest.mark.parametrize("white", [255 * ONE, ONE > 0, np.dstack([255 * ONE] * 3)])
def test_a_table_names_black_and_white_however_they_are_saved(tmp_path, white):
    table = b"name,r,g,b\nroad,255,255,255\nbackground,0,0,0\n"
    run(tmp_path, {"images/a.png": PNG, "masks/a.png": saved(white), "class_dict.csv": table})
    split = open_shards(tmp_path / "out")
    assert split.labels["masks"] == ["background", "road"]
    assert_same(split[0]["masks"][..., 0], ONE)


@pytest.mark.parametrize(("video", "void"), [("0016E5", 11), ("mine", 255)])
def test_only_segnets_own_camvid_has_the_void_11(tmp_path, video, void):
    run(tmp_path, {f"val/{video}_1.png": PNG, f"valannot/{video}_1.png": saved(IDS)})
    assert kinds_of(tmp_path / "out/val")["annot"] == f"ids:void={void}"


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("codes.txt", b"Sky\nCar\nVoid\n"),
        ("codes.txt", b"Sky, Car, Void"),
        ("_classes.csv", b"Pixel Value, Class\n1, Car\n0, Sky\n2, Void"),
    ],
)
def test_the_tables_of_fastai_and_roboflow(tmp_path, name, table):
    run(tmp_path, {"a.png": PNG, "a_mask.png": saved(IDS), name: table})
    assert open_shards(tmp_path / "out").labels["mask"] == ["Sky", "Car", "Void"]
    assert kinds_of(tmp_path / "out")["mask"] == "ids:void=2"


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("objectInfo150.txt", b"Idx\tRatio\tTrain\tVal\tStuff\tName\n1\t0.1\t9\t2\t1\twall\n"),
        ("objectInfo150.csv", b"Idx,Ratio,Train,Val,Name\n1,0.1,9,2,wall\n"),
    ],
)
def test_the_other_copies_of_ade20ks_table(tmp_path, name, table):
    run(tmp_path, {"images/a.png": PNG, "annotations/a.png": saved(ONE), name: table})
    assert open_shards(tmp_path / "out").labels["annotations"] == ["void", "wall"]
    assert kinds_of(tmp_path / "out")["annotations"] == "ids:void=0"


def test_a_blurred_colour_mask_under_any_name_is_asked_about(tmp_path):
    colours = np.random.default_rng(0).integers(256, size=(7, 7, 3), dtype=np.uint8)
    mask = Image.fromarray(colours.repeat(64, 0).repeat(64, 1)).filter(ImageFilter.GaussianBlur(3))
    assert len(mask.getcolors(2**24)) > 4096
    said = run(tmp_path, {"images/a.png": PNG, "painted/a.png": saved(mask)}, ok=False)
    assert "--masks painted" in said


def test_every_ignore_counts_at_any_depth(tmp_path):
    files = dict.fromkeys(["a.png", "b.png", "c[1].png", "x/old/d.png", "x/older/e.png"], PNG)
    ignore = "--ignore", "a.png", "--ignore", "old,c[1].png"
    run(tmp_path, files, "--layout", "flat", *ignore)
    assert sorted(key for _, key in read_back(tmp_path / "out")) == ["b", "x/older/e"]


def test_the_ignore_that_an_error_prints_works(tmp_path):
    files = dict.fromkeys(["cat/a.png", "dog/b.png", "cover [1], new.png"], PNG)
    pattern = run(tmp_path, files, ok=False).rpartition("--ignore ")[2].strip().strip(".'")
    run(tmp_path, files, "--ignore", pattern)
    assert len(read_back(tmp_path / "out")) == 2


def test_oxford_pets(tmp_path):
    files = {f"images/pug_{n}.jpg": picture() for n in (1, 2)}
    files |= {f"annotations/trimaps/pug_{n}.png": saved(IDS + 1) for n in (1, 2)}
    files |= {"images/pug_1.mat": b"x", "annotations/xmls/pug_1.xml": b"<a/>"}
    run(tmp_path, files | {"annotations/list.txt": b"pug_1 1 1 1"}, "--ignore", "*.mat,xmls")
    assert_same(read_back(tmp_path / "out")["", "pug_2"]["trimaps"][..., 0], IDS + 1)


@pytest.mark.parametrize(
    ("splits", "roles"),
    [
        ("train trainval val", {"train": "train", "val": "val"}),
        ("trainval val test", {"train": "trainval", "test": "test"}),
    ],
)
def test_the_printed_line_never_trains_on_the_validation_split(tmp_path, splits, roles):
    said = run(tmp_path, {f"{split}/a.png": PNG for split in splits.split()})
    wanted = [f"dataset.{role}_shards={tmp_path}/out/{name}" for role, name in roles.items()]
    assert list(printed(said)[1:-1]) == wanted


def test_a_path_finds_training_and_valid(tmp_path):
    run(tmp_path, {"training/a.png": PNG, "valid/b.png": PNG})
    where = f"dataset.path={tmp_path}/out", "dataset.num_workers=0", "dataset.batch_size=1"
    data = from_config("dataset=folder", "recipe=basic_image", *where)
    assert next(iter(data.train_dataloader()))["__key__"] == ["a"]
    assert next(iter(data.val_dataloader()))["__key__"] == ["b"]


def test_the_printed_line_loads_large_ids(tmp_path):
    instances = saved(ONE.astype(np.uint16) * 26001)
    files = {"leftImg8bit/val/a/a_leftImg8bit.png": PNG}
    files["gtFine/val/a/a_gtFine_instanceIds.png"] = instances
    assert first_batch(run(tmp_path / "1", files))["mask"].unique().tolist() == [0, 26001]
    files["gtFine/val/a/a_gtFine_labelIds.png"] = saved(IDS)
    assert first_batch(run(tmp_path / "2", files))["mask"].shape == (1, 3, 128, 128)


def test_the_printed_line_loads_tracks(tmp_path):
    names = [f"v/{n}.jpg" for n in range(4)]
    video = {"id": 1, "height": 12, "width": 16, "length": 4, "file_names": names}
    outline = {"size": [12, 16], "counts": [96, 96]}
    track = {"id": 1, "video_id": 1, "category_id": 1, "segmentations": [outline] * 4}
    listed = {"videos": [video], "annotations": [track], "categories": [{"id": 1, "name": "a"}]}
    raw = write(
        tmp_path / "raw", dict.fromkeys(names, picture()) | {"a.json": json.dumps(listed).encode()}
    )
    said = convert("ytvis-json", annotations=raw / "a.json", images=raw, out=tmp_path / "out")
    planes = first_batch(said)["segmentations"]
    assert planes.shape == (1, 4, 1, 224, 224) and planes.mean() == pytest.approx(0.5, abs=0.01)


def test_masks_beside_the_frames_of_videos(tmp_path):
    files = {f"frames/{video}/{n}.jpg": picture() for video in "ab" for n in (0, 1)}
    files |= {"masks/a/1.png": saved(IDS), "masks/b/0.png": saved(IDS)}
    cli(*commands_in(run(tmp_path, files, source="videos", ok=False))[0])
    video = open_shards(tmp_path / "out").by_key("frames%2Fa")
    assert video["labelled"].tolist() == [False, True]
    assert_same(video["segmentations"][1, ..., 0], IDS)


@pytest.mark.parametrize(
    ("image", "mask"),
    [("img#", "mask#"), ("s#", "s#mask"), ("images/img#", "masks/mask#"), ("img/#", "gt/#gt")],
)
def test_a_conventional_name_needs_no_separator_beside_a_number(tmp_path, image, mask):
    files = {f"{image}.png".replace("#", n): PNG for n in "12"}
    files |= {f"{mask}.png".replace("#", n): saved(IDS * int(n)) for n in "12"}
    run(tmp_path, files)
    split = open_shards(tmp_path / "out")
    [field] = (name for name, kind in split.kinds.items() if kind == "ids")
    assert [sample[field].max() for sample in split] == [2, 4]


@pytest.mark.parametrize("pictures", ["images", "xray"])
def test_masks_in_each_class_under_any_name_never_become_samples(tmp_path, pictures):
    files = {f"{name}/{pictures}/{name}.png": PNG for name in ("ill", "well")}
    files |= {f"{name}/lungs/{name}.png": saved(IDS) for name in ("ill", "well")}
    flags = "--no-split-folders", "--layout", "classes"
    assert "--masks lungs" in run(tmp_path, files, *flags, ok=False)
    run(tmp_path, files, *flags, "--masks", "lungs")
    split = open_shards(tmp_path / "out")
    assert split.kinds == {pictures: "image", "lungs": "ids", "label": "label"} and len(split) == 2

"""Datasets and tools' exports, laid out as their own documentation and source have them."""

import base64
import json

import numpy as np
import pytest

from ocl_data import open_shards
from tests.convert.test_folder_trees import commands_in, kinds_of, read_back
from tests.convert.test_pictures_and_masks import IDS, ONE, VOC_COLOURS, photo, saved
from tests.support.data import assert_same, cli, convert, picture, write

JPEG, PNG, GREY_IDS, WHITE = picture(), picture(format="PNG"), saved(IDS), saved(255 * ONE)
OWN = np.array([[0, 0, 0], [40, 200, 120], [128, 128, 128]], np.uint8)


def converted(tmp_path, files, ok=True, **options):
    files = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    said = convert(
        "folder", ok, raw=write(tmp_path / "raw", files), out=tmp_path / "out", **options
    )
    return read_back(tmp_path / "out") if ok else said


def ids(sample, field):
    return sample[field][..., 0]


def test_u_net(tmp_path):
    files = {"membrane/train/image/0.png": PNG, "membrane/train/label/0.png": WHITE}
    files |= {"membrane/test/0.png": PNG, "membrane/test/0_predict.png": WHITE}
    files |= {"membrane/old.png": PNG, "membrane/train/aug/.gitignore": ""}
    cli(*commands_in(converted(tmp_path, files, False, ignore="old.png"))[0])
    found = read_back(tmp_path / "out")
    assert_same(ids(found["train", "0"], "label"), ONE)
    assert list(found["test", "0"]) == ["image"] and len(found) == 2
    assert kinds_of(tmp_path / "out/train") == {"image": "image", "label": "ids"}


def test_segnets_camvid(tmp_path):
    files = {f"{split}/0001TP_{split}.png": PNG for split in ("train", "val")}
    files |= {f"{split}annot/0001TP_{split}.png": GREY_IDS for split in ("train", "val")}
    found = converted(tmp_path, files | {"train.txt": "x y"}, kind="annot=ids:void=11")
    assert_same(ids(found["val", "0001TP_val"], "annot"), IDS)
    assert kinds_of(tmp_path / "out/val") == {"image": "image", "annot": "ids:void=11"}


TABLE = "name,r,g,b\nCar, 40, 200, 120\nSky, 128, 128, 128\nVoid, 0, 0, 0\n"
COLOURS = "40 200 120\tCar\n128 128 128\t\tSky\n0 0 0\t\tVoid\n"


@pytest.mark.parametrize(
    ("pictures", "masks", "table", "split", "options"),
    [
        ("train", "train_labels", {"class_dict.csv": TABLE}, "train", {}),
        ("default", "defaultannot", {"label_colors.txt": COLOURS}, "", {}),
        (
            "701_StillsRaw_full",
            "LabeledApproved_full",
            {"label_colors.txt": COLOURS},
            "",
            {"masks": "LabeledApproved_full"},
        ),
    ],
)
def test_camvid_in_colour(tmp_path, pictures, masks, table, split, options):
    files = {f"{pictures}/s_{n}.png": PNG for n in (1, 2)}
    files |= {f"{masks}/s_1_L.png": saved(OWN[2 * ONE]), f"{masks}/s_2_L.png": saved(OWN[IDS])}
    found = converted(tmp_path, files | table, **options)
    [(field, names)] = open_shards(tmp_path / "out" / split).labels.items()
    assert names == ["Car", "Sky", "Void"]
    assert_same(ids(found[split, "s_1"], field), 2 - ONE)
    assert_same(ids(found[split, "s_2"], field), (IDS + 2) % 3)
    assert kinds_of(tmp_path / "out" / split)[field] == "ids:void=2"


def test_ade20k(tmp_path):
    files = {"objectInfo150.txt": "Idx\tRatio\tTrain\tVal\tName\n1\t0.15\t11\t1\twall\n"}
    files["objectInfo150.txt"] += "2\t0.10\t6\t6\tbuilding, edifice\n"
    for split in ("training", "validation"):
        files |= {f"images/{split}/ADE_1.jpg": JPEG, f"annotations/{split}/ADE_1.png": GREY_IDS}
    found = converted(tmp_path, {f"ADEChallengeData2016/{p}": data for p, data in files.items()})
    assert_same(ids(found["validation", "ADE_1"], "annotations"), IDS)
    assert kinds_of(tmp_path / "out/training")["annotations"] == "ids:void=0"
    names = open_shards(tmp_path / "out/training").labels["annotations"]
    assert names[1:] == ["wall", "building, edifice"]


@pytest.mark.parametrize("cvat", [False, True])
def test_cityscapes(tmp_path, cvat):
    objects, stem = np.array([7, 26000, 26001], np.uint16)[IDS], "val/ulm/ulm_000000_000019"
    files = {
        f"{'imgsFine/' if cvat else ''}leftImg8bit/{stem}_leftImg8bit.png": PNG,
        f"gtFine/{stem}_gtFine_labelIds.png": GREY_IDS,
        f"gtFine/{stem}_gtFine_instanceIds.png": saved(objects),
        f"gtFine/{stem}_gtFine_color.png": saved(OWN[IDS]),
    }
    if cvat:
        files["label_colors.txt"] = "0 0 0 background\n40 200 120 tree\n128 128 128 sky"
    [((split, key), sample)] = converted(tmp_path, files).items()
    assert f"{split}/{key}" == stem and len(sample) == 3
    assert_same([ids(sample, "gtFine_labelIds"), ids(sample, "gtFine_instanceIds")], [IDS, objects])
    names = open_shards(tmp_path / "out/val").labels["gtFine_labelIds"]
    assert names[1] == "tree" if cvat else (names[26], names[33]) == ("car", "bicycle")
    assert kinds_of(tmp_path / "out/val")["gtFine_labelIds"] == f"ids:void={255 if cvat else 0}"


@pytest.mark.parametrize("categories", [["bottle"], ["bottle", "grid"]])
def test_mvtec(tmp_path, categories):
    files = dict.fromkeys(["train/good/000.png", "test/good/000.png", "test/cut/000.png"], PNG)
    files |= {"ground_truth/cut/000_mask.png": WHITE, "readme.txt": ""}
    found = converted(tmp_path, {f"{c}/{p}": data for c in categories for p, data in files.items()})
    top = "grid/" if len(categories) > 1 else ""
    assert len(found) == 3 * len(categories)
    assert_same(
        [ids(found["test", f"{top}{d}/000"], "mask") for d in ("cut", "good")], [ONE, 0 * ONE]
    )
    assert found["train", f"{top}good/000"]["label"] == 1
    (tmp_path / "raw/bottle/test/cut/001.png").write_bytes(PNG)
    assert "cut/001.png has no partner" in converted(tmp_path, {}, False)


def test_drive(tmp_path):
    gif, files = saved(255 * ONE, "GIF"), {}
    for split, n in (("training", "21"), ("test", "01")):
        files[f"DRIVE/{split}/images/{n}_{split}.tif"] = picture(format="TIFF")
        files[f"DRIVE/{split}/1st_manual/{n}_manual1.gif"] = gif
        files[f"DRIVE/{split}/mask/{n}_{split}_mask.gif"] = saved(255 - 255 * ONE, "GIF")
    found = converted(tmp_path, files | {"DRIVE/test/2nd_manual/01_manual2.gif": gif})
    assert sorted(found["test", "01"]) == ["1st_manual", "2nd_manual", "field_of_view", "images"]
    sample = found["training", "21"]
    assert_same([ids(sample, "1st_manual"), ids(sample, "field_of_view")], [ONE, 1 - ONE])


def cvat_masks(lists):
    labelmap = "# label:color_rgb:parts:actions\nfig tree:40,200,120::\nbackground:0,0,0::\n"
    files = {"labelmap.txt": labelmap + "sky:128,128,128::\n"}
    for name in ("a b", "c"):
        files[f"JPEGImages/{name}.jpg"] = JPEG
        files[f"SegmentationClass/{name}.png"] = saved(OWN[IDS])
        files[f"SegmentationObject/{name}.png"] = saved(VOC_COLOURS[2 - IDS])
    return files | {f"ImageSets/Segmentation/{split}.txt": text for split, text in lists.items()}


@pytest.mark.parametrize(
    ("lists", "places"),
    [
        ({"default": "a b\nc\n"}, [("", "a b"), ("", "c")]),
        ({"train": "c", "val": "a b", "trainval": "a b\nc"}, [("train", "c"), ("val", "a b")]),
    ],
)
def test_cvats_segmentation_masks(tmp_path, lists, places):
    found = converted(tmp_path, cvat_masks(lists))
    assert sorted(found) == places
    sample = found[places[0]]
    assert_same([ids(sample, f"Segmentation{f}") for f in ("Class", "Object")], [IDS, 2 - IDS])
    labels = open_shards(tmp_path / "out" / places[0][0]).labels
    assert labels == {"SegmentationClass": ["background", "fig tree", "sky"]}


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"train": "a b\nc", "val": "c"}, "'c' is in both splits"),
        ({"train": "c"}, "a b.png does not fit"),
        ({"train": "a b\nc\nd"}, "has no file of 'd'"),
    ],
)
def test_vocs_lists_must_name_each_mask_once(tmp_path, lists, message):
    assert message in converted(tmp_path, cvat_masks(lists), False)


@pytest.mark.parametrize(("pngs", "arrays"), [("", "Npy"), ("PNG", "")])
def test_labelmes_voc_export(tmp_path, pngs, arrays):
    files = {"class_names.txt": "_background_\ncat\ndog", "JPEGImages/a.jpg": JPEG}
    files[f"SegmentationClass{pngs}/a.png"] = saved(IDS, palette=VOC_COLOURS)
    files |= {f"SegmentationClass{arrays}/a.npy": "", "SegmentationClassVisualization/a.jpg": JPEG}
    [sample] = converted(tmp_path, files).values()
    assert sorted(sample) == ["JPEGImages", "SegmentationClass"]
    assert_same(ids(sample, "SegmentationClass"), IDS)
    assert open_shards(tmp_path / "out").labels["SegmentationClass"][2] == "dog"


def labelme_json(*shapes, image=None):
    names = "label", "shape_type", "points", "group_id", "mask"
    return json.dumps(
        {
            "shapes": [dict(zip(names, shape, strict=False)) for shape in shapes],
            "imagePath": "..\\a.jpg",
            "imageData": image and base64.b64encode(image).decode(),
            "imageHeight": 12,
            "imageWidth": 16,
        }
    )


@pytest.mark.parametrize("embedded", [False, True])
def test_labelmes_json_files(tmp_path, embedded):
    data, _, shown = photo(3)
    patch = base64.b64encode(saved(np.eye(2, dtype=bool))).decode()
    text = labelme_json(
        ("dog", "polygon", [[3, 2], [8, 2], [8, 5], [3, 5]], 7),
        ("cat", "rectangle", [[1, 11], [0, 8]]),
        ("dog", "mask", [[12, 0], [13, 1]], 7, patch),
        ("__ignore__", "rectangle", [[8, 5], [9, 6]]),
        image=data if embedded else None,
    )
    [sample] = converted(
        tmp_path, {"a.json": text} | ({} if embedded else {"a.jpg": data})
    ).values()
    objects, classes = IDS.copy(), (3 - IDS) % 3
    objects[[0, 1], [12, 13]], classes[[0, 1], [12, 13]] = 1, 2
    objects[5:7, 8:10] = classes[5:7, 8:10] = 255
    assert_same(
        [sample["image"], ids(sample, "mask"), ids(sample, "classes")], [shown, objects, classes]
    )
    assert open_shards(tmp_path / "out").labels == {"classes": ["_background_", "cat", "dog"]}
    assert kinds_of(tmp_path / "out")["mask"] == "ids:void=255"


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (("cat", "polygon", [[1, 1], [5, 5]]), "a polygon of 2 points"),
        (("cat", "cuboid", [[1, 1], [5, 5]]), "the type 'cuboid'"),
        (("cat", "circle", [[99, 99], [99, 98]]), "covers no pixel"),
        (("cow", "point", [[1, 1]]), "which labels.txt lacks"),
    ],
)
def test_a_shape_that_cannot_be_drawn_is_named(tmp_path, shape, message):
    files = {"a.jpg": JPEG, "a.json": labelme_json(shape), "labels.txt": "__ignore__\ncat"}
    assert message in converted(tmp_path, files, False)


POLYGONS = "0 0.2 0.2 0.52 0.2 0.52 0.45 0.2 0.45\n1 0 0 1 0 1 1 0 1\n"  # The second is everything.
NAMES = "names:\n  0: no\n  1: wall\n"


@pytest.mark.parametrize(
    ("pattern", "settings"),
    [
        ("{kind}/{split}/{name}", "path: ../x\ntrain: images/train\nval: images/val\n" + NAMES),
        ("{split}/{kind}/{name}", "train: ../train/images\nnc: 2\nnames: ['no', 'wall']"),
        ("{kind}/{name}", "train: one.txt\nval: two.txt\n" + NAMES),
        ("{kind}/set_{name}/{name}", "train: C:\\x\\images\\set_a\nval: [images/set_b]\n" + NAMES),
    ],
)
def test_yolos_polygons(tmp_path, pattern, settings):
    files = {"data.yaml": settings, "one.txt": "data/images/a.jpg", "two.txt": "./images/b.jpg"}
    files[pattern.format(kind="labels", split="train", name="a") + ".txt"] = POLYGONS
    for split, name in (("train", "a"), ("val", "b")):
        files[pattern.format(kind="images", split=split, name=name) + ".jpg"] = JPEG
    found = {split: sample for (split, _), sample in converted(tmp_path, files).items()}
    assert_same([ids(found["train"], name) for name in ("mask", "classes")], [2 - ONE] * 2)
    assert_same(ids(found["val"], "mask"), 0 * ONE)
    assert open_shards(tmp_path / "out/val").labels == {"classes": ["background", "no", "wall"]}


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("0 0.5 0.5 0.2 0.2", NAMES, "is a box"),
        ("0 3 2 9 2 9 6", NAMES, "as shares"),
        ("0 0,1 0,1 0,5 0,1 0,5 0,5", NAMES, "decimal points"),
        ("2 0 0 1 0 1 1", NAMES, "has the class 2"),
        (POLYGONS, NAMES + "kpt_shape: [2, 2]", "keypoints"),
        (POLYGONS, "", "--layout yolo:"),
    ],
)
def test_labels_that_are_no_polygons_are_named(tmp_path, text, settings, message):
    files = {"images/a.jpg": JPEG, "labels/a.txt": text, "data.yaml": settings}
    assert message in converted(tmp_path, files, False)
    assert converted(tmp_path, files, layout="paired")["", "a"]["labels"] == text

"""Folders, masks and exports as well-known datasets and tools lay them out."""

import io
import json
import shutil
import zipfile

import numpy as np
import pytest

from ocl_data import open_shards
from tests.convert.test_folder_trees import read_back, tree
from tests.convert.test_pictures_and_masks import IDS, ONE, VOC_COLOURS, saved
from tests.support.data import convert, picture, write

CITY = "leftImg8bit/val/ulm/{0}_leftImg8bit.png gtFine/val/ulm/{0}_gtFine_labelIds.png"
CITY += " gtFine/val/ulm/{0}_gtFine_color.png"
PETS = "images/{0}.jpg annotations/trimaps/{0}.png"


@pytest.mark.parametrize(
    ("pattern", "layout", "key", "fields"),
    [
        (CITY, None, "ulm/a", "gtFine_color gtFine_labelIds leftImg8bit"),
        (PETS, None, "a", "images trimaps"),
        ("{0}/rgb.png {0}/mask.png", None, "a", "mask rgb"),
        ("all/left/{0}.png all/right/{0}.png", "paired", "a", "left right"),
        ("photos/{0}/{0}.png", "paired", "a/a", "photos"),
        ("masks/{0}/x.png", "paired", "a/x", "masks"),
        ("all/{0}/x.png", "flat", "all/a/x", "image"),
        ("all/{0}/x.png", "classes", "a/x", "image label"),
        ("images/{0}/x.png", "classes", "a/x", "image label"),
        ("all/{0}/0.png", "frames", "a/0", "image"),
        ("{0}/x.png {0}/x_mask.png", "classes", "a/x", "image label mask"),
        ("{0}/images/x.png {0}/masks/x.png", "classes", "a/x", "images label masks"),
    ],
)
def test_two_samples_with_their_fields(tmp_path, pattern, layout, key, fields):
    raw = tree(tmp_path, *pattern.format("a").split(), *pattern.format("b").split())
    convert("folder", raw=raw, out=tmp_path / "out", **({"layout": layout} if layout else {}))
    found = {name: sample for (_, name), sample in read_back(tmp_path / "out").items()}
    assert len(found) == 2 and sorted(found[key]) == fields.split()


@pytest.mark.parametrize(
    ("paths", "options", "labels"),
    [
        ("train/train/x/a.jpg train/train/y/b.jpg val/val/y/c.jpg", {}, [0, 1, 1]),
        ("train/x/a.jpg train/y/b.jpg val/unknown/c.jpg", {}, [0, 1, None]),
        ("train/x/a.jpg train/y/b.jpg val/images/c.jpg", {"layout": "classes"}, [0, 1, None]),
        ("train/unknown/a.jpg train/y/b.jpg val/unknown/c.jpg", {}, [0, 1, 0]),
        ("train/bus/a.jpg train/train/b.jpg val/train/c.jpg", {}, [0, 1, 1]),
        ("d/e/train/x/a.jpg d/e/train/y/b.jpg d/e/val/y/c.jpg", {"layout": "classes"}, [0, 1, 1]),
    ],
)
def test_only_classes_take_a_number(tmp_path, paths, options, labels):
    convert("folder", raw=tree(tmp_path, *paths.split()), out=tmp_path / "out", **options)
    assert [s.get("label") for _, s in sorted(read_back(tmp_path / "out").items())] == labels


def test_a_named_layout_does_not_make_classes_of_splits(tmp_path):
    raw = tree(tmp_path, "train/good/a.png", "test/cut/b.png", "ground_truth/cut/b_mask.png")
    message = convert("folder", False, raw=raw, out=tmp_path / "out", layout="classes")
    assert "--split-folders:" in message


@pytest.mark.parametrize(
    ("paths", "warning"),
    [
        ("train/Cat/a.jpg train/Dog/b.jpg val/cat/c.jpg", "val shares no class with train"),
        ("a.heic b.heic", "will load as bytes"),
    ],
)
def test_doubtful_folders_give_a_warning(tmp_path, caplog, paths, warning):
    convert("folder", raw=tree(tmp_path, *paths.split()), out=tmp_path / "out")
    assert warning in caplog.text


def test_flags_that_could_do_nothing_are_refused(tmp_path):
    options = {"raw": tree(tmp_path, "a.jpg"), "out": tmp_path / "out"}
    assert "--masks" in convert("folder", False, **options, mask_values="binary")
    assert "none has a name" in convert("folder", False, **options, splits="train")


@pytest.mark.parametrize("change", [{"flag_bits": 1}, {"compress_type": 9}, None])
def test_a_sound_archive_that_cannot_be_read_is_to_be_unpacked_not_deleted(tmp_path, change):
    raw = shutil.make_archive(str(tmp_path / "a"), "gztar", tree(tmp_path, "a.jpg"))
    if change:
        with zipfile.ZipFile(raw := tmp_path / "a.zip", "w") as archive:
            archive.writestr("a.jpg", picture())
            setattr(archive.getinfo("a.jpg"), *next(iter(change.items())))
    message = convert("folder", False, raw=raw, out=tmp_path / "out")
    assert "unpack it" in message.lower() and "Delete" not in message


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


BLACK_ON_CLEAR = np.array([[255, 255, 255, 0], [0, 0, 0, 255]], np.uint8)
SIGNED = IDS.astype(np.int32) - 1
MASKS = {
    "negative": ("tif", [saved(SIGNED, "TIFF")], None, [SIGNED]),
    "array": ("npy", [npy(IDS.astype(np.int64))], None, [IDS]),
    "bool array": ("npy", [npy(ONE[..., None] > 0)], None, [ONE]),
    "pgm": ("pgm", [b"P5 16 12 2 " + IDS.tobytes()], None, [IDS]),
    "wide pgm": ("pgm", [b"P5 16 12 999 " + IDS.astype(">u2").tobytes()], None, [IDS]),
    "255 in 16 bits": ("png", [saved(ONE * np.uint16(255))], None, [ONE]),
    "alpha": (
        "png",
        [saved(BLACK_ON_CLEAR[ONE]), saved(BLACK_ON_CLEAR[0 * ONE])],
        None,
        [ONE, 0 * ONE],
    ),
    "1-bit threshold": ("png", [saved(ONE > 0)], "threshold", [ONE]),
    "1-bit colours": ("png", [saved(ONE > 0)], "white,black", [1 - ONE]),
    "red threshold": ("png", [saved(ONE, palette=[0, 0, 0, 255, 0, 0])], "threshold", [ONE]),
    "grey among colours": (
        "png",
        [saved(VOC_COLOURS[IDS]), saved(np.dstack([128 * ONE] * 3))],
        "ids",
        [IDS, 7 * ONE],
    ),
}


def with_masks(root, extension, masks, values, ok=True):
    for n, mask in enumerate(masks):
        write(root / "raw", {f"image/{n}.jpg": picture(), f"mask/{n}.{extension}": mask})
    options = {"mask_values": values} if values else {}
    return convert("folder", ok, raw=root / "raw", out=root / "out", masks="mask", **options)


@pytest.mark.parametrize("name", MASKS)
def test_masks_keep_their_ids(tmp_path, name):
    *given, expected = MASKS[name]
    with_masks(tmp_path, *given)
    found = [sample["mask"][..., 0] for sample in open_shards(tmp_path / "out")]
    np.testing.assert_equal(found, expected)


def test_a_threshold_that_erases_a_mask_says_so(tmp_path, caplog):
    with_masks(tmp_path, "png", [saved(ONE)], "threshold")
    assert "wholly below the threshold" in caplog.text


@pytest.mark.parametrize("data", [npy(np.stack([ONE] * 2)), npy(ONE)[:-9], npy(np.array([None]))])
def test_an_array_that_is_no_mask_is_named(tmp_path, data):
    assert "mask/0.npy" in with_masks(tmp_path, "npy", [data], None, ok=False)


@pytest.mark.parametrize(
    ("annotation", "names", "message"),
    [
        ({"segmentation": [[0.1, 0.1, 0.4, 0.1, 0.4, 0.4]]}, ["cat"], "covers no pixel"),
        ({"segmentation": [[1, 1, 9, 9]]}, ["cat"], "covers no pixel"),
        ({"category_id": 2}, ["cat"], "categories [2], which `categories` does not list"),
        ({}, ["cat", "dog"], "'cat' and 'dog' both have the id 1"),
        ({"category_id": 1 << 70}, ["cat"], "annotations[0].category_id"),
    ],
)
def test_a_doubtful_export_is_named(tmp_path, caplog, annotation, names, message):
    export = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 1, "category_id": 1} | annotation],
        "categories": [{"id": 1, "name": name} for name in names],
    }
    write(tmp_path, {"raw/a.jpg": picture(), "a.json": json.dumps(export).encode()})
    options = {"annotations": tmp_path / "a.json", "images": tmp_path / "raw"}
    output = convert("coco-json", "annotations[" not in message, **options, out=tmp_path / "out")
    assert message in output + caplog.text


def test_a_photo_that_is_cut_short_is_named(tmp_path):
    write(tmp_path / "raw", {"a.jpg": picture(64, 64)[:-500]})
    said = convert("folder", raw=tmp_path / "raw", out=tmp_path / "out", ok=False)
    assert "a.jpg cannot be read: image file is truncated" in said

"""Folders, masks and exports as well-known datasets and tools lay them out."""

import io
import shutil
import zipfile

import cv2
import numpy as np
import pytest
import tifffile

from ocl_data import open_shards
from tests.convert.test_folder_trees import kinds_of, read_back, tree
from tests.convert.test_pictures_and_masks import IDS, ONE, VOC_COLOURS, saved
from tests.support.data import assert_same, cli, convert, picture, write

PETS = "images/{0}.jpg annotations/trimaps/{0}.png"


@pytest.mark.parametrize(
    ("pattern", "layout", "key", "fields"),
    [
        ("images/{0}.jpg masks/{0}_segmentation.png", None, "a", "images masks"),
        ("images/img_{0}.jpg masks/mask_{0}.png", None, "a", "images masks"),
        ("{0}.jpg masks/{0}.png", None, "a", "image masks"),
        ("img_{0}.jpg mask_{0}.png", None, "a", "img mask"),
        ("{0}_photo.jpg {0}_photo_mask.png", None, "a_photo", "image mask"),
        ("{0}.jpg {0}_parts.png", "suffix", "a", "image parts"),
        ("cat_{0}_1.jpg", None, "cat_a_1", "image"),
        ("shots/{0}.jpg", None, "shots/a", "image"),
        ("{0}/1/rgb/x.jpg {0}/1/masks/x.png", "classes", "a/1/x", "label masks rgb"),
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


RED = [0, 0, 0, 255, 0, 0]
SPREAD = np.array([0, 128, 255], np.uint8)[IDS]
OPAQUE_BLACK = np.array([[9, 9, 9, 0], [0, 0, 0, 255], [255, 0, 0, 255]], np.uint8)[IDS]


@pytest.mark.parametrize(
    ("masks", "values", "message"),
    [
        ([saved(ONE)], "threshold", "wholly below the threshold"),
        ([saved(SPREAD)], None, "--kind mask=ids"),
        ([saved(ONE, palette=RED), saved(1 - ONE, palette=RED[3:] + RED[:3])], None, "its palette"),
        ([saved(1 - ONE, palette=RED[3:] + RED[:3])], "binary", "black in its palette"),
        ([saved(ONE, palette=[255] * 3 + [0] * 3)], None, "white first"),
        (
            [saved(ONE, palette=RED), *(saved(IDS, palette=[*RED, 0, n, 9]) for n in (1, 2))],
            None,
            "index 2 of its palette",
        ),
        ([saved(IDS), saved(np.array([0, 255, 300], np.uint16)[IDS])], None, "255 among ids"),
        ([saved(OPAQUE_BLACK)], None, "both black and transparent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_masks_with_two_readings_are_refused(tmp_path, masks, values, message):
    assert message in with_masks(tmp_path, "png", masks, values, ok=False)


@pytest.mark.parametrize(
    ("extension", "mask", "kind"),
    [
        ("png", saved(IDS), "ids:void=255"),
        ("png", saved(255 * ONE), "ids"),
        ("png", saved(np.array([0, 255, 300], np.uint16)[IDS]), "ids:void=65535"),
        ("npy", npy(SIGNED), "ids:void=-1"),
    ],
    ids=["8 bits", "white", "16 bits", "signed"],
)
def test_the_void_value_is_recorded(tmp_path, extension, mask, kind):
    with_masks(tmp_path, extension, [mask], None)
    assert str(kinds_of(tmp_path / "out")["mask"]) == kind


def test_each_field_has_its_own_mask_values(tmp_path):
    own = np.array([[9, 9, 9], [40, 200, 120], [1, 2, 3]], np.uint8)
    masks = {"seg/a.png": saved(own[IDS]), "gt/a.png": saved(SPREAD)}
    raw, out = write(tmp_path / "raw", {"image/a.jpg": picture(), **masks}), tmp_path / "out"
    values = "--mask-values", "seg=#090909,#28c878,#010203", "--mask-values", "binary"
    cli("convert", "folder", "--raw", raw, "--out", out, "--workers", 0, *values)
    [sample] = open_shards(out)
    np.testing.assert_equal([sample["seg"][..., 0], sample["gt"][..., 0]], [IDS, IDS > 0])


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


BANDS = np.random.default_rng(0).integers(0, 2048, (12, 16, 5), np.uint16)
COLOUR, FOUR = BANDS[..., :3].copy(), BANDS[..., :4].astype(np.uint8)
GREY = {"photometric": "minisblack"}
PICTURES = {
    "16-bit colour": (tiff(COLOUR, photometric="rgb"), COLOUR),
    "LZW": (cv2.imencode(".tif", COLOUR[..., ::-1])[1].tobytes(), COLOUR),
    "grey LZW": (cv2.imencode(".tif", COLOUR[..., 0])[1].tobytes(), COLOUR[..., :1]),
    "infrared": (tiff(FOUR, photometric="rgb", extrasamples=[0]), FOUR),
    "five": (tiff(BANDS, planarconfig="contig", compression="zlib", **GREY), BANDS),
    "planes": (tiff(BANDS.transpose(2, 0, 1), planarconfig="separate", **GREY), BANDS),
    "ImageJ": (tiff(BANDS.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}), BANDS),
    "64 bits": (tiff(BANDS[..., 0] / 7), BANDS[..., :1] / 7),
    "turned": (
        tiff(COLOUR, photometric="rgb", extratags=[(274, "H", 1, 6, True)]),
        np.rot90(COLOUR, -1),
    ),
}


@pytest.mark.parametrize("name", PICTURES)
def test_a_tiff_keeps_all_its_bands_and_bits(tmp_path, name):
    data, pixels = PICTURES[name]
    convert("folder", raw=write(tmp_path / "raw", {"a.tif": data}), out=tmp_path / "out")
    assert_same(open_shards(tmp_path / "out")[0]["image"], pixels)
    assert open_shards(tmp_path / "out").kinds == {"image": "image"}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.png", picture(format="PNG"), "image_pixels=100"),
        ("a.tif", PICTURES["five"][0], "image_pixels=100"),
        ("a.tif", tiff(np.zeros((2, 4, 4), np.uint8), **GREY), "several frames"),
        ("a.tif", tiff(BANDS[:4, :4], planarconfig="contig", **GREY)[:-9], "a.tif cannot be read"),
        (
            "a.jp2",
            cv2.imencode(".jp2", np.tile(COLOUR, (4, 4, 1)))[1].tobytes(),
            "more than 8 bits",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_picture_that_cannot_be_stored_whole_is_refused(tmp_path, name, data, message):
    limit = {"limit": message} if "=" in message else {}
    raw = write(tmp_path / "raw", {name: data})
    assert message in convert("folder", False, raw=raw, out=tmp_path / "out", **limit)


@pytest.mark.parametrize("data", [npy(np.stack([ONE] * 2)), npy(ONE)[:-9], npy(np.array([None]))])
def test_an_array_that_is_no_mask_is_named(tmp_path, data):
    assert "mask/0.npy" in with_masks(tmp_path, "npy", [data], None, ok=False)


def test_a_photo_that_is_cut_short_is_named(tmp_path):
    write(tmp_path / "raw", {"a.jpg": picture(64, 64)[:-500]})
    said = convert("folder", raw=tmp_path / "raw", out=tmp_path / "out", ok=False)
    assert "a.jpg cannot be read: image file is truncated" in said

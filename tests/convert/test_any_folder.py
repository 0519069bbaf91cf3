"""Any folder of pictures and masks reaches a basic recipe's batch with its pixels and ids."""

import itertools
import random
import re
import shlex
from urllib.parse import unquote

import cv2
import numpy as np
import pytest

from ocl_data import from_config
from tests.convert.test_everyday_files import npy, tiff
from tests.convert.test_folder_trees import commands_in
from tests.convert.test_pictures_and_masks import VOC_COLOURS, saved, with_alpha
from tests.support.data import cli, write

SIDE = 16
PICTURE_NAMES = ["image", "images", "img", "rgb", "scans", "cam0", "röntgen", "raw data"]
MASK_NAMES = ["mask", "masks", "labels", "gt", "seg", "parts", "lesions", "2nd"]
OWN_COLOURS = np.array([[255, 255, 255], [40, 200, 120], [0, 0, 255]], np.uint8)
# From ids 0 to 2: the extension, the file, the planes' ids, and the flag that it may need.
MASK_FORMS = {
    "grey": lambda ids: ("png", saved(ids), ids, ""),
    "palette": lambda ids: ("png", saved(ids, palette=OWN_COLOURS), ids, ""),
    "16 bits": lambda ids: ("tif", tiff(ids.astype(np.uint16)), ids, ""),
    "H,W": lambda ids: ("npy", npy(ids.astype(np.int64)), ids, ""),
    "H,W,1": lambda ids: ("npy", npy(ids[..., None]), ids, ""),
    "white": lambda ids: ("PNG", saved(255 * (ids == 1).astype(np.uint8)), ids == 1, ""),
    "1 bit": lambda ids: ("bmp", saved(ids == 1, "BMP"), ids == 1, ""),
    "void": lambda ids: ("png", saved(np.uint8([0, 1, 255])[ids]), np.int8([0, 1, -1])[ids], ""),
    "VOC": lambda ids: ("png", saved(VOC_COLOURS[ids]), ids, ""),
    "alpha": lambda ids: ("png", saved(with_alpha(VOC_COLOURS[ids], ids > 0)), ids, ""),
    "colours": lambda ids: ("png", saved(OWN_COLOURS[ids]), ids, "white,#28c878,blue"),
}
# From H,W,5 of 16 bits: the extension, the file, and its values from 0 to 1.
PICTURE_FORMS = {
    "colour": lambda v: ("png", saved(np.uint8(v[..., :3] >> 8)), (v[..., :3] >> 8) / 255),
    "grey": lambda v: ("BMP", saved(np.uint8(v[..., 0] >> 8), "BMP"), (v[..., :1] >> 8) / 255),
    "16-bit grey": lambda v: ("png", saved(v[..., 0].copy()), v[..., :1] / 65535),
    "16-bit colour": lambda v: (
        "png",
        cv2.imencode(".png", v[..., 2::-1])[1].tobytes(),
        v[..., :3] / 65535,
    ),
    "five bands": lambda v: (
        "tiff",
        tiff(v, planarconfig="contig", photometric="minisblack"),
        v / 65535,
    ),
}
PATTERNS = [
    ("paired", "{split}/{field}/{deep}{stem}"),
    ("paired", "{field}/{split}/{deep}{stem}"),
    ("paired", "{split}/{field}/{deep}{stem}_{field}"),
    ("suffix", "{split}/{deep}{stem}_{field}"),
    ("suffix", "{split}/{deep}{stem}/{field}"),
]


def draw_tree(rng, seed):
    """The files, each sample's pixels and ids, and the flags that tell the truth about them."""
    case = rng.choice([str.lower, str.upper, str.title])
    pictures, masks = case(rng.choice(PICTURE_NAMES)), case(rng.choice(MASK_NAMES))
    layout, pattern = rng.choice(PATTERNS)
    top, deep = rng.choice(["", "set/", "a/b c/"]), rng.choice(["", "x/", "x/y/"])
    splits = rng.choice([[""], ["train", "val"], ["Training", "Validation"]])
    as_mask = list(MASK_FORMS.values())[seed % len(MASK_FORMS)]
    as_picture = list(PICTURE_FORMS.values())[seed % len(PICTURE_FORMS)]
    files, samples, values = {}, {}, np.random.default_rng(seed)
    for split, stem in itertools.product(splits, ("oak", "Elm", "ash9")):
        *image, pixels = as_picture(values.integers(0, 65536, (SIDE, SIDE, 5), np.uint16))
        *mask, ids, colours = as_mask(values.integers(0, 3, (SIDE, SIDE), np.uint8))
        for field, (extension, data) in {pictures: image, masks: mask}.items():
            path = pattern.format(split=split, field=field, deep=deep, stem=stem)
            files[f"{top}{path.replace('//', '/').lstrip('/')}.{extension}"] = data
        samples[stem] = pixels, ids  # Those of the last split stay.
    truths = {
        "--masks": ["--masks", masks],
        f"--layout {layout}": ["--layout", layout],
        "--no-split-folders" if splits == [""] else "--split-folders": [],
        "--mask-values": ["--mask-values", colours],
    }
    return files, samples, splits[-1], truths, (pictures, masks)


def settle(words, truths, names):
    """Converts, and answers each error with a true flag that it names. Gives their number."""
    pictures, masks = names
    for asked in itertools.count():
        result = cli(*words, ok=None)
        if result.exit_code == 0:
            return asked
        error = result.output.partition("Error:")[2]
        offered = [shlex.join(line[len(words) :]) for line in commands_in(error)]
        true = {
            shlex.join(flags or flag.split())
            for flag, flags in truths.items()
            if flags[1:] != [""] and (flag != "--masks" or masks in error)
        } | {shlex.join(["--kind", f"{pictures}=image"])}
        named = [flag for flag in offered if flag in true]
        if not offered:
            named = [flag for flag in true if re.search(f"`{flag.split()[0]} .?{masks}=#", error)]
        assert named and asked < 5, error
        words = words + shlex.split(named[0])


def check_tree(seed, root):
    files, samples, split, truths, names = draw_tree(random.Random(seed), seed)
    raw, out = write(root / "raw", files), root / "out"
    words = ["convert", "folder", "--raw", str(raw), "--out", str(out), "--workers", "0"]
    asked = settle(words, truths, names)
    where = f"dataset.val_shards={out / split}", f"dataset.image_size={SIDE}"
    data = from_config("dataset=folder", "recipe=basic_ids", *where, "dataset.num_workers=0")
    [batch] = data.val_dataloader()
    stems = [unquote(key).rpartition("/")[2] for key in batch["__key__"]]
    assert sorted(stems) == sorted(samples)
    for stem, image, planes in zip(stems, batch["image"], batch["mask"].numpy(), strict=True):
        pixels, ids = samples[stem]
        found = image.permute(1, 2, 0).numpy() / 2 + 0.5
        assert found.shape[2] in (pixels.shape[2], 3 * pixels.shape[2])
        np.testing.assert_allclose(found, np.broadcast_to(pixels, found.shape), atol=2e-6)
        np.testing.assert_equal(planes != 0, ids == np.arange(ids.max() + 1)[:, None, None])
    return asked


def check_trees(seeds, tmp_path):
    asked = []
    for seed in seeds:
        try:
            asked.append(check_tree(seed, tmp_path / str(seed)))
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    assert 0 < asked.count(0) < len(asked)


def test_any_folder_gives_its_pixels_and_ids_or_names_the_flag_for_them(tmp_path):
    check_trees(range(11), tmp_path)


@pytest.mark.slow
def test_many_more_folders(tmp_path):
    check_trees(range(11, 165), tmp_path)

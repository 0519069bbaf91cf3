"""Folder trees of every layout are converted exactly, or refused with the cause."""

import io
import json
import os
import random
import re
import shlex
import shutil
import zipfile
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image

from ocl_data import derive, open_shards
from ocl_data.convert.own.folder import Folder
from ocl_data.shards import manifest
from ocl_data.storage import Store
from tests.support.data import cli, convert, flags, picture, write

STEMS = ["a", "b c", "é.1", "50%", "ß[1]", "-x", "__y", "IMG_20", "q\\r", "n\udce9", "v1.2.3", "x'"]
CLASSES = ["cat", "dog", "train", "Zebra", "with_mask", "sea gull", "3", "é"]
FORMATS = {"jpg": "JPEG", "JPG": "JPEG", "jfif": "JPEG", "png": "PNG", "webp": "WEBP", "bmp": "BMP"}
HIDDEN = [".DS_Store", "Thumbs.db", "._a.jpg", "__MACOSX/x.jpg"]
DOCUMENTS = ["README.md", "notes.csv", "LICENSE"]


def pixels(data):
    return np.array(Image.open(io.BytesIO(data)).convert("RGB"))


def id_png(ids):
    file = io.BytesIO()
    Image.fromarray(ids).save(file, "PNG")
    return file.getvalue()


def draw_sample(rng, layout, folder, stem, extra):
    """A sample's files by path, and the fields that it must be read as."""
    extension = rng.choice(list(FORMATS))
    image = picture(format=FORMATS[extension], seed=rng.getrandbits(32))
    ids = np.random.default_rng(rng.getrandbits(32)).integers(0, 4, (12, 16), np.uint8)
    other, data, value = {
        "mask": ("png", id_png(ids), ids[..., None]),
        "json": ("json", json.dumps({"n": ids.sum().item()}).encode(), {"n": ids.sum()}),
        None: ("", b"", None),
    }[extra]
    paths = {
        "paired": (f"image/{folder}{stem}", f"{extra}/{folder}{stem}"),
        "suffix": (f"{folder}{stem}", f"{folder}{stem}_mask"),
        "oclf": (f"image_{stem}", f"{extra}_{stem}"),
    }.get(layout, (f"{folder}{stem}",) * 2)
    files, fields = {f"{paths[0]}.{extension}": image}, {"image": pixels(image)}
    return (
        (files | {f"{paths[1]}.{other}": data}, fields | {extra: value})
        if extra
        else (files, fields)
    )


def draw_tree(rng):
    layout = rng.choice(["paired", "classes", "frames", "flat", "suffix", "oclf"])
    extra = rng.choice(
        {"suffix": ["mask"], "paired": ["mask", "json"], "oclf": ["mask", "json"]}.get(
            layout, ["json", None]
        )
    )
    splits = rng.choice([[""], [""], ["train", "val"], ["Training", "valid", "test"]])
    inside = layout == "paired" and rng.random() < 0.5
    folders = {
        "classes": [f"{name}/" for name in rng.sample(CLASSES, 3)],
        "frames": ["video_1/", "video_2/", "video_10/"],
        "paired": rng.choice([[""], ["day/", "night/late/"]]),
    }.get(layout, [""])
    samples, empty = {}, []
    for split in splits:
        for folder in folders:
            if layout == "classes" and folder == folders[0] and split == splits[-1]:
                empty += [os.path.join(split, folder)] * (bool(split) or rng.random() < 0.5)
                if split or empty:
                    continue
            numbers = sorted(rng.sample(range(99), 3))
            stems = {
                "frames": [f"frame_{n:04d}" for n in range(3)],
                "oclf": [f"{n:07d}" for n in numbers],
            }.get(layout, rng.sample(STEMS, 3))
            for stem in stems:
                files, fields = draw_sample(rng, layout, folder, stem, extra)
                moved = {
                    path.replace("/", f"/{split}/", 1)
                    if split and inside
                    else os.path.join(split, path): data
                    for path, data in files.items()
                }
                if layout == "classes":
                    fields["label"] = sorted(name[:-1] for name in folders).index(folder[:-1])
                samples[split, folder + stem] = moved, fields
    return layout, extra, samples, empty


def read_back(out):
    return {
        (
            os.path.relpath(file.parent, out).strip("."),
            unquote(sample.pop("__key__"), errors="surrogateescape"),
        ): sample
        for file in out.rglob("ocl-manifest.json")
        for sample in open_shards(file.parent)
    }


def kinds_of(split):
    return {name: str(kind) for name, kind in manifest.require(Store(), str(split)).kinds.items()}


def assert_exact(out, samples):
    found = read_back(out)
    assert sorted(found) == sorted(samples)
    for place, (_, fields) in samples.items():
        assert sorted(found[place]) == sorted(fields), place
        for name, value in fields.items():
            np.testing.assert_equal(found[place][name], value)


def check_tree(seed, tmp_path):
    rng, raw, out = random.Random(seed), tmp_path / "raw", tmp_path / "out"
    layout, extra, samples, empty = draw_tree(rng)
    for files, _ in samples.values():
        write(raw, files)
    for folder in empty:
        (raw / folder).mkdir(parents=True)
    homes = sorted({os.path.dirname(path) for files, _ in samples.values() for path in files})
    hidden = {
        os.path.join(rng.choice(homes), name) for name in rng.sample(HIDDEN, rng.randint(0, 2))
    }
    documents = {
        os.path.join(rng.choice(["", *homes]), name)
        for name in rng.sample(DOCUMENTS, rng.randint(0, 2))
    }
    write(raw, dict.fromkeys(hidden | documents, b"x"))
    options = {"raw": raw, "out": out} | ({"masks": "mask"} if extra == "mask" else {})
    if extra and rng.random() < 0.25:
        kept, lost = rng.sample(sorted(rng.choice(list(samples.values()))[0]), 2)
        (raw / lost).unlink()
        message = convert("folder", False, **options, layout=layout)
        assert "partner" in message and kept.encode(errors="backslashreplace").decode() in message
        convert("folder", False, **options)
        assert not out.exists()
        return "missing"
    result = cli("convert", "folder", "--workers", 0, *flags(**options), ok=None)
    if doubted := result.exit_code != 0:
        assert "can be read in several ways" in result.output and not out.exists()
        assert f"--layout {layout}:" in result.output or "split-folders" in result.output
        result = cli("convert", "folder", "--workers", 0, *flags(**options, layout=layout))
    assert_exact(out, samples)
    assert f"Layout: {layout} " in result.output
    assert (f"Left out: {len(hidden)} hidden" in result.output) == bool(hidden)
    assert all(path in result.output for path in documents)
    return "doubted" if doubted else "taken"


def check_trees(seeds, tmp_path):
    outcomes = []
    for seed in seeds:
        try:
            outcomes.append(check_tree(seed, tmp_path / str(seed)))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        shutil.rmtree(tmp_path / str(seed))
    assert outcomes.count("taken") > len(outcomes) / 2 and {"missing", "doubted"} <= set(outcomes)


def test_any_tree_is_converted_exactly_or_refused(tmp_path):
    check_trees(range(60), tmp_path)


@pytest.mark.slow
def test_many_more_trees(tmp_path):
    check_trees(range(60, 800), tmp_path)


def tree(root, *paths):
    made = {
        p: picture(format=FORMATS.get(p.rpartition(".")[2], "PNG"), seed=n)
        for n, p in enumerate(paths)
    }
    masks = [path for path in paths if path.endswith(".png") and re.search("mask|trimap", path)]
    made |= dict.fromkeys(masks, id_png(np.eye(12, 16, dtype=np.uint8)))
    return write(root / "raw", made)


@pytest.mark.parametrize(
    ("paths", "choices"),
    [
        ("cat/1.jpg cat/2.jpg dog/1.png dog/2.png", "--layout classes,--layout paired"),
        ("left/1.png left/2.png right/1.png right/2.png", "--layout classes,--layout paired"),
        ("day/rome.png day/oslo.png night/rome.png night/oslo.png", "--layout paired"),
        ("with_mask/1.jpg without_mask/1.jpg", "--layout classes,--layout paired"),
        ("cat/1.jpg cat/2.jpg dog/1.jpg dog/2.jpg", "--layout classes,--layout frames"),
        ("hazy/1_hazy.png hazy/2_hazy.png clear/1_gt.png clear/2_gt.png", "--layout paired"),
        ("a.jpg a_parts.png b.jpg b_parts.png", "--layout suffix,--layout flat"),
        ("a/left.png a/right.png b/left.png b/right.png", "--layout suffix,--layout classes"),
        ("a.jpg b.jpg old/c.jpg", "--layout flat"),
        ("a.jpg b.jpg cat/c.jpg dog/d.jpg", "--layout flat,--layout classes"),
        ("a.jpg a_mask.png b.jpg", "--layout suffix,--layout flat"),
        ("cat_0000001.jpg dog_0000002.jpg", "--layout oclf,--layout flat"),
        ("clip1/0.jpg clip1/1.jpg clip2/0.jpg clip2/1.jpg", "--layout frames,--layout classes"),
        ("images/cat/a.jpg images/dog/b.jpg", "--layout paired,--layout classes"),
        ("seg_train/cat/a.jpg seg_test/dog/b.jpg", "--split-folders,--no-split-folders"),
        ("train/a.jpg val/b.jpg extra/c.jpg", "--split-folders"),
        ("one/cat/a.jpg one/dog/b.jpg two/cat/c.jpg two/dog/d.jpg", "--split-folders"),
    ],
)
def test_a_folder_with_two_readings_is_refused_with_the_flag_for_each(tmp_path, paths, choices):
    message = convert("folder", False, raw=tree(tmp_path, *paths.split()), out=tmp_path / "out")
    assert all(f"{choice}:" in message for choice in choices.split(",")), message
    assert not (tmp_path / "out").exists()


def commands_in(message):
    """The words of each whole command line that an error offers."""
    lines = message.partition("run one of:")[2].strip().splitlines()
    return [shlex.split(line)[1:] for line in lines]


def test_each_command_line_of_a_question_runs_as_it_is(tmp_path):
    raw = tree(tmp_path / "my files", "a/1.jpg", "a/2.jpg", "b/1.jpg", "b/2.jpg")
    message = convert("folder", False, raw=raw, out=tmp_path / "out", dry_run=True)
    layouts = [cli(*words).output.split()[1] for words in commands_in(message)]
    assert layouts == ["classes", "paired", "frames"]


def test_a_dry_run_says_what_it_understood_and_writes_nothing(tmp_path):
    raw = tree(tmp_path, "all/train/cat/a.jpg", "all/train/dog/b.png", "all/test/c.jpg")
    assert convert("folder", raw=raw, out=tmp_path / "out", dry_run=True).splitlines()[:5] == [
        "Layout: classes (each subfolder is a class)",
        "Fields: image (image from jpg, png), label (label)",
        "Classes of label: 0 cat (1), 1 dog (1)",
        "Split test: 1 samples, without label",
        "Split train: 2 samples",
    ]
    assert not (tmp_path / "out").exists()


def test_splits_that_are_converted_singly_share_one_class_table(tmp_path):
    raw = tree(tmp_path, *(f"train/{c}/{c}.jpg" for c in "abc"), "val/a/1.jpg", "val/c/2.jpg")
    convert("folder", raw=raw / "val", out=tmp_path / "out")
    shards = open_shards(tmp_path / "out")
    assert [sample["label"] for sample in shards] == [0, 2] and shards.labels["label"] == [*"abc"]


def test_an_empty_class_in_a_zip_keeps_its_number(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("pets/ant/", b"")
        archive.writestr("pets/cat/a.jpg", picture())
        archive.writestr("pets/dog/b.jpg", picture())
    convert("folder", raw=tmp_path / "a.zip", out=tmp_path / "out/train")
    assert [sample["label"] for sample in open_shards(tmp_path / "out/train")] == [1, 2]


@pytest.mark.parametrize(
    ("name", "options", "group"),
    [
        ("{video}/{n}.png", {"layout": "frames"}, None),
        ("{video}_{n:03d}.png", {}, "sequence"),
        ("image/{video}/{n:05d}.png", {"layout": "paired"}, "folder"),
        ("{kind}/{video}/{n}.png", {}, "folder"),
        ("{n}-{video}.png", {"layout": "flat"}, r"-(\w+)"),
    ],
)
def test_ratios_keep_the_frames_of_a_video_together(tmp_path, name, options, group):
    videos = ["ant", "bee", "cow", "doe", "eel", "fox"]
    places = ((video, n, "ab"[scene % 2]) for scene, video in enumerate(videos) for n in range(4))
    raw = tree(tmp_path, *(name.format(video=video, n=n, kind=kind) for video, n, kind in places))
    options = options | {"raw": raw, "out": tmp_path / "out", "ratios": "a=0.5,b=0.5"}
    if group:
        assert "--group none:" in convert("folder", False, **options)
        assert not (tmp_path / "out").exists()
        options["group"] = group
    convert("folder", **options)
    for split in "ab":
        keys = [sample["__key__"] for sample in open_shards(tmp_path / "out" / split).metadata()]
        assert sorted(sum(video in key for key in keys) for video in videos) == [0, 0, 0, 4, 4, 4]
    assert "none for the split 'a'" in convert(
        "folder", False, **options | {"ratios": "a=0.1,b=0.9"}
    )


def test_ratios_divide_one_split_and_never_mix_two(tmp_path):
    raw = tree(tmp_path, *(f"train/{name}.jpg" for name in "abcd"), "test/e.jpg", "test/f.jpg")
    options = {"raw": raw, "out": tmp_path / "out"}
    for ratios in ("train=0.5,test=0.5", "a=0.5,b=0.5"):
        assert "would mix them" in convert("folder", False, **options, ratios=ratios)
    convert("folder", **options, ratios="train=0.5,val=0.5")
    found = list(read_back(tmp_path / "out"))
    assert sorted(key for split, key in found if split == "test") == ["e", "f"]
    assert sorted(split for split, key in found if key < "e") == ["train", "train", "val", "val"]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("cover.png cat/a.jpg dog/b.jpg", "--ignore cover.png"),
        ("train/Cat/a.jpg train/Dog/b.jpg val/cat/c.jpg", "'Cat' in one split and 'cat'"),
        ("a.heic b.heic", "--kind heic=array"),
        ("images/a.jpg annotations.xml", "holds annotations"),
        ("train/a.jpg train/b.jpg train/_annotations.coco.json", "convert coco-json"),
    ],
)
def test_no_data_is_dropped_or_misread_in_silence(tmp_path, paths, message):
    raw = tree(tmp_path, *paths.split())
    assert message in convert("folder", False, raw=raw, out=tmp_path / "out")


def test_the_odd_file_is_blamed_and_can_be_ignored(tmp_path):
    raw = tree(tmp_path, "cat/a.jpg", "cat/b.jpg", "dog/c.jpg", "dog/d.heic", "old/e.jpg")
    options = {"raw": raw, "out": tmp_path / "out"}
    assert "dog/d.heic gives the field 'heic'" in convert("folder", False, **options)
    assert "2 by --ignore" in convert("folder", **options, ignore="*.heic,old")
    assert open_shards(tmp_path / "out").labels == {"label": ["cat", "dog"]}


def test_a_link_to_a_parent_is_refused(tmp_path):
    raw = tree(tmp_path, "cat/a.jpg", "dog/b.jpg")
    (raw / "cat/again").symlink_to(raw)
    assert "cat/again is a link" in convert("folder", False, raw=raw, out=tmp_path / "out")


def test_a_split_with_a_column_is_neither_trusted_nor_lost_when_its_converter_changes(
    tmp_path, monkeypatch
):
    options = {"raw": tree(tmp_path, "a.jpg"), "out": tmp_path / "out"}
    monkeypatch.setattr(Folder, "revision", 1)
    convert("folder", **options)
    fingerprint = derive(tmp_path / "out", "one", lambda sample: {"one": 1})
    monkeypatch.undo()
    assert "earlier version of its converter" in convert("folder", False, **options)
    assert open_shards(tmp_path / "out").fingerprint == fingerprint

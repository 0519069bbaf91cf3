import gzip
import io
import json
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from ocl_data import open_shards, write_shards
from ocl_data.errors import ConfigError, DataError, MissingFieldError, NotFoundError
from tests.support.data import (
    assert_same,
    numbered,
    picture,
    python,
    snapshot,
    stock_samples,
    write_numbered,
    write_videos,
)


def test_every_kind_of_value_comes_back(tmp_path):
    pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    same = {
        "__key__": "a b-ü",
        "big": np.arange(4000, dtype=np.float16).reshape(40, 100),
        "empty": np.zeros((0, 4), np.float32),
        "fortran": np.asfortranarray(pixels),
        "strided": pixels[::2, ::-1],
        "words": np.array(["a", "bc"]),
        "text": "zwölf\n",
        "id": "not a number",
        "a.id": np.arange(2),
        "count": 3,
        "share": 0.5,
        "flag": True,
        "nothing": None,
        "nested": {"a": [1, 2], "b": "c"},
        "arrays": {"u": np.arange(3), "v": np.ones((2, 2), bool)},
        "video.mp4": b"\0\1",
        "_note": "kept",
    }
    given = {
        "t": torch.arange(3),
        "image.png": pixels,
        "class.cls": 7,
        "pil": Image.fromarray(pixels),
    }
    write_shards([same | given], tmp_path)
    changed = {"t": np.arange(3), "image": pixels, "class": 7, "pil": pixels}
    assert_same(open_shards(tmp_path)[0], same | changed)


def test_stock_readers_read_the_shards_and_the_index(tmp_path):
    videos = write_videos(tmp_path)
    for sample, video in zip(stock_samples(tmp_path), videos, strict=True):
        assert_same(sample["video.npy.gz"], video["video"])
    with tarfile.open(tmp_path / "shard-000000.tar") as tar:
        data = tar.extractfile("0000000.video.npy.gz").read()
        assert {member.mtime for member in tar} == {0}
    assert_same(np.load(io.BytesIO(gzip.decompress(data))), videos[0]["video"])
    [index] = tmp_path.glob("index-*.npz")
    assert len(np.load(index)["frames"]) == 6 * 2 * 8


def test_jpeg_is_stored_as_it_is_and_decodes_as_in_pillow(tmp_path):
    files = [picture(mode=mode) for mode in ("RGB", "L", "CMYK")]
    files += [picture(format="PNG", mode=mode) for mode in ("RGBA", "P", "1")]
    files += [picture(33, 47, progressive=True), picture(33, 47, subsampling=1)]
    write_shards(({"image.jpg": data} for data in files), tmp_path)
    with tarfile.open(tmp_path / "shard-000000.tar") as tar:
        assert [tar.extractfile(member).read() for member in tar] == files
    for sample, data in zip(open_shards(tmp_path), files, strict=True):
        assert_same(sample["image"], np.array(Image.open(io.BytesIO(data)).convert("RGB")))


def test_jpeg_frames_are_members_of_their_own_and_one_field(tmp_path):
    frames = [picture(seed=seed) for seed in range(3)]
    write_shards([{"video.jpg": frames}], tmp_path)
    with tarfile.open(tmp_path / "shard-000000.tar") as tar:
        assert tar.getnames() == [f"0000000.video.{n:06d}.jpg" for n in range(3)]
    wanted = np.stack([Image.open(io.BytesIO(frame)) for frame in frames])
    assert_same(open_shards(tmp_path)[0]["video"], wanted)


def test_it_is_a_sequence(tmp_path):
    shards = open_shards(write_numbered(tmp_path, 25))
    assert_same(list(shards), list(numbered(25)))
    assert [s["__key__"] for s in shards[22:]] == ["22", "23", "24"]
    assert shards[-1]["__key__"] == shards.by_key("24")["__key__"] == "24"
    with pytest.raises(IndexError):
        shards[25]
    with pytest.raises(MissingFieldError, match="'25'"):
        shards.by_key("25")


@pytest.mark.parametrize(
    ("location", "first", "count"),
    [
        ("shard-000001.tar", 10, 10),
        ("shard-{000001..000002}.tar", 10, 15),
        ("*.tar", 0, 25),
        (["shard-000002.tar", "shard-000000.tar"], 20, 15),
    ],
)
def test_locations(tmp_path, location, first, count):
    write_numbered(tmp_path, 25)
    names = [location] if isinstance(location, str) else location
    shards = open_shards([f"{tmp_path}/{name}" for name in names])
    assert (len(shards), shards[0]["__key__"]) == (count, str(first))
    assert shards.by_key(str(first + 1))["x"][0] == first + 1


def test_a_range_past_the_last_shard_suggests_the_folder(tmp_path):
    with pytest.raises(NotFoundError, match=r"shard-000003.*Name the folder"):
        open_shards(write_numbered(tmp_path, 25) + "/shard-{000000..000412}.tar")


def test_only_the_asked_fields_are_read_and_those_are_checked(tmp_path):
    write_shards([{"a": "first field", "b": "second field"}], tmp_path)
    shard = tmp_path / "shard-000000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"second", b"SECOND"))
    assert open_shards(tmp_path, fields=["a"])[0] == {"__key__": "0000000", "a": "first field"}
    with pytest.raises(DataError, match=r"shard-000000.tar.*'b.txt' in sample '0000000'"):
        open_shards(tmp_path)[0]


def test_a_mistyped_field_suggests_the_nearest(tmp_path):
    with pytest.raises(MissingFieldError, match="Did you mean 'label'"):
        open_shards(write_numbered(tmp_path, 2), fields=["lable"])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"__key__": "a.b", "x": 1}, "dot"),
        ({"__key__": "0", "x": 1}, "both have the key '0'"),
        ({"x": object()}, "cannot store 'x'"),
        ({"x": np.array([{}])}, "pickle"),
        ({"x": 1, "x.cls": 1}, "two entries"),
        ({"x.jpg": b"text"}, "not an image"),
        ({}, "no field"),
        ("text", "is a dict"),
    ],
)
def test_a_bad_sample_is_named_and_the_old_split_stays(tmp_path, bad, message):
    write_numbered(tmp_path, 15)
    with pytest.raises(DataError, match=message):
        write_shards([*numbered(12), bad], tmp_path, samples_per_shard=4)
    assert_same(list(open_shards(tmp_path)), list(numbered(15)))


def test_writing_again_leaves_nothing_stale(tmp_path):
    write_numbered(tmp_path / "a", 35)
    assert snapshot(write_numbered(tmp_path / "a", 12)) == snapshot(
        write_numbered(tmp_path / "b", 12)
    )


def test_shards_of_another_program_are_not_overwritten(tmp_path):
    (tmp_path / "shard-000000.tar").write_bytes(b"theirs")
    with pytest.raises(ConfigError, match="overwrite"):
        write_numbered(tmp_path, 1)
    assert (tmp_path / "shard-000000.tar").read_bytes() == b"theirs"


def test_the_fingerprint_covers_content_and_not_location(tmp_path):
    first, second, other = (
        write_shards(numbered(n), tmp_path / f) for f, n in zip("abc", (3, 3, 4), strict=True)
    )
    assert first == second == open_shards(tmp_path / "b").fingerprint != other


def test_a_newer_format_is_refused_by_name(tmp_path):
    write_numbered(tmp_path, 1)
    path = tmp_path / "ocl-manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 4}))
    with pytest.raises(DataError, match=r"format version 4.*Upgrade"):
        open_shards(tmp_path)


def test_reading_and_the_help_load_neither_torch_nor_webdataset(tmp_path):
    program = f"""
import sys, ocl_data
from ocl_data.cli import main
for words in (["--help"], ["convert", "--help"]):
    main(words, standalone_mode=False)
ocl_data.open_shards({write_numbered(tmp_path, 1)!r})[0]
assert not {{"torch", "webdataset"}} & set(sys.modules)
"""
    result = python("-c", program)
    assert result.returncode == 0, result.stderr

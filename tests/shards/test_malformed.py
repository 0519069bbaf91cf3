"""Indexes and manifests that are wrong although their checksums are right."""

import io
import json
import shutil

import numpy as np
import pytest

from ocl_data import open_shards, write_shards
from ocl_data.errors import DataError
from ocl_data.shards import index, manifest
from tests.fuzz.split import sealed, store_index, write_split
from tests.support.data import cli


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    write_split(folder := tmp_path_factory.mktemp("sound"))
    return folder


@pytest.fixture
def content(sound, tmp_path):
    shutil.copytree(sound, tmp_path, dirs_exist_ok=True)
    return json.loads((tmp_path / manifest.NAME).read_bytes())


def put(holder, path, value):
    *steps, last = path
    for step in steps:
        holder = holder[step]
    holder[last] = value


def change_index(folder, content, path, value):
    arrays = dict(np.load(folder / content["base"]["index"]["path"]))
    put(arrays, path, value(arrays) if callable(value) else value)
    np.savez(file := io.BytesIO(), **arrays)
    store_index(folder, content, content["base"], file.getvalue())


def objects(arrays):
    return np.frombuffer(arrays["layouts"].tobytes().replace(b"<i8:3", b"|O:03"), np.uint8)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["stale"], np.zeros(5, bool), "has 6 items, not 5"),
        (["keys_starts"], np.zeros(7), "wrong dtype"),
        (["keys_starts", 3], -1, "out of order"),
        (["members_starts", 3], 2**40, "out of order"),
        (["frames_starts", 1], 1, "1 frames have the layout"),
        (["members", "name", 5], 99, "not among its names"),
        (["frames", "offset", 0], 2**63, "larger than any file"),
        (["layouts", 1], ord("?"), "not a dtype and a shape"),
        (["layouts"], objects, r"3 frames have the layout '\|O"),
    ],
)
def test_a_wrong_index_is_named(tmp_path, content, monkeypatch, is_large, path, value, message):
    monkeypatch.setattr(index, "_RESIDENT_BYTES", 0 if is_large else 1 << 20)
    change_index(tmp_path, content, path, value)
    with pytest.raises(DataError, match=rf"changed\.npz is damaged: .*{message}"):
        list(open_shards(tmp_path))


def test_an_index_that_is_no_zip_file_is_named(tmp_path, content):
    store_index(tmp_path, content, content["base"], b"")
    with pytest.raises(DataError, match=r"changed\.npz is damaged"):
        open_shards(tmp_path)


def test_only_the_rows_that_are_read_of_a_large_index_are_checked(tmp_path, content, monkeypatch):
    monkeypatch.setattr(index, "_RESIDENT_BYTES", 0)
    monkeypatch.setattr(index, "_BLOCK", 2)
    change_index(tmp_path, content, ["members", "name", -1], 99)
    shards = open_shards(tmp_path)
    assert shards[3]["label"] == 3
    with pytest.raises(DataError, match=r"changed\.npz is damaged"):
        shards[4]


def test_a_member_past_the_end_of_its_shard_allocates_nothing(tmp_path, content):
    change_index(tmp_path, content, ["members", "size", 1], 2**55)
    with pytest.raises(DataError, match=r"shard-000000\.tar ends before byte"):
        open_shards(tmp_path)[0]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["version"], 2**40),
        (["samples"], 7),
        (["source", "labels"], 3),
        (["base", "shards", 0, "samples"], -1),
        (["base", "shards", 0, "path"], "a\0b"),
        (["base", "index", "checksum"], "../x"),
        (["base", "fields", "label"], {}),
        (["columns", "column", "shards"], []),
        (["columns", "column", "derived"], {}),
        (["columns", "column", "derived", "reads"], ["other"]),
    ],
)
def test_a_wrong_manifest_is_named(tmp_path, content, path, value):
    put(content, path, value)
    (tmp_path / manifest.NAME).write_bytes(sealed(content))
    with pytest.raises(DataError, match=r"ocl-manifest\.json is damaged"):
        open_shards(tmp_path)


def test_a_version_under_another_number_is_named(tmp_path, content):
    shutil.copy(tmp_path / manifest.NAME, tmp_path / manifest.version_path(1))
    assert "000001.json holds version 2" in cli("log", tmp_path, ok=False).output


def test_an_index_of_other_samples_is_named(tmp_path, content):
    write_shards([{"label": 1}], other := tmp_path / "other")
    store_index(tmp_path, content, content["base"], next(other.glob("index-*")).read_bytes())
    with pytest.raises(DataError, match=r"changed\.npz has 1 rows for 6 samples"):
        open_shards(tmp_path)


def test_shapes_of_a_large_index_are_checked(tmp_path, content, monkeypatch):
    monkeypatch.setattr(index, "_RESIDENT_BYTES", 0)
    change_index(tmp_path, content, ["members_starts", 3], 2**40)
    with pytest.raises(DataError, match=r"changed\.npz is damaged"):
        open_shards(tmp_path)._catalog.shapes("video")

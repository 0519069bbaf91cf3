"""A large index is read in small pieces, and gives what a mapped one gives."""

import gc
import os
import pickle

import numpy as np
import psutil
import pytest

from ocl_data import derive, open_shards, write_shards
from ocl_data.errors import DataError
from ocl_data.shards import index, scattered
from ocl_data.shards.view import read_rows
from tests.support.data import assert_same

COUNT = 120


def made(number):
    rng = np.random.default_rng(number)
    video = rng.integers(0, 256, (rng.integers(1, 5), 2, 2, 3), np.uint8)
    sample = {"__key__": "k" * (number % 7) + str(number), "label": number, "video": video}
    return sample | ({"text": "x" * number} if number % 3 else {})


def twice(sample):
    return {"twice": 2 * sample["label"]}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    fields = {"frame_fields": ["video"], "metadata_fields": ["label"]}
    write_shards(map(made, range(COUNT)), tmp_path, samples_per_shard=50, **fields)
    derive(tmp_path, "twice", twice, fields=["label"])
    monkeypatch.setattr(index, "_RESIDENT_BYTES", 0)
    monkeypatch.setattr(index, "_BLOCK", 8)
    return tmp_path


@pytest.mark.parametrize("near", [0, 16, 200, 2000])
def test_rows_in_any_order_are_those_that_were_written(folder, monkeypatch, near):
    monkeypatch.setattr(scattered, "_NEAR_BYTES", near)
    rng, shards = np.random.default_rng(near), pickle.loads(pickle.dumps(open_shards(folder)))
    for count in (1, 2, 5, 64, 200):
        rows = rng.integers(0, COUNT, count)
        for row, sample in zip(rows.tolist(), read_rows(shards._reader, rows), strict=True):
            assert_same(sample, made(row) | {"twice": 2 * row})
        starts = [len(made(row)["video"]) // 2 for row in rows.tolist()]
        clips = shards._reader.fetch(rows, [range(n, n + 1) for n in starts], ["video"])
        for number, (row, start) in enumerate(zip(rows.tolist(), starts, strict=True)):
            assert_same(clips.sample(number)["video"], made(row)["video"][start : start + 1])
    assert [entry["label"] for entry in shards[::-7].metadata("label")] == [*range(COUNT)][::-7]


def test_an_index_that_is_cut_while_it_is_open_is_named(folder):
    shards = open_shards(folder, fields=["label"])
    base = shards._catalog.tables[0].indexes[""]
    os.truncate(base._path, 0)
    with pytest.raises(DataError, match=r"\.npz is damaged: it became shorter"):
        base.between("members", 3, 5)


def test_no_file_stays_open(folder):
    gc.collect()
    before = psutil.Process().num_fds()
    assert open_shards(folder)[3]["label"] == 3
    gc.collect()
    assert psutil.Process().num_fds() <= before

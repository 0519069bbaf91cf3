"""Rows that are stored in blocks, and frames that are chosen by field."""

import json

import numpy as np
import pytest

import ocl_data
from ocl_data.errors import DataError
from ocl_data.shards import manifest
from ocl_data.shards.codecs.npy import in_blocks
from ocl_data.shards.limits import Limits
from ocl_data.shards.read.catalog import Catalog, Table
from ocl_data.shards.read.reader import Reader
from ocl_data.storage import RangeReader, Store
from tests.support.data import assert_same, cli, stock_samples


@pytest.fixture
def split(tmp_path):
    rng = np.random.default_rng(0)
    values = {
        "action": rng.random((1000, 7)),
        "done": rng.random(1000) < 0.5,
        "said": np.array([f"step {n}" for n in range(1000)]),
        "video": rng.integers(0, 256, (1000, 2, 2, 3), np.uint8),
    }
    sample = {name: v if name == "video" else in_blocks(name, v) for name, v in values.items()}
    ocl_data.write_shards([sample], tmp_path, frame_fields=list(values), kinds={"said": "text"})
    return tmp_path, values


def reader_of(folder):
    table = Table(Store(), str(folder), manifest.require(Store(), str(folder)))
    return Reader(Catalog([(table, 0)]), None, RangeReader(Store()), Limits())


def test_any_rows_of_each_field_equal_plain_indexing(split):
    folder, values = split
    reader, rng = reader_of(folder), np.random.default_rng(1)
    cuts = [{n: rng.integers(0, 1000, 9).tolist() for n in values} for _ in range(20)]
    cuts += [{n: [0, 0, 1, 999, 999] for n in values}, range(140, 150), range(999, -1, -146)]
    fetch = reader.fetch(np.zeros(len(cuts), int), cuts, values)
    for number, cut in enumerate(cuts):
        got = fetch.sample(number)
        for name, array in values.items():
            assert_same(got[name], array[cut if isinstance(cut, range) else cut[name]])


def test_blocks_are_plain_arrays_of_format_3_with_a_small_table(split):
    folder, values = split
    assert_same(stock_samples(folder)[0]["action.npy"], values["action"])
    assert_same(ocl_data.open_shards(folder)[0]["said"], values["said"])
    assert json.loads((folder / manifest.NAME).read_text())["format_version"] == 3
    members = reader_of(folder).catalog.tables[0].indexes[""].row(0).members
    assert [len(member.frames) for member in members] == [7, 1, 4, 1000]
    cli("verify", folder)


def test_only_the_needed_blocks_are_read_and_they_are_checked(split):
    folder, values = split
    tar = folder / "shard-000000.tar"
    data = bytearray(tar.read_bytes())
    data[data.index(values["action"][900].tobytes())] ^= 1
    tar.write_bytes(data)
    fetch = reader_of(folder).fetch(np.zeros(2, int), [range(8), range(900, 901)], ["action"])
    assert_same(fetch.sample(0)["action"], values["action"][:8])
    with pytest.raises(DataError, match=r"checksum of 'action\.npy'"):
        fetch.sample(1)


def test_blocks_survive_an_update_of_their_shard(split):
    folder, values = split
    ocl_data.update(folder, [{"__key__": "0000000", "note": "kept"}], merge=True)
    cli("compact", folder)
    sample = reader_of(folder).fetch(np.zeros(1, int), [range(500, 508)], ["action"]).sample(0)
    assert_same(sample["action"], values["action"][500:508])
    assert json.loads((folder / manifest.NAME).read_text())["format_version"] == 3

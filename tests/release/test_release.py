"""What the release c4cb781 wrote still opens, and gives the batches that it gave then."""

import json
import pickle
import shutil

import numpy as np
import pytest

import ocl_data
from tests.release import cases, record
from tests.release.cases import SPLIT, module, passes
from tests.support.data import ROOT, cli, snapshot

PINNED = ROOT / "tests/fixtures/release-c4cb781"
EXPECTED = json.loads((PINNED / "expected.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint is from step")


@pytest.fixture(autouse=True)
def in_the_pinned_folder(monkeypatch):
    monkeypatch.chdir(PINNED)


def test_every_version_of_the_split_opens_whole():
    versions = [ocl_data.open_shards(SPLIT, fingerprint=f) for f in EXPECTED["fingerprints"]]
    assert ocl_data.open_shards(SPLIT).fingerprint == EXPECTED["fingerprints"][-1]
    assert [version.metadata("x")[4]["x"][0] for version in versions] == [4, 4, 50, 50]
    assert [sample["total"] for sample in versions[-1]] == [1, 2, 3, 4, 51, *range(6, 24)]
    for got, written in zip(versions[0], record.samples(range(23)), strict=True):
        assert got.keys() == written.keys()
        assert all(np.array_equal(got[name], value) for name, value in written.items())
    assert "0 of 8" in cli("verify", SPLIT).output


def test_the_split_can_be_updated_refreshed_and_compacted(tmp_path):
    split = shutil.copytree(SPLIT, tmp_path / "split")
    ocl_data.update(split, [{"__key__": "9", "x": np.float32([90, 1])}], merge=True, remove=["0"])
    latest = ocl_data.derive(split, "sums", cases.total, refresh=True)
    ocl_data.compact(split)
    samples = ocl_data.open_shards(split, fingerprint=latest)
    assert [sample["total"] for sample in samples] == [2, 3, 4, 51, 6, 7, 8, 9, 91, *range(11, 24)]


def test_the_same_samples_are_stored_as_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert record.write_data() == EXPECTED["fingerprints"]
    for name in ("shard-000000.tar", "shard-000003.tar"):
        assert snapshot(SPLIT)[name] == snapshot(PINNED / SPLIT)[name]


@pytest.mark.parametrize("name", cases.CASES)
def test_a_new_run_gets_the_same_batches(name):
    data, expected = module(name, seed=record.SEED), EXPECTED["cases"][name]
    assert data.fingerprint() == expected["fingerprint"]
    assert passes(data.train_dataloader(), 2) == expected["train"]
    assert passes(data.val_dataloader(), 1) == expected["val"]


@pytest.mark.parametrize("name", cases.CASES)
def test_a_loader_state_resumes_with_the_same_batches(name):
    for resume in EXPECTED["cases"][name]["resumes"]:
        loader = module(name, **resume["options"]).train_dataloader()
        loader.load_state_dict(resume["state"])
        assert passes(loader, 2) == resume["batches"]


@pytest.mark.parametrize("name", cases.CHECKPOINTS)
def test_a_lightning_checkpoint_resumes_with_the_same_batches(name):
    case, _, _, limit = cases.CHECKPOINTS[name]
    seen = cases.fit(module(case), f"checkpoints/{name}.ckpt", **limit)
    assert seen == EXPECTED["checkpoints"][name]


def test_pickled_datamodules_go_on_with_the_same_batches():
    modules = pickle.loads((PINNED / "modules.pickle").read_bytes())
    found = {name: passes(data.train_dataloader(), 1) for name, data in modules.items()}
    assert found == EXPECTED["pickles"] and len(found) == len(cases.CASES)

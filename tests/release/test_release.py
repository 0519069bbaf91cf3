"""What each release wrote still opens, and gives the batches that it gave then."""

import json
import shutil

import numpy as np
import pytest

import ocl_data
from tests.release import cases, record
from tests.release.cases import SPLIT, VIDEOS, module, passes
from tests.support.data import ROOT, cli, snapshot

FIXTURES = ROOT / "tests/fixtures"
EXPECTED = {
    release: json.loads((FIXTURES / f"release-{release}/expected.json").read_text())
    for release in ("c4cb781", "cf97def")
}
pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint is from step")
every_release = pytest.mark.parametrize("release", EXPECTED)


def each_of(part):
    pairs = [(release, name) for release, found in EXPECTED.items() for name in found[part]]
    return pytest.mark.parametrize(("release", "name"), pairs)


@pytest.fixture(autouse=True)
def expected(release, monkeypatch):
    monkeypatch.chdir(FIXTURES / f"release-{release}")
    return EXPECTED[release]


@every_release
def test_every_version_of_the_split_opens_whole(expected):
    versions = [ocl_data.open_shards(SPLIT, fingerprint=f) for f in expected["fingerprints"]]
    assert ocl_data.open_shards(SPLIT).fingerprint == expected["fingerprints"][-1]
    assert [version.metadata("x")[4]["x"][0] for version in versions] == [4, 4, 50, 50]
    assert [sample["total"] for sample in versions[-1]] == [1, 2, 3, 4, 51, *range(6, 24)]
    for got, written in zip(versions[0], record.samples(range(23)), strict=True):
        assert got.keys() == written.keys()
        assert all(np.array_equal(got[name], value) for name, value in written.items())
    assert "0 of 8" in cli("verify", SPLIT).output


@every_release
def test_the_split_can_be_updated_refreshed_and_compacted(tmp_path):
    split = shutil.copytree(SPLIT, tmp_path / "split")
    ocl_data.update(split, [{"__key__": "9", "x": np.float32([90, 1])}], merge=True, remove=["0"])
    latest = ocl_data.derive(split, "sums", cases.total, refresh=True)
    ocl_data.compact(split)
    samples = ocl_data.open_shards(split, fingerprint=latest)
    assert [sample["total"] for sample in samples] == [2, 3, 4, 51, 6, 7, 8, 9, 91, *range(11, 24)]


@every_release
def test_the_same_samples_are_stored_as_the_same_bytes(expected, tmp_path, monkeypatch):
    pinned = snapshot(SPLIT)
    monkeypatch.chdir(tmp_path)
    assert record.write_data() == expected["fingerprints"]
    for name in ("shard-000000.tar", "shard-000003.tar"):
        assert snapshot(SPLIT)[name] == pinned[name]


@each_of("cases")
def test_a_new_run_gets_the_same_batches(name, expected):
    data, expected = module(name, seed=record.SEED), expected["cases"][name]
    assert data.fingerprint() == expected["fingerprint"]
    assert passes(data.train_dataloader(), 2) == expected["train"]
    assert passes(data.val_dataloader(), 1) == expected["val"]


@each_of("cases")
def test_a_loader_state_resumes_with_the_same_batches(name, expected):
    for resume in expected["cases"][name]["resumes"]:
        loader = module(name, **resume["options"]).train_dataloader()
        loader.load_state_dict(resume["state"])
        assert passes(loader, 2) == resume["batches"]


@each_of("checkpoints")
def test_a_lightning_checkpoint_resumes_with_the_same_batches(name, expected):
    case, _, _, limit = cases.CHECKPOINTS[name]
    seen = cases.fit(module(case), f"checkpoints/{name}.ckpt", **limit)
    assert seen == expected["checkpoints"][name]


@pytest.mark.parametrize("release", ["cf97def"])
def test_every_version_of_a_split_of_videos_opens_whole(expected):
    for fingerprint, samples in expected["videos"]["versions"].items():
        version = ocl_data.open_shards(VIDEOS, fingerprint=fingerprint, fields=["video"])
        assert record.contents(version) == samples
    assert record.contents(ocl_data.open_shards(VIDEOS)) == expected["videos"]["latest"]
    assert "0 of " in cli("verify", VIDEOS).output

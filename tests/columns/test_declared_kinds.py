"""Kinds that `derive` and `index` declare, and what later changes do to them."""

import shutil

import numpy as np
import pytest

from ocl_data import compact, derive, open_shards, update, write_shards
from ocl_data.errors import ConfigError, DataError
from ocl_data.shards import manifest
from ocl_data.shards.write.kinds import declare_kinds
from ocl_data.storage import Store
from tests.support.data import ROOT, cli, make_tar, npy, picture, snapshot
from tests.support.videos import encode, moving

IDS = np.ones((4, 6), np.uint8)


def sample(number):
    fields = {"rgb.jpg": picture(), "seg": IDS, "z": np.ones((4, 6), np.float32), "name": "cat"}
    return {"__key__": str(number), "clip": np.ones((2, 4, 6, 3), np.uint8), "n": number, **fields}


@pytest.fixture
def split(tmp_path):
    write_shards(map(sample, range(4)), tmp_path / "split", samples_per_shard=2)
    return tmp_path / "split"


def kinds(split):
    return {f: str(kind) for f, kind in manifest.require(Store(), str(split)).kinds.items()}


def tars(split):
    return {name: digest for name, digest in snapshot(split).items() if name.endswith(".tar")}


@pytest.mark.parametrize("release", ["c4cb781", "cf97def"])
@pytest.mark.parametrize("name", ["split", "other"])
def test_a_released_split_gains_kinds_and_keeps_its_data(tmp_path, release, name):
    split = shutil.copytree(ROOT / f"tests/fixtures/release-{release}/{name}", tmp_path / name)
    before = tars(split), open_shards(split).fingerprint
    cli("index", split, "--kind", "x=features")
    assert (tars(split), open_shards(split).fingerprint) == before
    assert open_shards(split, fingerprint=before[1]).kinds["x"] == "features"
    assert manifest.require(Store(), str(split)).is_as_written == (name == "other")
    files = snapshot(split)
    cli("index", split, "--kind", "x=features")
    assert snapshot(split) == files


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("sge=ids", "Did you mean 'seg'"),
        ("seg", "NAME=KIND"),
        ("seg=id", "Did you mean 'ids'"),
        ("z=ids", "float32"),
        ("clip=ids", "[2, 4, 6, 3]"),
        ("rgb=ids", "compression"),
        ("seg=ids:void=-1", "cannot hold -1"),
        ("seg=planes", "K,H,W"),
        ("seg=boxes", "K,4"),
        ("name=image", "name.txt"),
        ("seg=text", "numbers"),
        ("z=depth:of=rbg", "no field 'rbg'"),
        ("z=depth:of=z", "not a picture"),
    ],
)
def test_a_kind_that_cannot_be_is_refused(split, flag, message):
    before = snapshot(split)
    assert message in cli("index", split, "--kind", flag, ok=False).output
    assert snapshot(split) == before


def test_kinds_outlast_every_change(split):
    wanted = {"rgb": "image", "seg": "ids:void=255", "z": "depth:of=rgb"}
    cli("index", split, *(word for f, kind in wanted.items() for word in ("--kind", f"{f}={kind}")))
    new = {"half": "ids"}
    derive(split, "c", halved, fields=["seg"], kinds=new, version="a")
    update(split, [sample(9), sample(1) | {"seg": 2 * IDS}], remove=["0"])
    derive(split, "c", halved, refresh=True, version="a")
    compact(split)
    assert kinds(split) == wanted | new
    with pytest.raises((ConfigError, DataError), match="'seg'"):
        update(split, [{"__key__": "1", "seg": IDS / 2}], merge=True)
    cli("derive", split, "c", f"{__name__}:halved", "--refresh", "--kind", "half=array")
    assert kinds(split)["half"] == "array"


def halved(sample):
    return {"half": sample["seg"][::2, ::2]}


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"half": "boxes"}, "K,4"),
        ({"hlaf": "ids"}, "mean 'half'"),
        ({"seg": "ids"}, "index --kind"),
    ],
)
def test_derive_refuses_a_wrong_kind(split, declared, message):
    with pytest.raises((ConfigError, DataError), match=message):
        derive(split, "c", halved, kinds=declared)
    assert "half" not in open_shards(split).fields


def test_a_refresh_does_not_join_rows_of_colours_and_of_ids(tmp_path):
    def channels(sample):
        return {"channels": sample["seg"].shape[-1]}

    samples = [{"__key__": key, "seg.png": picture(format="PNG", mode="L")} for key in "ab"]
    write_shards(samples, tmp_path)
    derive(tmp_path, "c", channels, version="a")
    cli("index", tmp_path, "--kind", "seg=ids")
    update(tmp_path, [{"__key__": "b", "seg.png": picture(format="PNG", mode="L", seed=1)}])
    derive(tmp_path, "c", channels, refresh=True, version="a")
    assert [sample["channels"] for sample in open_shards(tmp_path)] == [1, 1]


def test_a_copy_of_masks_keeps_their_void_value(tmp_path):
    masks = {"segmentations": np.ones((2, 16, 16, 1), np.uint8)}
    declared = {"segmentations": "ids:void=255"}
    write_shards([masks], tmp_path, frame_fields=list(masks), kinds=declared)
    derive(tmp_path, "small", "masks_256")
    assert kinds(tmp_path)["segmentations_256"] == "ids:void=255"


def test_kinds_that_are_declared_during_a_derive_are_kept(split):
    def function(sample):
        declare_kinds(Store(), str(split), {"seg": "ids"})
        return halved(sample)

    derive(split, "c", function, kinds={"half": "ids"})
    assert kinds(split) == {"seg": "ids", "half": "ids"}
    declare_kinds(Store(), str(split), {"seg": "array", "rgb": "image", "no": "ids"}, keep=True)
    assert kinds(split) == {"seg": "ids", "half": "ids", "rgb": "image"}


def test_kinds_of_foreign_tars_outlast_scans_and_packet_tables(tmp_path):
    def tar(key):
        make_tar(tmp_path / f"{key}.tar", {f"{key}.mp4": video, f"{key}.seg.npy": npy(IDS)})

    video = encode(moving(3, 16, 16))
    tar("a")
    cli("index", tmp_path, "--videos", "", "--kind", "mp4=image", "--kind", "seg=ids")
    assert kinds(tmp_path) == {"mp4": "image", "seg": "ids"}
    for key in "bc":
        tar(key)
        cli("index", tmp_path, "--workers", 0)
        assert kinds(tmp_path) == {"video": "image", "seg": "ids"}
    assert manifest.require(Store(), str(tmp_path)).samples == 3

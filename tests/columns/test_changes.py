import re
import shlex
import shutil

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger

from ocl_data import compact, derive, drop_column, open_shards, update, write_shards
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import (
    ConfigError,
    DataError,
    MissingFieldError,
    TransformError,
)
from ocl_data.shards import manifest
from tests.support.data import (
    assert_same,
    cli,
    convert,
    double,
    foreign_numbered,
    make_tar,
    npy,
    numbered,
    snapshot,
    stock_samples,
    write_numbered,
    write_videos,
)
from tests.support.training import QUIET, Model

CALLS = []


def first_try(sample):
    return {"t1": sample["raw"] + 1, "t2": sample["raw"] * 2}


def better(sample):
    CALLS.append(sample["__key__"])
    return {"t1": sample["raw"] + 10, "t2": sample["raw"] * 20}


def third(sample):
    return {"t3": -sample["t1"]}


def batches(url, **options):
    return list(
        WebdatasetDataModule(url, batch_size=4, num_workers=0, **options).train_dataloader()
    )


def test_the_whole_story(tmp_path):
    (tmp_path / "in/raw").mkdir(parents=True)
    for number in range(12):
        (tmp_path / f"in/raw/{number:02d}.npy").write_bytes(npy(np.array([number])))
    split, known = tmp_path / "split", {}

    def new_tars():
        """Nothing that was there has changed. Gives where new shards are, and their numbers."""
        now = {path: digest for path, digest in snapshot(split).items() if path != manifest.NAME}
        assert known.items() <= now.items()
        new = sorted(
            re.sub(r"shard-0*(\d+).*", r"\1", p)
            for p in now.keys() - known.keys()
            if p.endswith(".tar")
        )
        known.update(now)
        return new

    convert("folder", raw=tmp_path / "in", out=split, layout="paired", samples_per_shard=4)
    assert new_tars() == ["0", "1", "2"]
    derive(split, "pair", first_try, fields=["raw"], workers=2)
    assert new_tars() == [f"columns/pair/{n}" for n in range(3)]
    early, early_batches = open_shards(split).fingerprint, batches(split)
    derive(split, "pair", better, fields=["raw"], version="v2")
    assert new_tars() == [f"columns/pair/{n}" for n in range(3)]
    flags = "--workers", 0, "--version", "v2"
    cli("derive", split, "third", f"{__name__}:third", "--fields", "t1", *flags)
    assert new_tars() == [f"columns/third/{n}" for n in range(3)]

    corrected = npy(np.array([500]))
    update(split, [{"__key__": "05", "raw.npy": corrected}])
    assert new_tars() == ["changes/1"]
    assert open_shards(split).by_key("04")["t1"] == 14 and len(batches(split, fields=["raw"])) == 3
    CALLS.clear()
    for column, field in (("pair", "t1"), ("third", "t3")):
        with pytest.raises(DataError, match=f"'05'.*{column}.*stale") as caught:
            batches(split, fields=[field])
        cli(*shlex.split(re.search(r"`ocl-data (.*?)`", str(caught.value))[1]), *flags)
        assert new_tars() == [f"columns/{column}/1"]
    assert CALLS == ["05"]

    for batch in batches(split):
        raw = torch.tensor([[500 if key == "05" else int(key)] for key in batch["__key__"]])
        assert_same(
            [batch[f] for f in ("raw", "t1", "t2", "t3")], [raw, raw + 10, raw * 20, -raw - 10]
        )
    assert (
        "raw/05.npy (convert folder)" in cli("get", split, "05_3", "--out", tmp_path / "got").output
    )
    assert (tmp_path / "got/05.raw.npy").read_bytes() == corrected

    assert_same(batches(split, train_fingerprint=early), early_batches)
    assert (
        stock_samples(split)[5]["raw.npy"] == 5 and len(cli("log", split).output.splitlines()) == 7
    )
    latest = open_shards(split).fingerprint
    assert compact(split) > 0 and open_shards(split).fingerprint == latest
    assert stock_samples(split)[5]["raw.npy"] == 500
    assert [sample["t3.npy"] for sample in stock_samples(split / "columns/third")][4:6] == [
        -14,
        -510,
    ]
    assert len(list(split.rglob("*.tar"))) == 9 and "0 of 9" in cli("verify", split).output
    with pytest.raises(DataError, match="compacted away"):
        batches(split, train_fingerprint=early)
    with pytest.raises(DataError, match="holds other data"):
        batches(split, train_fingerprint="0" * 32)
    assert open_shards(shutil.copytree(split, tmp_path / "copy")).fingerprint == latest


def test_adding_removing_and_merging(tmp_path):
    write_numbered(tmp_path, 12, 4)
    derive(tmp_path, "c", double, fields=["x"])
    update(
        tmp_path,
        [{"__key__": "9", "label": 7}, *numbered(5, 20)],
        remove=["0", *"4567"],
        merge=True,
    )
    left = [1, 2, 3, 8, 9, 10, 11, 20, 21, 22, 23, 24]
    assert [sample["x"][0] for sample in open_shards(f"{tmp_path}/*.tar", fields=["x"])] == left
    assert open_shards(tmp_path).by_key("9")["double"][0] == 18  # `label` is not among its inputs.
    assert "(5 stale rows)" in cli("info", tmp_path).output
    derive(tmp_path, "c", double, refresh=True)
    assert [
        int(s["__key__"]) for s in stock_samples(compact(tmp_path) and tmp_path / "columns/c")
    ] == left
    assert [sample["double"][0] for sample in open_shards(tmp_path)] == [2 * n for n in left]
    drop_column(tmp_path, "c")
    compact(tmp_path)
    assert open_shards(tmp_path).fields == ["label", "x"] and not (tmp_path / "columns").exists()


def test_an_update_drops_only_the_fields_that_are_named(tmp_path):
    before = open_shards(write_numbered(tmp_path, 4)).fingerprint
    with pytest.raises(ConfigError, match=r"'2' lacks \['x'\].*merge=True.*drop="):
        update(tmp_path, [{"__key__": "2", "label": 7}])
    with pytest.raises(MissingFieldError, match="Did you mean 'label'"):
        update(tmp_path, [{"__key__": "2", "x": 7}], drop="lable")
    assert open_shards(tmp_path).fingerprint == before
    update(tmp_path, [{"__key__": "1", "label": 7}], merge=True)
    update(tmp_path, [{"__key__": "2", "label": 7}], drop=["x"])
    update(tmp_path, [{"__key__": "3", "more": 1}], merge=True, drop="x")
    fields = [sorted(sample)[1:] for sample in open_shards(tmp_path)]
    assert fields == [["label", "x"], ["label", "x"], ["label"], ["label", "more"]]


def test_a_name_that_is_no_new_field_is_pointed_out(tmp_path, caplog):
    write_shards([{"video": np.zeros((2, 2))}], tmp_path)
    with pytest.raises(ConfigError, match=r"`frame_fields`.*'clips'.*Did you mean 'clip'"):
        derive(tmp_path, "c", lambda s: {"clip": s["video"]}, frame_fields=["clips"])
    assert not caplog.text and open_shards(tmp_path).fields == ["video"]
    derive(tmp_path, "c", lambda s: {"clip": s["video"]}, metadata_fields=["clips"])
    assert re.search("`metadata_fields` names 'clips'.*Did you mean 'clip'", caplog.text)


def test_repacking_refuses_a_frame_field_that_is_no_field(tmp_path):
    write_videos(tmp_path / "in")
    options = {"raw": tmp_path / "in", "out": tmp_path / "out", "frame_fields": "vidoe"}
    assert "'vidoe'" in convert("webdataset", False, **options)


def test_only_the_needed_columns_are_read_and_frames_stay_addressable(tmp_path):
    videos = write_videos(tmp_path)
    derive(
        tmp_path,
        "grey",
        lambda s: {"grey": s["video"][..., :1]},
        fields=["video"],
        frame_fields=["grey"],
    )
    derive(
        tmp_path,
        "sum",
        lambda b: {"sum": b["label"] + b["batch_size"]},
        fields=["label"],
        batch_size=3,
    )
    assert [entry["sum"] for entry in open_shards(tmp_path).metadata("sum")] == [3, 4, 3, 2, 2, 3]
    update(tmp_path, [videos[0] | {"__key__": "0000000", "label": 9}])
    for path in tmp_path.glob("columns/sum/*.tar"):
        path.unlink()
    loader = WebdatasetDataModule(
        tmp_path, train_transforms=[T.SampleSlices(2, ["video", "grey"])], batch_size=4
    ).train_dataloader()
    assert len(loader) == 3 and all(torch.equal(b["grey"], b["video"][..., :1]) for b in loader)
    assert (
        open_shards(tmp_path)
        .where(lambda shape: shape[0] == 8, "video.shape")
        .metadata("label")[0]["label"]
        == 9
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda u: derive(u, "d", lambda s: {"x": 1}), ConfigError, "'x' is already in the split"),
        (
            lambda u: derive(u, "d", lambda s: 1 / 0),
            TransformError,
            r"sample '0' of .*shard-000000",
        ),
        (lambda u: derive(u, "d", double, fields=["labl"]), MissingFieldError, "'label'"),
        (lambda u: derive(u, "d", {"a": T.Shuffle()}), ConfigError, "not one-to-one"),
        (lambda u: derive(u, "../d", double), ConfigError, "letters"),
        (lambda u: derive(u, "c", third, refresh=True), ConfigError, "was derived with"),
        (
            lambda u: derive(u, "c", lambda s: {"z": 1}, fields=["more"]),
            ConfigError,
            "from each other",
        ),
        (lambda u: drop_column(u, "c"), ConfigError, "'e' is derived from 'c'"),
        (lambda u: update(u, remove=["77"]), MissingFieldError, "'77'"),
        (lambda u: update(u, [open_shards(u)[0]]), ConfigError, "belongs to the column"),
        (lambda u: update(u, numbered(1), remove=["0"]), DataError, "more than one"),
        (lambda u: write_numbered(u, 3), ConfigError, "has columns or updates"),
    ],
)
def test_a_refused_change_changes_nothing(tmp_path, change, error, message):
    derive(write_numbered(tmp_path, 3), "c", double, fields=["x"])
    before = derive(tmp_path, "e", lambda sample: {"more": 1}, fields=["double"])
    with pytest.raises(error, match=message):
        change(tmp_path)
    assert open_shards(tmp_path).fingerprint == before and len(list(open_shards(tmp_path))) == 3


def test_changes_to_another_programs_tars_spare_the_originals(tmp_path):
    for number in (1, 2):
        foreign_numbered(tmp_path / f"shard-00000{number}.tar", [number])
        cli("index", tmp_path / f"shard-00000{number}.tar")
    foreign_numbered(tmp_path / "later.tar", [3])
    before = {name: digest for name, digest in snapshot(tmp_path).items() if name.endswith(".tar")}
    update(tmp_path, numbered(1, 9))
    compact(tmp_path)
    assert before.items() <= snapshot(tmp_path).items()
    for location in (tmp_path, tmp_path / "*.tar"):
        assert sorted(sample["__key__"] for sample in open_shards(location)) == list("1239")
    make_tar(tmp_path / "twice/a.tar", {"cat/1.cls": b"0", "dog/1.cls": b"1"})
    cli("index", tmp_path / "twice")
    with pytest.raises(DataError, match="twice in one shard"):
        derive(tmp_path / "twice", "c", double)


def test_a_stopped_derive_goes_on_only_under_an_equal_version(tmp_path):
    class Scaled:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, sample):
            if sample["__key__"] == "7" and (tmp_path / "fail").exists():
                raise RuntimeError
            (tmp_path / f"called-{sample['__key__']}").touch()
            return {"y": self.factor * sample["label"]}

    for first, then, second, computed in (
        (1, 1, 2, 3),
        (1, 2, 5, 9),
        (None, None, 6, 9),
        ("", "", 7, 9),
    ):
        split = write_numbered(tmp_path / str(second), 9, 3)
        (tmp_path / "fail").touch()
        with pytest.raises(TransformError):
            derive(split, "y", Scaled(2), version=first)
        for path in (tmp_path / "fail", *tmp_path.glob("called-*")):
            path.unlink()
        derive(split, "y", Scaled(second), version=then)
        assert len(list(tmp_path.glob("called-*"))) == computed
        assert [sample["y"] for sample in open_shards(split)] == [0, second, 2 * second] * 3


def test_the_fingerprint_reaches_the_checkpoint_and_the_logger(tmp_path):
    fingerprint = derive(write_numbered(tmp_path / "s", 8), "c", double)
    trainer = pl.Trainer(
        max_steps=1, **QUIET | {"logger": CSVLogger(tmp_path), "log_every_n_steps": 1}
    )
    trainer.fit(
        Model(), WebdatasetDataModule(tmp_path / "s", tmp_path / "s", batch_size=4, num_workers=0)
    )
    assert f"train_fingerprint: {fingerprint}" in next(tmp_path.rglob("hparams.yaml")).read_text()
    saved = torch.load(next(tmp_path.rglob("*.ckpt")), weights_only=True)
    assert saved["WebdatasetDataModule"]["fingerprint"] == fingerprint


@pytest.mark.slow
def test_derive_on_dask(tmp_path):
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        there = derive(
            write_numbered(tmp_path / "a", 30),
            "c",
            lambda s, rng: {"r": rng.random()},
            scheduler=cluster.scheduler_address,
        )
    assert there == derive(
        write_numbered(tmp_path / "b", 30), "c", lambda s, rng: {"r": rng.random()}
    )

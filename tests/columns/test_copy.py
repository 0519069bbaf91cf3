"""A copy holds the stored bytes of its part, and is a split like any other."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ocl_data
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError, DataError, MissingFieldError
from ocl_data.shards.limits import Limits
from ocl_data.shards.read.stored import trace
from ocl_data.shards.view import open_catalog
from ocl_data.storage import RangeReader, Store
from tests.support import videos
from tests.support.data import assert_same, cli, convert, foreign_numbered, picture, snapshot

KINDS = {"video": "image", "still": "image", "flow": "flow:of=video"}
FIELDS = ["video", "still", "flow", "x", "twice", "more"]


def twice(sample):
    return {"twice": 2 * sample["x"]}


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    url = tmp_path_factory.mktemp("split")
    samples = (
        {
            "__key__": f"s{n}",
            "video.mp4": videos.encode(videos.moving(6, seed=n)),
            "still.jpg": picture(seed=n),
            "flow": np.full((6, 4, 4, 2), n, np.float32),
            "x": np.full(2, n),
        }
        for n in range(7)
    )
    frames = ["video", "flow"]
    ocl_data.write_shards(samples, url, samples_per_shard=3, frame_fields=frames, kinds=KINDS)
    ocl_data.derive(url, "a", twice, fields=["x"], version="1")
    ocl_data.derive(url, "b", lambda s: {"more": s["twice"] + 1}, fields=["twice"])
    return url


def files(url, key):
    [found] = trace(open_catalog(url, Store(), Limits()), key, RangeReader(Store()))
    return found.files


@settings(max_examples=15)
@given(
    keys=st.none()
    | st.lists(st.sampled_from([f"s{n}" for n in range(7)]), min_size=1, unique=True),
    fields=st.none() | st.lists(st.sampled_from(FIELDS), min_size=1, unique=True),
    take=st.none() | st.integers(1, 9),
)
def test_a_copy_has_the_bytes_and_values_of_its_part(split, tmp_path_factory, keys, fields, take):
    out = tmp_path_factory.mktemp("copy")
    ocl_data.copy(split, out, keys=keys, fields=fields, take=take)
    original, made = ocl_data.open_shards(split, fields=fields), ocl_data.open_shards(out)
    wanted = (keys or [f"s{n}" for n in range(7)])[:take]
    assert_same([dict(sample) for sample in made], [dict(original.by_key(key)) for key in wanted])
    assert files(out, wanted[-1]).items() <= files(split, wanted[-1]).items()
    assert all(original.kinds[field] == kind for field, kind in made.kinds.items())
    assert bool(made.kinds) == bool(KINDS.keys() & set(fields or FIELDS))
    before = snapshot(out)
    assert ocl_data.copy(split, out, keys=keys, fields=fields, take=take) == made.fingerprint
    assert ocl_data.compact(out) == 0 and snapshot(out) == before
    cli("verify", out)


@pytest.mark.parametrize("write", [ocl_data.copy, ocl_data.write_shards])
def test_a_subset_keeps_its_video_files_and_planned_clips(split, tmp_path, write):
    write(ocl_data.open_shards(split).where(lambda x: x[0] % 2, "x"), tmp_path)
    assert files(tmp_path, "s3") == files(split, "s3")
    assert ocl_data.open_shards(tmp_path).kinds == ocl_data.open_shards(split).kinds
    steps = {"a": T.SampleClips(2, ["video"])}
    data = WebdatasetDataModule(tmp_path, batch_size=1, num_workers=0, train_transforms=steps)
    assert data.train_dataloader().planned and len(data.train_dataloader()) == 3


def test_columns_stay_columns_and_stale_rows_stay_stale(split, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    ocl_data.copy(split, first, take=3)
    ocl_data.update(first, [{"__key__": "s1", "x": np.full(2, 50)}], merge=True)
    ocl_data.copy(first, second)
    with pytest.raises(DataError, match="stale"):
        ocl_data.open_shards(second, fields=["twice"])[1]
    seen = []

    def counted(sample):
        seen.append(sample["__key__"])
        return {"twice": 2 * sample["x"]}

    counted.__qualname__, counted.__name__ = twice.__qualname__, twice.__name__
    ocl_data.derive(second, "a", counted, version="1", refresh=True)
    assert seen == ["s1"]
    assert [s["twice"][0] for s in ocl_data.open_shards(second, fields=["twice"])] == [0, 100, 4]


def test_precomputed_columns_come_along(tmp_path, monkeypatch, caplog):
    convert("shapes", out=tmp_path / "all", samples=8, splits="train")
    config = "dataset=folder", "recipe=basic_image", "dataset.image_size=32", "dataset.batch_size=4"
    ocl_data.precompute(*config, f"dataset.path={tmp_path}/all/shapes")
    cli("copy", tmp_path / "all/shapes/train", tmp_path / "part", "--take", 4, "--fields", "image")
    batches = []
    for use in ("true", "false"):
        caplog.clear()
        more = f"dataset.path={tmp_path}/part", "dataset.num_workers=0"
        with caplog.at_level("INFO", "ocl_data"):
            data = ocl_data.from_config(*config, *more, f"++dataset.use_precomputed={use}")
            batches.append(list(data.train_dataloader()))
        assert ("precomputed-" in caplog.text) == (use == "true")
    assert_same(*batches)


def test_only_the_chosen_bytes_of_a_remote_split_are_fetched(split, tmp_path, serve, monkeypatch):
    monkeypatch.setenv("OCL_DATA_CACHE", str(tmp_path / "cache"))
    ocl_data.copy(serve(split).url, tmp_path / "out", keys=["s4"], fields=["still"])
    assert files(tmp_path / "out", "s4") == {"s4.still.jpg": picture(seed=4)}
    assert not list((tmp_path / "cache").rglob("*.tar"))


def test_another_programs_tars_are_copied(tmp_path):
    foreign_numbered(tmp_path / "old/0.tar", range(4))
    ocl_data.copy(tmp_path / "old/0.tar", tmp_path / "new", take=2)
    old, new = (ocl_data.open_shards(tmp_path / name) for name in ("old/0.tar", "new"))
    assert_same(list(new), list(old[:2]))


def test_a_wrong_choice_or_place_is_refused_and_nothing_is_written(split, tmp_path):
    for choice, cause in (({"keys": ["s9"]}, "'s9'"), ({"keys": ["s1_3"]}, "clip of 's1'")):
        with pytest.raises(MissingFieldError, match=cause):
            ocl_data.copy(split, tmp_path, **choice)
    with pytest.raises(MissingFieldError, match="stil"):
        ocl_data.copy(split, tmp_path, fields=["stilll"])
    with pytest.raises(ConfigError, match="nothing to copy"):
        ocl_data.copy(split, tmp_path, keys=[])
    assert not snapshot(tmp_path)
    ocl_data.copy(split, tmp_path, take=2)
    before = snapshot(tmp_path)
    with pytest.raises(ConfigError, match="--overwrite"):
        ocl_data.copy(split, tmp_path, take=1)
    assert snapshot(tmp_path) == before
    ocl_data.copy(split, tmp_path, take=1, overwrite=True)
    assert len(ocl_data.open_shards(tmp_path)) == 1 and ocl_data.compact(tmp_path) == 0


def test_a_split_is_not_copied_over_itself(tmp_path):
    ocl_data.write_shards(({"x": n} for n in range(3)), folder := tmp_path / "split")
    (link := tmp_path / "link").symlink_to(folder)
    with pytest.raises(ConfigError, match="is the split that is copied"):
        ocl_data.copy(folder, link, take=1, overwrite=True)
    assert len(ocl_data.open_shards(folder)) == 3

"""Nothing that is stored is lost, or left to leak, unless the user says so."""

import itertools
import json
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from ocl_data import compact, copy, open_shards, update, write_shards
from ocl_data.convert.conversion import prepare
from ocl_data.convert.executors import Executor
from ocl_data.errors import ConfigError, DataError
from ocl_data.shards import manifest
from ocl_data.storage import Store
from tests.support.data import npy, numbered, snapshot


def raw_files(folder, names="abcdefgh", value=0):
    (folder / "x").mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / f"x/{name}.npy").write_bytes(npy(np.full(2, value + ord(name))))
    return folder


def convert(raw, out, overwrite=False, splits=None, kinds=None, **options):
    where = {"raw": str(raw), "out": str(out), "splits": splits, "kinds": kinds}
    [conversion] = prepare("folder", {"layout": "paired", **options}, **where)
    return dict(conversion.run(Executor(), 2, overwrite))


def divide(raw, out, ratios, **options):
    return convert(raw, out, ratios=ratios, group="none", **options)


def keys(split):
    return {sample["__key__"] for sample in open_shards(split)}


def published(folder):
    files = snapshot(folder).items()
    return {p: d for p, d in files if "changes/" not in p and ".unfinished/" not in p}


@pytest.mark.parametrize("taken", [3, 10])
def test_what_is_left_of_a_generator_does_not_replace_a_split(tmp_path, taken):
    write_shards(numbered(10), tmp_path)
    before, samples = snapshot(tmp_path), numbered(10)
    list(itertools.islice(samples, taken))
    with pytest.raises(ConfigError, match=r"holds 10 samples.*generator.*overwrite"):
        write_shards(samples, tmp_path)
    assert snapshot(tmp_path) == before
    write_shards(samples, tmp_path, overwrite=True)
    assert len(open_shards(tmp_path)) == 10 - taken


def test_no_samples_do_not_replace_a_split(tmp_path):
    samples = iter(list(numbered(4)))
    write_shards(samples, tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(ConfigError, match="no samples were given"):
        write_shards(samples, tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("option", [{"frame_fields": ["X"]}, {"kinds": {"X": "array"}}])
def test_a_declaration_for_no_field_is_refused(tmp_path, option):
    with pytest.raises(ConfigError, match="'X'"):
        write_shards(numbered(2), tmp_path, **option)
    assert not (tmp_path / "ocl-manifest.json").exists()


def test_another_source_replaces_a_split_only_when_told_to(tmp_path):
    one, other = raw_files(tmp_path / "one"), raw_files(tmp_path / "other", value=100)
    write_shards(numbered(3), out := tmp_path / "out")
    for raw, cause in ((one, "`write_shards` made"), (other, "another --raw")):
        before = snapshot(out)
        with pytest.raises(ConfigError, match=f"{cause}.*--overwrite"):
            convert(raw, out)
        assert snapshot(out) == before
        convert(raw, out, overwrite=True)
    assert open_shards(out)[0]["x"][0] == 100 + ord("a")
    with pytest.raises(ConfigError, match="`convert folder` made"):
        write_shards(numbered(3), out)


def test_raw_files_may_be_moved_added_and_changed_but_not_lost(tmp_path):
    convert(raw_files(tmp_path / "first"), out := tmp_path / "out")
    before = snapshot(out)
    convert(shutil.copytree(tmp_path / "first", tmp_path / "copy"), out)
    assert snapshot(out) == before
    convert(raw := raw_files(tmp_path / "first", "ai", value=100), out)
    assert keys(out) == set("abcdefghi")
    before = snapshot(out)
    (raw / "x/c.npy").unlink()
    with pytest.raises(ConfigError, match=r"1 sample.*such as 'c'.*--overwrite"):
        convert(raw, out)
    assert published(out) == before
    convert(raw, out, overwrite=True)
    assert keys(out) == set("abdefghi")


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_split_of_an_earlier_division_is_not_left_beside_the_new_ones(tmp_path, overwrite):
    raw, out = raw_files(tmp_path / "raw"), tmp_path / "out"
    divide(raw, out, "train=0.5,val=0.25,test=0.25")
    before = snapshot(out)
    moved = shutil.copytree(raw, tmp_path / "moved") if overwrite else raw
    with pytest.raises(ConfigError, match=r"out/val is a split of an earlier.*Delete it"):
        divide(moved, out, "train=0.75,test=0.25", overwrite=overwrite)
    with pytest.raises(ConfigError, match="Leave out --splits"):
        divide(raw, out, "train=0.5,val=0.25,test=0.25", seed=1, splits="train")
    with pytest.raises(ConfigError, match="earlier conversion"):
        convert(raw, out, overwrite)
    assert snapshot(out) == before


def test_samples_move_between_splits_all_at_once_or_not_at_all(tmp_path):
    raw, out = raw_files(tmp_path / "raw"), tmp_path / "out"
    for splits in ("train", "val"):
        divide(raw, out, "train=0.5,val=0.5", splits=splits)
    old = keys(out / "train")
    divide(raw, out, "train=0.75,val=0.25")
    assert keys(out / "train") != old
    assert sorted([*keys(out / "train"), *keys(out / "val")]) == list("abcdefgh")
    divide(raw, tmp_path / "next", "train=0.25,val=0.75")
    (raw / f"x/{min(keys(tmp_path / 'next/val'))}.npy").write_bytes(b"damaged")
    before = published(out)
    with pytest.raises(DataError):
        divide(raw, out, "train=0.25,val=0.75")
    assert published(out) == before


def test_splits_from_other_raw_files_may_share_a_folder(tmp_path):
    for split in ("train", "test"):
        raw_files(tmp_path / f"raw-{split}" / split)
        convert(tmp_path / f"raw-{split}", tmp_path / "out", split_folders=True)
    assert keys(tmp_path / "out/train") == keys(tmp_path / "out/test")


@pytest.mark.parametrize(
    "name", ["versions/000002.json", "index-0123456789abcdef.npz", "columns/a/shard-000000.tar"]
)
def test_a_users_file_with_one_of_our_names_is_not_deleted(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(ConfigError, match=name):
        write_shards(numbered(2), tmp_path)
    assert snapshot(tmp_path).keys() == {name}


def test_a_tar_that_was_put_beside_the_shards_is_neither_deleted_nor_replaced(tmp_path):
    write_shards(numbered(2), tmp_path, samples_per_shard=2)
    (tmp_path / "shard-000001.tar").write_text("mine")
    with pytest.raises(ConfigError, match=r"shard-000001\.tar"):
        write_shards(numbered(2), tmp_path)
    update(tmp_path, numbered(2, start=2))
    with pytest.raises(ConfigError, match=r"shard-000001\.tar"):
        compact(tmp_path)
    assert (tmp_path / "shard-000001.tar").read_text() == "mine"
    (tmp_path / "shard-000001.tar").unlink()
    compact(tmp_path)
    assert len(open_shards(tmp_path)) == 4


def test_kind_flags_are_recorded_and_must_name_a_field(tmp_path):
    raw = raw_files(tmp_path / "raw")
    with pytest.raises(ConfigError, match="not 'y'"):
        convert(raw, tmp_path / "out", kinds={"y": "label"})
    convert(raw, tmp_path / "out", kinds={"x": "label"})
    assert open_shards(tmp_path / "out").kinds == {"x": "label"}


def test_converting_again_gives_kinds_to_a_split_that_has_none(tmp_path):
    def run():
        [conversion] = prepare("shapes", {"samples": 4}, out=str(tmp_path), splits="val")
        return dict(conversion.run(Executor()))[str(split := tmp_path / "shapes/val")], split

    made, split = run()
    before = snapshot(split)
    bare = replace(made, base=replace(made.base, kinds={}))
    (split / manifest.NAME).write_bytes(manifest.dump(bare))
    assert open_shards(split).kinds == {}
    run()
    assert open_shards(split).kinds["image"] == "image"
    assert snapshot(split) == before


@pytest.mark.parametrize("recorded", [True, False])
def test_all_samples_do_not_replace_one_split_of_their_division(tmp_path, recorded):
    raw, out = raw_files(tmp_path / "raw"), tmp_path / "out"
    divide(raw, out, "train=0.5,val=0.5")
    if not recorded:  # As earlier releases wrote it.
        made = manifest.require(Store(), str(out / "val"))
        source = {name: value for name, value in made.source.items() if name != "raw"}
        (out / "val" / manifest.NAME).write_bytes(manifest.dump(replace(made, source=source)))
    with pytest.raises(ConfigError, match=r"train would get samples that .*val holds too"):
        convert(raw, out / "train")
    assert not keys(out / "train") & keys(out / "val")


def test_a_division_is_not_written_beside_a_test_split_of_the_same_files(tmp_path):
    raw, out = raw_files(tmp_path / "raw"), tmp_path / "out"
    convert(raw, out / "test")
    with pytest.raises(ConfigError, match="test holds too"):
        divide(raw, out, "train=0.5,val=0.5")
    (out / "test").rename(out / "all")
    divide(raw, out, "train=0.5,val=0.5")
    convert(raw_files(tmp_path / "other", value=1), out / "test")  # Only the names are alike.
    assert len(keys(out / "test")) == 8


def test_another_export_with_the_same_ids_does_not_replace_a_split(tmp_path):
    def export(name):
        Image.new("RGB", (4, 4)).save(tmp_path / f"{name}.png")
        images = [{"id": 1, "file_name": f"{name}.png", "width": 4, "height": 4}]
        (path := tmp_path / f"{name}.json").write_text(json.dumps({"images": images}))
        options = {"annotations": str(path), "images": str(tmp_path)}
        [conversion] = prepare("coco-json", options, out=str(tmp_path / "out/val"))
        list(conversion.run(Executor()))

    export("val")
    export("val")
    with pytest.raises(ConfigError, match="another --raw or --annotations"):
        export("train")


def test_a_field_whose_raw_files_are_gone_is_kept(tmp_path):
    raw, out = raw_files(tmp_path / "raw"), tmp_path / "out"
    shutil.copytree(raw / "x", raw / "y")
    convert(raw, out)
    shutil.rmtree(raw / "y")
    with pytest.raises(ConfigError, match=r"has the fields \['y'\].*--overwrite"):
        convert(raw, out)
    assert "y" in open_shards(out)[0]
    convert(raw, out, overwrite=True)
    assert "y" not in open_shards(out)[0]


def test_a_copy_is_not_taken_for_its_original_commands_own_result(tmp_path):
    write_shards(numbered(4), tmp_path / "whole")
    copy(tmp_path / "whole", tmp_path / "part", take=3)
    with pytest.raises(ConfigError, match="3 samples that `copy` made"):
        write_shards(numbered(2), tmp_path / "part")

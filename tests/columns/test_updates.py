"""An update keeps a split's settings, and knows of tars that came after the index."""

import numpy as np
import pytest

from ocl_data import compact, derive, open_shards, update, write_shards
from ocl_data.errors import ConfigError, DataError, MissingFieldError
from tests.support.data import cli, convert, double, foreign_numbered, numbered, snapshot
from tests.support.videos import encode, moving


def video(frames, seed=0):
    return encode(moving(frames, 32, 48, seed=seed))


def converted(folder, data, **options):
    (folder / "raw").mkdir(parents=True)
    (folder / "raw/a.mp4").write_bytes(data)
    convert("videos", raw=folder / "raw", out=folder / "out", **options)
    return folder / "out"


@pytest.mark.parametrize(("key", "merge"), [("a", True), ("a", False), ("added", False)])
def test_a_new_video_gets_the_frames_that_a_conversion_would_keep(tmp_path, key, merge):
    split, new = converted(tmp_path / "old", video(12), fps=5), video(23, seed=1)
    update(split, [{"__key__": key, "video.mp4": new}], merge=merge)
    [wanted] = open_shards(converted(tmp_path / "new", new, fps=5))
    got = open_shards(split).by_key(key)
    assert 1 < len(got["video"]) < 23
    assert all(np.array_equal(got[name], wanted[name]) for name in ("video", "source_frame"))


def test_a_reencoded_split_takes_only_a_reencoded_video(tmp_path):
    options, new = {"fps": 5, "reencode": 16}, video(23, seed=1)
    split = converted(tmp_path / "old", video(12), **options)
    with pytest.raises(DataError, match="--reencode 16"):
        update(split, [{"__key__": "a", "video.mp4": new}], merge=True)
    cli("get", other := converted(tmp_path / "new", new, **options), "a", "--out", tmp_path / "got")
    files = {path.name[2:]: path.read_bytes() for path in (tmp_path / "got").iterdir()}
    update(split, [{"__key__": "a", **files}])
    got, wanted = open_shards(split)[0], open_shards(other)[0]
    assert all(np.array_equal(got[name], wanted[name]) for name in ("video", "source_frame"))


def test_fields_that_go_frame_by_frame_stay_in_step(tmp_path):
    sample = {"__key__": "a", "video.mp4": video(4), "ids": np.ones((4, 2)), "act": np.ones((3, 2))}
    write_shards([sample], tmp_path, frame_fields=["video", "ids", "act"])
    longer = {"__key__": "a", "video.mp4": video(5)}
    with pytest.raises(DataError, match=r"5 frames, but 'ids'.* has 4"):
        update(tmp_path, [longer], merge=True)
    update(tmp_path, [longer | {"ids": np.ones((5, 2))}], merge=True)
    assert [len(open_shards(tmp_path)[0][name]) for name in ("video", "ids", "act")] == [5, 5, 3]


def test_a_late_tar_is_changed_only_once_it_is_indexed(tmp_path):
    foreign_numbered(tmp_path / "a.tar", [0, 1])
    cli("index", tmp_path)
    derive(tmp_path, "c", double, fields=["x"], version="a")
    update(tmp_path, numbered(1, 9))
    foreign_numbered(tmp_path / "b.tar", [2, 3])
    before, corrected = snapshot(tmp_path), [{"__key__": "3", "x": np.array([50])}]
    for change in (
        lambda: update(tmp_path, corrected, merge=True),
        lambda: update(tmp_path, remove=["2"]),
        lambda: derive(tmp_path, "c", double, refresh=True, version="a"),
    ):
        with pytest.raises(ConfigError, match=r"b\.tar is not in .* `ocl-data index"):
            change()
    assert snapshot(tmp_path) == before
    cli("index", tmp_path)
    update(tmp_path, [*corrected, *numbered(1, 10)], merge=True)
    derive(tmp_path, "c", double, refresh=True, version="a")
    compact(tmp_path)
    got = [(sample["__key__"], sample["double"][0]) for sample in open_shards(tmp_path)]
    assert got == [("0", 0), ("1", 2), ("9", 18), ("2", 4), ("3", 100), ("10", 20)]
    assert "0 of " in cli("verify", tmp_path).output


def test_a_part_of_a_sample_under_a_mistyped_key_is_not_added(tmp_path):
    write_shards([{"x": 1, "y": 2, "rare": 3}, {"x": 4, "y": 5}], tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(MissingFieldError, match=r"key '1'.*lacks \['x'\].*like '0000000'"):
        update(tmp_path, [{"__key__": 1, "y": 6}], merge=True)
    with pytest.raises(ConfigError, match="only from the given samples"):
        update(tmp_path, drop=["y"])
    assert snapshot(tmp_path) == before
    update(tmp_path, [{"__key__": "new", "x": 7, "y": 8}], merge=True)
    assert len(open_shards(tmp_path)) == 3


@pytest.mark.parametrize("frames", [(), (2,)])
def test_a_picture_and_its_masks_change_their_size_together(tmp_path, frames):
    def sample(width):
        shapes = {"rgb": (6, width, 3), "seg": (6, width), "parts": (width, 6, width, 1)}
        return {"__key__": "a"} | {n: np.zeros(frames + s, np.uint8) for n, s in shapes.items()}

    kinds = {"rgb": "image", "seg": "ids", "parts": "planes"}
    write_shards([sample(8)], tmp_path, kinds=kinds, frame_fields=kinds if frames else ())
    for field in kinds:
        with pytest.raises(DataError, match=f"The new '{field}' of 'a' is 5x6, but .* is 8x6"):
            update(tmp_path, [{"__key__": "a", field: sample(5)[field]}], merge=True)
    fewer = np.zeros((*frames, 3, 6, 8, 1), np.uint8)
    update(tmp_path, [{"__key__": "a", "parts": fewer}], merge=True)
    update(tmp_path, [sample(5)])


@pytest.mark.parametrize("pattern", ["**/*.tar", "*/shard-*.tar", "train/**/*.tar"])
def test_a_glob_over_folders_gives_each_sample_once_as_it_is_now(tmp_path, pattern):
    split = tmp_path / "train"
    write_shards(({"x": n} for n in range(4)), split, samples_per_shard=2)
    update(split, [{"__key__": "0000001", "x": 9}, {"__key__": "new", "x": 4}])
    derive(split, "c", lambda sample: {"y": sample["x"]})
    assert [one["y"] for one in open_shards(f"{tmp_path}/{pattern}")] == [0, 9, 2, 3, 4]


def test_a_refresh_without_a_version_keeps_no_row_even_if_none_is_stale(tmp_path):
    write_shards(numbered(2), tmp_path)
    derive(tmp_path, "c", lambda _: {"weights": "old"})
    derive(tmp_path, "c", lambda _: {"weights": "new"}, refresh=True)
    assert [one["weights"] for one in open_shards(tmp_path)] == ["new", "new"]

"""`convert lerobot`."""

import sys

import numpy as np
import pytest

from tests.episodes.files import FPS, encoded, frames, lerobot, lerobot_rows, mp4, numbers_of
from tests.support.data import convert, snapshot, write

LENGTHS = 5, 7, 4


def changed(column, row, value):
    rows = lerobot_rows(LENGTHS)
    rows[column][row] = value
    return {column: rows[column]}


@pytest.mark.parametrize(
    "params", ["keyint=1", "keyint=4:bframes=0", "keyint=99:bframes=3", "keyint=6:open-gop=1"]
)
def test_every_frame_is_in_its_place_wherever_the_keyframes_are(tmp_path, run, params):
    raw = lerobot(tmp_path / "raw", (5, 7, 1, 4, 11), video=mp4(frames(28), params))
    found = run("lerobot", raw)["train"]
    assert [len(sample["a_cam"]) for sample in found.values()] == [5, 7, 1, 4, 11]
    for sample in found.values():
        assert numbers_of(sample["a_cam"]) == sample["action"][:, 0].tolist()


@pytest.mark.parametrize(
    ("key", "given", "problem"),
    [
        (2, lambda: {"video": mp4(frames(15))}, "3 frames for the episode's 4 rows"),
        (0, lambda: {"video": mp4(frames(16), rate=10.5)}, "drifts from the timestamps"),
        (1, lambda: {"rows": changed("timestamp", 7, 0.25)}, "frame 2 is at 0.2000 s"),
        (1, lambda: {"rows": changed("frame_index", 7, 3)}, "rows are missing"),
        (1, lambda: {"rows": changed("task_index", 7, 9)}, "`task_index` is 9"),
        (1, lambda: {"rows": changed("task_index", 7, 1)}, "--trust-task-index"),
        (1, lambda: {"rows": changed("action", 7, [1.0])}, "differ in size"),
        (1, lambda: {"listed": {"length": [5, 6, 4]}}, "gives it 6"),
        (1, lambda: {"listed": {"videos/a.cam/from_timestamp": [0, 0.4, 1.2]}}, "lasts until"),
        (2, lambda: {"listed": {"dataset_to_index": [5, 12, 15]}}, "says 12 to 15"),
    ],
)
def test_a_contradiction_names_its_episode(tmp_path, refusal, key, given, problem):
    message = refusal("lerobot", lerobot(tmp_path / "raw", **given()))
    assert f"Episode '{key}'" in message and problem in message


def test_files_of_version_2_that_are_cut_too_long_or_missing(tmp_path, run, refusal):
    raw = lerobot(tmp_path / "raw", version="v2.1")
    video = raw / "videos/a.cam/1.mp4"
    video.write_bytes(video.read_bytes()[:-40])
    assert "Episode '1'" in refusal("lerobot", raw)
    video.write_bytes(mp4(frames(8, 5)))
    assert "--drop-extra-frames" in refusal("lerobot", raw)
    sample = run("lerobot", raw, drop_extra_frames=True)["train"]["1"]
    assert numbers_of(sample["a_cam"]) == list(range(5, 12))
    video.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal("lerobot", raw)
    video.unlink()
    assert "Episode '1'" in refusal("lerobot", raw)
    assert list(run("lerobot", raw, partial=True)["train"]) == ["0", "2"]
    assert len(run("lerobot", raw, ignore="a_cam")["train"]) == 3


@pytest.mark.parametrize(
    ("info", "problem"),
    [
        ({"total_episodes": 4}, "counts 4 episodes, but 3 are listed"),
        ({"codebase_version": "v1.6"}, "has the version v1.6"),
        ({"storage_format": "lance"}, "'lance'"),
        ({"data_path": "../{file_index}.parquet"}, "points outside"),
        ({"data_path": "{file_index.real}"}, "cannot be filled"),
        ({"splits": {"train": "0:2", "val": "1:3"}}, "puts episode 1 into"),
        ({"splits": {"../up": "0:3"}}, "cannot name a folder"),
        ({"features": {"a.cam": {"dtype": "video", "shape": [8, 8, 3]}}}, "are 16x16"),
        ({"features": {"action": {"dtype": "float32", "shape": [3]}}}, "gives [3]"),
        ({"features": {"a.cam": {"dtype": "video", "info": {"is_depth_map": True}}}}, "depths"),
    ],
)
def test_info_that_cannot_be_followed(tmp_path, refusal, info, problem):
    assert problem in refusal("lerobot", lerobot(tmp_path / "raw", **info))


def test_splits_go_by_their_ranges_and_a_stale_one_loses_nothing(tmp_path, run):
    assert len(run("lerobot", lerobot(tmp_path / "a", splits={"train": "0:1"}))["train"]) == 3
    found = run("lerobot", lerobot(tmp_path / "b", splits={"train": "0:1", "val": "2:50"}))
    assert {split: list(own) for split, own in found.items()} == {
        "train": ["0"],
        "val": ["2"],
        "unlisted": ["1"],
    }


def test_pictures_in_rows_and_tasks_that_change(tmp_path, run):
    cells = [{"bytes": encoded(pixels), "path": None} for pixels in frames(16)]
    cells[6] = {"bytes": None, "path": "images/6.png"}
    rows = changed("task_index", 11, 1) | {"top": cells}
    listed = {"tasks": [["push"], ["push", "pull"], ["push"]]}
    features = {"top": {"dtype": "image", "shape": [16, 16, 3]}}
    raw = lerobot(tmp_path / "raw", rows=rows, listed=listed, features=features)
    sample = run("lerobot", write(raw, {"images/6.png": encoded(frames(1, 6)[0])}))["train"]["1"]
    assert numbers_of(sample["top"]) == list(range(5, 12)) and run.kinds["top"] == "image"
    assert sample["task"].tolist() == ["push"] * 6 + ["pull"]
    np.testing.assert_array_equal(sample["timestamp"], (np.arange(7) / FPS).astype(np.float32))


def test_the_extra_is_named(tmp_path, refusal, monkeypatch):
    raw = lerobot(tmp_path / "raw")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "ocl_data[parquet]" in refusal("lerobot", raw)


@pytest.mark.slow
def test_dask_and_http_give_the_same_tars(tmp_path, serve):
    from distributed import LocalCluster

    raw = lerobot(tmp_path / "raw", version="v2.1")
    convert("lerobot", raw=raw, out=tmp_path / "here", samples_per_shard=1)
    options = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp://"}
    with LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **options) as cluster:
        given = {"scheduler": cluster.scheduler_address, "samples_per_shard": 1}
        convert("lerobot", raw=serve(raw).url, out=tmp_path / "there", **given)
    here, there = (snapshot(tmp_path / name / "train") for name in ("here", "there"))
    assert all(here[f"shard-00000{n}.tar"] == there[f"shard-00000{n}.tar"] for n in range(3))

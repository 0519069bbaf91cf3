"""`convert episodes`: HDF5 files, `.npz` files and folders."""

import io
import json
import sys

import cv2
import h5py
import hdf5plugin
import numpy as np
import pytest
import tifffile

from tests.episodes.files import encoded, frames, hdf5, mp4, numbers_of
from tests.support.data import assert_same, convert, npy, snapshot, write


def actions(count):
    return np.arange(2 * count, dtype=np.float32).reshape(count, 2)


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def demos(path, lengths=(4, 6, 5), changed=None, attributes=None):
    datasets, counts = {}, {}
    for number, length in enumerate(lengths):
        own = {"actions": actions(length), "obs/cam": frames(length, number), "states": []}
        datasets |= {f"data/demo_{number}/{name}": value for name, value in own.items()}
        counts[f"data/demo_{number}"] = {"num_samples": length}
    return hdf5(path, datasets | (changed or {}), counts | (attributes or {}))


def pictures(pattern, count, first=0):
    return {pattern.format(n + first): encoded(pixels) for n, pixels in enumerate(frames(count))}


def test_libero_files_keep_their_instruction_and_are_flipped_only_on_request(tmp_path, run):
    cam = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    for name in ("open", "shut"):
        problem = {"problem_info": json.dumps({"language_instruction": f'"{name} it"'})}
        demos(tmp_path / f"raw/{name}.hdf5", [4], {"data/demo_0/obs/cam": cam}, {"data": problem})
    found = run("episodes", tmp_path / "raw")["train"]
    assert {key: sample["task"] for key, sample in found.items()} == {
        "open%2Fdemo_0": "open it",
        "shut%2Fdemo_0": "shut it",
    }
    assert_same(found["open%2Fdemo_0"]["obs_cam"], cam)
    assert "Per episode: attributes, states, task (text)" in run.output
    flipped = run("episodes", tmp_path / "raw", flip_rows="*_cam")["train"]
    assert_same(flipped["open%2Fdemo_0"]["obs_cam"], cam[:, ::-1])


def test_masks_are_splits_and_no_episode_is_lost_or_in_two(tmp_path, run, refusal):
    masks = {"mask/train": [b"demo_0"], "mask/valid": [b"demo_2"], "mask/best": [b"demo_2"]}
    raw = demos(tmp_path / "a.hdf5", changed=masks)
    splits = {name: list(own) for name, own in run("episodes", raw).items()}
    assert splits == {"train": ["demo_0"], "valid": ["demo_2"], "unlisted": ["demo_1"]}
    assert list(run("episodes", raw, filter_keys="best")) == ["best"]
    assert "'demo_2' is in mask/best and in" in refusal("episodes", raw, filter_keys="best,valid")
    assert "would mix" in refusal("episodes", raw, ratios="a=0.5,b=0.5")


def test_ratios_divide_by_episode_and_skipping_one_moves_no_other(tmp_path, run):
    raw = demos(tmp_path / "a.hdf5", [2] * 8)
    splits = run("episodes", raw, ratios="train=0.75,val=0.25")
    assert sorted([*splits["train"], *splits["val"]]) == [f"demo_{n}" for n in range(8)]
    first, *rest = splits["train"]
    fewer = run("episodes", raw, ratios="train=0.75,val=0.25", skip=first)
    assert (list(fewer["train"]), list(fewer["val"])) == (rest, list(splits["val"]))


@pytest.mark.parametrize(
    ("changed", "attributes", "problem"),
    [
        ({"data/demo_1/obs/cam": frames(5)}, {}, "`num_samples` gives it 6 steps"),
        ({"data/demo_1/actions": actions(7)}, {}, "a camera has fewer frames"),
        ({"data/demo_1/obs/cam": frames(7)}, {}, "One of the two is cut"),
        ({"data/demo_1/obs/extra": actions(6)}, {}, "has the field 'obs_extra'"),
        ({"data/demo_1/obs_cam": actions(6)}, {}, "would both be the field"),
        ({}, {"data/demo_1": {"num_samples": 5}, "data": {"total": 15}}, "gives it 5 steps"),
    ],
)
def test_a_contradiction_names_its_episode(tmp_path, refusal, changed, attributes, problem):
    message = refusal("episodes", demos(tmp_path / "a.hdf5", (4, 6, 5), changed, attributes))
    assert "Episode 'demo_1'" in message and problem in message


def test_a_cut_file_a_lost_demo_and_unwritten_frames_are_refused(tmp_path, refusal, run):
    raw = demos(tmp_path / "a.hdf5", attributes={"data": {"total": 20}})
    assert "`total` is 20" in refusal("episodes", raw)
    assert len(run("episodes", raw, partial=True)["train"]) == 3
    with h5py.File(demos(raw), "a") as file:
        del file["data/demo_2/obs/cam"]
        half = file.create_dataset(
            "data/demo_2/obs/cam", (5, 16, 16, 3), "u1", chunks=(1, 16, 16, 3)
        )
        half[:3] = 1
    assert (
        "Episode 'demo_2'" in (message := refusal("episodes", raw)) and "never written" in message
    )
    raw.write_bytes(raw.read_bytes()[:-100])
    assert "a.hdf5: it is cut or damaged" in refusal("episodes", raw)


def test_declared_sizes_and_links_to_other_files_are_refused(tmp_path, refusal):
    with h5py.File(raw := tmp_path / "a.h5", "w") as file:
        file.create_dataset("cam", (10**9, 64, 64, 3), "u1", chunks=(1, 64, 64, 3))
    assert "past the limit member_bytes" in refusal("episodes", raw)
    with h5py.File(raw, "w") as file:
        file["cam"] = h5py.ExternalLink(str(demos(tmp_path / "b.h5")), "data/demo_0/obs/cam")
    assert "is a link into the file" in refusal("episodes", raw)


def test_flat_columns_with_blosc_texts_and_a_value_for_each_episode(tmp_path, run):
    columns = {"pixels": frames(9), "action": actions(9), "seed": [7, 8], "ep_len": [4, 5]}
    for name in ("pusht_train", "pusht_val"):
        with h5py.File(
            hdf5(tmp_path / f"raw/{name}.h5", columns, **hdf5plugin.Blosc()), "a"
        ) as file:
            file["instruction"] = ["left"] * 4 + ["up", "up", "dög", "dög", "dög"]
    splits = run("episodes", tmp_path / "raw")
    sample = splits["val"]["pusht_val%2F1"]
    assert list(splits["train"]) == ["pusht_train%2F0", "pusht_train%2F1"]
    assert numbers_of(sample["pixels"]) == [4, 5, 6, 7, 8] and sample["seed"] == 8
    assert (sample["task"], sample["instruction"][2]) == ("up\ndög", "dög")


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        ({"pixels": frames(7)}, "episode 1 is cut"),
        ({"ep_len": [4, 4]}, "rows follow the last episode, 1"),
        ({"ep_len": [3, 5]}, "episode 0 has 3 steps from row 0"),
    ],
)
def test_flat_columns_must_add_up(tmp_path, refusal, changed, problem):
    columns = {"pixels": frames(9), "ep_len": [4, 5], "ep_offset": [0, 4]}
    assert problem in refusal("episodes", hdf5(tmp_path / "a.h5", columns | changed))


def test_a_file_per_episode_with_pictures_as_bytes(tmp_path, run):
    files = [encoded(pixels, "JPEG") for pixels in frames(3)]
    for number in (2, 10):
        hdf5(tmp_path / f"raw/ep{number}.h5", {"action": actions(3), "obs/top": np.array(files)})
    found = run("episodes", tmp_path / "raw")["train"]
    assert list(found) == ["ep2", "ep10"] and run.kinds["obs_top"] == "image"
    assert numbers_of(found["ep2"]["obs_top"]) == [0, 1, 2]


def test_npz_files_with_one_more_observation_and_constants(tmp_path, run, refusal):
    def episode(length):
        own = {"goal": np.ones(3), "reward": 1.5, "task": "reach", "big": np.ones(length, ">f4")}
        return npz(image=frames(length + 1), action=actions(length), **own)

    raw = write(tmp_path / "raw", {"train/a.npz": episode(6), "val/b.npz": episode(9)})
    splits = run("episodes", raw)
    sample = splits["val"]["b"]
    assert numbers_of(sample["image"]) == list(range(10)) and sample["task"] == "reach"
    assert_same(sample["action"], actions(9))
    assert_same(sample["big"], np.ones(9, np.float32))
    assert "Per episode: goal, reward, task (text)" in run.output
    assert "--whole" in refusal("episodes", raw / "val/b.npz")  # `goal` might be cut short.
    assert list(run("episodes", raw / "val/b.npz", whole="goal")["train"]) == ["b"]
    write(raw, {"extra.npz": episode(12)})
    assert "--no-split-names" in refusal("episodes", raw)
    assert len(run("episodes", raw, no_split_names=True)["train"]) == 3


def test_a_damaged_or_pickled_npz_is_refused(tmp_path, refusal):
    data = npz(action=actions(50))
    raw = write(tmp_path / "raw", {"a.npz": data, "b.npz": data[:90] + b"??" + data[92:]})
    assert "Episode 'b'" in refusal("episodes", raw)
    write(raw, {"b.npz": npz(action=np.array([{}], object))})
    assert "pickle" in refusal("episodes", raw)


def test_channels_move_only_on_request(tmp_path, run, refusal):
    cam = np.random.default_rng(0).integers(0, 256, (2, 3, 8, 9), np.uint8)
    raw = write(tmp_path / "raw", {"a.npz": npz(cam=cam)})
    assert_same(run("episodes", raw)["train"]["a"]["cam"], cam)
    assert run.kinds["cam"] == "array"
    assert "--channels-first cam" in refusal("episodes", raw, kind="cam=image")
    moved = run("episodes", raw, channels_first="cam")["train"]["a"]["cam"]
    assert_same(moved, cam.transpose(0, 2, 3, 1))
    assert run.kinds["cam"] == "image"


def folder(name, count=11):
    files = pictures("rgb/frame_{}.png", count) | {"wrist.mp4": mp4(frames(count))}
    files |= {f"state/{n:03d}.npy": npy(np.full(2, n)) for n in range(count)}
    files |= {"actions.npy": npy(actions(count)), "task.txt": b"\xef\xbb\xbfstack\r\n"}
    return {f"{name}/{path}": data for path, data in files.items()}


def test_folders_of_frames_videos_and_arrays(tmp_path, run):
    raw = write(tmp_path / "raw", folder("push/ep0") | folder("push/ep1", 3) | {"README.txt": b""})
    found = run("episodes", raw)["train"]
    sample = found["push%2Fep0"]
    assert len(found) == 2 and sample["task"] == "stack"
    for numbers in (numbers_of(sample["rgb"]), numbers_of(sample["wrist"]), sample["state"][:, 0]):
        assert list(numbers) == list(range(11))
    assert list(run("episodes", raw / "push/ep1")["train"]) == ["ep1"]


@pytest.mark.parametrize(
    ("lost", "problem"),
    [
        ("rgb/frame_2.png", "frames are missing between rgb/frame_1.png and rgb/frame_3.png"),
        ("rgb/frame_0.png", "it begins with"),
        ("rgb/frame_4.png", "its cameras differ in length"),
        ("actions.npy", "lacks the field 'actions'"),
    ],
)
def test_a_lost_file_names_its_episode(tmp_path, refusal, lost, problem):
    raw = write(tmp_path / "raw", folder("a", 5) | folder("b", 5))
    (raw / "b" / lost).unlink()
    assert "Episode 'b'" in (message := refusal("episodes", raw)) and problem in message


def test_where_two_depths_fit_the_flag_is_named(tmp_path, run, refusal):
    files = {}
    for name in ("a/cam0", "a/cam1", "b/cam0", "b/cam1"):
        files |= pictures(name + "/{}.png", 2)
    raw = write(tmp_path / "raw", files)
    assert "--depth" in refusal("episodes", raw)
    assert set(run("episodes", raw, depth=1)["train"]["a"]) == {"__key__", "cam0", "cam1"}
    assert len(run("episodes", raw, depth=2)["train"]) == 4
    raw = write(tmp_path / "other", folder("a", 2) | {"mean.npy": npy(actions(2))})
    assert "mean.npy lies above a" in refusal("episodes", raw)


def test_groups_and_arrays_that_may_be_episodes_need_the_flag(tmp_path, run, refusal):
    raw = hdf5(tmp_path / "a.h5", {"left/x": actions(2), "right/x": actions(2)})
    assert "--depth 0" in refusal("episodes", raw)
    assert list(run("episodes", raw, depth=1)["train"]) == ["left", "right"]
    assert set(run("episodes", raw, depth=0)["train"]["a"]) == {"__key__", "left_x", "right_x"}
    raw = write(tmp_path / "raw", {f"ep_00{n}.npy": npy(actions(2)) for n in range(3)})
    assert "--depth 0" in refusal("episodes", raw)


def test_kubric_renders(tmp_path, run, refusal):
    rng = np.random.default_rng(0)
    rgba = rng.integers(0, 256, (3, 8, 8, 4), np.uint8)
    ids, depth = rgba[..., :1] % 4, rng.random((3, 8, 8, 1), np.float32)
    flow = rng.integers(0, 65536, (3, 8, 8, 3), np.uint16)
    files = {"metadata.json": json.dumps({"metadata": {"num_frames": 3}}).encode()}
    for n in range(3):
        tifffile.imwrite(tiff := io.BytesIO(), depth[n, ..., 0])
        files[f"depth_{n:05d}.tiff"] = tiff.getvalue()
        files[f"rgba_{n:05d}.png"] = encoded(rgba[n])
        files[f"segmentation_{n:05d}.png"] = encoded(ids[n, ..., 0], palette=True)
        files[f"forward_flow_{n:05d}.png"] = cv2.imencode(".png", flow[n, ..., ::-1])[1].tobytes()
    sample = run("episodes", raw := write(tmp_path / "raw/0", files).parent)["train"]["0"]
    wanted = {"rgba": rgba[..., :3], "segmentation": ids, "depth": depth, "forward_flow": flow}
    assert_same({name: sample[name] for name in wanted}, wanted)
    assert [run.kinds[name] for name in wanted] == ["image", "ids", "depth", "flow"]
    assert "depth (depth:of=rgba)" in run.output
    for path in raw.glob("0/*_00002.*"):
        path.unlink()
    assert "`num_frames` in metadata.json gives it 3 steps" in refusal("episodes", raw)


def test_a_stopped_conversion_resumes_to_the_same_bytes(tmp_path, monkeypatch):
    from ocl_data.convert.episodes.sample import MakeEpisode

    raw, make, made = demos(tmp_path / "a.hdf5"), MakeEpisode.__call__, []
    convert("episodes", raw=raw, out=tmp_path / "whole", samples_per_shard=1)

    def stopping(self, episode):
        made.append(episode.key)
        if len(made) == 2:
            raise KeyboardInterrupt
        return make(self, episode)

    monkeypatch.setattr(MakeEpisode, "__call__", stopping)
    for ok in (False, True):
        convert("episodes", ok, raw=raw, out=tmp_path / "out", samples_per_shard=1)
    assert made == ["demo_0", "demo_1", "demo_1", "demo_2"]
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "whole")


def test_the_extra_is_named(tmp_path, refusal, monkeypatch):
    raw = demos(tmp_path / "a.hdf5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert "ocl_data[hdf5]" in refusal("episodes", raw)


@pytest.mark.parametrize(
    ("name", "column", "sign"),
    [
        ("terminals", [0, 0, 1, 0, 1], "begins another episode at step 3"),
        ("is_first", [[True], [False], [True], [False], [False]], "at step 2"),
        ("episode_index", [7, 7, 7, 7, 8], "at step 4"),
        ("episode_ends", [2, 5], "lists 2 episodes"),
    ],
)
def test_joined_episodes_are_not_taken_for_one(tmp_path, refusal, name, column, sign):
    columns = {"action": actions(5), name: np.array(column)}
    write(tmp_path / "folder", {f"{n}.npy": npy(array) for n, array in columns.items()})
    write(tmp_path, {"a.npz": npz(**columns)})
    for raw in hdf5(tmp_path / "a.h5", columns), tmp_path / "a.npz", tmp_path / "folder":
        message = refusal("episodes", raw)
        assert sign in message and name in message and "--one-episode" in message


def test_a_flag_that_stays_true_or_is_overruled_is_one_episode(tmp_path, run):
    raw = hdf5(tmp_path / "a.h5", {"done": [0, 0, 1, 1], "is_first": [1, 0, 0, 0]})
    assert run("episodes", raw)["train"]["a"]["done"].tolist() == [0, 0, 1, 1]
    raw = hdf5(tmp_path / "b.h5", {"done": [0, 1, 0, 1]})
    assert run("episodes", raw, one_episode=True)["train"]["b"]["done"].tolist() == [0, 1, 0, 1]


def test_picture_files_that_are_filled_up_with_zeros_are_a_camera(tmp_path, run, refusal):
    files = [encoded(pixels, "JPEG") for pixels in frames(4)]
    rows = np.array([list(file.ljust(900, b"\0")) for file in files], np.uint8)
    vector = np.tile(np.uint8([255, 216, 255, 1]), (4, 1))  # It begins as a JPEG file does.
    raw = hdf5(tmp_path / "a.h5", {"top": rows, "keys": vector})
    found = run("episodes", raw)["train"]["a"]
    assert numbers_of(found["top"]) == [0, 1, 2, 3] and run.kinds["top"] == "image"
    assert_same(found["keys"], vector)
    assert "a camera is T,H,W" in refusal("episodes", raw, kind="keys=image")


def test_an_npz_file_for_each_step_gives_fields_of_all_steps(tmp_path, run, refusal):
    rows, raw = actions(2), tmp_path / "raw"  # As many steps as an action has entries.
    steps = {
        f"a/step_{n:03}.npz": npz(action=rows[n], said="go" * (n + 1), reward=n) for n in (0, 1)
    }
    write(raw, steps)
    assert_same(run("episodes", raw, depth=1)["train"]["a"]["action"], rows)
    write(raw, pictures("a/rgb/{}.png", 2))
    found = run("episodes", raw)["train"]["a"]
    assert set(found) == {"__key__", "action", "said", "reward", "rgb"}
    assert_same(found["action"], rows)
    assert found["said"].tolist() == ["go", "gogo"] and found["reward"].tolist() == [0, 1]
    write(raw, {"a/step_001.npz": npz(action=rows[1], said="go")})
    assert "a/step_001.npz has 'reward'" in refusal("episodes", raw)
    write(raw, {"a/step_003.npz": steps["a/step_001.npz"]})
    assert "missing between step_001.npz and step_003.npz" in refusal("episodes", raw)

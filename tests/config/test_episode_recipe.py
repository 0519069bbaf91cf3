"""`recipe=basic_episodes`, with what stores its pixels and what normalises its vectors."""

import itertools
import json

import numpy as np
import pytest
import torch

import ocl_data
from ocl_data import transforms as T
from ocl_data.errors import ConfigError, DataError, MissingFieldError, OclDataError
from ocl_data.shards.codecs.npy import in_blocks
from ocl_data.video.table import PacketTable
from tests.support.data import assert_same, cli, convert, keys
from tests.support.encoders import OWN, rows_of
from tests.support.videos import encode, moving

OFFSETS = "windows.offsets={front:[[-3,-2],[-1,0]],wrist:[0,0,1],action:{stop:3}}"


def module(path, *overrides):
    base = ["dataset=folder", f"dataset.path={path}", "dataset.num_workers=0"]
    small = ["recipe=basic_episodes", "dataset.image_size=16", "dataset.batch_size=4"]
    return ocl_data.from_config(*base, *small, *overrides)


def write(folder, **more):
    rng, kinds = np.random.default_rng(0), {"front": "image", "wrist": "image", "task": "text"}
    episodes = [
        {
            "front.mp4": encode(moving(steps, seed=steps), keyint=2, b_frames=0),
            "wrist": rng.integers(0, 256, (steps, 20, 30, 3), np.uint8),
            "top": rng.integers(0, 256, (steps, 20, 30), np.uint8),
            "action": in_blocks("action", rng.normal([1000, 0, 5], [0.1, 2, 0], (steps, 3))),
            "task": f"task {steps}",
            **{name: np.zeros((steps, 20, 30), np.uint8) for name in more},
        }
        for steps in (5, 7)
    ]
    kinds |= {"top": "image", "action": "array", **more}
    for split in ("train", "val"):
        fields = [name for name in kinds if name != "task"]
        ocl_data.write_shards(episodes, folder / split, frame_fields=fields, kinds=kinds)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("episodes"))


def test_windows_and_padding_are_lerobots(shared, tmp_path):
    expected = json.loads((shared / "episodes/lerobot-v3.expected.json").read_text())
    convert("lerobot", raw=shared / "episodes/lerobot-v3", out=tmp_path)
    offsets = {name.replace(".", "_"): some for name, some in expected["window_offsets"].items()}
    given = "windows.offsets=" + str(offsets).replace("'", "")
    made = module(tmp_path, given, "pixels.mean=0", "pixels.std=1", "dataset.batch_size=1")
    windows = {batch["__key__"][0]: batch for batch in made.train_dataloader()}
    episodes = {one["id"]: one for one in expected["episodes"]}
    stored = {one["__key__"]: one for one in ocl_data.open_shards(tmp_path / "train")}
    assert len(windows) == sum(one["length"] for one in episodes.values())
    assert expected["windows"]
    for wanted in expected["windows"]:
        number, frame = wanted["episode"], wanted["frame"]
        window, colours = windows[f"{number}_{frame}"], episodes[number]["mean_colour"]
        assert window["task"] == [episodes[number]["task"]]
        assert window["frame_index"].tolist() == [frame]
        for name, rows in wanted["rows"].items():
            field = name.replace(".", "_")
            assert window[f"{field}_padding"].tolist() == [wanted["is_pad"][name]]
            if name in colours:
                means = 255 * window[field][0].mean((2, 3))
                np.testing.assert_allclose(means, np.array(colours[name])[rows], atol=4)
            else:
                assert_same(window[field][0].numpy(), stored[str(number)][field][rows])


def test_cameras_are_prepared_in_the_shape_of_their_offsets(data):
    grey = "pixels.mean=0", "pixels.std=1"
    nested = "windows.offsets={top:[[0,1],[2,3]]}", "windows.others=[]"
    batch = next(iter(module(data, OFFSETS).val_dataloader()))
    shapes = {
        name: tuple(value.shape[1:]) for name, value in batch.items() if torch.is_tensor(value)
    }
    assert shapes == {
        "front": (2, 2, 3, 16, 16),
        "wrist": (3, 3, 16, 16),
        "top": (3, 16, 16),
        "action": (3, 3),
        "action_padding": (3,),
        "wrist_padding": (3,),
        "front_padding": (2, 2),
    }
    assert batch["task"] == ["task 5"] * 4 and batch["action"].dtype == torch.float64
    single = next(iter(module(data, *grey).val_dataloader()))
    assert_same(
        next(iter(module(data, OFFSETS, *grey).val_dataloader()))["front"][3].flatten(0, 1),
        single["front"],
    )
    batch = next(iter(module(data, *nested, *grey).val_dataloader()))
    assert sorted(batch) == ["__key__", "batch_size", "top", "top_padding"]
    assert_same(batch["top"][0].flatten(0, 1), single["top"])


def test_a_cameras_frames_get_one_augmentation(data):
    made = module(data, OFFSETS, "pixels.train_crop=random_resized", "pixels.scale=[0.2,0.5]")
    plain = {
        k: w for b in made.val_dataloader() for k, w in zip(b["__key__"], b["wrist"], strict=True)
    }
    for batch in made.train_dataloader():
        assert_same(batch["wrist"][:, 0], batch["wrist"][:, 1])
        assert not torch.equal(batch["wrist"][0], plain[batch["__key__"][0]])


def test_a_crop_that_would_part_a_camera_from_its_depth_is_refused(tmp_path):
    write(tmp_path, far="depth:of=wrist")
    assert next(iter(module(tmp_path, OFFSETS).val_dataloader()))["far"].shape == (4, 20, 30)
    with pytest.raises(ConfigError, match=r"part them from 'far'.*windows\.others"):
        module(tmp_path, OFFSETS, "pixels.crop=center").val_dataloader()
    assert keys(
        module(tmp_path, OFFSETS, "pixels.crop=center", "windows.others=[]").val_dataloader()
    )


@pytest.mark.parametrize("offsets", [OFFSETS, "windows.offsets={wrist:[1,0],top:[[0],[1]]}"])
def test_precomputed_cameras_give_the_same_batches_without_decoding(tmp_path, monkeypatch, offsets):
    given = write(tmp_path), offsets, "pixels.crop=center", "pixels.train_crop=random"
    given += "pixels.mean=0.5", "pixels.std=0.5"
    wanted = [list(module(*given).train_dataloader()), list(module(*given).val_dataloader())]
    ocl_data.precompute(module(*given))
    monkeypatch.setattr(PacketTable, "decode", None)
    made = module(*given)
    assert_same([list(made.train_dataloader()), list(made.val_dataloader())], wanted)


def test_the_device_can_normalise_every_camera(data):
    given = data, OFFSETS, "windows.others=[]"
    made = module(*given, "dataset.normalize_on_device=true")
    loader = made.val_dataloader()
    loader.check_device_transforms = False
    for batch, wanted in zip(loader, module(*given).val_dataloader(), strict=True):
        assert batch["front"].dtype == batch["wrist"].dtype == torch.uint8
        assert_same(made.apply_device_transforms(batch, training=False), wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "source", "action"),
    [
        ("episodes", "robomimic.hdf5", "actions"),
        ("episodes", "maniskill.h5", "actions"),
        ("episodes", "flat.h5", "action"),
        ("rlds", "rlds", "steps_action"),
    ],
)
def test_every_source_gives_a_window_for_each_step(shared, tmp_path, command, source, action):
    convert(command, raw=shared / "episodes" / source, out=tmp_path)
    stored = {one["__key__"]: one[action] for one in ocl_data.open_shards(tmp_path / "train")}
    made = module(tmp_path, f"windows.offsets={{{action}:[0,1]}}", "dataset.batch_size=1")
    loader = made.train_dataloader()
    assert loader.planned and len(loader) == sum(map(len, stored.values()))
    for batch in itertools.islice(loader, 10):
        key, _, frame = batch["__key__"][0].rpartition("_")
        steps = np.minimum([int(frame), int(frame) + 1], len(stored[key]) - 1)
        assert_same(batch[action][0].numpy(), stored[key][steps])
        assert any(
            value.shape[1:] == (3, 16, 16) for value in filter(torch.is_tensor, batch.values())
        )


def test_each_camera_gains_the_features_of_its_own_frames(tmp_path):
    made = module(write(tmp_path), OFFSETS, "pixels.mean=0.5", "pixels.std=0.5", *OWN)
    ocl_data.precompute(made)
    for batch in made.train_dataloader():
        for camera in ("front", "wrist", "top"):
            pictures = batch[camera].expand(*batch[camera].shape[:-3], 3, 16, 16)
            assert_same(batch[f"{camera}_features"], rows_of(pictures, 0.5, 0.5), path=camera)


@pytest.mark.parametrize("by", ["std", "range", "quantiles"])
def test_vectors_are_normalised_by_what_stats_wrote_and_back(data, tmp_path, by):
    report = cli("stats", data / "train", "--fields", "action", "--json", "--workers", 0).stdout
    (file := tmp_path / "stats.json").write_text(report, "utf-16")  # As PowerShell redirects.
    whole = "windows.offsets={action:[0]}", "windows.others=[]", "dataset.batch_size=12"
    settings = f"normalize.statistics={file}", "normalize.fields=[action]", f"normalize.by={by}"
    [stored], [batch] = (module(data, *whole, *more).val_dataloader() for more in ((), settings))
    values = batch["action"][:, 0].numpy()
    assert values.dtype == np.float32 and not values[:, 2].any()
    found, wanted = {
        "std": ([values.mean(0), values.std(0)], [0, 1]),
        "range": ([values.min(0), values.max(0)], [-1, 1]),
        "quantiles": (np.quantile(values, [0.01, 0.99], axis=0), [-1, 1]),
    }[by]
    np.testing.assert_allclose(np.array(found)[:, :2].T, [wanted] * 2, atol=1e-5)
    step = T.NormalizeVectors(file, ["action"], by)
    for value in (batch["action"], batch["action"].numpy()):
        np.testing.assert_allclose(step.undo("action", value), stored["action"], 1e-6, 1e-6)


def test_an_entry_that_seldom_changes_is_scaled_by_its_range():
    figures = {"min": [0.0], "max": [4.0], "q01": [0.0], "q99": [0.0]}
    step = T.NormalizeVectors({"grip": figures}, ["grip"], {"grip": "quantiles"})
    assert step.apply({"grip": np.array([[0], [4]])})["grip"].tolist() == [[-1], [1]]
    with pytest.raises(ConfigError, match=r"shape \(2, 3\).*shape \(1,\)"):
        step.undo("grip", torch.zeros(2, 3))


def test_statistics_that_do_not_fit_are_refused(data, tmp_path):
    with pytest.raises(ConfigError, match="Did you mean 'action'"):
        T.NormalizeVectors({"vectors": {"action": {}}}, ["actions"])
    with pytest.raises(ConfigError, match=r"cannot be used.*'mean'"):
        T.NormalizeVectors({"action": {}}, ["action"])
    with pytest.raises(ConfigError, match="needs both"):
        T.NormalizeVectors(None, ["action"])
    (file := tmp_path / "stats.txt").write_text("2 sample(s)")
    with pytest.raises(DataError, match="is not JSON"):
        T.NormalizeVectors(file, ["action"])


def test_a_camera_of_floats_up_to_255_is_not_taken_as_it_is(tmp_path):
    episode = {"cam": np.full((4, 8, 8, 3), 51, np.float32)}
    ocl_data.write_shards(
        [episode], tmp_path / "train", frame_fields=["cam"], kinds={"cam": "image"}
    )
    with pytest.raises(OclDataError, match=r"from 51 to 51.*pixels\.max_value=255"):
        next(iter(module(tmp_path).train_dataloader()))
    made = module(tmp_path, "pixels.max_value=255", "pixels.mean=0", "pixels.std=1")
    assert torch.allclose(next(iter(made.train_dataloader()))["cam"], torch.tensor(0.2))


def test_vectors_of_another_size_in_each_scene_are_read_only_by_name(tmp_path):
    episodes = [{"action": np.ones((2, 7)), "states": np.ones((2, size))} for size in (47, 92)]
    kinds = dict.fromkeys(episodes[0], "array")
    ocl_data.write_shards(episodes, tmp_path / "train", frame_fields=list(kinds), kinds=kinds)
    [batch] = module(tmp_path).train_dataloader()
    assert batch["action"].shape == (4, 7) and "states" not in batch
    named = module(tmp_path, "windows.others=[states]", "dataset.batch_size=1")
    assert {one["states"].shape[1] for one in named.train_dataloader()} == {47, 92}


def test_fields_that_are_named_are_read_or_refused(data):
    given = "windows.others=[top]", "windows.whole=[action]", "dataset.batch_size=1"
    assert next(iter(module(data, *given).val_dataloader()))["action"].shape == (1, 5, 3)
    with pytest.raises(MissingFieldError, match=r"'acton', which is no field.*'action'"):
        module(data, "windows.others=[top,acton]").val_dataloader()

"""The basic recipes on splits whose fields have any names, depths and layouts."""

import gzip

import numpy as np
import pytest
import torch

from ocl_data import derive, from_config, write_shards
from ocl_data.errors import ConfigError, MissingFieldError, OclDataError

RGB = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
IDS = np.repeat(np.uint8([0, 1, 2, 255]), 16).reshape(8, 8)
KINDS = {"rgb": "image", "seg": "ids:void=255"}


def load(path, recipe, *overrides):
    usual = ["dataset.num_workers=0", "dataset.batch_size=2", "dataset.image_size=8"]
    return from_config(
        "dataset=folder", f"dataset.path={path}", f"recipe={recipe}", *usual, *overrides
    )


def val_batch(path, sample, kinds, recipe, *overrides, frames=()):
    write_shards([sample] * 2, path / "val", kinds=kinds, frame_fields=frames)
    loader = load(path, recipe, *overrides).val_dataloader()
    assert loader.planned
    return {name: value for name, value in next(iter(loader)).items() if name != "__kinds__"}


def assert_pixels(got, share):
    np.testing.assert_allclose(got, np.moveaxis(share, -1, -3) * 2 - 1, atol=1e-5)


@pytest.mark.parametrize("mask", [IDS, IDS[..., None]])
def test_the_one_picture_and_mask_are_found_by_their_kinds(tmp_path, mask):
    batch = val_batch(tmp_path, {"rgb": RGB, "seg": mask, "other": RGB}, KINDS, "basic_ids")
    assert set(batch) == {"__key__", "batch_size", "image", "mask"}
    assert_pixels(batch["image"][0], RGB / 255)
    assert np.array_equal(batch["mask"][0], np.arange(3)[:, None, None] == IDS)
    fields = load(tmp_path, "basic_ids").batch_fields("val")
    assert {name: str(info.kind) for name, info in fields.items()} == {
        "image": "image",
        "mask": "planes:background",
    }
    assert fields["mask"].padded and fields["mask"].per_frame is False


@pytest.mark.parametrize(("kind", "void"), [("ids", None), ("ids:void=1", 1)])
def test_only_the_declared_void_has_no_plane(tmp_path, kind, void):
    batch = val_batch(tmp_path, {"rgb": RGB, "seg": IDS}, KINDS | {"seg": kind}, "basic_ids")
    assert np.array_equal(batch["mask"][0], (np.arange(256)[:, None, None] == IDS) & (void != IDS))


def test_ids_too_large_for_planes_come_as_a_map(tmp_path):
    sample = {"rgb": RGB, "seg": IDS.astype(np.int32) * 26001}
    with pytest.raises(OclDataError, match="recipe=basic_id_map"):
        val_batch(tmp_path / "a", sample, KINDS, "basic_ids")
    assert np.array_equal(
        val_batch(tmp_path, sample, KINDS, "basic_id_map")["mask"][0], sample["seg"]
    )


@pytest.mark.parametrize(
    ("dtype", "white", "bands"),
    [
        ("u1", 255, ()),
        ("u1", 255, (5,)),
        ("u2", 65535, (3,)),
        ("u2", 4095, (200,)),
        ("f4", 1, (2,)),
    ],
)
def test_pictures_of_any_depth_and_bands(tmp_path, dtype, white, bands):
    small = (np.random.default_rng(0).random((8, 8, *bands)) * white).astype(dtype)
    given = ["pixels.max_value=4095"] if white == 4095 else []
    sample = {"scan": small.repeat(2, 0).repeat(2, 1)}
    batch = val_batch(tmp_path, sample, {"scan": "image"}, "basic_ids", *given)
    assert set(batch) == {"__key__", "batch_size", "image"}
    assert_pixels(batch["image"][0], small.reshape(8, 8, -1) / white)


def test_with_several_the_error_names_the_override(tmp_path):
    sample = {"rgb": RGB, "right": 255 - RGB, "seg": IDS, "parts": IDS // 2}
    write_shards([sample] * 2, tmp_path / "val", kinds=KINDS | {"right": "image", "parts": "ids"})
    with pytest.raises(ConfigError, match=r"pick\.image=right"):
        load(tmp_path, "basic_ids").val_dataloader()
    with pytest.raises(ConfigError, match=r"pick\.mask=parts or pick\.mask=seg"):
        load(tmp_path, "basic_ids", "pick.image=right").val_dataloader()
    with pytest.raises(MissingFieldError, match="Did you mean 'right'"):
        load(tmp_path, "basic_image", "pick.image=rigth").val_dataloader()
    [batch] = load(tmp_path, "basic_id_map", "pick.image=right", "pick.mask=parts").val_dataloader()
    assert_pixels(batch["image"][0], 1 - RGB / 255)
    assert np.array_equal(batch["mask"][0], IDS // 2)


def test_a_split_without_kinds_is_not_guessed_at(tmp_path):
    write_shards([{"images": RGB, "masks": IDS}] * 2, tmp_path / "val")
    with pytest.raises(MissingFieldError, match=r"pick\.image=NAME"):
        list(load(tmp_path, "basic_ids").val_dataloader())
    [batch] = load(
        tmp_path, "basic_ids", "+dataset.kinds={images:image,masks:ids}"
    ).val_dataloader()
    assert batch["mask"].shape == (2, 256, 8, 8)


def test_a_compressed_tar_is_read_by_the_kinds_that_it_is_given(tmp_path):
    write_shards([{"rgb.png": RGB, "seg.png": IDS, "n": 1}] * 2, tmp_path)
    tar = tmp_path / "a.tar.gz"
    tar.write_bytes(gzip.compress((tmp_path / "shard-000000.tar").read_bytes()))
    given = f"dataset.val_shards={tar}", "+dataset.kinds={rgb:image,seg:ids}"
    [batch] = load(tmp_path, "basic_id_map", *given).val_dataloader()
    assert set(batch) == {"__key__", "batch_size", "image", "mask"}
    assert np.array_equal(batch["mask"][0], IDS)


def test_planes_and_ids_are_not_taken_for_each_other(tmp_path):
    planes = (np.arange(3)[:, None, None] == IDS % 3).astype(np.uint8)
    kinds = {"rgb": "image", "seg": "planes:background"}
    assert np.array_equal(
        val_batch(tmp_path, {"rgb": RGB, "seg": planes}, kinds, "basic")["mask"][0], planes
    )
    with pytest.raises(MissingFieldError, match="planes need basic"):
        load(tmp_path, "basic_ids").val_dataloader()


def test_one_split_is_for_training_alone_and_a_copy_in_a_column_is_not_taken(tmp_path):
    write_shards([{"rgb": RGB, "seg": IDS}] * 2, tmp_path, kinds=KINDS)
    derive(
        tmp_path, "dark", lambda s: {"dark": s["rgb"] // 2}, fields=["rgb"], kinds={"dark": "image"}
    )
    data = load(tmp_path, "basic_ids")
    assert data.val_shards is None and data.test_shards is None
    assert_pixels(next(iter(data.train_dataloader()))["image"][0], RGB / 255)


def test_a_grey_video_with_its_masks_and_actions(tmp_path):
    steps = np.arange(6, dtype=np.uint8)
    frames = np.broadcast_to(steps[:, None, None], (6, 8, 8))
    sample = {"rgb": frames.astype(np.uint16) * 257, "seg": frames, "act": steps, "goal": steps}
    overrides = "dataset.fields=[act,goal]", "clips.whole=[goal]", "pixels.mean=0", "pixels.std=1"
    batch = val_batch(tmp_path, sample, KINDS, "basic_video", *overrides, frames=list(sample))
    numbers = batch["frame_index"]
    assert numbers.tolist() == [[0, 1, 2, 3], [4, 5, 5, 5]]
    assert batch["video"].shape == (2, 4, 1, 8, 8) and batch["goal"].shape == (2, 6)
    for got in (
        batch["video"][:, :, 0, 0, 0] * 255,
        batch["segmentations"][..., 0, 0],
        batch["act"],
    ):
        torch.testing.assert_close(got.float(), numbers.float())


@pytest.mark.parametrize("dataset", ["davis", "movi_c"])
def test_basic_video_on_datasets_whose_configs_rename_fields(tmp_path, monkeypatch, dataset):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    video = {"video": np.stack([RGB] * 4), "segmentations": np.stack([IDS[..., None]] * 4)}
    write_shards([video], tmp_path / dataset / "val", frame_fields=list(video))
    settings = "recipe=basic_video", "dataset.num_workers=0", "dataset.image_size=8"
    [batch] = from_config(f"dataset={dataset}", *settings).val_dataloader()
    assert np.array_equal(batch["segmentations"][0, 0], IDS)


@pytest.mark.parametrize("value", ["'0.25'", "[0.5,'0.5',0.5]"])
def test_a_quoted_number_is_named(tmp_path, value):
    with pytest.raises(ConfigError, match="std must be a number"):
        load(tmp_path, "basic_image", f"pixels.std={value}")

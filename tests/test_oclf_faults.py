"""One test for each fault of OCLF's data layer that the migration page lists."""

import io
from collections import Counter

import av
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image

import ocl_data
from ocl_data import from_config, open_shards, write_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.datasets import DummyDataModule, WebdatasetDataModule
from ocl_data.errors import DataError
from tests.support.data import keys, make_tar, npy, picture, write_numbered, write_videos


def module(shards, steps=None, **options):
    return WebdatasetDataModule(shards, shards, None, 2, None, steps, steps, 0, **options)


def mp4(count, **options):
    """Frame n has the brightness 8 n."""
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", 25, options={"crf": "5", **options})
        stream.height = stream.width = 16
        for number in range(count):
            pixels = np.full((16, 16, 3), 8 * number, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return file.getvalue()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "step",
    [
        T.SampleSlices(2, ["video"]),
        T.SplitConsecutive(2, ["video"]),
        T.SampleConsecutive(2, ["video"]),
    ],
)
def test_f7_evaluation_repeats_and_nothing_shuffles_when_switched_off(tmp_path, step, streamed):
    write_videos(tmp_path)
    made = module(
        tmp_path, {"a": T.Stream(iter) if streamed else None, "b": step}, shuffle_train=False
    )
    assert keys(made.val_dataloader()) == keys(made.val_dataloader())
    for loader in (made.val_dataloader(), made.train_dataloader()):
        videos = [key[:7] for key in keys(loader)]
        assert videos == sorted(videos) and len(set(videos)) == 6


def test_f8_sizes_are_optional(tmp_path):
    assert len(module(write_numbered(tmp_path, 5)).val_dataloader()) == 3


def test_f9_a_field_matches_whole_names_before_bare_prefixes(tmp_path):
    write_shards(
        [{"image": 1, "image.small": 1, "image_id": 2, "images_big": 3, "_m": "x"}], tmp_path
    )

    def fields(declared):
        return set(
            next(iter(module(tmp_path, [T.Map(dict, [declared], False)]).val_data_iterator()))
        )

    assert fields("image") == {"__key__", "image", "image.small", "_m"}
    assert fields("image_") == {"__key__", "image_id", "_m"}


def test_f10_with_no_declared_fields_all_are_kept(tmp_path):
    assert {"x", "label"} < set(next(iter(module(write_numbered(tmp_path, 2)).val_dataloader())))


@pytest.mark.parametrize(("name", "most"), [("clevr6", 6), ("clevr5", 5)])
def test_f11_clevr6_keeps_six_objects(tmp_path, monkeypatch, name, most):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    scenes = [
        {"__key__": str(n), "image": n, "visibility": 1.0 * (np.arange(11) <= n)}
        for n in range(3, 11)
    ]
    write_shards(scenes, tmp_path / "clevr_with_masks/val")
    assert keys(from_config(f"dataset={name}").val_dataloader()) == list(
        map(str, range(3, most + 1))
    )


def test_f12_per_epoch_goes_through_all_frames_in_every_cycle(tmp_path, monkeypatch):
    monkeypatch.setenv("EPOCH", "0")  # A loader's own epoch wins.
    write_videos(tmp_path, 2)
    loader = module(tmp_path, [T.SampleSlices(3, ["video"], per_epoch=True)]).train_dataloader()
    for _ in range(3):
        assert len({key for _ in range(3) for key in keys(loader)}) == 16
    monkeypatch.delenv("EPOCH")
    with pytest.raises(RuntimeError, match="EPOCH"):
        list(T.SampleSlices(1, ["v"], per_epoch=True)([{"__key__": "0", "v": np.ones(3)}]))


@pytest.mark.parametrize(("key", "frames"), [("bear", [[2], [7]]), (str(2**40), [[2], [7]])])
def test_f13_any_key_and_a_negative_axis(monkeypatch, key, frames):
    monkeypatch.setenv("EPOCH", "1")
    step = T.SampleSlices(2, ["v"], dim=-1, per_epoch=True, shuffle_buffer_size=1)
    assert [s["v"].tolist() for s in step([{"__key__": key, "v": np.arange(9)[None]}])] == frames


def test_f14_the_last_full_clip_is_drawn_too():
    clips = T.SampleConsecutive(3, ["v"])([{"__key__": "a", "v": np.arange(9)}] * 900).seeded(0)
    counts = Counter(clip["__key__"] for clip in clips)
    assert set(counts) == {"a_0", "a_1", "a_2"} and min(counts.values()) > 240


def test_f15_every_window_start_is_drawn_and_seeking_is_exact():
    sample = {"__key__": "k", "v.mp4": mp4(12, g="4", bf="2")}
    [whole] = T.VideoDecoder("v.mp4")([sample])
    assert (whole["v"].float().mean((1, 2, 3)) / 8).round().tolist() == list(range(12))
    windows = list(T.DecodeRandomWindow(4, fields=["v.mp4"], stride=2)([sample] * 120))
    assert {window["__key__"] for window in windows} == {f"k_{start}" for start in range(6)}
    assert all(torch.equal(w["v"], whole["v"][w["decoded_indices"]]) for w in windows)
    assert len(list(T.DecodeRandomWindow(6, fields=["v.mp4"], stride=2)([sample]))) == 1


def test_f16_the_dummy_module():
    kinds = {
        "a": "image",
        "b": "binary",
        "c": "uniform",
        "d": "categorical_300",
        "e": "categorical_2_5",
        "m": "mask",
    }
    steps = {"s": T.SimpleTransform({"c": lambda c: c + 10}, True)}
    shapes = dict.fromkeys(kinds, (3, 4, 5, 1))
    loader = DummyDataModule(
        shapes, kinds, train_transforms=steps, shuffle_buffer_size=1
    ).train_dataloader()
    assert len(loader) == 4 and [batch["batch_size"] for batch in loader] == [4, 4, 4, 1]
    batch = next(iter(loader))
    dtypes = [torch.uint8, torch.bool, torch.float32, torch.int64, torch.uint8, torch.float64]
    assert [batch[name].dtype for name in kinds] == dtypes
    assert batch["c"].min() >= 10 and batch["e"].unique().tolist() == [2, 3, 4]
    assert (batch["m"].sum(1) == 1).all()
    with pytest.raises(ValueError, match="'noise'"):
        DummyDataModule({"a": [1]}, {"a": "noise"})


def test_f17_one_hot_leaves_its_input_alone():
    mask = np.array([[[1], [255]]], np.uint8)
    mask.setflags(write=False)
    assert P.IntegerToOneHotMask()(mask).tolist() == [[[[1], [0]]]]
    with pytest.raises(IndexError, match="max_instances"):
        P.IntegerToOneHotMask(False, max_instances=3)(mask)


def test_f18_overlapping_windows_have_the_samples_key():
    step = T.SpatialSlidingWindow([4, 4], [2, 2], [0] * 4, ["image"])
    windows = step([{"__key__": "7", "image": np.zeros((4, 7, 3))}])
    assert [window["__key__"] for window in windows] == ["7_0_0", "7_2_0"]


def test_f19_renames_happen_at_once():
    assert P.RenameFields({"a": "b", "b": "c"})({"a": 1, "b": 2}) == {"b": 1, "c": 2}


def test_f20_packed_masks_come_back_exactly():
    planes = np.random.default_rng(0).integers(0, 2, (2, 60, 3, 3), np.uint8)
    planes[:, :, 0, 0] = 1
    assert P.CompressedMaskToTensor()(P.CompressMask()(planes * 255)).tolist() == planes.tolist()


def test_f21_masking_video_frames():
    step = P.MaskInstances(["a"], ["3_1"], mask_video=True)
    for more in ({}, {"decoded_indices": [0, 1]}):
        masked = step({"__key__": "3", "a": torch.ones(3), **more})["a"]
        assert masked.isnan().tolist() == [True, False, True]
    with pytest.raises(ValueError, match="no NaN"):
        step({"__key__": "3", "a": np.ones(3, int)})


def test_f22_decoding(tmp_path):
    archive, deep = io.BytesIO(), io.BytesIO()
    np.savez(archive, bbox=np.ones(2))
    Image.fromarray(np.full((2, 2), 40_000, np.uint16)).save(deep, "PNG")
    members = {
        "1.jpg": picture(),
        "1.cls": b"4",
        "1.n.json": b"null",
        "1.deep.png": deep.getvalue(),
    }
    members |= {"1.objects.npz": archive.getvalue(), "2.a.id": b"x"}
    shards = open_shards(make_tar(tmp_path / "a.tar", members))
    sample = shards[0]
    assert (sample["jpg"].shape, sample["cls"], sample["n"]) == ((12, 16, 3), 4, None)
    assert sample["objects"]["bbox"].tolist() == [1, 1] and (sample["deep"] == 40_000).all()
    with pytest.raises(DataError, match=r"a.tar, sample '2'.*'a.id'"):
        shards[1]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_f23_a_new_folder_or_shard_starts_a_new_sample(tmp_path, mode):
    make_tar(tmp_path / "a.tar", {"x/1.a.npy": npy(np.ones(1)), "y/1.b.cls": b"1"}, mode)
    make_tar(tmp_path / "b.tar", {"y/1.c.cls": b"2"}, mode)
    assert [sorted(s)[1:] for s in T.Pipe.from_shards(tmp_path)] == [["a"], ["b"], ["c"]]


def test_f24_clevrer_validation_and_test_are_disjoint(tmp_path, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    videos = ({"__key__": str(key), "video.mp4": b""} for key in range(3830, 3840))
    write_shards(videos, tmp_path / "clevrer/validation")
    made = from_config("dataset=clevrer", "dataset.num_workers=0")
    assert keys(made.test_dataloader()) == list(map(str, range(3830, 3837)))
    assert keys(made.val_dataloader()) == ["3837", "3838", "3839"] and made.val_dataloader().planned


@pytest.mark.parametrize(
    ("index", "part"), [("':0'", ""), ("'0'", "a"), ("'-1'", "c"), ("'1:'", "b/c"), (1, "b")]
)
def test_f25_slice_indexes_as_python_does(index, part):
    ocl_data.register_resolvers()
    assert OmegaConf.create({"x": f"${{slice:a/b/c,/,{index}}}"}).x == part


def test_f26_no_masks_and_numpy_input():
    image, masks, box = P.JointRandomResizedCropwithParameters(4)(torch.rand(3, 9, 9))
    assert (image.shape, masks, len(box)) == ((3, 4, 4), {}, 4)
    assert P.CheckFormat([3, 3], one_hot=True)(np.eye(3)).trace() == 3

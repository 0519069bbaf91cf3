"""The recipes of VideoSAUR and SlotContrast, against their recorded results and plain torch."""

import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from ocl_data import from_config, write_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError, DataError, MissingFieldError, TransformError
from ocl_data.metrics import ObjectDiscovery
from tests.support.data import cli, picture

RECIPES = ["videosaur_movi", "slotcontrast_movi", "videosaur_ytvis", "slotcontrast_ytvis"]
MEAN, STD = (torch.tensor(x).view(3, 1, 1) for x in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
SMALL = "dataset.image_size=8", "dataset.mask_size=8"
FRAMES = ["video", "segmentations"]


def load(recipe, *overrides, dataset=None):
    dataset = dataset or ("movi_c" if "movi" in recipe else "ytvis2021")
    given = f"dataset={dataset}", f"recipe={recipe}", "dataset.num_workers=0"
    return from_config(*given, *overrides)


def scores(recipe, pairs):
    metric = ObjectDiscovery(recipe)
    for slots, batch in pairs:
        metric.update(slots, batch)
    return {name: value.item() for name, value in metric.compute().items()}


def close_to(wanted):
    numbers = {name: math.nan if value is None else value for name, value in wanted.items()}
    return pytest.approx(numbers, abs=1e-4, nan_ok=True)


def tracks(key, length, size=(4, 6), crowds=(False,)):
    """Track k covers row k. Frame t has the grey level t."""
    masks = np.zeros((length, len(crowds), *size, 1), np.uint8)
    for number in range(len(crowds)):
        masks[:, number, number] = 1
    video = np.arange(length, dtype=np.uint8).repeat(math.prod(size) * 3).reshape(-1, *size, 3)
    fields = {"video": video, "segmentations": masks, "instance_iscrowd": np.array(crowds)}
    return {"__key__": str(key), **fields}


def objects(key, length, size=(8, 8), ids=(1, 2)):
    masks = np.zeros((length, *size, 1), np.uint8)
    masks[:, : len(ids), :, 0] = np.array(ids)[:, None]
    return {
        "__key__": str(key),
        "video": tracks(key, length, size)["video"],
        "segmentations": masks,
    }


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))

    def write(split, videos):
        videos = list(videos)
        write_shards(videos, tmp_path / split, frame_fields=[n for n in FRAMES if n in videos[0]])

    return write


@pytest.fixture(scope="module")
def golden_prefix(tmp_path_factory):
    return tmp_path_factory.mktemp("golden")


@pytest.mark.parametrize("recipe", RECIPES)
def test_tensors_and_scores_are_the_papers(shared, golden_prefix, monkeypatch, recipe):
    case = shared / "peer-golden" / recipe
    expected = json.loads((case / "expected.json").read_text())
    tensors, slots = np.load(case / "tensors.npz"), np.load(case / "slots.npz")
    monkeypatch.chdir(shared)
    monkeypatch.setenv("DATASET_PREFIX", str(golden_prefix))
    cli("convert", *expected["convert"], "--no-download", "--workers", "0")

    def batches(size):
        data = load(recipe, f"dataset.eval_batch_size={size}", dataset=expected["dataset"])
        loader = data.val_dataloader()
        assert loader.planned
        for batch in loader:
            items = ["@".join(key.rsplit("_", 1)) for key in batch["__key__"]]
            masks = [torch.from_numpy(slots[item]).float() for item in items]
            yield items, torch.nn.utils.rnn.pad_sequence(masks, batch_first=True), batch

    alone, stride = list(batches(1)), expected["pixel_stride"]
    assert [item for [item], *_ in alone] == expected["keys"]
    for [item], masks, batch in alone:
        fields = {"video", "segmentations", "labelled", "frame_index", "protocol"}
        assert set(batch) == {"__key__", "batch_size", *fields} and batch["protocol"] == [recipe]
        ids, video = tensors[f"{item}/segmentations"], batch["video"][0]
        np.testing.assert_array_equal(batch["segmentations"][0].numpy(), ids, strict=True)
        assert video.dtype == torch.float32 and video.shape == (len(ids), 3, *ids.shape[1:])
        wanted = torch.from_numpy(tensors[f"{item}/video"]).float()
        assert ((video[..., ::stride, ::stride] - wanted).abs() <= 1 / 255 / STD + 2e-3).all()
        assert batch["labelled"].tolist() == [[True] * len(ids)]
        assert batch["frame_index"].tolist() == [
            [int(item.split("@")[1]) + n for n in range(len(ids))]
        ]
        assert scores(recipe, [(masks, batch)]) == close_to(expected["per_sample"][item])
    assert scores(recipe, (pair for _, *pair in batches(3))) == close_to(expected["scores"])


def nearest(frames, size):
    return interpolate(frames, size, mode="nearest-exact")


def short_side(frames, side):
    height, width = frames.shape[-2:]
    long = math.floor(max(height, width) / min(height, width) * side)
    return (long, side) if width < height else (side, long)


@settings(max_examples=40)
@given(st.integers(1, 60), st.integers(1, 60), st.none() | st.integers(1, 50), st.integers(1, 40))
def test_one_look_up_equals_resize_crop_and_resize(height, width, side, size):
    rng = np.random.default_rng(height)
    video = rng.integers(0, 256, (2, height, width, 3), np.uint8)
    ids = rng.integers(0, 4, (2, 1, height, width), np.uint8)
    frames, masks = torch.from_numpy(video).permute(0, 3, 1, 2), torch.from_numpy(ids)
    if side:
        frames, masks = (nearest(one, short_side(one, side)) for one in (frames, masks))
    np.testing.assert_array_equal(P.ResizeFramesNearest(side)(video), frames.permute(0, 2, 3, 1))
    square = min(masks.shape[-2:])
    top, left = (round((length - square) / 2) for length in masks.shape[-2:])
    wanted = nearest(masks[..., top : top + square, left : left + square], size)[:, 0]
    made = P.PrepareVideoTruth(size, "ids", side)({"segmentations": ids[:, 0, ..., None]})
    assert torch.equal(made["segmentations"], wanted)
    planes = np.concatenate([ids == 1, ids >= 0, ids == 2, ids == 3], axis=1)[..., None]
    sample = {"segmentations": planes, "instance_iscrowd": np.array([False, True, False, False])}
    assert torch.equal(P.PrepareVideoTruth(size, "tracks", side)(sample)["segmentations"], wanted)


def test_the_long_side_is_rounded_as_in_the_papers():
    assert P.ResizeFramesNearest(100)(np.zeros((1, 20, 23, 3), np.uint8)).shape == (1, 100, 114, 3)


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_clips(store, recipe):
    is_movi, size = "movi" in recipe, 8
    rng, shape = np.random.default_rng(0), (12, 12) if is_movi else (12, 18)
    lengths = {str(n): length for n, length in enumerate([3, 4, 7, *[14] * 45])}
    videos = {key: rng.integers(0, 256, (n, *shape, 3), np.uint8) for key, n in lengths.items()}
    samples = (objects(key, len(video), shape) | {"video": video} for key, video in videos.items())
    store("movi_c/train" if is_movi else "ytvis2021/train", samples)
    loader = load(recipe, *SMALL, "dataset.batch_size=47").train_dataloader()
    [batch] = loader
    assert loader.planned and set(batch) == {"__key__", "batch_size", "video", "frame_index"}
    starts = {key.split("_")[0]: int(key.split("_")[1]) for key in batch["__key__"]}
    assert starts.keys() == lengths.keys() - {"0"} and starts["1"] == starts["2"] == 0
    assert set(starts.values()) == {0, 4, 8}
    found = set()
    for (key, start), clip in zip(starts.items(), batch["video"], strict=True):
        frames = torch.from_numpy(videos[key][start : start + 4]).permute(0, 3, 1, 2)
        if recipe == "videosaur_ytvis":
            frames = nearest(frames, short_side(frames, 320))
        frames = interpolate(frames / 255, short_side(frames, size), mode="bicubic").clamp(0, 1)
        [place] = [
            (left, flip)
            for left in range(frames.shape[-1] - size + 1)
            for flip, seen in enumerate([clip, clip.flip(-1)])
            if (seen * STD + MEAN - frames[..., left : left + size]).abs().max() <= 1 / 255
        ]
        found.add(place)
    assert {left for left, _ in found} == ({0} if is_movi else set(range(5)))
    assert {flip for _, flip in found} == ({0} if recipe == "slotcontrast_ytvis" else {0, 1})


def test_several_clips_of_a_video_start_at_distinct_multiples():
    step = T.SampleClips(2, "video", clips_per_video=3, step=3)
    made = step([{"__key__": "v", "video": np.arange(8)}])
    assert sorted(clip["video"].tolist() for clip in made) == [[0, 1], [3, 4], [6, 7]]


def test_the_papers_part_on_any_number_of_ranks(store):
    lengths = np.random.default_rng(0).integers(2, 20, 300).tolist()
    store("ytvis2021/val", (tracks(1000 - n, length) for n, length in enumerate(lengths)))
    clips, wanted, taken = [], [], Counter()
    for position, length in enumerate(lengths):
        for start in range(0, length - 5, 6):
            clips.append(f"{1000 - position}_{start}")
            worker = position // 10 % 8
            taken[worker] += 1
            if taken[worker] <= (32 if worker < 6 else 16):
                wanted.append(clips[-1])
    videos = [f"{1000 - position}_0" for position in range(300)]
    assert len(wanted) == 224

    def keys(recipe, part, ranks):
        data = load(recipe, *SMALL, "clips.short_side=4", f"evaluation.part={part}")
        for rank in range(ranks):
            loader = WebdatasetDataModule(
                val_shards=data.val_shards,
                eval_transforms=data.eval_transforms,
                use_autopadding=True,
                num_workers=0,
                rank=rank,
                world_size=ranks,
            ).val_dataloader()
            assert loader.planned
            yield from (key for batch in loader for key in batch["__key__"])

    for recipe, whole, part in [(RECIPES[2], clips, wanted), (RECIPES[3], videos, videos[:210])]:
        assert list(keys(recipe, "all", 1)) == whole
        assert list(keys(recipe, "paper", 1)) == part
        assert sorted(keys(recipe, "paper", 9)) == sorted(part)


def test_a_stream_has_no_positions_to_take_by():
    with pytest.raises(ConfigError, match="goes by stored positions"):
        T.TakePerWorker([1], 1)([tracks(0, 1)])


def test_a_movi_frame_without_objects_counts_as_one_for_ari_alone(store):
    video = objects(0, 2)
    video["segmentations"][1] = 0
    store("movi_c/val", [video])
    [batch] = load("videosaur_movi").val_dataloader()
    found = scores("videosaur_movi", [(torch.ones(1, 2, 1, 4, 4), batch)])
    assert found == close_to({"fg_ari": 0, "mbo": 1 / 16, "image_fg_ari": 0.5, "image_mbo": 1 / 8})


def test_planes_and_padded_frames(store):
    store("movi_c/val", [objects(0, 2, ids=(3, 1))])
    store("ytvis2021/val", [tracks(0, 3, crowds=(False, True, False)), tracks(1, 2)])
    [batch] = load("videosaur_movi", *SMALL, "evaluation.planes=4").val_dataloader()
    one_hot = torch.nn.functional.one_hot(batch["segmentations"].long(), 4)
    torch.testing.assert_close(batch["segmentation_planes"], one_hot.movedim(-1, 2).bool())
    two = "dataset.eval_batch_size=2", "evaluation.planes=2"
    [batch] = load("slotcontrast_ytvis", *SMALL, *two).val_dataloader()
    assert batch["labelled"].tolist() == [[True] * 3, [True, True, False]]
    assert batch["segmentations"][0, 0, :, 0].tolist() == [1, 1, 0, 0, 2, 2, 0, 0]
    wanted = torch.stack([batch["segmentations"] == number for number in (1, 2)], dim=2)
    torch.testing.assert_close(batch["segmentation_planes"], wanted)
    for recipe, planes in [("videosaur_movi", 3), ("slotcontrast_ytvis", 1)]:
        with pytest.raises(TransformError, match=f"'0_0' needs {planes + 1} planes"):
            list(load(recipe, *SMALL, f"evaluation.planes={planes}").val_dataloader())


def test_an_overlap_is_an_error_only_where_it_is_scored(store):
    videos = [tracks(key, 13, crowds=(False, key == "crowd", False)) for key in ("crowd", "edge")]
    videos += [tracks(key, 13, crowds=(True, False, False)) for key in ("tail", "inside")]
    videos[0]["segmentations"][:, 1] = 1
    videos[1]["segmentations"][:, :, :, 0] = 1  # The crop removes this column.
    videos[2]["segmentations"][12] = 1  # No clip of six has this frame.
    videos[3]["segmentations"][7, 2, 1, 3] = 1
    store("ytvis2021/val", videos)
    loader = iter(load("videosaur_ytvis", *SMALL, "dataset.eval_batch_size=7").val_dataloader())
    assert next(loader)["__key__"][-1] == "inside_0"
    with pytest.raises(DataError, match="The tracks 1 and 2 of 'inside_6' overlap in frame 7"):
        next(loader)


@pytest.mark.parametrize(
    ("recipe", "dataset", "sample", "problem"),
    [
        ("videosaur_movi", "ytvis2021", tracks(0, 6, (4, 4)), r"has the shape \(6, 1, 4, 4, 1\)"),
        ("slotcontrast_movi", "davis", objects(0, 6, (4, 6)), r"has the shape \(6, 4, 6, 3\)"),
        ("videosaur_movi", "davis", objects(0, 2) | {"labelled": np.ones(2, bool)}, "'labelled'"),
        ("slotcontrast_movi", "movi_c_image", objects(0, 6), "cuts its samples"),
        ("videosaur_movi", "movi_c", {"video": objects(0, 6)["video"]}, "array 'segmentations'"),
        ("videosaur_ytvis", "movi_c", objects(0, 6), "array 'instance_iscrowd'"),
        ("slotcontrast_ytvis", "coco", {"image.jpg": picture()}, "array 'video'"),
    ],
)
def test_a_split_that_does_not_fit_is_refused_at_set_up(
    store, tmp_path, recipe, dataset, sample, problem
):
    store("other", [sample])
    advice = "use dataset=movi_c" if "movi" in recipe else "use dataset=ytvis2021"
    with pytest.raises((ConfigError, MissingFieldError), match=f"{problem}.*{advice}"):
        load(recipe, f"dataset.val_shards={tmp_path}/other", dataset=dataset).val_dataloader()


def test_shapes_are_checked_in_a_stream_too():
    step = T.RequireShapes({"video": "T,S,S,3", "segmentations": "T,S,S,1"}, "Use another.")
    assert [sample["__key__"] for sample in step([objects(0, 2)])] == ["0"]
    with pytest.raises(ConfigError, match=r"'segmentations' of sample '0' has the shape \(3, 8"):
        list(step([objects(0, 3) | {"video": objects(0, 2)["video"]}]))
    with pytest.raises(MissingFieldError, match="Sample 'a' lacks the array 'video'"):
        list(step([{"__key__": "a"}]))

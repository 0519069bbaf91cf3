"""A batch's stored arrays are read in one go, and give what they give one by one."""

import random

import cv2
import numpy as np
import pytest
import torch
from torchvision.transforms import Compose

from ocl_data import precompute, write_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.errors import DataError
from ocl_data.loading.pending import PendingArray
from tests.columns.test_precompute import check, columns, module, photo, prepare
from tests.support.recipes import assert_identical, reopened


@pytest.fixture
def split(tmp_path):
    write_shards((photo(n) | {"label": n} for n in range(8)), tmp_path, samples_per_shard=3)
    return tmp_path


@pytest.fixture
def read_late(monkeypatch):
    """The shapes of the arrays that were left to the collator."""
    shapes, into = [], PendingArray.into
    monkeypatch.setattr(PendingArray, "into", lambda *a: shapes.append(a[1].shape) or into(*a))
    return shapes


def test_drawn_settings_give_the_same_pictures_clips_and_frames(tmp_path, read_late):
    rng = np.random.default_rng(0)
    for seed in range(12):
        pick, bands = random.Random(seed).choice, [3, 1, 4, 3, 5][seed % 5]
        videos = [rng.integers(0, 256, (5, 30 + n, 41, bands), np.uint8) for n in range(4)]
        samples = ({"video": video, "image": video[0]} for video in videos)
        write_shards(samples, folder := tmp_path / str(seed), frame_fields=["video"])
        field, *cut = [
            ("image",),
            ("video",),
            ("video", T.SampleSlices(2, ["video"])),
            ("video", T.SampleClips(2, fields=["video"], stride=2)),
        ][seed % 4]
        flags = {name: pick([True, True, False]) for name in ("flip", "flip_first", "normalize")}
        step = prepare(10, field, crop=pick(["center", None]), mean=0.3, std=0.2, **flags)
        precompute(data := module(folder, *cut, step, use_autopadding=True, seed=seed))
        read_late.clear()
        check(data, [field])
        assert len(read_late) == (2 * len(data.train_dataloader()) if bands < 5 else 0)


def add_one(sample):
    return sample | {"image": sample["image"] + 1}


@pytest.mark.parametrize(
    ("steps", "is_late"),
    [
        ([prepare(), T.SimpleTransform({"label": abs}, False)], True),
        ([prepare(), T.Map(add_one, [], True)], True),
        ([prepare(), T.Map(add_one, [], False)], False),
        ([prepare(), T.SimpleTransform({"image": torch.neg}, False)], False),
        ([T.SimpleTransform({"image": Compose([P.PrepareImage([8, 8]), abs])}, False)], False),
        (
            [
                prepare(),
                T.DuplicateFields({"image": "copy"}, False),
                T.SimpleTransform({"copy": torch.neg}, False),
            ],
            False,
        ),
    ],
)
def test_a_later_step_gets_real_pixels(split, read_late, steps, is_late):
    precompute(data := module(split, *steps))
    check(data, ["image"])
    assert bool(read_late) == is_late


def test_users_collate_fn_and_iterators_get_real_pixels(split, read_late):
    precompute(data := module(split))
    data.collate_fn = lambda samples: {"image": torch.stack([one["image"] for one in samples])}
    check(data, ["image"])
    assert {type(one["image"]) for one in reopened(data).train_data_iterator()} == {torch.Tensor}
    assert not read_late


def test_normalize_on_device_reads_the_same_column(split, read_late):
    precompute(data := module(split))
    on_device = module(split, normalize_on_device=True)
    got = list(map(on_device.apply_device_transforms, on_device.train_dataloader()))
    assert_identical(got, list(reopened(data, False).train_dataloader()))
    assert read_late == [(12, 12, 3)] * 8


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_damaged_array_is_named_or_skipped_alone(split, batch_size):
    settings = {"batch_size": batch_size, "fields": ["label"], "shuffle_train": False}
    precompute(data := module(split, **settings))
    wanted = torch.cat([batch["image"] for batch in reopened(data, False).train_dataloader()])
    shard = split / next(iter(columns(split).values())).shards[0].path
    stored = bytearray(shard.read_bytes())
    stored[stored.rindex(b"NUMPY") + 200] ^= 1
    shard.write_bytes(stored)
    with pytest.raises(DataError, match=r"fails the checksum .* sample '2'"):
        list(module(split, **settings).train_dataloader())
    batches = list(module(split, on_error="skip", **settings).train_dataloader())
    assert len(batches) == 8 // batch_size
    assert {int(key) for batch in batches for key in batch["__key__"]} == {0, 1, *range(3, 8)}
    for batch in batches:
        assert batch["label"].tolist() == list(map(int, batch["__key__"]))
        assert torch.equal(batch["image"], wanted[batch["label"]])


def draws(sample):
    noise = cv2.randu(np.empty((1, 1)), 0, 1).item()
    return sample | {"draws": np.array([random.random(), np.random.rand(), noise])}


def test_all_generators_are_seeded_once_a_step_may_use_more_than_torchs(split):
    def by_key(*steps, **settings):
        batches = module(split, *steps, T.Map(draws, ["label"], False), **settings)
        pairs = (
            zip(b["__key__"], b["draws"].tolist(), strict=True) for b in batches.train_dataloader()
        )
        return {key: drawn for batch in pairs for key, drawn in batch}

    assert by_key(prepare(), batch_size=4) == by_key(batch_size=1, shuffle_train=False)

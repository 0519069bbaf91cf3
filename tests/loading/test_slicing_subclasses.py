"""A planned epoch cuts the same frames as a streamed one, whatever a subclass does."""

import numpy as np
import pytest
import torch

from ocl_data import transforms as T
from ocl_data import write_shards
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import TransformError
from ocl_data.storage.ranges import RangeReader
from tests.support.data import assert_same

FIELDS = ["zipped", "plain", "files", "small"]
RANGES = [
    range(0, 8, 2),
    range(1, 9, 2),
    range(7, -1, -1),
    range(6, -2, -3),
    range(-3, 0),
    range(-1, 2),
    range(3, 4, 5),
    range(2, 2),
    range(8),
]
STREAM = T.Stream(iter, FIELDS)


class Ranges(T.SplitConsecutive):
    def __init__(self, ranges, keeps_axis=True):
        super().__init__(1, FIELDS)
        self.ranges, self.keeps_axis = ranges, keeps_axis

    def count(self, length):
        return len(self.ranges)

    def piece(self, key, length, slot, seed):
        return slot, self.ranges[slot]


class OwnCut(Ranges):
    """Uses the frames' numbers and a frame outside them, and changes another field."""

    def cut(self, sample, label, frames):
        more = {"start": frames.start, "last": sample["zipped"][-1], "label": label}
        return super().cut(sample, label, frames) | more


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    video = np.arange(8, dtype=np.uint8).reshape(8, 1, 1, 1) * np.ones((4, 4, 3), np.uint8)
    sample = {"zipped": video, "plain.npy": video, "files.png": list(video), "small": video}
    folder = tmp_path_factory.mktemp("videos")
    write_shards([sample | {"label": 0}] * 2, folder, frame_fields=["zipped", "plain"])
    return folder


def load(split, *steps):
    made = WebdatasetDataModule(split, split, batch_size=1, eval_transforms=steps, num_workers=0)
    return made.val_dataloader().planned, list(made.val_data_iterator())


@pytest.mark.parametrize("kind", [Ranges, OwnCut])
@pytest.mark.parametrize("keeps_axis", [True, False])
def test_any_range_gives_its_frames(split, kind, keeps_axis):
    step = kind(RANGES, keeps_axis)
    (is_planned, planned), (is_also, streamed) = load(split, step), load(split, STREAM, step)
    assert is_planned and not is_also
    assert_same(planned, streamed)
    for sample, frames in zip(planned, RANGES * 2, strict=True):
        wanted = [frame % 8 for frame in frames] if keeps_axis else frames.start % 8
        assert [sample[field][..., 0, 0, 0].tolist() for field in FIELDS] == [wanted] * 4


def test_a_strided_clip_reads_only_its_frames(split, monkeypatch):
    ranges, submit = [], RangeReader.submit
    monkeypatch.setattr(RangeReader, "submit", lambda *a: ranges.extend(a[1]) or submit(*a))
    load(split, Ranges([range(6, -1, -3)]))
    assert len(ranges) == 2 * (3 * 3 + 1)


@pytest.mark.parametrize("frames", [range(6, 9), range(-9, 0), range(8, 0, -1)])
@pytest.mark.parametrize("before", [[], [STREAM]])
def test_frames_outside_the_video_are_refused(split, frames, before):
    with pytest.raises(TransformError, match=r"'0000000'.*has 8 entries"):
        load(split, *before, Ranges([frames]))


def test_a_later_filter_sees_what_an_overridden_cut_has_changed(split):
    _, samples = load(split, OwnCut(RANGES[:2]), T.Filter(bool, ["label"]))
    assert [sample["__key__"] for sample in samples] == ["0000000_1", "0000001_1"]


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_pick_orientation_mirrors_arrays_and_tensors(kind):
    clip = kind([[[[1], [2]]]])
    samples = [{"__key__": str(n), "clip": clip, "first": kind([1, 2])} for n in range(16)]
    picked = list(T.PickOrientation("first", mirror="clip")(samples).seeded(0))
    assert {int(sample["first"]) for sample in picked} == {1, 2}
    for sample in picked:
        assert type(sample["clip"]) is type(clip) and sample["clip"][0, 0, 0, 0] == sample["first"]


class Dealt(Ranges):
    def piece(self, key, length, slot, seed):
        return slot, self.ranges[(seed + slot) % length]


@pytest.mark.parametrize("before", [[], [STREAM]])
def test_the_pieces_of_a_video_share_their_seed(split, before):
    _, samples = load(split, *before, Dealt([range(n, n + 1) for n in range(8)]))
    assert sorted(sample["zipped"].max() for sample in samples[:8]) == list(range(8))

"""Filters and slicing at the head of a chain, which the plan takes over."""

import os
import tarfile
import weakref

import numpy as np
import pytest

from ocl_data import open_shards, write_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError
from ocl_data.shards.codecs import npy as arrays
from tests.support.data import assert_same, keys, numbered, snapshot, write_videos


def module(shards, steps, batch_size=1):
    return WebdatasetDataModule(shards, shards, None, batch_size, None, steps, steps, 0)


@pytest.fixture
def reads(monkeypatch):
    """The offset and size of every read from a shard."""
    seen, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, n, at: seen.append((at, n)) or pread(fd, n, at))
    return seen


def members(folder, field):
    with tarfile.open(folder / "shard-000000.tar") as tar:
        return [range(m.offset_data, m.offset_data + m.size) for m in tar if f".{field}." in m.name]


def test_nine_of_24_frames_read_under_half_of_the_video_and_nothing_else(tmp_path, reads):
    write_videos(tmp_path, 1, 24)
    rename = T.Map(P.RenameFields({"video": "image"}), ["video"], False)
    loader = module(tmp_path, [rename, T.SampleSlices(9, ["image"])]).train_dataloader()
    assert len(loader) == len(list(loader)) == len(reads) == 9
    [video] = members(tmp_path, "video")
    assert sum(size for _, size in reads) < len(video) / 2
    assert all(at in video and at + size - 1 in video for at, size in reads)


ONE_HOT = T.SimpleTransform({"segmentations": P.IntegerToOneHotMask(False, max_instances=5)}, False)
RENAME = T.Map(P.RenameFields({"video": "image"}), ["video"], False)
BOTH = ["video", "segmentations"]


@pytest.mark.parametrize(
    ("steps", "planned"),
    [
        ([T.SampleSlices(3, BOTH)], True),
        ([T.SampleSlices(3, BOTH, dim=-4)], True),
        ([ONE_HOT, T.SampleSlices(-1, BOTH)], True),
        ([T.Filter(bool, ["label"]), T.SplitConsecutive(3, BOTH, drop_last=False), ONE_HOT], True),
        ([T.Map(dict, ["label"], False), T.SplitConsecutive(3, ["video"])], False),
        ([T.SimpleTransform({"video": np.flip}, False), T.SampleSlices(2, ["video"])], False),
        ([T.SampleSlices(3, BOTH, dim=1)], False),
        (
            [T.SampleSlices(-1, ["video"]), RENAME, T.Filter(lambda v: v.flat[0] > 99, ["image"])],
            False,
        ),
        ([T.SplitConsecutive(4, BOTH), T.SampleSlices(2, BOTH)], False),
        ([T.SampleSlices(2, ["video"]), T.Filter(lambda key: key[-1] < "4", ["__key__"])], False),
    ],
)
def test_the_plan_gives_what_the_plain_chain_gives(tmp_path, steps, planned):
    write_videos(tmp_path)
    fields = {field for step in steps for field in step.fields} - {"__key__", "image"}
    wanted = T.Pipe(open_shards(tmp_path, fields=fields))
    for step in steps:
        wanted = step(wanted)
    wanted, made = list(wanted.seeded(0, shuffle=False)), module(tmp_path, steps)
    assert made.val_dataloader().planned == planned
    assert_same(list(made.val_data_iterator()), wanted)
    assert keys(made.val_dataloader()) == [sample["__key__"] for sample in wanted]
    assert not planned or len(made.val_dataloader()) == len(wanted)


def test_videos_of_unequal_length_and_jpeg_frames(tmp_path):
    videos = [
        np.full((n, 8, 8, 3), 10, np.uint8) * np.arange(n, dtype=np.uint8)[:, None, None, None]
        for n in (5, 2, 7)
    ]
    write_shards(
        ({"video.png": list(video), "t": np.arange(len(video))} for video in videos), tmp_path
    )
    loader = module(tmp_path, [T.SplitConsecutive(3, ["video", "t"])]).val_dataloader()
    assert loader.planned and keys(loader) == ["0000000_0", "0000002_0", "0000002_1"]
    assert all((batch["video"][0, :, 0, 0, 0] == 10 * batch["t"][0]).all() for batch in loader)
    with pytest.raises(ConfigError, match=r"'0000001'.*has 2"):
        module(tmp_path, [T.SampleSlices(3, ["video"])]).val_dataloader()


def test_frames_are_shuffled_across_videos(tmp_path):
    write_videos(tmp_path)
    batch = next(iter(module(tmp_path, [T.SampleSlices(-1, ["video"])], 8).train_dataloader()))
    assert len({key[:7] for key in batch["__key__"]}) >= 4


def test_a_leading_filter_reads_only_its_own_fields_and_is_never_stale(tmp_path, reads):
    write_shards(numbered(30), tmp_path, metadata_fields=())
    limit = [1]
    steps = [T.Filter(lambda label: label < limit[0], ["label"]), T.Map(dict, ["x"], False)]
    assert len(module(tmp_path, steps).train_dataloader()) == 10
    assert sorted(at for at, _ in reads) == [member.start for member in members(tmp_path, "label")]
    limit[0] = 2
    assert len(module(tmp_path, steps).train_dataloader()) == 20
    write_shards(numbered(9), tmp_path)
    reads.clear()
    assert len(module(tmp_path, steps).train_dataloader()) == 6
    assert not reads  # Small fields are in the index.


def test_a_clip_does_not_keep_its_video_alive():
    video = np.zeros((4, 3))
    alive = weakref.ref(video)
    clips = list(T.SplitConsecutive(2, ["v"])([{"__key__": "0", "v": video}]))
    del video
    assert len(clips) == 2 and alive() is None


def test_oclfs_shards_load_as_they_are_and_inflate_each_video_once(shared, monkeypatch):
    folder = shared / "oclf-shards/movi_c/train"
    before, inflated, inflate = snapshot(folder), [], arrays._inflate_exactly
    monkeypatch.setattr(arrays, "_inflate_exactly", lambda *a: inflated.append(1) or inflate(*a))
    loader = module(folder, [T.SampleSlices(9, ["video"])]).train_dataloader()
    assert not loader.planned and len(set(keys(loader))) == 54 and len(inflated) == 6
    assert open_shards(folder)[0]["instances"]["asset_id"][0] == "Synthetic_XXXXX_483"
    assert snapshot(folder) == before


class Pairs(T.Transform):
    """Written against DataPipes."""

    is_batch_transform = False

    @property
    def fields(self):
        return ("x",)

    def __call__(self, input_pipe):
        doubled = input_pipe.map_dict(x=lambda x: 2 * x).flatmap(lambda sample: [sample, sample])
        kept = doubled.filter(lambda sample: sample["x"][0] < 4).map(lambda x: x + 1, input_col="x")
        return kept.then(lambda samples: (sample for sample in samples)).shuffle(buffer_size=2)


class Doubled(T.Transform):
    one_to_one = True

    def __call__(self, samples):
        for sample in samples:
            yield sample | {"x": 2 * sample["x"]}


def test_a_users_own_transforms(tmp_path):
    write_shards(numbered(4), tmp_path)
    assert isinstance(Pairs()(numbered(4)), T.Pipe) and isinstance(Doubled()([]), T.Pipe)
    pairs, doubled = (module(tmp_path, [step], 4).val_dataloader() for step in (Pairs(), Doubled()))
    assert not pairs.planned and next(iter(pairs))["x"][:, 0].tolist() == [1, 1, 3, 3]
    assert doubled.planned and next(iter(doubled))["x"][:, 0].tolist() == [0, 2, 4, 6]

import io
import itertools
import random
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from ocl_data import transforms as T
from ocl_data import write_shards
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError, DataError, TransformError
from tests.support.data import assert_same, keys
from tests.support.videos import encode, moving, played

FIELDS = ["video", "mask", "time"]


def numbers(length):
    return {"__key__": "v", "video": np.arange(length)}


def clips(step, length):
    return sorted(clip["video"].tolist() for clip in step([numbers(length)]))


@pytest.mark.parametrize(
    ("options", "length", "wanted"),
    [
        ({"n_frames": 2}, 5, [[0, 1], [2, 3]]),
        ({"n_frames": 2, "remainder": "keep"}, 5, [[0, 1], [2, 3], [4]]),
        ({"n_frames": 2, "remainder": "keep"}, 4, [[0, 1], [2, 3]]),
        ({"n_frames": 3, "remainder": "pad"}, 5, [[0, 1, 2], [3, 4, 4]]),
        ({"n_frames": 3, "remainder": "pad"}, 1, [[0, 0, 0]]),
        ({"n_frames": 3}, 2, []),
        ({"n_frames": 2, "stride": 2, "remainder": "keep"}, 8, [[0, 2], [4, 6]]),
        ({"n_frames": 2, "stride": 2, "remainder": "keep"}, 9, [[0, 2], [4, 6], [8]]),
        ({"n_frames": 3, "step": 1, "remainder": "keep"}, 4, [[0, 1, 2], [1, 2, 3]]),
        ({"n_frames": 3, "step": 2, "remainder": "keep"}, 6, [[0, 1, 2], [2, 3, 4], [4, 5]]),
        ({"n_frames": 1, "step": 3}, 7, [[0], [3], [6]]),
        ({"n_frames": None, "stride": 2}, 5, [[0, 2, 4]]),
    ],
)
def test_split_clips(options, length, wanted):
    assert clips(T.SplitClips(fields="video", **options), length) == wanted


def test_a_short_video_is_an_error_skipped_or_padded():
    with pytest.raises(ConfigError, match="4 frames, too few for 3 that are 2 apart"):
        clips(T.SampleClips(3, "video", 2), 4)
    assert clips(T.SampleClips(3, "video", 2, short="skip"), 4) == []
    [clip] = T.SampleClips(3, "video", 2, short="pad")([numbers(4) | {"text": list("abcd")}])
    assert clip["video"].tolist() == clip["frame_index"].tolist() == [0, 2, 2]
    assert clip["padding"].tolist() == [False, False, True]


def test_lists_are_cut_and_fields_of_other_lengths_are_refused():
    step = T.SplitClips(3, ["video", "text"], remainder="pad")
    made = step([numbers(4) | {"text": list("abcd")}])
    assert sorted("".join(clip["text"]) for clip in made) == ["abc", "ddd"]
    with pytest.raises(DataError, match="different numbers of frames"):
        list(step([numbers(4) | {"text": list("abcde")}]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: T.SampleClips(0, "video"),
        lambda: T.SampleClips(None, "video"),
        lambda: T.SampleClips(2.5, "video"),
        lambda: T.SampleClips(2, "video", short="drop"),
        lambda: T.SplitClips(2, "video", step=0),
        lambda: T.SplitClips(None, "video", step=2),
        lambda: T.SplitClips(2, []),
    ],
)
def test_wrong_arguments_are_refused(make):
    with pytest.raises(ConfigError):
        make()


def train(shards, step, epoch=0, **options):
    module = WebdatasetDataModule(shards, train_transforms=[step], num_workers=0, **options)
    loader = module.train_dataloader()
    loader.set_epoch(epoch)
    return loader


@pytest.mark.parametrize("per_video", [1, 3])
def test_starts_are_uniform_distinct_and_new_in_each_epoch(tmp_path, per_video):
    samples = ({"video": np.arange(9)} for _ in range(600 // per_video))
    write_shards(samples, tmp_path, frame_fields=["video"])
    step = T.SampleClips(3, "video", stride=2, clips_per_video=per_video)
    first, second = (keys(train(tmp_path, step, epoch, batch_size=100)) for epoch in (0, 1))
    counts = Counter(int(key.split("_")[1]) for key in first)
    assert sorted(counts) == [0, 1, 2, 3, 4] and min(counts.values()) > 90
    assert len(set(first)) == 600 and set(first) != set(second)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("seed", range(8))
def test_every_kind_of_video_gives_the_same_clips_and_resumes(tmp_path, seed):
    rng = random.Random(seed)
    files = [encode(moving(rng.randint(2, 20), seed=n), keyint=5) for n in range(5)]
    kinds = {
        "file": lambda data: {"video.mp4": data},
        "array": lambda data: {"video": played(data)},
        "frames": lambda data: {"video.png": list(map(png, played(data)))},
    }
    size = {"n_frames": rng.randint(1, 4), "fields": FIELDS, "stride": rng.randint(1, 3)}
    if seed % 2:
        step = T.SampleClips(**size, clips_per_video=3, short=rng.choice(["skip", "pad"]))
    else:
        step = T.SplitClips(**size, step=rng.randint(1, 4), remainder=rng.choice(["drop", "pad"]))
    epochs = []
    for kind, entry in kinds.items():
        samples = (
            entry(data) | {"mask": (video := played(data))[..., :1], "time": np.arange(len(video))}
            for data in files
        )
        write_shards(samples, tmp_path / kind, frame_fields=["video", "mask"])
        loader = train(tmp_path / kind, step, batch_size=2)
        head = list(itertools.islice(iter(loader), 1))
        resumed = train(tmp_path / kind, step, batch_size=2)
        resumed.load_state_dict(loader.state_dict())
        epochs.append(head + list(resumed))
        assert len(epochs[-1]) == len(loader)
    assert_same(epochs, [list(train(tmp_path / "array", step, batch_size=2))] * 3)
    for batch in epochs[0]:
        assert batch["mask"].equal(batch["video"][..., :1])
        assert batch["time"].equal(batch["frame_index"])


@pytest.mark.parametrize("having", [(), (1,), (0, 1, 2)])
@pytest.mark.parametrize("planned", [True, False])
def test_optional_fields_are_cut_where_they_are_stored(tmp_path, having, planned):
    samples = (
        {"video": np.arange(5 + n), "other": 1}
        | ({"time": np.arange(5 + n)} if n in having else {})
        for n in range(3)
    )
    write_shards(samples, tmp_path, frame_fields=["video"])
    steps = [T.SplitClips(3, "video", remainder="pad", optional=["time"])]
    steps = steps if planned else [T.Stream(iter), *steps]
    module = WebdatasetDataModule(None, tmp_path, None, 1, eval_transforms=steps, num_workers=0)
    loader = module.val_dataloader()
    batches = list(loader)
    assert loader.planned == planned and len(batches) == 7
    for batch in batches:
        assert "other" not in batch and ("time" in batch) == (
            int(batch["__key__"][0].split("_")[0]) in having
        )
        assert "time" not in batch or batch["time"].equal(batch["video"])


@pytest.mark.parametrize("having", [(1,), (0, 1)])
def test_an_optional_field_of_another_length_is_refused(tmp_path, having):
    samples = (
        {"video": np.arange(5)} | ({"time": np.arange(6)} if n in having else {}) for n in (0, 1)
    )
    write_shards(samples, tmp_path, frame_fields=["video"])
    with pytest.raises((DataError, TransformError), match="different numbers of frames"):
        list(train(tmp_path, T.SampleClips(3, "video", optional="time"), batch_size=1))


def jpeg(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.mark.parametrize("kind", ["file", "array", "frames"])
def test_a_filter_on_the_length_reads_no_payload_of_any_kind(tmp_path, kind):
    stored = {
        "file": lambda video: {"video.mp4": encode(video)},
        "array": lambda video: {"video": video},
        "frames": lambda video: {"video.jpg": list(map(jpeg, video))},
    }[kind]
    write_shards((stored(moving(n)) for n in (3, 8, 5, 12)), tmp_path, frame_fields=["video"])
    (tmp_path / "shard-000000.tar").write_bytes(b"")
    steps = [T.Filter(lambda shape: shape[0] > 5, ["video.shape"]), T.SplitClips(4, "video")]
    module = WebdatasetDataModule(tmp_path, batch_size=1, train_transforms=steps, num_workers=0)
    assert len(module.train_dataloader()) == 2 + 3


@pytest.mark.parametrize(
    "step",
    [
        T.SampleSlices(3, ["video"]),
        T.SampleSlices(-1, ["video"]),
        T.SplitConsecutive(3, ["video"]),
        T.SampleConsecutive(3, ["video"]),
    ],
)
def test_the_other_slicers_are_planned_alike_on_every_kind(tmp_path, step):
    files = [encode(moving(n, seed=n), keyint=4) for n in (7, 10)]
    kinds = {
        "file": [{"video.mp4": data} for data in files],
        "array": [{"video": played(data)} for data in files],
        "frames": [{"video.png": list(map(png, played(data)))} for data in files],
    }
    epochs = []
    for kind, samples in kinds.items():
        write_shards(samples, tmp_path / kind, frame_fields=["video"])
        loader = train(tmp_path / kind, step, batch_size=1)
        assert loader.planned and len(loader) > 1
        epochs.append(list(loader))
    assert_same(epochs, [epochs[1]] * 3)


def test_orientations_of_clips_stay_planned_whatever_the_workers(tmp_path):
    videos = np.random.default_rng(0).integers(0, 256, (16, 6, 8, 10, 3), np.uint8)
    samples = ({"video": v, "ids": v[..., 0], "corner": v[:, 0, [0, -1]]} for v in videos)
    write_shards(samples, tmp_path, frame_fields=["video", "ids", "corner"])
    clip = T.SampleClips(3, ["video", "ids", "corner"])
    steps = [clip, T.PickOrientation("corner", "video", dim=1, masks="ids")]
    alone, shared = (
        WebdatasetDataModule(tmp_path, tmp_path, None, 4, None, steps, steps, n, timeout=60)
        for n in (0, 2)
    )
    batches = list(loader := alone.train_dataloader())
    assert loader.planned and len(loader) == 4
    assert_same(batches, list(shared.train_dataloader()))
    for batch in batches:
        assert batch["corner"].equal(batch["video"][:, :, 0, 0])
        assert batch["ids"].equal(batch["video"][..., 0])
    assert {key[-1] for key in keys(batches)} == {"0", "1"}
    assert {key[-1] for key in keys(alone.val_dataloader())} == {"0"}
    sample = {"__key__": "v", "video": videos[0], "ids": videos[0, ..., 0], "corner": np.eye(2)}
    with pytest.raises(ConfigError, match="from `mirror` to `masks`"):
        list(T.PickOrientation("corner", ["video", "ids"])([sample]))

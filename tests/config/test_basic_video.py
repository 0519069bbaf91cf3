"""The recipe `basic_video`, against whole videos that are prepared frame by frame."""

import numpy as np
import pytest
import torch

from ocl_data import from_config, write_shards
from ocl_data import preprocessing as P
from ocl_data.errors import ConfigError, TransformError
from tests.support.videos import encode, moving, played

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@pytest.fixture(scope="module")
def videos():
    """Of different lengths and sizes, with a mask for every third frame."""
    made = []
    for number, shape in enumerate([(13, 48, 64), (9, 80, 44), (6, 36, 36)]):
        data, labelled = encode(moving(*shape, number), keyint=4), np.arange(shape[0]) % 3 == 0
        ids = np.where(labelled[:, None, None], played(data)[..., 0] // 64, 255).astype(np.uint8)
        made.append({"video.mp4": data, "segmentations": ids, "labelled": labelled})
    return made


def module(folder, samples, *overrides):
    frames = {"video", "segmentations"} & {name.split(".")[0] for name in samples[0]}
    write_shards(samples, folder, frame_fields=sorted(frames))
    shards = [f"dataset.{split}_shards={folder}" for split in ("train", "val")]
    settings = ["dataset.num_workers=0", "dataset.batch_size=3", *shards, *overrides]
    return from_config("dataset=base", "recipe=basic_video", *settings)


@pytest.mark.parametrize(
    ("overrides", "frames", "size", "val_batches"),
    [([], 4, 224, 3), (["clips.n_frames=3", "clips.stride=2", "dataset.image_size=32"], 3, 32, 2)],
)
def test_clips_and_their_masks_match_the_frames(
    tmp_path, videos, overrides, frames, size, val_batches
):
    data = module(tmp_path, videos, *overrides)
    image, mask = (
        P.PrepareImage(size, crop="center", **IMAGENET),
        P.PrepareMask(size, crop="center"),
    )
    for loader, batches in ((data.train_dataloader(), 1), (data.val_dataloader(), val_batches)):
        assert loader.planned and len(loader) == batches
        for batch in loader:
            assert batch["video"].shape == (3, frames, 3, size, size)
            assert batch["video"].dtype == torch.float32
            for row, key in enumerate(batch["__key__"]):
                stored, numbers = videos[int(key.split("_")[0])], batch["frame_index"][row].numpy()
                wanted = torch.stack([image(f) for f in played(stored["video.mp4"])[numbers]])
                assert batch["video"][row].equal(wanted)
                ids = stored["segmentations"][numbers]
                assert batch["segmentations"][row].equal(mask(ids[..., None]))
                assert batch["labelled"][row].tolist() == (numbers % 3 == 0).tolist()
            assert (batch["segmentations"][~batch["labelled"]] == 255).all()


def test_a_split_without_masks_is_planned_and_evaluation_sees_each_frame_once(tmp_path, videos):
    data = module(tmp_path, [{"video.mp4": one["video.mp4"]} for one in videos])
    assert data.train_dataloader().planned and data.val_dataloader().planned
    batches = list(data.val_dataloader())
    assert set(batches[0]) == {"__key__", "batch_size", "video", "frame_index", "padding"}
    seen = torch.cat([batch["frame_index"][~batch["padding"]] for batch in batches])
    assert seen.tolist() == [*range(13), *range(9), *range(6)]


def test_a_short_video_is_named(tmp_path, videos):
    with pytest.raises(
        ConfigError, match=r"sample '0*2'.*6 frames, too few for 8.*clips.short=pad"
    ):
        module(tmp_path / "a", videos, "clips.n_frames=8").train_dataloader()
    data = module(tmp_path / "b", videos, "clips.n_frames=8", "clips.short=pad")
    assert next(iter(data.train_dataloader()))["padding"].sum() == 2


def test_masks_of_another_size_keep_their_ids_and_other_proportions_are_refused(tmp_path, videos):
    ids = videos[0]["segmentations"].astype(np.uint16) + 300
    large = videos[0] | {"segmentations": ids.repeat(2, 1).repeat(2, 2)}
    batch = next(iter(module(tmp_path / "a", [large], "dataset.image_size=48").val_dataloader()))
    assert np.array_equal(batch["segmentations"][0], ids[:4, :, 8:56])
    turned = videos[0] | {"segmentations": ids.swapaxes(1, 2)}
    with pytest.raises(TransformError, match="frames and proportions of 'video'"):
        list(module(tmp_path / "b", [turned]).val_dataloader())

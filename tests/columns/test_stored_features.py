import shutil

import numpy as np
import pytest
import torch
from torchvision import transforms as tv

from ocl_data import derive, open_shards, write_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError, MissingFieldError
from tests.support.data import picture, write_videos


def both_ways(sample):
    return {"features": torch.tensor([sample["image"][0, 0, 0], sample["image"][0, -1, 0]])}


PICK = T.PickOrientation(["features"], ["image"])


def on_image(function):
    return T.SimpleTransform({"image": function}, False)


@pytest.fixture(scope="module")
def aligned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aligned")
    write_shards(({"image.jpg": picture(seed=n)} for n in range(16)), folder)
    derive(folder, "f", both_ways, aligned_with="image", frame_fields=["features"])
    return folder


def loader(folder, *steps):
    return WebdatasetDataModule(
        folder, batch_size=16, train_transforms=steps, num_workers=0, fields=["features"]
    ).train_dataloader()


def test_features_are_flipped_with_their_image(aligned):
    [batch] = loader(aligned, PICK, on_image(P.PrepareImage(normalize=False)))
    assert torch.equal(batch["features"], batch["image"][:, 0, 0, 0])
    assert {key[-1] for key in batch["__key__"]} == {"0", "1"} and len(open_shards(aligned)) == 16


@pytest.mark.parametrize(
    "steps",
    [
        [PICK, on_image(P.PrepareImage(flip=True))],
        [PICK, on_image(tv.RandomCrop(4))],
        [T.PickOrientation(["features"]), on_image(P.NormalizeImage())],
        [
            T.Map(P.RenameFields({"image": "view"}), ["image"], False),
            T.Map(P.JointAugment(4, ["view"]), ["view"], False),
        ],
    ],
)
def test_a_chain_that_would_part_them_is_refused(aligned, steps):
    with pytest.raises(ConfigError, match="may flip or crop"):
        loader(aligned, *steps)


def test_copies_offspring_and_subsets_are_guarded_too(aligned, tmp_path):
    folder = shutil.copytree(aligned, tmp_path / "split")
    derive(folder, "small", lambda s: {"small": s["image"][::2, ::2]}, fields=["image"])
    derive(folder, "more", lambda s: {"more": np.diag(s["features"])}, fields=["features"])
    flip = P.PrepareImage(flip=True)
    for data, image, features in (
        (folder, "small", "features"),
        (folder, "image", "more"),
        (open_shards(folder)[:8], "image", "features"),
    ):
        steps = [T.SimpleTransform({image: flip}, False)]
        with pytest.raises(ConfigError, match="may flip or crop"):
            WebdatasetDataModule(data, train_transforms=steps, fields=[features]).train_dataloader()
    with pytest.raises(MissingFieldError, match="Did you mean 'image'"):
        derive(folder, "typo", lambda s: {"y": 1}, aligned_with="imgae")


def test_aligned_frames_can_be_sliced_together(tmp_path):
    write_videos(tmp_path)
    derive(tmp_path, "m", lambda s: {"m": s["video"][:, 0]}, aligned_with="video")
    steps = [T.SampleSlices(2, ["video", "m"])]
    for batch in WebdatasetDataModule(None, tmp_path, eval_transforms=steps).val_dataloader():
        assert torch.equal(batch["m"], batch["video"][:, 0])

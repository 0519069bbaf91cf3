import shutil

import numpy as np
import pytest
import torch
from torchvision import transforms as tv

from ocl_data import derive, from_config, open_shards, write_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError, MissingFieldError
from tests.support.data import absent, assert_same, cli, picture, write_videos
from tests.support.videos import encode, moving


def load(recipe, split):
    made = from_config(
        "dataset=coco", f"recipe={recipe}", "dataset.batch_size=5", "dataset.num_workers=0"
    )
    return getattr(made, f"{split}_dataloader")()


@pytest.fixture
def copy(coco, tmp_path, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    return shutil.copytree(coco, tmp_path / "coco2017")


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_resized_column_gives_the_same_batches_without_the_jpegs(copy, split):
    wanted = list(load("dinosaur_coco", split))
    cli("derive", copy / split, "resized", "resized_224", "--workers", 0)
    if split == "train":
        (copy / "train/shard-000000.tar").unlink()
    assert_same(list(load("dinosaur_coco_resized", split)), wanted)


@pytest.mark.slow
def test_stored_dino_features_match_a_direct_forward_pass(copy):
    from transformers import AutoModel

    try:
        model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    except OSError as error:
        absent(f"the model cannot be loaded: {error}")
    derive(copy / "val", "dino", "dino_features")
    shutil.rmtree(copy / "train")
    shutil.copytree(copy / "val", copy / "train")
    sides = {}
    for split in ("train", "val"):
        loader = load("dinosaur_coco_features", split)
        assert loader.planned
        for batch in loader:
            with torch.no_grad():
                direct = model(batch["image"]).last_hidden_state[:, 1:]
            assert batch["features"].dtype == torch.float16
            torch.testing.assert_close(batch["features"].float(), direct, rtol=2**-11, atol=2e-4)
            sides.setdefault(split, set()).update(key[-1] for key in batch["__key__"])
    assert sides == {"train": {"0", "1"}, "val": {"0"}}
    plain = next(iter(load("dinosaur_coco", "val")))
    stored = next(iter(loader))
    assert all(torch.equal(stored[name], plain[name]) for name in ("image", "instance_mask"))


@pytest.mark.slow
def test_stored_dino_features_of_videos_are_cut_and_flipped_with_their_clips(tmp_path, monkeypatch):
    from transformers import AutoModel

    try:
        model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    except OSError as error:
        absent(f"the model cannot be loaded: {error}")
    monkeypatch.setattr("ocl_data.preprocessing.features._FRAMES_AT_ONCE", 2)
    videos = ({"video.mp4": encode(moving(n, 48, 32 * n))} for n in (2, 5))
    write_shards(videos, tmp_path, frame_fields=["video"])
    derive(tmp_path, "dino", "dino_video_features")
    normalise = P.NormalizeImage([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = [
        T.SplitClips(2, ["dino_video", "dino_features"], step=1),
        T.PickOrientation(["dino_features"], mirror=["dino_video"], dim=1),
        T.SimpleTransform({"dino_video": normalise}, False),
    ]
    module = WebdatasetDataModule(tmp_path, batch_size=5, train_transforms=steps, num_workers=0)
    [batch] = clips = module.train_dataloader()
    assert clips.planned and {key[-1] for key in batch["__key__"]} == {"0", "1"}
    with torch.no_grad():
        direct = model(batch["dino_video"].flatten(0, 1)).last_hidden_state[:, 1:]
    stored = batch["dino_features"].flatten(0, 1).float()
    torch.testing.assert_close(stored, direct, rtol=2**-11, atol=2e-4)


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

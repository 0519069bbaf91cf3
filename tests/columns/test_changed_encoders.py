"""Stored features are those of one frozen model."""

import numpy as np
import pytest
import torch
from torch import nn

from ocl_data import precompute, update, write_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError


class Network(nn.Module):
    def __init__(self, layer, width=4):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, width, 4, 4), layer)

    def forward(self, pictures):
        return self.layers(pictures).flatten(2).mT

    def patches(self, pictures):
        return self(pictures)


def pixels(seed, frames=()):
    return np.random.default_rng(seed).integers(0, 256, (*frames, 8, 8, 3), np.uint8)


def write(folder, frames=()):
    samples = ({"__key__": str(n), "image": pixels(n, frames)} for n in range(4))
    write_shards(samples, folder, frame_fields=["image"] if frames else [])


def data(folder, model, version="v1", flip=True):
    return WebdatasetDataModule(
        folder,
        train_transforms=[T.SimpleTransform({"image": P.PrepareImage(8, flip=flip)}, False)],
        encoder=P.Encoder(model, version),
        batch_size=4,
        num_workers=0,
    )


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm2d(4)])
def test_features_are_never_those_of_training_mode(tmp_path, layer):
    write(tmp_path)
    network = Network(layer)
    with pytest.raises(ConfigError, match=r"\.eval\(\)"):
        precompute(data(tmp_path, lambda pictures: network(pictures)))
    precompute(module := data(tmp_path, network.patches))
    [batch] = module.train_dataloader()
    assert network.training
    assert torch.allclose(batch["features"].float(), network.eval()(batch["image"]), atol=2e-3)


@pytest.mark.parametrize(("frames", "flip"), [((), True), ((), False), ((3,), True)])
def test_other_weights_are_not_taken_for_the_stored_version(tmp_path, frames, flip):
    write(tmp_path, frames)
    first = Network(nn.Identity())
    columns = precompute(data(tmp_path, first, flip=flip))
    assert precompute(data(tmp_path, first, flip=flip)) == columns
    update(tmp_path, [{"__key__": "0", "image": pixels(9, frames)}])
    for other in Network(nn.Identity()), Network(nn.Identity(), width=6):
        with pytest.raises(ConfigError, match=r"another `encoder\.version`"):
            precompute(data(tmp_path, other, flip=flip))
    assert precompute(data(tmp_path, first, flip=flip)) == columns
    assert precompute(data(tmp_path, other, "v2", flip)) != columns


def test_a_target_that_takes_pictures_says_what_to_add(tmp_path):
    write(tmp_path)
    config = {"_target_": "torch.flatten", "start_dim": 2}
    with pytest.raises(ConfigError, match="_partial_=true"):
        precompute(data(tmp_path, config))
    assert precompute(data(tmp_path, config | {"_partial_": True}))

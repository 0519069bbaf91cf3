"""A clip must give what each of its frames would give alone, with the same random draws."""

import numpy as np
import pytest
import torch

from ocl_data import preprocessing as P
from tests.support.data import assert_same


def seeded(function, value, seed):
    torch.manual_seed(seed)
    return function(value)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("crop", [None, "center", "random", "random_resized"])
def test_prepare_image(crop, channels):
    clip = np.random.default_rng(0).integers(0, 256, (3, 30, 47, channels), np.uint8)
    prepare = P.PrepareImage(16, "bicubic", crop, flip=True, mean=0.4, std=0.2)
    for seed in range(4):
        frames = [seeded(prepare, frame, seed) for frame in clip]
        assert seeded(prepare, clip, seed).equal(torch.stack(frames))


@pytest.mark.parametrize(("length", "height", "width"), [(3, 20, 31), (12, 12, 12)])
@pytest.mark.parametrize("seed", range(4))
def test_joint_augment(length, height, width, seed):
    rng = np.random.default_rng(seed)
    clip = {
        "video": rng.integers(0, 256, (length, height, width, 3), np.uint8),
        "ids": rng.integers(0, 999, (length, height, width, 1), np.uint16),
        "planes": rng.random((length, length, height, width, 1)) < 0.5,
        "boxes": rng.uniform(0, 10, (length, 2, 4)),
        "flow": rng.normal(size=(length, height, width, 2)).astype(np.float32),
    }
    augment = P.JointAugment((10, 14), "video", ["ids", "planes"], "boxes", "flow")
    frames = [seeded(augment, {k: v[n] for k, v in clip.items()}, seed) for n in range(length)]
    wanted = {name: np.stack([frame[name] for frame in frames]) for name in clip}
    assert_same(seeded(augment, clip, seed), wanted)

    def plain(sample):
        return sample | {name: sample[name][..., 0] for name in ("ids", "planes")}

    assert_same(seeded(augment, plain(clip), seed), plain(wanted))

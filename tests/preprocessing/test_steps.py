import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from ocl_data import preprocessing as P
from ocl_data.errors import ConfigError, MissingExtraError
from tests.support.data import assert_same

sides = st.integers(1, 700)


@given(sides, sides, sides, sides)
def test_nearest_exact_picks_the_pixels_that_torch_picks(height, width, rows, columns):
    ramp = torch.arange(height * width, dtype=torch.float32).view(1, height, width)
    wanted = interpolate(ramp[None], (rows, columns), mode="nearest-exact")[0]
    assert torch.equal(P.ResizeNearestExact([rows, columns])(ramp), wanted)


@given(st.integers(0, 6), st.integers(0, 10**6), st.sampled_from([0.002, 0.05, 0.9]))
def test_instance_masks_may_be_resized_first_even_where_a_class_vanishes(count, seed, density):
    rng = np.random.default_rng(seed)
    sample = {
        "instance_mask": (rng.random((count, 20, 31, 1)) < density).astype(np.uint8),
        "instance_category": rng.integers(1, 5, count),
    }
    wanted = P.AddSegmentationMaskFromInstanceMask()(P.InstanceMasksToDenseMasks()(sample))
    del wanted["instance_category"]
    wanted = {name: P.PrepareMask(6, crop="center")(mask) for name, mask in wanted.items()}
    assert_same(P.PrepareInstanceMasks(6, "center")(sample), wanted)


def test_ids_become_planes_in_which_void_is_nowhere():
    planes = P.PrepareMask(kind="ids")(np.array([[[0], [2], [255]]], np.uint8))
    assert planes[:, 0].tolist() == [[1, 0, 0], [0, 0, 0], [0, 1, 0]]


def test_a_video_gets_one_crop_and_one_flip():
    frame = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    step = P.PrepareImage(8, crop="random", flip=True)
    for seed in range(6):
        torch.manual_seed(seed)
        video = step(np.stack([frame, frame]))
        torch.manual_seed(seed)
        assert_same(video, torch.stack([step(frame)] * 2))


@pytest.mark.parametrize("seed", range(12))
def test_joint_augmentation_keeps_everything_on_the_object(seed):
    """A square moves 6 pixels right and 4 down between two frames."""
    mask = np.zeros((2, 1, 60, 80, 1), np.uint8)
    mask[0, 0, 22:34, 30:44] = mask[1, 0, 26:38, 36:50] = 1
    sample = {
        "image": (255 * mask[:, 0]).repeat(3, axis=-1),
        "mask": mask,
        "boxes": np.array([[[30, 22, 14, 12], [-1] * 4], [[36, 26, 14, 12], [-1] * 4]], np.float32),
        "flow": np.broadcast_to(np.float32([4, 6]), (2, 60, 80, 2)),
    }
    torch.manual_seed(seed)
    made = P.JointAugment(
        [120, 100], masks=["mask", "absent"], boxes=["boxes"], flows=["flow"], scale=(0.7, 1)
    )(sample)
    assert ((made["image"][..., :1] > 127) != made["mask"][:, 0]).mean() < 0.002
    for frame in range(2):
        rows, columns = np.nonzero(made["mask"][frame, 0, ..., 0])
        box = [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
        np.testing.assert_allclose(made["boxes"][frame], [box, [-1] * 4], atol=1.01)
    moved = made["boxes"][1, 0, :2] - made["boxes"][0, 0, :2]
    np.testing.assert_allclose(made["flow"][0, 5, 5], moved[::-1], atol=1e-3)


def test_quantised_flow_must_be_dequantised_first():
    flow = np.array([[[0, 65535]]], np.uint16)
    sample = {
        "image": np.zeros((1, 1, 3), np.uint8),
        "flow": flow,
        "metadata": {"flow_range": [-2, 6]},
    }
    with pytest.raises(ConfigError, match="Dequantize"):
        P.JointAugment(1, flows=["flow"])(sample)
    assert_same(
        P.Dequantize("flow")(sample), {"image": sample["image"], "flow": np.float32([[[-2, 6]]])}
    )


def test_clip_tokens():
    assert P.TokenizeText(8)("a photo of a cat").tolist() == [
        49406,
        320,
        1125,
        539,
        320,
        2368,
        49407,
        0,
    ]
    assert P.TokenizeText(4, truncate=True)(["a photo of a cat"]).tolist() == [
        [49406, 320, 1125, 49407]
    ]
    with pytest.raises(RuntimeError, match="truncate"):
        P.TokenizeText(4)("a photo of a cat")


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(MissingExtraError, match=r"ocl_data\[audio\]"):
        P.DecodeAudio()


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_statistics_may_be_arrays(kind):
    normalised = P.NormalizeImage(kind([0.0, 0.5, 1.0]), kind([0.5] * 3))(np.zeros((1, 1, 3), "u1"))
    assert normalised.flatten().tolist() == [0, -1, -2]

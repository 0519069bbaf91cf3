"""Small splits in the layouts of COCO, VOC and MOVi, and models that are given no labels."""

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d

from ocl_data import write_shards

QUICK = ["dataset.num_workers=0", "dataset.image_size=16"]


def scene(seed, side=24):
    """A picture, and the ids of its up to three rectangles. Every fifth has none."""
    rng, ids = np.random.default_rng(seed), np.zeros((side, side), np.uint8)
    for number in range(1 + seed % 3 if seed % 5 != 4 else 0):
        top, left = rng.integers(0, side - 8, 2)
        ids[top : top + 8, left : left + 8] = number + 1
    colours = np.array([[40, 40, 40], [250, 0, 0], [0, 250, 0], [0, 0, 250]])
    return (colours[ids] + rng.integers(0, 6, (side, side, 3))).astype(np.uint8), ids


def coco_sample(seed, key):
    image, ids = scene(seed)
    found = np.unique(ids)[1:]
    fields = {
        "instance_mask": (ids == found[:, None, None])[..., None].view(np.uint8),
        "instance_category": found,
        "instance_iscrowd": np.zeros(len(found), bool),
    }
    return {"__key__": key, "image": image, **(fields if len(found) else {})}


def voc_sample(seed):
    image, ids = scene(seed)
    maps = dict.fromkeys(("segmentation-instance", "segmentation-class"), ids[..., None])
    return {"__key__": f"v{seed}", "image": image, **maps}


def movi_sample(seed):
    frames, ids = zip(*(scene(seed + 15 * t) for t in range(2 + seed)), strict=True)
    return {"video": np.stack(frames), "segmentations": np.stack(ids)[..., None]}


def write_datasets(prefix, count=11):
    samples = [coco_sample(seed, f"{seed:03d}") for seed in range(count)]
    write_shards(samples, prefix / "coco2017/val", samples_per_shard=4)
    write_shards(map(voc_sample, range(3)), prefix / "voc2012/val")
    frames = ["video", "segmentations"]
    write_shards(map(movi_sample, range(3)), prefix / "movi_c/val", frame_fields=frames)


def by_colour(batch):
    """A slot for the dark, and one for each colour, on a grid of 8."""
    pixels = batch["video"] if "video" in batch else batch["image"]
    grid = adaptive_avg_pool2d(pixels.flatten(0, -4), 8).unflatten(0, pixels.shape[:-3])
    masks = torch.cat([torch.zeros_like(grid[..., :1, :, :]), grid], -3)
    return masks.add(3).div(6).clamp(0, 1)


def at_random(batch):
    return torch.rand(len(batch["__key__"]), 3, 4, 4).softmax(1)

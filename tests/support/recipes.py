"""Tiny splits in the layouts of the shipped datasets, and comparisons of what loaders give."""

import copy

import numpy as np

from ocl_data import write_shards
from tests.support.data import assert_same, picture
from tests.support.videos import encode, moving

SIZES = [(43, 64), (50, 37), (24, 24), (31, 45)]


def _ints(rng, high, *shape):
    return rng.integers(0, high, shape, np.uint8)


def _coco(rng, n):
    size, count = SIZES[n % 4], n % 4
    sample = {"image.jpg": picture(*size, seed=int(rng.integers(1000))), "caption": ["a", "b c"]}
    objects = {
        "instance_mask": _ints(rng, 2, count, *size, 1),
        "instance_category": 1 + _ints(rng, 90, count),
        "instance_iscrowd": _ints(rng, 2, count),
    }
    return sample | (objects if count else {})


def _panoptic(rng, n):
    size = SIZES[n % 4]
    return {
        "image.jpg": picture(*size, seed=int(rng.integers(1000))),
        "panoptic_mask": (_ints(rng, 4, *size, 1) == np.arange(3)[:, None, None, None]).view("u1"),
        "panoptic_id": rng.permutation(3),
        "panoptic_isthing": _ints(rng, 2, 3),
        "panoptic_iscrowd": _ints(rng, 2, 3),
    }


def _voc(rng, n):
    ids = _ints(rng, 2 + n % 3, *SIZES[n % 4], 1)
    ids[:3] = 255
    return {
        "image.jpg": picture(*SIZES[n % 4], seed=int(rng.integers(1000))),
        "segmentation-instance": ids,
        "segmentation-class": ids | 16 * (ids > 0).view(np.uint8),
    }


def _clevr(rng, n):
    scene = {"image": _ints(rng, 256, 193, 200, 3), "mask": 255 * _ints(rng, 2, 3, 193, 200, 1)}
    return scene | {"visibility": np.float32(np.arange(11) < 5 + n % 4)}


def _clevrtex(rng, n):
    return {"image": _ints(rng, 256, 240, 320, 3), "mask": _ints(rng, 3 + n, 240, 320, 1)}


def _cater(rng, n):
    video = {"image": _ints(rng, 256, 7, 16, 16, 3), "mask": 255 * _ints(rng, 2, 7, 3, 16, 16, 1)}
    positions = np.ones((7, 11, 3))
    return video | {"camera_matrix": _ints(rng, 9, 7, 4, 4), "object_positions": positions}


def _movi(rng, n):
    video = {"video": _ints(rng, 256, 9, 20, 20, 3), "segmentations": _ints(rng, 5, 9, 20, 20, 1)}
    return video | {"backward_flow": rng.integers(0, 65536, (9, 20, 20, 2), np.uint16)}


def _frames(rng, n):
    length, size = 6 + n % 4, SIZES[n % 4]
    return length, size, [picture(*size, seed=int(rng.integers(1000))) for _ in range(length)]


def _davis(rng, n):
    length, size, files = _frames(rng, n)
    return {"video.jpg": files, "segmentations": _ints(rng, 2 + n % 3, length, *size, 1)}


def _ytvis(rng, n):
    length, size, files = _frames(rng, n)
    tracks = _ints(rng, 4, length, 1, *size, 1) == np.arange(1, 3 + n % 2)[:, None, None, None]
    crowds = np.arange(tracks.shape[1]) == 2
    return {"video.jpg": files, "segmentations": tracks.view("u1"), "instance_iscrowd": crowds}


def _clevrer(rng, n):
    video = encode(moving(14, 16, 32, int(rng.integers(1000))))
    return {"__key__": str(3835 + n), "video.mp4": video, "proposal_ids": _ints(rng, 4, 14, 8, 16)}


def _shapes(rng, n):
    return {"image": _ints(rng, 256, 20, 20, 3), "mask": 255 * _ints(rng, 2, 3, 20, 20, 1)}


# A dataset's config, with what makes its n-th sample.
DATASETS = {
    "coco": _coco,
    "coco_panoptic": _panoptic,
    "voc2012_trainaug": _voc,
    "clevr6": _clevr,
    "clevrtex": _clevrtex,
    "folder": _clevrtex,
    "cater_image": _cater,
    "cater": _cater,
    "movi_c_image": _movi,
    "movi_c": _movi,
    "davis": _davis,
    "videos": _davis,
    "ytvis2021": _ytvis,
    "movi_solid": _ytvis,
    "clevrer": _clevrer,
    "clevrer_masks": _clevrer,
    **dict.fromkeys(["shapes", "multi_dsprites", "objects_room", "tetrominoes"], _shapes),
}


def sample_of(dataset, number, seed=0):
    return {"__key__": str(number)} | DATASETS[dataset](
        np.random.default_rng([seed, number]), number
    )


def write_dataset(dataset, folder, count=4):
    """Returns the overrides that make it the training and the validation split."""
    samples = [sample_of(dataset, number) for number in range(count)]
    framed = ["video", "segmentations", "backward_flow", "proposal_ids"]
    framed = ["image", "mask"] if "cater" in dataset else framed
    stored = {name.partition(".")[0] for name in samples[0]}
    fields = [field for field in framed if field in stored]
    write_shards(samples, folder, samples_per_shard=3, frame_fields=fields)
    shards = [f"dataset.{split}_shards={folder}" for split in ("train", "val")]
    return [f"dataset={dataset}", *shards, "dataset.test_shards=null"]


def reopened(data, use_precomputed=None):
    """A copy of a DataModule, which opens its splits anew."""
    other = copy.deepcopy(data)
    other.use_precomputed = use_precomputed
    return other


def unread(data, split):
    """For each input of a split, the stored fields that precomputed columns replace."""
    return [set(getattr(one.source.reader(), "unread", ())) for one in data._open(split).inputs]


def assert_identical(got, wanted):
    """Batches with the same values, and with their fields in the same order."""
    assert wanted and [list(batch) for batch in got] == [list(batch) for batch in wanted]
    assert_same(got, wanted)

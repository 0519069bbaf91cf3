"""Segmentations, against a plain decoder of runs and against pycocotools' polygons."""

import itertools
import warnings

import cv2  # noqa: F401  Imported before the cap on memory is set.
import numpy as np
from pycocotools import mask as coco_mask

from ocl_data.convert.formats import rle
from tests.fuzz.mutate import mutate_bytes, mutate_json


def runs_of(text):
    runs, value, shift = [], 0, 0
    for code in (ord(character) - 48 for character in text):
        assert 0 <= code < 64
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= (code >> 4) << shift
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    assert not shift
    return runs


def expected(segmentation, height, width):
    """Fails for a segmentation that should have been refused."""
    if not segmentation:
        return np.zeros((height, width))
    if isinstance(segmentation, list):
        nested = segmentation if isinstance(segmentation[0], list) else [segmentation]
        parts = [np.array(part, float).ravel().tolist() for part in nested]
        encoded = (coco_mask.frPyObjects([part], height, width) for part in parts if len(part) > 5)
        masks = [coco_mask.decode(one)[..., 0] for one in encoded]
        return np.any([np.zeros((height, width)), *masks], axis=0)
    assert list(map(float, segmentation.get("size", [height, width]))) == [height, width]
    counts = segmentation["counts"]
    runs = runs_of(counts) if isinstance(counts, str) else list(map(float, counts))
    assert sum(runs) == height * width and all(run >= 0 and run == int(run) for run in runs)
    pixels = [number % 2 for number, run in enumerate(runs) for _ in range(int(run))]
    return np.reshape(pixels, (width, height)).T


def sound(rng, height, width):
    mask = np.random.default_rng(rng.randrange(2**32)).random((height, width)) < rng.random()
    match rng.randrange(3):
        case 0:
            counts = coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
        case 1:
            runs = [len(list(run)) for _, run in itertools.groupby(mask.T.ravel())]
            counts = [0] * int(mask[0, 0]) + runs
        case _:
            corners = (rng.randint(3, 6) for _ in range(rng.randint(1, 3)))
            return [[rng.uniform(-3, 20) for _ in range(2 * count)] for count in corners]
    return {"size": [height, width], "counts": counts}


def run_case(rng):
    height, width = rng.randint(1, 16), rng.randint(1, 16)
    segmentation = sound(rng, height, width)
    counts = segmentation["counts"] if isinstance(segmentation, dict) else None
    if isinstance(counts, str) and rng.random() < 0.7:
        changed = mutate_bytes(rng, bytes(ord(character) - 48 for character in counts))
        segmentation["counts"] = "".join(chr(48 + code % 65) for code in changed)
    elif counts and isinstance(counts, list) and rng.random() < 0.5:
        moved = rng.choice([1, 2, 0.5, 300, 2**32, 2**63])  # The sum stays right.
        counts[rng.randrange(len(counts))] += moved
        counts[rng.randrange(len(counts))] -= moved
    else:
        segmentation = mutate_json(rng, segmentation)
    try:
        rle.draw(segmentation, mask := np.zeros((height, width), np.uint8))
    except ValueError as error:  # Its callers put the file and the annotation before this.
        assert str(error).startswith(("its ", "a polygon")), error
        return "refused"
    assert np.array_equal(mask, expected(segmentation, height, width)), segmentation
    return "read"


def prepare(folder):
    warnings.filterwarnings("ignore", "__array__ implementation")
    return run_case

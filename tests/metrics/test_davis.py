"""J and F against their definitions, with a distance for every pair of boundary pixels."""

import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from ocl_data.errors import ConfigError
from ocl_data.metrics import PROTOCOLS, ObjectDiscovery, davis

DAVIS = PROTOCOLS["davis_unsupervised"]


def boundary(mask):
    edge = np.zeros_like(mask)
    edge[:, :-1] |= mask[:, :-1] != mask[:, 1:]
    edge[:-1] |= mask[:-1] != mask[1:]
    edge[:-1, :-1] |= mask[:-1, :-1] != mask[1:, 1:]
    return np.argwhere(edge)


def plain_pair(true, found):
    j = (true & found).sum() / (true | found).sum() if (true | found).any() else 1
    ours, theirs = boundary(true), boundary(found)
    if not (len(ours) and len(theirs)):
        return j, float(len(ours) == len(theirs))
    near = cdist(ours, theirs) <= math.ceil(0.008 * np.linalg.norm(true.shape))
    recall, precision = near.any(1).mean(), near.any(0).mean()
    return j, 2 * recall * precision / (recall + precision) if near.any() else 0


def plain(truth, best):
    """J and F of each object."""
    known = truth != 255
    objects = int((truth * known)[0].max())
    proposals = [(best == slot) & known for slot in range(max(best.max() + 1, objects))]
    means = np.array(
        [
            [np.mean(list(map(plain_pair, truth == n + 1, one)), 0) for n in range(objects)]
            for one in proposals
        ]
    ).reshape(len(proposals), objects, 2)
    return means[linear_sum_assignment(-means.mean(2))]


def update(metric, truth, best, slots=None, key="a", **more):
    masks = torch.tensor(best[:, None] == np.arange(slots or best.max() + 1)[:, None, None])
    batch = {"segmentations": torch.tensor(truth)[None], "protocol": [DAVIS.recipe]}
    metric.update(masks[None].float(), batch | {"__key__": [key]} | more)


def scored(truth, best, slots=None, protocol=DAVIS, **more):
    update(metric := ObjectDiscovery(protocol), truth, best, slots, **more)
    return [value.item() for value in metric.compute().values()]


def boxes(rng, shape, ids):
    """Some reach over the border, and some ids are absent from a frame."""
    masks = np.zeros(shape, np.uint8)
    for frame in masks:
        for number in (n for n in ids if rng.random() < 0.8):
            top, left = rng.integers(-4, shape[1:])
            frame[max(top, 0) : top + rng.integers(5, 12), max(left, 0) : left + 20] = number
    return masks


@pytest.mark.parametrize("shape", [(3, 12, 17), (2, 1, 9), (2, 9, 1), (2, 6, 400), (1, 260, 5)])
def test_drawn_videos(shape):
    rng, metric, every = np.random.default_rng(shape), ObjectDiscovery(DAVIS, per_sample=True), {}
    for objects, slots in [(1, 1), (2, 5), (4, 2), (9, 3), (3, 20), (10, 9)]:
        truth = boxes(rng, shape, [*range(1, objects + 1), 255])
        best = boxes(rng, shape, range(1, slots))
        best = np.where(rng.random(shape) < 0.02, 0, best) if slots % 2 else np.roll(truth, 2, 2)
        best = best % slots
        update(metric, truth, best, slots, key := f"{objects} {slots}")
        every[key] = plain(truth, best)
    for key, found in metric.per_sample.items():
        j, f = every[key].mean(0) if len(every[key]) else (math.nan, math.nan)
        assert list(found.values()) == pytest.approx([j, f, (j + f) / 2], nan_ok=True), key
    j, f = np.concatenate(list(every.values())).mean(0)
    assert [v.item() for v in metric.compute().values()] == pytest.approx([j, f, (j + f) / 2])


def test_the_tolerance_is_a_disc_of_eight_pixels_at_480p():
    bits = np.zeros((480, 854), np.uint8)
    bits[0, 853], bits[240, 0], bits[479, 400] = 1, 2, 128
    rows, columns = np.indices(bits.shape)
    discs = (
        bits[y, x] * ((rows - y) ** 2 + (columns - x) ** 2 <= 64) for y, x in np.argwhere(bits)
    )
    assert np.array_equal(davis._dilated(bits, 8), sum(discs))
    truth = np.zeros((1, 480, 854), np.uint8)
    truth[..., :400] = 1
    for shift, f in ((8, 1), (9, 0)):
        best = (np.indices(truth.shape)[2] >= 400 + shift).astype(np.uint8)
        assert scored(truth, best)[:2] == pytest.approx([400 / (400 + shift), f])


def test_objects_are_those_up_to_the_first_frames_highest():
    truth = np.array([[[0, 2, 2, 0, 0, 0]], [[0, 2, 2, 0, 3, 3]]], np.uint8)
    best = (truth == 2).astype(np.uint8)
    # The absent object 1 equals an empty slot, but one after the last that is used is no proposal.
    assert scored(truth, best * 2, 3) == [1, 1, 1]
    assert scored(truth, best, 3) == [0.5, 0.5, 0.5]
    assert scored(np.where(truth == 3, 2**40 + 2, truth.astype(int)), best * 2, 3) == [1, 1, 1]
    assert all(map(math.isnan, scored(truth * np.uint8([0, 1])[:, None, None], best)))


def test_void_is_erased_from_both_masks():
    truth = np.array([[[1, 1, 1, 255, 255, 255, 255, 0, 0]]], np.uint8)
    assert scored(truth, np.array([[[0, 0, 0, 0, 0, 0, 0, 1, 1]]])) == [1, 1, 1]


def test_limits_are_refused():
    truth = np.ones((1, 2, 2), np.uint8)
    assert scored(truth, truth * 19, 30) == [1, 1, 1]
    with pytest.raises(ConfigError, match="at most 20 proposals"):
        scored(truth, truth * 20)
    assert scored(truth, truth * 254, 255, replace(DAVIS, most_slots=None)) == [1, 1, 1]
    with pytest.raises(ConfigError, match="the id 300"):
        scored(truth.astype(int) * 300, truth)


def test_slots_have_the_proportions_of_the_masks_or_of_the_frames():
    batch = {"segmentations": torch.ones(1, 1, 8, 16).byte(), "protocol": [DAVIS.recipe]}
    metric, slots = ObjectDiscovery(DAVIS), torch.ones(1, 1, 1, 4, 4)
    with pytest.raises(ConfigError, match="proportions of 8x16"):
        metric.update(slots, batch | {"video": torch.zeros(1, 1, 3, 8, 16)})
    metric.update(slots, batch | {"video": torch.zeros(1, 1, 3, 8, 8)})
    assert metric.compute()["j"] == 1


def test_memory_does_not_grow_with_the_frames(monkeypatch):
    monkeypatch.setattr("ocl_data.metrics.masks._CPU_VALUES", 1 << 16)
    truth, peaks = boxes(np.random.default_rng(0), (1, 128, 256), [1, 2]), []
    slots = torch.rand(1, 1, 3, 4, 8, generator=torch.Generator().manual_seed(0))
    for frames in (4, 4, 60):
        ids = torch.tensor(truth).expand(1, frames, -1, -1)
        metric, batch = ObjectDiscovery(DAVIS), {"segmentations": ids, "protocol": [DAVIS.recipe]}
        tracemalloc.start()
        metric.update(slots.expand(-1, frames, -1, -1, -1), batch)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 10 * truth.size

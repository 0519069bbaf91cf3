import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import interpolate

from ocl_data import metrics
from ocl_data.errors import ConfigError


def drawn(seed, large=False):
    """Ids and an ignore mask. The truth is mostly background, and the prediction is related."""
    rng = np.random.default_rng(seed)
    shape = (1, 12, 224, 224) if large else rng.integers(1, 9, rng.choice([3, 4]))
    values = np.append(0, rng.choice(rng.choice([9, 255, 2**24]), rng.integers(1, 8)))
    places = rng.integers(0, len(values), shape) * (rng.random(shape) < rng.choice([0.05, 0.9]))
    noise = rng.integers(0, rng.integers(1, 9), shape)
    predicted = np.where(rng.random(shape) < rng.choice([0.02, 0.5]), noise, places % 5)
    truth = values[places].astype(np.uint8 if values.max() < 256 else np.int32)
    return truth, predicted, rng.random(shape) < rng.choice([0, 0.2])


def plain(truth, predicted):
    """From the definitions, on the pixels of one sample."""
    objects, slots = [n for n in np.unique(truth) if n], np.unique(predicted)
    pairs = itertools.product((truth == n for n in objects), [predicted == k for k in slots])
    iou = np.reshape([(a & b).sum() / (a | b).sum() for a, b in pairs], (len(objects), len(slots)))
    found = {"ari": adjusted_rand_score(truth, predicted) if len(truth) else math.nan}
    if not objects:
        return found | dict.fromkeys(["fg_ari", "mbo", "miou"], math.nan)
    return found | {
        "fg_ari": adjusted_rand_score(truth[truth > 0], predicted[truth > 0]),
        "mbo": iou.max(1).mean(),
        "miou": iou[linear_sum_assignment(-iou)].sum() / len(objects),
    }


def check(truth, predicted, ignore, per_frame=False):
    lead = truth.shape[: 1 + per_frame]
    wanted = [plain(truth[n][~ignore[n]], predicted[n][~ignore[n]]) for n in np.ndindex(lead)]
    masks = [torch.from_numpy(mask) for mask in (truth, predicted, ignore)]
    for name in wanted[0]:
        found = getattr(metrics, name)(*masks, per_frame=per_frame, video=truth.ndim == 4)
        expected = np.reshape([one[name] for one in wanted], lead)
        np.testing.assert_allclose(found, expected, atol=1e-12, err_msg=name, strict=True)


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.booleans())
def test_scores_equal_those_of_scikit_learn_and_scipy(seed, per_frame):
    masks = drawn(seed)
    check(*masks, per_frame and masks[0].ndim == 4)


@settings(max_examples=4)
@given(st.integers(0, 2**32))
def test_whole_videos_do_not_overflow(seed):
    truth, predicted, ignore = drawn(seed, large=True)
    assert math.comb(int((~ignore).sum()), 2) > 2**32
    check(truth, predicted, ignore)


def test_the_background_can_count_as_an_object():
    truth, predicted = torch.tensor([[[0, 0, 0, 1]]]), torch.tensor([[[5, 5, 5, 5]]])
    assert metrics.mbo(truth, predicted, background=True).item() == (3 / 4 + 1 / 4) / 2
    assert metrics.miou(truth, predicted, background=True).item() == 3 / 4 / 2


def test_panoptic_counts_are_pooled_and_crowds_excuse_a_slot():
    truth = torch.tensor([[[1, 1, 1, 2, 0, 0]], [[1, 1, 2, 2, 2, 2]]])
    predicted = torch.tensor([[[0, 0, 0, 0, 3, 3]], [[1, 1, 1, 1, 2, 2]]])
    # One match, of IoU 3/4. The second image has an IoU of exactly 1/2 twice, so none.
    expected = {"pq": 0.75 / (1 + 5 / 2), "sq": 0.75, "rq": 1 / (1 + 5 / 2)}
    assert metrics.panoptic_quality(truth, predicted) == pytest.approx(expected)


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.sampled_from([1, 3, 7, 255, 300]), st.booleans())
def test_slot_ids_equal_torchs_argmax_also_at_ties(seed, count, hard):
    generator = torch.Generator().manual_seed(seed)
    slots = torch.rand((2, count, 4, 6), generator=generator)
    slots = slots.round() if hard else slots
    wanted = interpolate(slots, (18, 27), mode="bilinear").argmax(1)
    given_slots = slots.contiguous(memory_format=torch.channels_last).requires_grad_()
    assert torch.equal(metrics.slots_to_ids(given_slots, (18, 27)).long(), wanted)


def test_planes_become_ids_and_an_overlap():
    planes = torch.tensor([[[7, 7, 0, 0]], [[0, 9, 9, 0]]])
    ids, overlap = metrics.planes_to_ids(planes)
    assert (ids.tolist(), overlap.tolist()) == ([[1, 2, 2, 0]], [[False, True, False, False]])


@pytest.mark.parametrize(
    ("truth", "predicted", "message"),
    [
        (torch.zeros(2, 4, 4), torch.zeros(2, 4, 4).long(), "integer ids"),
        (torch.zeros(2, 4, 4).long(), torch.zeros(2, 3, 4, 4), "slots_to_ids"),
        (-torch.ones(2, 4, 4).long(), torch.zeros(2, 4, 4).long(), "the id -1"),
    ],
)
def test_bad_masks_are_named(truth, predicted, message):
    with pytest.raises(ConfigError, match=message):
        metrics.ari(truth, predicted)


def test_planes_are_not_taken_for_frames():
    ids = torch.randint(0, 3, (2, 4, 8, 8), generator=torch.Generator().manual_seed(0))
    one_hot = torch.nn.functional.one_hot(ids[:, 0])
    first = one_hot.movedim(-1, 1)
    for planes in (
        one_hot,
        first,
        first[:, 1:],
        first.bool(),
        255 * first,
        first.cumsum(1) * first,
    ):
        with pytest.raises(ConfigError, match=r"plane per object.*planes_to_ids.*video=True"):
            metrics.mbo(planes, planes.roll(1, 1))
    for video in (ids, torch.ones_like(ids[:, :1])):
        assert metrics.ari(video, video).tolist() == [1, 1]
    assert metrics.ari(ids % 2, ids % 2, video=True).tolist() == [1, 1]


def test_planes_that_cover_the_picture_need_to_be_told_of_a_background():
    planes = torch.tensor([[[[1, 0, 0]], [[0, 1, 1]]], [[[0, 0, 0]]] * 2])
    with pytest.raises(ConfigError, match="background=True"):
        metrics.planes_to_ids(planes)
    assert metrics.planes_to_ids(planes, background=True)[0][0].tolist() == [[0, 1, 1]]
    assert metrics.planes_to_ids(planes, background=False)[0][0].tolist() == [[1, 2, 2]]


def test_memory_grows_with_neither_frames_nor_the_size_of_ids(monkeypatch):
    """Tables are tensors, whose memory tracemalloc does not see, so this counts those alive."""
    alive, most, bincount = [], [], torch.Tensor.bincount

    def noting(index, minlength):
        table = bincount(index, minlength=minlength)
        alive.append((StorageWeakRef(table.untyped_storage()), len(table)))
        most.append(sum(size for storage, size in alive if not storage.expired()))
        return table

    monkeypatch.setattr(torch.Tensor, "bincount", noting)
    ids = torch.arange(600).view(1, 1, 20, 30).expand(1, 12, 20, 30)
    for scale in (1, 2**40):
        assert metrics.mbo(ids * scale, ids * scale).item() == 1
    assert len(most) == 24 and max(most) <= 3 * 2 * 600 * 600

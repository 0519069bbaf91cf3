import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchmetrics import MetricCollection

import ocl_data
from ocl_data import metrics
from ocl_data.errors import ConfigError, MissingFieldError
from ocl_data.loading.collate import collate
from ocl_data.metrics import PROTOCOLS, ObjectDiscovery, Protocol
from tests.metrics.validating import PROTOCOL, scene
from tests.support.data import python
from tests.support.ranks import free_port


def scored(protocol, batches):
    metric = ObjectDiscovery(protocol)
    for batch in batches:
        metric.update(batch["slots"], batch)
    return {name: value.item() for name, value in metric.compute().items()}


@settings(max_examples=25)
@given(st.integers(0, 2**16), st.integers(2, 7), st.sampled_from(sorted(PROTOCOLS)))
def test_batch_size_order_and_padded_frames_change_no_bit(seed, size, name):
    protocol = replace(PROTOCOLS[name], size=None, recipe=None, video=True, instances="ids")
    samples = [scene(seed + n) for n in range(7)]
    alone = scored(protocol, (collate([sample], pad=False) for sample in samples))
    batches = [collate(samples[::-1][n : n + size], pad=True) for n in range(0, 7, size)]
    assert scored(protocol, batches) == alone


def test_padding_and_unlabelled_frames_are_left_out():
    sample = scene(1, frames=4)
    batch = collate([sample, scene(2, frames=4)], pad=False)
    batch["labelled"][0, 1] = False
    batch["padding"] = torch.tensor([[False, False, False, True], [True] * 4])
    kept = collate([{name: value[[0, 2]] for name, value in sample.items()}], pad=False)
    assert scored(PROTOCOL, [batch]) == scored(PROTOCOL, [kept])
    batch["padding"], batch["labelled"][0, 3] = torch.tensor([False, True]), False
    assert scored(PROTOCOL, [batch]) == scored(PROTOCOL, [kept])


def test_an_own_protocol_agrees_with_the_functions():
    batch = collate([scene(n, frames=3) for n in range(4)], pad=False)
    batch["ids"][batch["ignore_mask"]] = 255
    names = ("ari", "fg_ari", "mbo", "miou")
    scores = (*names, *(f"image_{name}" for name in names))
    found = scored(Protocol(scores, video=True, instances="ids", void=255), [batch])
    masks = batch["ids"], metrics.slots_to_ids(batch["slots"], (12, 12)), batch["ignore_mask"]
    for name, value in found.items():
        function = getattr(metrics, name.removeprefix("image_"))
        wanted = function(*masks, per_frame=name.startswith("image_")).nanmean()
        assert value == pytest.approx(wanted.item(), abs=1e-9), name


@pytest.mark.slow
def test_one_two_and_three_ranks_give_equal_scores(tmp_path):
    """The ranks get unequal numbers of samples, and of batches."""
    samples = [scene(n) for n in range(11)]
    for count in (11, 4):
        ocl_data.write_shards(samples[:count], tmp_path / str(count), samples_per_shard=4)
    wanted = [scored(PROTOCOL, [collate(samples[:count], pad=True)]) for count in (11, 4)]
    for ranks in (1, 2, 3):
        environment = {"MASTER_PORT": str(free_port())}
        result = python("tests/metrics/validating.py", str(tmp_path), str(ranks), env=environment)
        assert result.returncode == 0, result.stderr
        for rank in range(ranks):
            assert json.loads((tmp_path / f"{ranks}-{rank}.json").read_text()) == wanted


def spot_batch(**changes):
    ids = torch.ones(2, 320, 320, dtype=torch.uint8)
    batch = {"instance_mask": ids, "class_mask": ids, "ignore_mask": ids == 0}
    batch |= {"protocol": ["spot_coco"] * 2, **changes}
    return {name: value for name, value in batch.items() if value is not None}


@pytest.mark.parametrize(
    ("shape", "changes", "message"),
    [
        ((2, 7, 196), {}, r"are \(2, 7, 196\), and must be B,K,h,w.*unflatten"),
        ((3, 7, 14, 14), {}, r"here \(2, K, h, w\)"),
        ((2, 14, 14, 7), {}, "K comes before"),
        ((2, 7, 1, 14, 14), {}, "must be B,K,h,w"),
        ((2, 7, 14, 14), {"protocol": ["dinosaur_coco_320"] * 2}, "from recipe=dinosaur_coco_320"),
        ((2, 7, 14, 14), {"protocol": None}, "another recipe, or from training"),
        ((2, 7, 14, 14), {"class_mask": None}, "reads 'class_mask', but the batch has only"),
        ((2, 7, 14, 14), {"class_mask": torch.ones(2, 224, 224).byte()}, "masks of 320x320"),
        ((2, 7, 14, 14), {"instance_mask": torch.ones(2, 3, 320, 320).byte()}, "planes_to_ids"),
    ],
)
def test_what_does_not_fit_is_named_and_not_counted(shape, changes, message):
    metric = ObjectDiscovery("spot_coco")
    with pytest.raises((ConfigError, MissingFieldError), match=message):
        metric.update(torch.rand(shape), spot_batch(**changes))
    assert not metric.counts.any()


def test_nan_is_refused_and_logits_get_a_warning():
    with pytest.raises(ConfigError, match="NaN"):
        ObjectDiscovery("spot_coco").update(torch.full((2, 7, 14, 14), torch.nan), spot_batch())
    with pytest.warns(UserWarning, match="after the softmax"):
        ObjectDiscovery("spot_coco").update(-torch.ones(2, 7, 14, 14), spot_batch())


def test_unknown_names_get_a_suggestion():
    with pytest.raises(ConfigError, match="Did you mean 'spot_coco'"):
        ObjectDiscovery("spot-coco")
    with pytest.raises(ConfigError, match="Did you mean 'fg_ari'"):
        Protocol(("fgari",))


IDS = torch.tensor([[[1, 1], [2, 255]]], dtype=torch.uint8)
SLOTS = torch.tensor([[[[1.0, 0], [0, 0]], [[0, 1], [1, 1]]]])
FULL, EMPTY = ({"slots": SLOTS, "instance_mask": ids} for ids in (IDS, IDS * 0))


def test_a_collection_keeps_apart_protocols_that_agree_on_the_first_batch():
    protocols = {"a": Protocol(), "b": Protocol(without_objects="one"), "c": Protocol()}
    collection = MetricCollection({name: ObjectDiscovery(p) for name, p in protocols.items()})
    for batch in (FULL, EMPTY, EMPTY):
        collection.update(SLOTS, batch)
    found = collection.compute()
    assert found["a_fg_ari"] != found["b_fg_ari"]
    for name, protocol in protocols.items():
        assert found[f"{name}_fg_ari"] == scored(protocol, [FULL, EMPTY, EMPTY])["fg_ari"]


def test_it_goes_on_after_a_reset_in_inference_mode():
    metric = ObjectDiscovery(Protocol())
    with torch.inference_mode():
        metric.update(SLOTS, EMPTY)
        metric.reset()
    metric.update(SLOTS, FULL)
    assert metric(SLOTS, FULL) == metric.compute() == scored(Protocol(), [FULL])


def test_a_run_without_any_object_gets_a_warning():
    with pytest.warns(UserWarning, match="None of the 2 scored samples.*--fill-boxes"):
        scored(Protocol(without_objects="one"), [EMPTY, EMPTY])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scored(Protocol(), [EMPTY, FULL, EMPTY])


def test_void_is_compared_as_a_number():
    assert scored(Protocol(void=-1), [FULL]) == scored(Protocol(), [FULL])
    wide = FULL | {"instance_mask": IDS.numpy().astype(np.uint16)}
    assert scored(Protocol(void=255), [wide]) == scored(Protocol(void=255), [FULL])
    with pytest.raises(ConfigError, match="`void` is one id"):
        Protocol(void=[254, 255])


def test_ids_planes_and_soft_masks_are_not_taken_for_each_other():
    with pytest.raises(ConfigError, match="look like ids"):
        scored(Protocol(), [FULL | {"slots": IDS[:, None]}])
    with pytest.raises(ConfigError, match="look like a plane per object"):
        metrics.fg_ari(SLOTS.bool(), SLOTS.bool())
    with pytest.raises(ConfigError, match="are soft masks"):
        metrics.planes_to_ids(SLOTS.softmax(1))
    with pytest.raises(ConfigError, match="end in an axis of 1"):
        metrics.planes_to_ids(SLOTS[..., None])


def test_the_functions_take_mirrored_arrays():
    truth, slots = IDS.numpy()[..., ::-1], SLOTS.numpy()[..., ::-1]
    predicted = metrics.slots_to_ids(slots, (2, 2))
    assert metrics.planes_to_ids(slots)[0].equal(predicted + 1)
    assert metrics.mbo(truth, predicted) == metrics.mbo(IDS, SLOTS.argmax(1))

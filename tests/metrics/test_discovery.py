import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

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

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchmetrics import MetricCollection

import ocl_data
from ocl_data import metrics
from ocl_data.errors import ConfigError, DataError, MissingFieldError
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


def per_sample(protocol, batches):
    metric = ObjectDiscovery(protocol, per_sample=True)
    for batch in batches:
        metric(batch["slots"], batch)
    return metric.per_sample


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
    samples, wanted = [{"__key__": str(n), **scene(n)} for n in range(11)], []
    for count in (11, 4):
        ocl_data.write_shards(samples[:count], tmp_path / str(count), samples_per_shard=4)
        batch = collate(samples[:count], pad=True)
        wanted += [scored(PROTOCOL, [batch]), str(per_sample(PROTOCOL, [batch]))]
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


def test_nan_and_logits_that_would_be_enlarged_are_refused():
    with pytest.raises(ConfigError, match="NaN"):
        ObjectDiscovery("spot_coco").update(torch.full((2, 7, 14, 14), torch.nan), spot_batch())
    with pytest.raises(ConfigError, match="after the softmax"):
        ObjectDiscovery("spot_coco").update(-torch.ones(2, 7, 14, 14), spot_batch())
    assert scored(Protocol(), [FULL | {"slots": 9 * SLOTS - 4}]) == scored(Protocol(), [FULL])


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


def test_a_paper_that_counts_empty_images_as_one_refuses_a_run_of_only_those():
    metric, slots = ObjectDiscovery("spot_coco"), torch.ones(2, 1, 2, 2)
    empty = torch.zeros(2, 320, 320, dtype=torch.uint8)
    assert metric(slots, spot_batch(instance_mask=empty, class_mask=empty))["fg_ari"] == 1
    with pytest.raises(DataError, match=r"None of the 2 scored samples.*--fill-boxes"):
        metric.compute()
    metric.update(slots, spot_batch())
    assert metric.compute()["fg_ari"] == 1
    assert math.isnan(scored(Protocol(), [EMPTY])["fg_ari"])


def test_each_sample_is_kept_once_with_the_scores_that_it_has_alone():
    samples = [{"__key__": f"é\n{n}", **scene(n)} for n in range(5)]
    samples[1]["labelled"][:] = False
    batch = collate([*samples, samples[0], samples[2] | {"__key__": "filler"}], pad=True)
    found = per_sample(PROTOCOL, [batch | {"padding": torch.arange(7) == 6}])
    assert list(found) == [sample["__key__"] for sample in samples]
    for sample in samples:
        alone = scored(PROTOCOL, [collate([sample], pad=False)])
        np.testing.assert_equal(found[sample["__key__"]], alone)
    assert all(map(math.isnan, found["é\n1"].values()))
    with pytest.raises(DataError, match="'a' was scored twice"):
        per_sample(Protocol(), [one | {"__key__": ["a"]} for one in (FULL, EMPTY)])
    with pytest.raises(MissingFieldError, match="__key__"):
        per_sample(Protocol(), [FULL])


@pytest.mark.parametrize("first", [5, 26000, 2**40])
def test_empty_ids_count_alike_for_any_size_of_id_and_of_batch(first):
    protocol, ids = Protocol(("mbo", "miou"), keep_empty_ids=True), torch.tensor([[[1, 2], [2, 2]]])
    batches = [{"slots": SLOTS, "instance_mask": one} for one in (ids, ids + first - 1)]
    joined = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    assert scored(protocol, [joined]) == scored(protocol, batches)
    assert scored(protocol, batches[1:])["mbo"] == pytest.approx(2 / (first + 1), abs=1e-10)


def test_the_batchs_kinds_say_what_is_void_and_what_is_a_background_plane():
    def with_kind(mask, kind):
        return [FULL | {"instance_mask": mask, "__kinds__": {"instance_mask": kind}}]

    void = scored(Protocol(void=255), [FULL])
    assert scored(Protocol(), with_kind(IDS[..., None], "ids:void=255")) == void
    planes = torch.stack([n == IDS for n in (1, 2, 255)], 1)
    assert scored(Protocol(), with_kind(planes, "planes")) == scored(Protocol(), [FULL]) != void
    wanted = scored(Protocol(), [FULL | {"instance_mask": IDS * (IDS != 1)}])
    assert scored(Protocol(), with_kind(planes.float(), "planes:background")) == wanted
    assert scored(Protocol(), with_kind(IDS * (IDS != 1), "planes:background")) == wanted
    overlapping = planes[:, :2] | planes[:, 2:]
    assert scored(Protocol(), with_kind(overlapping, "planes")) == void
    with pytest.raises(ConfigError, match="of the kind depth"):
        scored(Protocol(), with_kind(IDS, "depth"))


def test_padded_pixels_are_refused_and_padded_frames_left_out():
    with pytest.raises(ConfigError, match=r"padded \(1, 2\) to \(2, 2\)"):
        scored(Protocol(), [FULL | {"__shapes__": {"instance_mask": [(1, 2)]}}])
    samples = [scene(1, frames=1), scene(2, frames=3)]
    protocol, batch = replace(PROTOCOL, without_objects="one"), collate(samples, pad=True)
    wanted = scored(protocol, [batch])
    del batch["labelled"]
    shapes = {"ids": [sample["ids"].shape for sample in samples]}
    assert scored(protocol, [batch | {"__shapes__": shapes}]) == wanted


def test_void_is_compared_as_a_number():
    assert scored(Protocol(void=-1), [FULL]) == scored(Protocol(), [FULL])
    wide = FULL | {"instance_mask": IDS.numpy().astype(np.uint16)}
    assert scored(Protocol(void=255), [wide]) == scored(Protocol(void=255), [FULL])
    with pytest.raises(ConfigError, match="`void` is one id"):
        Protocol(void=[254, 255])


def test_ids_planes_and_soft_masks_are_not_taken_for_each_other():
    with pytest.raises(ConfigError, match="look like ids"):
        scored(Protocol(), [FULL | {"slots": IDS[:, None]}])
    with pytest.raises(ConfigError, match="could be a plane per object"):
        metrics.fg_ari(SLOTS.bool(), SLOTS.bool())
    with pytest.raises(ConfigError, match="are soft masks"):
        metrics.planes_to_ids(SLOTS.softmax(1))
    with pytest.raises(ConfigError, match="end in an axis of 1"):
        metrics.planes_to_ids(SLOTS[..., None])


def test_the_functions_take_mirrored_arrays():
    truth, slots = IDS.numpy()[..., ::-1], SLOTS.numpy()[..., ::-1]
    predicted = metrics.slots_to_ids(slots, (2, 2))
    assert metrics.planes_to_ids(slots, False)[0].equal(predicted + 1)
    assert metrics.mbo(truth, predicted) == metrics.mbo(IDS, SLOTS.argmax(1))

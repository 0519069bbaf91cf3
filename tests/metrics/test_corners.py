"""Made-up scenes, with the masks and scores that each paper's own code gave."""

import functools
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from ocl_data import metrics
from ocl_data.metrics import PROTOCOLS, ObjectDiscovery

NAMES = [name for name, protocol in PROTOCOLS.items() if protocol.ignore]
planes_to_ids = functools.partial(metrics.planes_to_ids, background=False)


@pytest.fixture(scope="module")
def corners(shared):
    folder = shared / "peer-golden/metrics-corners"
    arrays = (dict(np.load(folder / name)) for name in ("tensors.npz", "slots.npz"))
    return json.loads((folder / "expected.json").read_text()), *arrays


def as_batch(tensors, key, name):
    prefix = f"{key}/{name}/"
    own = {
        n.removeprefix(prefix): torch.tensor(v) for n, v in tensors.items() if n.startswith(prefix)
    }
    if "class_mask" in own:
        masks = own["instance_mask"], own["ignore_mask"], own["class_mask"]
    elif "segment" in own:
        masks = planes_to_ids(own["segment"][1:])[0], ~own["segment"].any(0)
    elif "panoptic_mask" in own:
        masks = planes_to_ids(own["panoptic_mask"])[0], own["panoptic_ignore_mask"]
    elif "segmentations" in own:
        masks = planes_to_ids(own["segmentations"])
    else:
        masks = *planes_to_ids(own["instance_mask"]), own["segmentation_mask"].amax(0)
    fields = zip(("instance_mask", "ignore_mask", "class_mask"), masks, strict=False)
    return {field: mask.view(1, *mask.shape[-2:]) for field, mask in fields} | {"protocol": [name]}


def scored(corners, name, keys, **changes):
    metric = ObjectDiscovery(replace(PROTOCOLS[name], size=None, **changes))
    for key in keys:
        metric.update(torch.tensor(corners[2][key])[None], as_batch(corners[1], key, name))
    return {score: value.item() for score, value in metric.compute().items()}


@pytest.mark.parametrize("name", NAMES)
def test_scores_equal_the_papers(corners, name):
    expected = corners[0]
    assert scored(corners, name, expected["keys"]) == pytest.approx(
        expected["scores"][name], abs=1e-6
    )
    for key in expected["keys"]:
        wanted = {
            n: math.nan if v is None else v for n, v in expected["per_sample"][key][name].items()
        }
        found = scored(corners, name, [key], all_skipped=None)
        assert found == pytest.approx(wanted, abs=1e-6, nan_ok=True), key
    for score, value in expected["when_all_skipped"][name].items():
        keys = [key for key, one in expected["per_sample"].items() if one[name][score] is None]
        assert scored(corners, name, keys)[score] == pytest.approx(float(value), nan_ok=True)


def test_an_overflow_is_not_reproduced(corners):
    for key, bug in corners[0]["peer_bugs"].items():
        found = scored(corners, bug["protocol"], [key])[bug["metric"]]
        assert found == pytest.approx(bug["correct"], abs=1e-9)

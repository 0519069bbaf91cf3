"""What OCLF returned for small inputs, class by class."""

import builtins
import json
import pickle

import numpy as np
import pytest
import torch
import torchvision

import ocl_data
from tests.support.data import assert_same


def named(name):
    first, *rest = name.split(".")
    found = torchvision if first == "torchvision" else getattr(ocl_data, first)
    for part in rest:
        found = getattr(found, part)
    return found


def build(value, arrays):
    if isinstance(value, list):
        return [build(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    markers = {
        "$numpy": lambda name: arrays[name],
        "$torch": lambda name: torch.from_numpy(arrays[name]),
        "$bytes": lambda name: arrays[name].tobytes(),
        "$tuple": lambda items: tuple(build(items, arrays)),
        "$lambda": eval,
        "$object": lambda name: named(name)(**build(value["kwargs"], arrays)),
        "$interpolation": lambda name: torchvision.transforms.InterpolationMode[name.upper()],
    }
    for marker in markers.keys() & value.keys():
        return markers[marker](value[marker])
    return {name: build(item, arrays) for name, item in value.items()}


def check(case, arrays):
    args = build(case["args"], arrays)

    def run():
        step = named(case["class"])(**build(case["kwargs"], arrays))
        if "$lambda" not in json.dumps(case["kwargs"]):
            step = pickle.loads(pickle.dumps(step))
        return list(step(*args)) if case["class"].startswith("transforms") else step(*args)

    if "raises" in case:
        with pytest.raises(getattr(builtins, case["raises"])):
            run()
        return
    assert_same(run(), build(case["expected"], arrays), case.get("atol", 0))
    assert_same(args, build(case["args"], arrays))  # No step of ours changes its input.


def test_all_golden_cases(shared, subtests, monkeypatch):
    cases = json.loads((shared / "oclf-golden/cases.json").read_text())["cases"]
    assert len(cases) > 150
    with np.load(shared / "oclf-golden/arrays.npz") as arrays:
        for case in cases:
            with subtests.test(case["id"]), monkeypatch.context() as patch:
                for name, value in case.get("env", {}).items():
                    patch.setenv(name, value)
                check(case, arrays)

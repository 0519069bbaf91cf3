"""Calls that would give another score than the one that they seem to ask for."""

import pytest
import torch

from ocl_data import evaluate
from ocl_data.errors import ConfigError
from tests.evaluation.scenes import QUICK, by_colour


def test_a_module_that_a_function_calls_is_in_eval_mode_meanwhile(scenes, results):
    network = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Identity().eval())
    overrides = [*QUICK, "dataset.eval_batch_size=4"]
    found = evaluate(lambda batch: network(by_colour(batch)), "spot_coco", overrides)
    assert found.scores["spot_coco"] == results.scores["spot_coco"]
    network(torch.ones(1))  # No hook is left.
    assert [part.training for part in network.modules()] == [True, True, False]


def test_other_rules_cannot_take_a_papers_name():
    with pytest.raises(ConfigError, match="a name of your own"):
        evaluate(by_colour, {"spot_coco": "videosaur_coco"})

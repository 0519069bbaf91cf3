import json
import sys

import pytest

from tests.support.data import python

CASES = {"rle": 20_000, "tfrecord": 10_000, "index": 1500, "manifest": 2500}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
@pytest.mark.parametrize("target", CASES)
def test_mutated_input_is_read_right_or_refused_by_name(target):
    done = python("-m", "tests.fuzz", target, CASES[target], timeout=300)
    assert done.returncode == 0, done.stderr[-6000:]
    outcomes = json.loads(done.stdout)
    assert min(outcomes["read"], outcomes["refused"]) > CASES[target] / 20, outcomes

"""Real Fabric, Accelerate and plain loops on two ranks over gloo."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.data import ROOT, write_numbered
from tests.support.loops import SAVE_AFTER
from tests.support.ranks import free_port

pytestmark = pytest.mark.slow


def on_two_ranks(*arguments):
    shared = {"PYTHONPATH": ROOT, "MASTER_PORT": free_port(), "OMP_NUM_THREADS": 1}
    shared |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.loops", *arguments],
            env=os.environ | {k: str(v) for k, v in dict(shared, RANK=n, LOCAL_RANK=n).items()},
        )
        for n in range(2)
    ]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("loop", ["fabric", "accelerate", "other"])
def test_each_sample_is_seen_once_and_a_resume_is_exact(tmp_path, loop):
    on_two_ranks(loop, write_numbered(tmp_path / "data", 48), tmp_path)
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    whole = [rank["planned"][0] for rank in ranks]
    for epoch in range(2):
        seen = [key for run in whole for keys, _ in run["epochs"][epoch] for key in keys]
        assert sorted(map(int, seen)) == list(range(48))
    assert whole[0]["epochs"][0] != whole[0]["epochs"][1]
    assert sorted(map(int, whole[0]["val"] + whole[1]["val"])) == list(range(48))
    for epoch in range(2):  # One rank keeps 8 samples and the other 24, and they share them out.
        seen = [
            key for rank in ranks for keys, _ in rank["uneven"][0]["epochs"][epoch] for key in keys
        ]
        assert len(seen) == len(set(seen)) == 32
    for name, (unbroken, resumed) in (runs for rank in ranks for runs in rank.items()):
        first, second = unbroken["epochs"]
        assert len(first) == len(second) == {"planned": 6, "uneven": 4}[name]
        assert resumed["epochs"] == [first[SAVE_AFTER:], second]
        assert resumed["weights"] == unbroken["weights"]

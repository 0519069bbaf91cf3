"""Starts `training.py` on several ranks, and reads what they noted."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.data import ROOT


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(world, runs, strategy="ddp_find_unused_parameters_true", killed=False):
    """The default strategy keeps DDP's buckets, and so its order of summing, across a resume."""
    for run in runs:
        run["trainer"] = {"devices": world, "strategy": strategy, "max_epochs": 2} | run.get(
            "trainer", {}
        )
    command = [sys.executable, ROOT / "tests/support/training.py", json.dumps(runs, default=str)]
    environment = {"PYTHONPATH": str(ROOT), "MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
    log = Path(runs[0]["folder"]).with_suffix(".log")
    with log.open("w") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, env=os.environ | environment, start_new_session=True
        )
    try:
        process.wait(400)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == (-signal.SIGKILL if killed else 0), log.read_text()[-4000:]


def noted(folder, what):
    """Per rank, the values that were noted under a name."""
    files = sorted(Path(folder).glob("rank*.jsonl"))
    entries = [map(json.loads, path.read_text().splitlines()) for path in files]
    return [[entry[what] for entry in rank if what in entry] for rank in entries]

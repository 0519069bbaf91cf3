"""Sending, printing and signals in the workers of loaders and of conversions."""

import errno
import functools
import itertools
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from ocl_data import transforms as T
from ocl_data.convert.executors import Executor
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import OclDataError
from ocl_data.loading.workers import pool
from tests.support.data import assert_same, python

pytestmark = pytest.mark.timeout(200)
WIDE = [{f"f{k}": np.full(4096, n + k, np.float32) for k in range(3)} for n in range(24)]
NOTICES = signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP


def loader(steps=(), count=2, collate_fn=None, **options):
    module = WebdatasetDataModule(None, WIDE, None, 4, None, None, steps, count, **options)
    module.collate_fn = collate_fn or module.collate_fn
    return module.val_dataloader()


@pytest.mark.parametrize("every", [1, 2])
def test_batches_arrive_whole_when_the_kernel_refuses_descriptors(monkeypatch, every):
    def send_fds(*arguments, calls=itertools.count(), send=socket.send_fds):  # noqa: B008
        if not next(calls) % every:
            raise OSError(errno.ETOOMANYREFS, "Too many references")
        return send(*arguments)

    monkeypatch.setattr(socket, "send_fds", send_fds)
    assert_same(list(loader()), list(loader(count=0)))


def test_a_descriptor_that_cannot_be_received_is_an_error(monkeypatch):
    monkeypatch.setattr(socket, "recv_fds", lambda *_: (b".", [], socket.MSG_CTRUNC, None))
    with pytest.raises(OclDataError, match="Raise `ulimit -n`"):
        list(loader())


def test_a_failed_send_is_an_error(monkeypatch, capfd):
    def send(*arguments, main=os.getpid(), send=pool.send):  # noqa: B008
        if os.getpid() != main:
            raise OSError(errno.ENOBUFS, "No buffer space")
        send(*arguments)

    monkeypatch.setattr(pool, "send", send)
    with pytest.raises(OclDataError, match="could not send a batch"):
        list(loader())
    assert "No buffer space" in capfd.readouterr().err


def test_a_batch_that_cannot_be_pickled_is_an_error_with_its_keys():
    with pytest.raises(OclDataError, match=r"sending the batch with the keys \['0', .*lock"):
        list(loader(collate_fn=lambda samples: threading.Lock()))


def test_prints_arrive(tmp_path, monkeypatch):
    def talk(value):
        print("sample", end=",")
        return value

    with open(tmp_path / "log", "w") as log:
        monkeypatch.setattr(sys, "stdout", log)
        list(loader([T.Map(talk, [], False)]))
        assert (tmp_path / "log").read_text() == "sample," * 24
        results = Executor(2).run(functools.partial(talk, n) for n in range(1))
        assert next(results) == 0
        results.close()  # Which kills the workers.
        assert (tmp_path / "log").read_text() == "sample," * 25


def test_the_last_line_before_a_crash_arrives(tmp_path, monkeypatch):
    step = T.Map(lambda sample: print("last words") or os._exit(1), [], False)
    with open(tmp_path / "log", "w") as log, pytest.raises(OclDataError, match="died"):
        monkeypatch.setattr(sys, "stdout", log)
        list(loader([step], 1))
    assert (tmp_path / "log").read_text() == "last words\n"


@pytest.fixture
def handled(tmp_path):
    """Handlers as Lightning's, which leave a file if they run."""
    numbers = (*NOTICES, signal.SIGTERM)
    before = [signal.signal(n, lambda *_: (tmp_path / "handled").touch()) for n in numbers]
    yield tmp_path / "handled"
    list(map(signal.signal, numbers, before))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_signals_leave_workers_alone_from_their_start(method, handled, monkeypatch):
    class Batch(tuple):  # A spawned worker cannot import it, and still sends it back.
        pass

    def signal_all(pid):
        for number in (*NOTICES, signal.SIGTERM, signal.SIGINT):
            os.kill(pid, number)

    def start(process, start=multiprocessing.process.BaseProcess.start):
        start(process)
        signal_all(process.pid)

    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", start)
    step = T.Map(lambda sample: signal_all(os.getpid()) or sample, [], False)
    batches = list(loader([step], 1, Batch, multiprocessing_context=method))
    assert [len(batch) for batch in batches] == [4] * 6 and not handled.exists()
    assert method == "fork" or type(batches[0]) is Batch
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_signals_leave_conversion_workers_alone(handled):
    def task():
        return len([os.kill(os.getpid(), number) for number in NOTICES])

    assert list(Executor(2).run([task] * 4)) == [3] * 4 and not handled.exists()


def test_a_step_can_still_terminate_a_program_that_it_runs():
    def run(samples):
        with subprocess.Popen(["sleep", "20"]) as program:
            program.terminate()
            return program.wait()

    assert set(loader(count=1, collate_fn=run)) == {-signal.SIGTERM}


@pytest.mark.slow
@pytest.mark.parametrize("method, ends_by", [("fork", 0), ("fork", 15), ("spawn", 9)])
def test_workers_that_hold_the_gil_end_with_their_parent(tmp_path, method, ends_by):
    program = f"""
import ctypes, multiprocessing, os, pathlib, time
from tests.loading.workers.test_processes import T, loader

def hang(sample):
    if int(sample["__key__"]) >= 8:
        while not pathlib.Path("{tmp_path}/go").exists():
            time.sleep(0.02)
        pathlib.Path(f"{tmp_path}/{{os.getpid()}}.pid").touch()
        ctypes.PyDLL(None).sleep(150)
    return sample

batches = iter(loader([T.Map(hang, [], False)], multiprocessing_context="{method}"))
next(batches)
pathlib.Path("{tmp_path}/go").touch()
while len(list(pathlib.Path("{tmp_path}").glob("*.pid"))) < 2:
    time.sleep(0.02)
os.kill(os.getpid(), {ends_by})  # 0 is no signal, so the program just ends.
"""
    result = python("-c", program, timeout=120)  # Returns once the workers have closed its pipes.
    assert result.returncode == -ends_by, result.stderr
    time.sleep(0.5)
    pids = [int(path.stem) for path in tmp_path.glob("*.pid")]
    alive = [p for p in psutil.process_iter(["status"]) if p.pid in pids]
    assert len(pids) == 2 and all(p.info["status"] == psutil.STATUS_ZOMBIE for p in alive)

import ctypes
import itertools
import os
import re
import threading
import time

import psutil
import pytest

from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import OclDataError
from ocl_data.loading.workers import watch
from ocl_data.shards.read.reader import Fetch
from tests.support.data import keys, write_numbered

pytestmark = pytest.mark.timeout(120)
TIMEOUT = 1.5


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("data"), 24)


def loader(data, steps=(), workers=2, collate_fn=None, **options):
    module = WebdatasetDataModule(None, data, None, 4, None, None, steps, workers, **options)
    module.collate_fn = collate_fn or module.collate_fn
    return module.val_dataloader()


def hang_with_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(100)


def hang_on_13(sample):
    if int(sample["__key__"]) == 13:
        hang_with_the_gil()
    return sample


def hang_on_batch(batch):
    return [hang_on_13({"__key__": key}) for key in batch["__key__"]] and batch


def hang_after_a_yield(samples):
    for sample in samples:
        yield sample
        hang_on_13(sample)


class Slow(list):
    def __getitem__(self, number):
        return hang_on_13({"__key__": str(number)})


SAMPLE = r"sample '0*13' of \S+shard-000001\.tar"
BATCH = r"the batch with the keys \[.*'0*13'.*\] from \S+shard-000001\.tar"
HOLD = T.Stream(lambda samples: list(samples))
CASES = {
    "step": ({"steps": {"a": T.Map(hang_on_13, [], False)}}, f"running the step 'a' on {SAMPLE}"),
    "step behind a buffer": (
        {"steps": {"a": HOLD, "b": T.Map(hang_on_13, [], False)}},
        f"running the step 'b' on {SAMPLE}",
    ),
    "generator": (
        {"steps": {"a": T.Stream(hang_after_a_yield), "b": T.Map(dict, [], False)}},
        f"running the step 'a' on {SAMPLE}",
    ),
    "batch step": (
        {"steps": {"a": T.Map(hang_on_batch, [], True)}},
        f"running the step 'a' on {BATCH}",
    ),
    "collation": ({"collate_fn": lambda group: list(map(hang_on_13, group))}, f"collating {BATCH}"),
}


def fails(made, pattern):
    before = set(psutil.Process().children())
    with pytest.raises(
        OclDataError, match=rf"worker \d \(process \d+\) has given no batch .* been {pattern}"
    ) as caught:
        list(made)
    assert isinstance(caught.value, TimeoutError)
    left = set(psutil.Process().children()) - before
    assert all("resource_tracker" in str(process.cmdline()) for process in left)


@pytest.mark.parametrize("options, pattern", CASES.values(), ids=CASES)
def test_a_timeout_names_the_sample_and_the_step(data, options, pattern):
    fails(loader(data, timeout=TIMEOUT, **options), pattern)


def test_a_read_that_hangs_is_named(data, monkeypatch):
    def read(self, number, read=Fetch.read):
        return hang_on_13({"__key__": self.keys[number]}) and read(self, number)

    monkeypatch.setattr(Fetch, "read", read)
    fails(loader(data, timeout=TIMEOUT), f"reading {SAMPLE}")
    fails(loader(Slow([{}] * 24), timeout=TIMEOUT), "reading item 13 of the Slow")


def test_a_persistent_worker_that_hangs_on_a_left_over_batch_is_named(data):
    steps = [T.Map(hang_on_13, [], False)]
    made = loader(data, steps, 1, timeout=TIMEOUT, persistent_workers=True, prefetch_factor=1)
    assert len(list(itertools.islice(made, 3))) == 3  # The fourth is asked for, and hangs.
    fails(made, f"running the step '0' on {SAMPLE}")


def test_a_spawned_worker_that_hangs_while_starting_is_named(data, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\nif '--multiprocessing-fork' in sys.argv: time.sleep(100)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    more_than_a_pipe_holds = bytes(1 << 22)
    step = T.Map(lambda sample: more_than_a_pipe_holds and sample, [], False)
    fails(loader(data, [step], 1, timeout=0.5, multiprocessing_context="spawn"), "starting")


@pytest.mark.parametrize("workers", [0, 2])
def test_without_a_timeout_it_is_reported_at_growing_intervals_and_awaited(
    data, workers, tmp_path, monkeypatch, caplog
):
    def waits(sample):
        while int(sample["__key__"]) == 13 and not (tmp_path / "go").exists():
            time.sleep(0.02)
        return sample

    def reports():
        return [text for text in caplog.messages if re.search(f"'0' on {SAMPLE}", text)]

    def release():
        while len(reports()) < 3:
            time.sleep(0.02)
        (tmp_path / "go").touch()

    monkeypatch.setattr(watch, "FIRST_REPORT", 0.3)
    threading.Thread(target=release, daemon=True).start()
    assert len(keys(loader(data, [T.Map(waits, [], False)], workers))) == 24
    waited = [float(re.search(r"no batch for (\S+) s", text)[1]) for text in reports()]
    assert waited[1:3] == [2 * waited[0], 4 * waited[0]]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_consumers_own_time_never_counts(data, workers, monkeypatch, caplog):
    monkeypatch.setattr(watch, "FIRST_REPORT", TIMEOUT)
    batches = iter(loader(data, (), workers, timeout=TIMEOUT))
    first = next(batches)
    time.sleep(TIMEOUT + 0.5)
    assert len(keys([first, *batches])) == 24 and "no batch" not in caplog.text


def test_a_death_is_seen_though_a_child_of_the_worker_keeps_its_socket(data, tmp_path):
    def dies(sample):
        if int(sample["__key__"]) == 0 and os.fork():
            os._exit(3)
        while not (tmp_path / "go").exists():
            time.sleep(0.02)
        os._exit(0)

    try:
        with pytest.raises(OclDataError, match="exit code 3 while running the step '0' on sample"):
            list(loader(data, [T.Map(dies, [], False)], 1))
    finally:
        (tmp_path / "go").touch()


@pytest.mark.timeout(30)
def test_a_pass_that_is_collected_while_threading_holds_its_lock_does_not_hang():
    batches = iter(
        WebdatasetDataModule([{"x": 0}] * 9, None, None, 1, num_workers=0).train_dataloader()
    )
    next(batches)
    with threading._active_limbo_lock:  # As when `threading.enumerate` sets off a collection.
        batches.close()
    assert next(batches, None) is None

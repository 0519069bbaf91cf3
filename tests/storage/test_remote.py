import logging
import threading
import time
import traceback

import aiohttp
import fsspec
import numpy as np
import pytest

from ocl_data import open_shards, write_shards
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import DataError, NotFoundError, StorageError
from ocl_data.storage.store import Store
from tests.support.data import assert_same, cli, foreign_numbered, jitter, keys, snapshot


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    rng, root = np.random.default_rng(0), tmp_path_factory.mktemp("site")
    samples = ({"x.npy": rng.random(2000), "y.npy": rng.random(2000)} for _ in range(48))
    write_shards(samples, root / "split", samples_per_shard=8)
    return root


def module(url, workers=0, **options):
    steps = [T.Map(jitter, ["x"], False)]
    return WebdatasetDataModule(url, url, None, 4, None, steps, None, workers, **options)


def epoch(url, workers=0, **options):
    return list(module(url, workers, **options).train_dataloader())


@pytest.mark.parametrize(("workers", "ranges"), [(0, True), (2, True), (0, False)])
def test_remote_batches_equal_local_ones(site, serve, workers, ranges):
    server = serve(site, ranges=ranges)
    assert_same(epoch(f"{server.url}/split", workers), epoch(site / "split"))
    assert not ranges or server.bytes_sent() < 1.05 * 48 * 16128


def test_any_fsspec_filesystem_can_be_written_and_read(site):
    written = write_shards(open_shards(site / "split"), "memory://somewhere/split")
    assert open_shards("memory://somewhere/split/*.tar").fingerprint == written
    assert_same(epoch("memory://somewhere/split"), epoch(site / "split"))
    fsspec.filesystem("memory").rm("/somewhere", recursive=True)


def test_neighbours_are_merged_and_requests_overlap(site, serve):
    server, lock, flying = serve(site), threading.Lock(), [0, 0]
    list(module(f"{server.url}/split").val_dataloader())
    assert sum(name.endswith(".tar") for name in server.requests) == 12

    def slow(name):
        with lock:
            flying[:] = flying[0] + 1, max(flying[0] + 1, flying[1])
        time.sleep(0.1)
        with lock:
            flying[0] -= 1

    server.fault = slow
    epoch(f"{server.url}/split")
    assert flying[1] > 4  # More than one batch.


@pytest.mark.parametrize("workers", [0, 2])
def test_a_flaky_network_changes_no_batch(site, serve, monkeypatch, workers):
    monkeypatch.setenv("OCL_DATA_TIMEOUT", "0.4")
    server = serve(site)
    epoch(f"{server.url}/split")
    needed, server.requests = len(server.requests), []
    server.misbehave(0.25)
    assert_same(epoch(f"{server.url}/split", workers), epoch(site / "split"))
    assert len(server.requests) > needed + 5


def test_a_bit_flipped_in_transit_is_fetched_again(site, serve):
    server, flips = serve(site), ["flip"]
    server.fault = lambda name: flips.pop() if flips and name.endswith(".tar") else None
    assert_same(epoch(f"{server.url}/split"), epoch(site / "split"))


def test_a_restart_in_mid_epoch_changes_no_batch(site, serve):
    server = serve(site)
    batches = iter(module(f"{server.url}/split", 1).train_dataloader())
    first = next(batches)
    server.stop()
    threading.Timer(0.7, server.start).start()
    assert_same([first, *batches], epoch(site / "split"))
    assert len(server.connections) > 1


@pytest.mark.parametrize(
    ("status", "error", "tries", "message"),
    [
        (403, StorageError, 1, "refused"),
        (404, NotFoundError, 1, "missing"),
        (503, StorageError, 3, "gave up after 3"),
    ],
)
def test_failures_are_bounded_and_keep_secrets(
    site, serve, monkeypatch, caplog, status, error, tries, message
):
    monkeypatch.setenv("OCL_DATA_RETRIES", "2")
    caplog.set_level(logging.DEBUG, "ocl_data")
    server = serve(site)
    url = f"{server.url.replace('//', '//user:hunter2@')}/split?signature=hunter2"
    shards, made = open_shards(url, fields=["x"]), module(url)
    next(iter(made.train_dataloader()))
    time.sleep(0.2)
    server.fault, server.requests = lambda name: status, []
    with pytest.raises(error, match=f"shard-000000.tar.*{message}") as caught:
        shards[0]
    assert len(server.requests) == tries
    shown = traceback.format_exception(caught.value)
    assert "hunter2" not in f"{shown}{caplog.text}{made.state_dict()}"


def test_a_programming_error_is_not_retried(monkeypatch):
    monkeypatch.setenv("OCL_DATA_RETRIES", "2")
    tries = []

    def info(*args):
        tries.append(args)
        raise AttributeError("no such method")

    monkeypatch.setattr(fsspec.get_filesystem_class("memory"), "info", info)
    with pytest.raises(StorageError, match="somewhere/file: AttributeError: no such method"):
        Store().read("memory://somewhere/file")
    assert len(tries) == 1


def test_storage_options_reach_the_client(site, serve, monkeypatch):
    sent, request = [], aiohttp.ClientSession._request
    monkeypatch.setattr(
        aiohttp.ClientSession,
        "_request",
        lambda *a, **k: sent.append(k["headers"]) or request(*a, **k),
    )
    open_shards(f"{serve(site).url}/split", storage_options={"headers": {"X-Token": "t"}})[0]
    assert sent and all(headers["X-Token"] == "t" for headers in sent)


def test_a_remote_shard_that_is_cut_is_named(tmp_path, serve):
    write_shards([{"x": 1}], tmp_path)
    shard = tmp_path / "shard-000000.tar"
    shard.write_bytes(shard.read_bytes()[:1024])
    with pytest.raises(DataError, match=r"shard-000000\.tar has 1024 bytes"):
        open_shards(serve(tmp_path).url)[0]


def test_shards_without_an_index_stream_with_no_scan_until_they_are_indexed(tmp_path, serve):
    for number in range(4):
        foreign_numbered(tmp_path / f"{number}.tar", range(8 * number, 8 * number + 8))
    server, before = serve(tmp_path), snapshot(tmp_path)
    loader = module(f"{server.url}/{{0..3}}.tar").val_dataloader()
    assert not loader.planned and not server.bytes_sent()
    server.misbehave(0.4, ["cut", 503])
    assert keys(loader) == list(map(str, range(32)))
    cli("index", tmp_path)
    assert before.items() < snapshot(tmp_path).items()
    assert len(module(f"{server.url}/{{0..2}}.tar").val_dataloader()) == 6

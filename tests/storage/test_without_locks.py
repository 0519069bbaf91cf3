"""Two machines on one mount, whose locks do not reach each other."""

import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xxhash

from ocl_data import open_shards
from ocl_data.convert import files
from ocl_data.storage import File, Store, download, space
from ocl_data.storage.cache import Cache
from tests.support.data import assert_same, make_tar, write_numbered

pytestmark = pytest.mark.timeout(60)
DATA = np.random.default_rng(0).bytes(40_000)


@pytest.fixture(autouse=True)
def _no_locks(monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)


@pytest.fixture
def url(tmp_path, serve, monkeypatch):
    """A file that arrives slowly, so that two transfers overlap."""
    (tmp_path / "file").write_bytes(DATA)

    def slowly(store, url, start=0):
        for at in range(start, len(DATA), 10_000):
            time.sleep(0.03)
            yield DATA[at : at + 10_000]

    monkeypatch.setattr(Store, "chunks", slowly)
    return f"{serve(tmp_path).url}/file"


def on_two_machines(action, delay):
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(action)
        time.sleep(delay)
        return pool.submit(action).result(), first.result()


@pytest.mark.parametrize("delay", [0, 0.07])
@pytest.mark.parametrize("begun", [0, 5000])
def test_two_downloads_give_one_whole_file(url, tmp_path, delay, begun):
    (raw := tmp_path / "raw").mkdir()
    if begun:
        (raw / "a.part").write_bytes(DATA[:begun])
    on_two_machines(lambda: download.download(Store(), url, raw / "a", lambda path: None), delay)
    assert os.listdir(raw) == ["a"] and (raw / "a").read_bytes() == DATA


def test_a_dead_machines_download_is_resumed(url, tmp_path):
    (part := tmp_path / f"a.part-{'0' * 16}-1-{'0' * 8}").write_bytes(b"begun")
    os.utime(part, (0, 0))
    download.download(Store(), url, tmp_path / "a", lambda path: None)
    assert (tmp_path / "a").read_bytes() == b"begun" + DATA[5:] and not part.exists()


def test_a_download_into_the_cache_is_not_taken_for_dead(url, tmp_path, monkeypatch):
    monkeypatch.setattr(space, "_RECOUNT_SECONDS", -1)
    file = File(url, len(DATA), xxhash.xxh3_128_hexdigest(DATA))
    for descriptor in on_two_machines(lambda: Cache(Store({}, tmp_path / "c")).open(file), 0.05):
        with os.fdopen(descriptor, "rb") as copy:
            assert copy.read() == DATA


def test_a_copy_that_is_evicted_while_open_is_read_from_its_source(tmp_path, serve, monkeypatch):
    write_numbered(tmp_path / "split", 4)
    wanted = list(open_shards(tmp_path / "split"))
    shards = open_shards(f"{serve(tmp_path).url}/split", cache_dir=tmp_path / "cache")
    shards[0]

    def stale(*_):
        monkeypatch.undo()
        raise OSError(errno.ESTALE, "Stale file handle")

    fetch = shards._reader.fetch(np.array([1]))
    monkeypatch.setattr(os, "pread", stale)
    assert_same(fetch.sample(0), wanted[1])


def test_two_unpack_one_archive(tmp_path, monkeypatch):
    make_tar(tmp_path / "a.tgz", {"a/1": b"1", "a/2": b"2"}, "w:gz")
    unpack_into, both = files._unpack_into, threading.Barrier(2, timeout=10)
    monkeypatch.setattr(files, "_unpack_into", lambda *args: (unpack_into(*args), both.wait()))
    for folder in on_two_machines(lambda: files.unpack(tmp_path / "a.tgz", ["*"]), 0):
        assert files.Files(folder).list() == ["a/1", "a/2"]
    assert not list(tmp_path.glob(".a.tgz*"))

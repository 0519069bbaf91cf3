import errno
import os
from collections import Counter

import pytest

from ocl_data import open_shards
from ocl_data.storage.store import Store
from tests.storage.test_remote import epoch, module, site  # noqa: F401
from tests.support.data import assert_same, foreign_numbered, keys, python, write_numbered


@pytest.fixture
def served(site, serve, tmp_path):  # noqa: F811
    server = serve(site)
    return server, f"{server.url}/split", epoch(site / "split"), tmp_path / "cache"


def entries(cache):
    return [path for path in (cache / "shards").iterdir() if path.is_file()]


def fetches(server):
    return Counter(name for name in server.requests if name.endswith(".tar"))


def test_each_shard_is_fetched_once_by_all_workers_and_later_jobs(served, monkeypatch):
    server, url, local, cache = served
    assert_same(epoch(url, 3, cache_dir=cache), local)
    monkeypatch.setenv("OCL_DATA_CACHE", str(cache))
    assert_same(epoch(url), local)
    assert list(fetches(server).values()) == [1] * 6


@pytest.mark.parametrize("shuffle", ["global", "window"])
def test_a_cache_smaller_than_the_data_keeps_its_limit_and_does_not_thrash(site, served, shuffle):  # noqa: F811
    server, url, _, cache = served
    options = {"shuffle": shuffle, "shuffle_window": 1}
    assert_same(
        epoch(url, cache_dir=cache, cache_size="900kB", **options), epoch(site / "split", **options)
    )
    assert 0 < sum(path.stat().st_size for path in entries(cache)) <= 900_000
    assert server.bytes_sent() <= 1.2 * sum(path.stat().st_size for path in site.rglob("*.tar"))


def test_a_damaged_entry_is_replaced(served):
    _, url, local, cache = served
    epoch(url, cache_dir=cache)
    first, second, *_ = entries(cache)
    first.write_bytes(bytes(first.stat().st_size))
    second.write_bytes(b"short")
    assert_same(epoch(url, cache_dir=cache), local)


def test_a_full_disk_falls_back_to_ranges(served, monkeypatch, caplog):
    _, url, local, cache = served
    made, chunks = module(url, cache_dir=cache).train_dataloader(), Store.chunks

    def filling(store, url):
        yield next(chunks(store, url))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Store, "chunks", filling)
    assert_same(list(made), local)
    assert not entries(cache) and "No space left" in caplog.text


def test_a_kill_while_filling_leaves_nothing_that_is_used(served):
    _, url, local, cache = served
    program = f"""
import os, ocl_data
from ocl_data.storage.store import Store
shards = ocl_data.open_shards({url!r}, cache_dir={str(cache)!r})
Store.chunks = lambda *args: (piece or os.kill(os.getpid(), 9) for piece in (b"half", b""))
shards[0]
"""
    assert python("-c", program).returncode == -9 and len(entries(cache)) == 1
    assert_same(epoch(url, cache_dir=cache), local)
    assert len(entries(cache)) == 6 and not any(path.suffix for path in entries(cache))


def test_it_is_never_stale(tmp_path, serve):
    server, cache = serve(tmp_path), tmp_path / "cache"
    for count in (4, 5):
        write_numbered(tmp_path / "ours", count)
        foreign_numbered(tmp_path / "theirs/a.tar", range(count))
        assert len(list(open_shards(f"{server.url}/ours", cache_dir=cache))) == count
        assert (
            len(keys(module(f"{server.url}/theirs/a.tar", cache_dir=cache).val_dataloader()))
            == count
        )
    assert len(entries(cache)) == 4

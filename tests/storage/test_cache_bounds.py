"""The cache never makes things worse: bounds on its disk use, its traffic and its own work."""

import errno
import gc
import os
import pickle
import shutil
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from ocl_data import open_shards, write_shards
from ocl_data import transforms as T
from ocl_data.datasets import Mix, WebdatasetDataModule
from ocl_data.errors import DataError, StorageError
from ocl_data.shards.write.writer import file_checksum
from ocl_data.storage.gathering import Gathered
from tests.support.data import assert_same

COUNT, SHARDS = 240, 12


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    rng, root = np.random.default_rng(0), tmp_path_factory.mktemp("site")
    for name, size in {"a": 300, "b": 300, "c": 300, "large": 20_000}.items():
        values = rng.integers(0, 256, (COUNT, size), np.uint8)
        samples = ({"__key__": f"{name}{n}", "x.npy": x} for n, x in enumerate(values))
        write_shards(samples, root / name, samples_per_shard=COUNT // SHARDS)
    return root


def loader(root, names, workers=0, **options):
    parts = {name: {"shards": f"{root}/{name}"} for name in names}
    shards = Mix(parts, COUNT * len(names)) if len(names) > 1 else f"{root}/{names[0]}"
    made = WebdatasetDataModule(shards, batch_size=10, num_workers=workers, seed=0, **options)
    return made.train_dataloader()


def size_of(folder, pattern="*.tar"):
    return sum(path.stat().st_size for path in folder.rglob(pattern))


def disk_used(cache):
    """By entries, and by files that were deleted but are still open in some process."""
    sizes = {}
    paths = [*cache.glob("shards/*"), *cache.glob("indexes/*")]
    for process in Path("/proc").glob("[0-9]*/fd"):
        with suppress(OSError):
            for link in process.iterdir():
                with suppress(OSError):
                    if os.readlink(link).startswith(f"{cache}/") and not link.stat().st_nlink:
                        paths.append(link)
    for path in paths:
        with suppress(OSError):
            if path.is_file():
                sizes[path.stat().st_ino] = path.stat().st_size
    return sum(sizes.values())


def tar_requests(server):
    return sum(name.endswith(".tar") for name in server.requests)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 16))]
)
def test_disk_and_traffic_are_bounded_in_any_set_up(site, serve, tmp_path, seed):
    rng, server, cache = np.random.default_rng(seed), serve(site), tmp_path / "cache"
    jobs = []
    for _ in range(rng.integers(1, 3)):
        order = [{}, {"shuffle_train": False}, {"shuffle": "window"}][rng.integers(3)]
        order["shuffle_window"] = int(rng.integers(1, 9))
        names = rng.permutation(["a", "b", "c"])[: 1 if "shuffle" in order else rng.integers(1, 4)]
        names = ["large"] if len(names) == 1 and rng.random() < 0.3 else names.tolist()
        jobs.append((names, int(rng.choice([0, 0, 2, 3])), order))
    data = sum(size_of(site / name) for names, _, _ in jobs for name in names)
    limit = int(data * rng.choice([0.02, 0.2, 0.5, 0.9, 1.5]))
    settings = {"cache_dir": cache, "cache_size": limit}
    remote = [loader(server.url, names, n, **order, **settings) for names, n, order in jobs]
    local = [loader(site, names, **order) for names, _, order in jobs]
    for _ in range(2):
        server.sent.clear()
        running = dict(enumerate(map(iter, remote)))
        batches = [[] for _ in jobs]
        while running:
            for job in list(running):
                if (batch := next(running[job], None)) is None:
                    del running[job]
                else:
                    batches[job].append(batch)
            if len(batches[0]) % 4 == 1:
                assert disk_used(cache) <= limit
        assert disk_used(cache) <= limit
        assert server.bytes_sent() <= 1.3 * data
        assert_same(batches, [list(one) for one in local])


def test_a_finished_job_makes_way_and_a_running_one_keeps_its_shards(site, serve, tmp_path):
    server, size = serve(site), size_of(site / "a")
    room = size + 2 * size_of(site / "a", "*.npz") + 1000
    first, second = (loader(server.url, [n], cache_dir=tmp_path, cache_size=room) for n in "ab")

    def fetched(batches):
        server.sent.clear()
        list(batches)
        return server.bytes_sent()

    assert fetched(first) == size
    running = iter(first)
    next(running)
    assert fetched(second) and fetched(second) and not fetched(running)
    assert fetched(second) == size and not fetched(second)


def test_filling_and_evicting_look_at_each_entry_a_few_times(tmp_path, serve, monkeypatch):
    for name in "ab":
        samples = ({"x.txt": f"{name}{n}"} for n in range(60))
        write_shards(samples, tmp_path / name, samples_per_shard=1)
    server, listed, iterdir = serve(tmp_path), [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda p: (listed.append(e) or e for e in iterdir(p)))
    settings = {"cache_dir": tmp_path / "cache", "cache_size": size_of(tmp_path / "a") * 3 // 4}
    for name in "ab":
        assert len(list(loader(server.url, [name], **settings))) == 6
    assert 0 < len(listed) <= 6 * 120


def test_copies_of_indexes_count_and_are_evicted_unless_mapped(site, serve, tmp_path, monkeypatch):
    server, size = serve(site), size_of(site / "a", "*.npz")
    monkeypatch.setenv("OCL_DATA_CACHE_SIZE", str(size * 3 // 2))

    def copies():
        return [path.stem for path in tmp_path.glob("indexes/*")]

    a, b = (open_shards(f"{server.url}/{name}", cache_dir=tmp_path) for name in "ab")
    assert copies() == [file_checksum(next((site / "a").rglob("*.npz")))]
    assert_same(pickle.loads(pickle.dumps(b))[3], open_shards(site / "b")[3])
    stored = pickle.dumps(a)
    del a, b
    gc.collect()
    open_shards(f"{server.url}/c", cache_dir=tmp_path)
    assert copies() == [file_checksum(next((site / "c").rglob("*.npz")))]
    assert_same(pickle.loads(stored)[3], open_shards(site / "a")[3])


def test_a_folder_of_the_first_release_is_used_and_counted(site, serve, tmp_path):
    server = serve(site)
    for folder in "shards/locks", "indexes":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "shards/locks/space").touch()
    for path in (site / "a").rglob("*.tar"):
        shutil.copy(path, tmp_path / "shards" / file_checksum(path))
    for path in (site / "a").rglob("*.npz"):
        shutil.copy(path, tmp_path / "indexes" / f"{file_checksum(path)}.npz")
    settings = {"cache_dir": tmp_path, "cache_size": disk_used(tmp_path)}
    assert_same(list(loader(server.url, ["a"], **settings)), list(loader(site, ["a"])))
    assert not server.bytes_sent() and not server.bytes_sent(".npz")
    list(loader(server.url, ["b"], **settings))
    assert disk_used(tmp_path) <= settings["cache_size"]


def test_a_damaged_index_is_replaced_in_the_cache_and_named_at_the_source(site, serve, tmp_path):
    shutil.copytree(site / "a", tmp_path / "a")
    url, cache = f"{serve(tmp_path).url}/a", tmp_path / "cache"
    open_shards(url, cache_dir=cache)
    [copy], [source] = cache.glob("indexes/*"), (tmp_path / "a").rglob("*.npz")
    copy.write_bytes(bytes(source.stat().st_size))
    assert len(open_shards(url, cache_dir=cache)) == COUNT
    assert copy.read_bytes() == source.read_bytes()
    for content in bytes(source.stat().st_size), b"short":
        source.write_bytes(content)
        with pytest.raises(DataError, match=r"npz is damaged"):
            open_shards(url, cache_dir=tmp_path / "other")


def test_a_folder_that_cannot_be_written_is_done_without(site, serve, tmp_path, monkeypatch):
    url, cache = serve(site).url, tmp_path / "file/cache"
    cache.parent.touch()
    assert_same(list(loader(url, ["a"], cache_dir=cache)), list(loader(site, ["a"])))

    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("tempfile.TemporaryFile", full)
    with pytest.raises(StorageError, match=r"No space left.*`cache_dir`"):
        open_shards(f"{url}/a", cache_dir=cache)


def everything(samples):
    yield from samples


@pytest.mark.parametrize(
    ("workers", "ahead", "streamed"), [(0, None, False), (2, None, False), (0, 200_000, True)]
)
def test_tiny_samples_in_a_window_share_requests(
    site, serve, monkeypatch, workers, ahead, streamed
):
    server, options = serve(site), {"shuffle": "window", "shuffle_window": 2}
    if ahead:
        monkeypatch.setattr("ocl_data.shards.read.reader._AHEAD", ahead)
    if streamed:
        options["train_transforms"] = [T.Stream(everything, ["x"])]
    remote = list(loader(server.url, ["a"], workers, **options))
    assert_same(remote, list(loader(site, ["a"], workers, **options)))
    assert tar_requests(server) <= COUNT / 6
    assert server.bytes_sent() <= (2 if workers else 1.3) * size_of(site / "a")


@pytest.mark.parametrize("seed", range(5))
def test_gathered_ranges_are_right_and_keep_to_their_budget(seed):
    rng, asked = np.random.default_rng(seed), []
    data = rng.bytes(2_000_000)
    offsets, sizes = rng.permutation(2000)[:500] * 1000, rng.integers(1, 1000, 500)
    budget = sizes.sum() * rng.uniform(1, 8)

    def request(start, stop):
        asked.append(stop - start)
        (future := Future()).set_result(data[start:stop])
        return future

    gathered = Gathered(offsets, sizes, budget)
    for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
        found = gathered.find(offset, size, request)
        future, at = found or (request(offset, offset + size), 0)
        assert future.result()[at : at + size] == data[offset : offset + size]
    assert sum(asked) <= budget and len(asked) < 500
    assert gathered.find(1, 5, request) is None

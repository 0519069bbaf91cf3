"""Set-up, resume and worker memory on one rank of a very large job."""

import itertools
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil

import ocl_data
from benchmarks.measure import BATCH, WORKERS, apart, table
from benchmarks.video_data import encoded
from ocl_data.datasets import Mix, WebdatasetDataModule
from ocl_data.shards import manifest
from ocl_data.shards.codecs.npy import in_blocks
from ocl_data.shards.index import Index, checksum, ragged
from ocl_data.shards.read.catalog import open_index
from ocl_data.shards.write import writer
from ocl_data.storage.store import Store
from ocl_data.transforms import Balance, Filter, Windows

_PER_SHARD = 1000
_EPISODES, _STEPS = 10, 500  # In a shard, and in an episode.


def build(folder: Path, count: int) -> None:
    samples = ({"x": np.full(8, n), "label": n} for n in range(_PER_SHARD))
    ocl_data.write_shards(samples, folder, samples_per_shard=_PER_SHARD, metadata_fields=["label"])
    _multiply(folder, count)


def _build_episodes(folder: Path, count: int) -> None:
    """Each has a video file, so the index lists a packet for every step."""
    frames = (np.full((16, 16, 3), step % 256, np.uint8) for step in range(_STEPS))
    vectors = {n: in_blocks(n, np.zeros((_STEPS, 7), np.float32)) for n in ("action", "state")}
    episode = vectors | {"front.mp4": encoded(frames, 16, 16)}
    samples = (episode | {"task": f"task {number % 3}"} for number in range(_EPISODES))
    ocl_data.write_shards(
        samples, folder, frame_fields=["front", *vectors], metadata_fields=["task"]
    )
    _multiply(folder, count)


def _multiply(folder: Path, count: int) -> None:
    """Link a split's one shard `count` times, with a key of its own in every row of the index."""
    store = Store()
    one = manifest.load(store, str(folder))
    assert one is not None
    index, [shard] = open_index(store, str(folder), one.base.index), one.base.shards

    def pieces() -> Iterator[tuple[Index, int, int]]:
        for number in range(count):
            keys = [b"%08d" % (number * len(index) + row) for row in range(len(index))]
            hashes = {"key_hashes": np.array([checksum(key) for key in keys], "<u8")}
            yield Index({**index.arrays, **ragged("keys", keys), **hashes}), 0, len(index)

    shards = [msgspec.structs.replace(shard, path=manifest.shard_name(n)) for n in range(count)]
    framed = one.base.frame_fields
    base = writer.write_layer(store, str(folder), "", shards, pieces(), frame_fields=framed)
    store.write(str(folder / manifest.NAME), manifest.dump(msgspec.structs.replace(one, base=base)))
    for linked in shards[1:]:
        os.link(folder / shard.path, folder / linked.path)


def _is_kept(label: int) -> bool:
    return label % 10 > 0


def _private_bytes(worker: psutil.Process) -> tuple[int, int]:
    """All of them, and those that it has written. The rest are mapped pages of the page cache."""
    lines = Path(f"/proc/{worker.pid}/smaps_rollup").read_text().splitlines()[1:]
    sizes = {name: int(size) * 1024 for name, size, _ in map(str.split, lines)}
    return sizes["Private_Clean:"] + sizes["Private_Dirty:"], sizes["Private_Dirty:"]


def _measure(data: Any, **options: Any) -> dict[str, float]:
    def begin(state: dict[str, Any] | None) -> tuple[Any, Iterator[Any], float]:
        start = time.perf_counter()
        module = WebdatasetDataModule(data, batch_size=BATCH, num_workers=WORKERS, **options)
        loader = module.train_dataloader()
        if state:
            loader.load_state_dict(state)
        batches = iter(loader)
        first = next(batches)
        return loader, itertools.chain([first], batches), time.perf_counter() - start

    loader, batches, setup = begin(None)
    sizes: list[tuple[int, int]] = []
    for _ in itertools.islice(batches, 0, len(loader) - 10, 20):  # Measuring it is slow.
        sizes += map(_private_bytes, psutil.Process().children())
    _, resumed, resume = begin(loader.state_dict())
    assert next(resumed)["__key__"] == next(batches)["__key__"]
    private, written = (max(column) / 1e6 for column in zip(*sizes, strict=True))
    return {"setup_s": setup, "resume_s": resume, "private_mb": private, "written_mb": written}


def _row(data: Any, cache: Path, **options: Any) -> dict[str, float]:
    """Two runs, each in a process of its own. The first finds the cache folder empty."""
    shutil.rmtree(cache, ignore_errors=True)
    first, second = (apart(lambda: _measure(data, cache_dir=cache, **options)) for _ in range(2))
    memory = {name: max(first[name], second[name]) for name in ("private_mb", "written_mb")}
    return {"first_s": first["setup_s"], **second, **memory}


def run(root: Path, scale: float) -> dict[str, Any]:
    folder, shards = root / "scale", int(20_000 * scale)
    small, large, cache = folder / "small", folder / "large", folder / "cache"
    shutil.rmtree(folder, ignore_errors=True)
    apart(lambda: build(small, 10))
    apart(lambda: build(large, shards))
    size, ranks = shards * _PER_SHARD, {"rank": int(700 * scale), "world_size": int(1024 * scale)}
    name = f"{size:,} samples, rank {ranks['rank']} of {ranks['world_size']:,}"
    kept = Filter(_is_kept, ["label"], cache_key="v1")
    filtered = {"shards": large, "weight": 0.9, "transforms": [kept]}
    mix = Mix({"large": filtered, "small": {"shards": small, "weight": 0.1}}, size)
    results = {
        f"{10 * _PER_SHARD:,} samples, 1 rank": _row(small, cache),
        f"{name}, window": _row(large, cache, shuffle="window", **ranks),
        f"{name}, filtered and mixed": _row(mix, cache, fields=["x", "label"], **ranks),
    }
    shutil.rmtree(folder)  # To a backup or a copy, its links would be 60 GB.
    return _printed("Scale", results)


def episodes(root: Path, scale: float) -> dict[str, Any]:
    """The same for windows of 50 million steps. The index takes 2 GB while it runs."""
    folder, shards = root / "scale-episodes", int(10_000 * scale)
    split, cache = folder / "split", folder / "cache"
    shutil.rmtree(folder, ignore_errors=True)
    apart(lambda: _build_episodes(split, shards))
    ranks = {"rank": int(7000 * scale), "world_size": int(16_384 * scale)}
    windows = Windows({"front": [-1, 0], "action": range(8), "state": 0})
    name = f"{shards * _EPISODES * _STEPS:,} windows of {shards * _EPISODES:,} episodes"
    chains = {name: [windows], f"{name}, balanced by task": [windows, Balance("task")]}
    results = {t: _row(split, cache, train_transforms=s, **ranks) for t, s in chains.items()}
    shutil.rmtree(folder)
    return _printed("Scale of episodes", results)


def _printed(title: str, results: dict[str, dict[str, float]]) -> dict[str, Any]:
    table(
        title,
        [
            "",
            "First start, s",
            "Second start, s",
            "Resume, s",
            "A worker's private MB",
            "Written MB",
        ],
        ([name, *(f"{value:.2f}" for value in found.values())] for name, found in results.items()),
    )
    return results

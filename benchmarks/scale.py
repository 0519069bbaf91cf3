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
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.shards import manifest, writer
from ocl_data.shards.catalog import open_index
from ocl_data.shards.index import Index, checksum, ragged
from ocl_data.storage.store import Store

_PER_SHARD = 1000


def build(folder: Path, count: int) -> None:
    """One real shard, linked `count` times, and an index with a key of its own in every row."""
    store, samples = Store(), ({"x": np.full(8, n), "label": n} for n in range(_PER_SHARD))
    ocl_data.write_shards(samples, folder, samples_per_shard=_PER_SHARD, metadata_fields=())
    one = manifest.load(store, str(folder))
    assert one is not None
    index, [shard] = open_index(store, str(folder), one.base.index), one.base.shards

    def pieces() -> Iterator[tuple[Index, int, int]]:
        for number in range(count):
            keys = [b"%08d" % (number * _PER_SHARD + row) for row in range(_PER_SHARD)]
            hashes = {"key_hashes": np.array([checksum(key) for key in keys], "<u8")}
            yield Index({**index.arrays, **ragged("keys", keys), **hashes}), 0, _PER_SHARD

    shards = [msgspec.structs.replace(shard, path=manifest.shard_name(n)) for n in range(count)]
    base = writer.write_layer(store, str(folder), "", shards, pieces())
    store.write(str(folder / manifest.NAME), manifest.dump(manifest.Manifest(base, {})))
    for linked in shards[1:]:
        os.link(folder / shard.path, folder / linked.path)


def _measure(folder: Path, rank: int, world: int, shuffle: Any) -> dict[str, float]:
    def begin(state: dict[str, Any] | None) -> tuple[Any, Iterator[Any], float]:
        start = time.perf_counter()
        module = WebdatasetDataModule(
            folder,
            batch_size=BATCH,
            num_workers=WORKERS,
            rank=rank,
            world_size=world,
            shuffle=shuffle,
        )
        loader = module.train_dataloader()
        if state:
            loader.load_state_dict(state)
        batches = iter(loader)
        first = next(batches)
        return loader, itertools.chain([first], batches), time.perf_counter() - start

    loader, batches, setup = begin(None)
    private = 0
    for _ in itertools.islice(batches, len(loader) - 10):
        private = max(private, *(w.memory_full_info().uss for w in psutil.Process().children()))
    _, resumed, resume = begin(loader.state_dict())
    assert next(resumed)["__key__"] == next(batches)["__key__"]
    return {"setup_s": setup, "resume_s": resume, "private_mb": private / 1e6}


def run(root: Path, scale: float) -> dict[str, Any]:
    results = {}
    for shards, rank, world in (
        (10, 0, 1),
        (int(10_000 * scale), int(700 * scale), int(1024 * scale)),
    ):
        folder = root / "scale"
        shutil.rmtree(folder, ignore_errors=True)
        apart(lambda: build(folder, shards))
        for shuffle in ("global", "window"):
            name = f"{shards * _PER_SHARD:,} samples, rank {rank} of {world:,}, {shuffle}"
            results[name] = apart(lambda: _measure(folder, rank, world, shuffle))
    shutil.rmtree(folder)  # To a backup or a copy, its links would be 30 GB.
    table(
        "Scale",
        ["", "Set-up to first batch, s", "Resume to first batch, s", "A worker's private MB"],
        ([name, *(f"{value:.2f}" for value in found.values())] for name, found in results.items()),
    )
    return results

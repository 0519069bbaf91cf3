import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from ocl_data import open_shards, write_shards
from ocl_data.errors import ConflictError, NotFoundError
from tests.support.data import convert, flags, numbered, snapshot, write_numbered

SMALL = {"samples": 48, "samples_per_shard": 10, "size": 32}


def times(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("shard-*.tar")}


def test_any_worker_count_gives_the_same_bytes(tmp_path):
    for workers in (0, 3):
        convert("shapes", out=tmp_path / str(workers), workers=workers, **SMALL)
    assert snapshot(tmp_path / "0") == snapshot(tmp_path / "3")


def test_shapes_masks_partition_the_image(tmp_path):
    convert("shapes", out=tmp_path, **SMALL)
    for sample in open_shards(tmp_path / "shapes/train"):
        assert (sample["mask"].astype(int).sum(0) == 255).all()
        assert (sample["image"] == sample["color"][sample["mask"][..., 0].argmax(0)]).all()
    firsts = [open_shards(tmp_path / "shapes" / s)[0]["image"] for s in ("train", "val", "test")]
    assert len(np.unique(firsts, axis=0)) == 3


def test_a_second_run_only_repairs(tmp_path):
    convert("shapes", out=tmp_path, **SMALL)
    whole, lost = snapshot(tmp_path), tmp_path / "shapes/train/shard-000002.tar"
    lost.unlink()
    before = times(tmp_path)
    convert("shapes", out=tmp_path, **SMALL)
    assert snapshot(tmp_path) == whole
    assert before.items() < times(tmp_path).items()


def test_overwrite_repairs_a_flipped_bit(tmp_path):
    convert("shapes", out=tmp_path, **SMALL)
    whole, shard = snapshot(tmp_path), tmp_path / "shapes/val/shard-000000.tar"
    shard.write_bytes(shard.read_bytes()[::-1])
    convert("shapes", out=tmp_path, overwrite=True, **SMALL)
    assert snapshot(tmp_path) == whole


def test_on_object_storage_the_earlier_writer_gives_way():
    def interrupted():
        yield from numbered(3)
        write_numbered("memory://race/split", 5)

    with pytest.raises(ConflictError, match="has begun to write"):
        write_shards(interrupted(), "memory://race/split", samples_per_shard=3)
    assert len(list(open_shards("memory://race/split"))) == 5


@pytest.mark.parametrize("change", [{"samples": 20}, {"seed": 1}, {"samples_per_shard": 30}])
def test_changed_options_leave_what_a_clean_run_would(tmp_path, change):
    convert("shapes", out=tmp_path / "again", **SMALL)
    for folder in ("again", "clean"):
        convert("shapes", out=tmp_path / folder, **SMALL | change)
    assert snapshot(tmp_path / "again") == snapshot(tmp_path / "clean")


def start(out, **options):
    command = [
        sys.executable,
        "-m",
        "ocl_data.cli",
        "convert",
        "shapes",
        *flags(out=out, **options),
    ]
    return subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_for_shards(folder, count, process):
    while len(list(Path(folder).rglob("*.receipt"))) < count and process.poll() is None:
        time.sleep(0.002)


BIG = {"samples": 4000, "samples_per_shard": 50, "size": 32, "workers": 2, "splits": "train"}


@pytest.mark.slow
def test_kills_at_random_moments_change_no_byte(tmp_path):
    convert("shapes", out=tmp_path / "clean", **BIG)
    rng, out, finished = random.Random(0), tmp_path / "killed", {}
    for shards in (1, 20, 45, 80):
        process = start(out, **BIG)
        wait_for_shards(out, shards, process)
        children = psutil.Process(process.pid).children()
        time.sleep(rng.uniform(0, 0.03))
        process.kill()
        process.communicate()
        _, alive = psutil.wait_procs(children, 1)
        assert all(child.status() == "zombie" for child in alive)
        if shards == 1:
            with pytest.raises(NotFoundError, match="not finished"):
                open_shards(out / "shapes/train")
        done = {path.stem for path in out.rglob("*.receipt")}
        finished = {p: t for p, t in times(out).items() if p.stem[6:] in done} | finished
    convert("shapes", out=out, **BIG)
    assert snapshot(out) == snapshot(tmp_path / "clean")
    assert len(finished) >= 45 and finished.items() <= times(out).items()


@pytest.mark.slow
def test_a_second_writer_is_refused_and_ctrl_c_stops_cleanly(tmp_path):
    process = start(tmp_path, **BIG | {"samples": 100_000})
    wait_for_shards(tmp_path, 1, process)
    assert "Another process is writing" in convert("shapes", False, out=tmp_path, **BIG)
    process.send_signal(signal.SIGINT)
    message = process.communicate(timeout=30)[1]
    assert process.returncode == 130 and "Stopped" in message and "Traceback" not in message


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker_gives_the_same_bytes(tmp_path):
    from distributed import LocalCluster

    convert("shapes", out=tmp_path / "clean", **BIG)
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        process = start(tmp_path / "dask", scheduler=cluster.scheduler_address, **BIG)
        wait_for_shards(tmp_path / "dask", 10, process)
        assert process.poll() is None
        psutil.Process(cluster.workers[0].pid).kill()
        assert process.communicate(timeout=150) and process.returncode == 0
    assert snapshot(tmp_path / "dask") == snapshot(tmp_path / "clean")

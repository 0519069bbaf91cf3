"""CPU time and peak memory of converting some episodes, and ten times as many."""

import functools
import json
import resource
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import apart, cpu_seconds, table
from ocl_data.convert.conversion import prepare
from ocl_data.convert.executors import Executor
from ocl_data.errors import import_extra
from ocl_data.types import Array
from ocl_data.video.encoding import reencode

_STEPS, _SIDE, _FPS = 48, 64, 25  # A multiple of the 8 frames between keyframes.


def _frames(number: int) -> Array:
    strip = np.random.default_rng(number).integers(0, 256, (_SIDE // 4, _SIDE, 3), np.uint8)
    strip = strip.repeat(4, 0).repeat(4, 1)
    return np.stack([strip[:, step : step + _SIDE] for step in range(_STEPS)])


def _robomimic(folder: Path, count: int) -> None:
    with import_extra("h5py", "hdf5").File(folder / "demos.hdf5", "w") as file:
        for number in range(count):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"] = np.full((_STEPS, 7), float(number))
            demo.create_dataset("obs/image", data=_frames(number), compression="gzip")


def _lerobot(folder: Path, count: int) -> None:
    """Version 3.0, with all episodes in one video and in one row group."""
    arrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    index, starts, zeros = np.arange(count * _STEPS), np.arange(count) * _STEPS, [0] * count
    rows: dict[str, Any] = {"index": index, "episode_index": index // _STEPS}
    rows |= {"frame_index": index % _STEPS}
    rows |= {"timestamp": index % _STEPS / _FPS, "task_index": index * 0}
    episodes: dict[str, Any] = {"episode_index": range(count), "tasks": [["push"]] * count}
    episodes |= {"length": [_STEPS] * count}
    episodes |= {"dataset_from_index": starts, "dataset_to_index": starts + _STEPS}
    episodes |= {"videos/image/from_timestamp": starts / _FPS}
    episodes |= {"videos/image/to_timestamp": (starts + _STEPS) / _FPS}
    for name in ("data", "videos/image"):
        episodes |= {f"{name}/chunk_index": zeros, f"{name}/file_index": zeros}
    (folder / "meta/episodes").mkdir(parents=True)
    tasks = {"task_index": [0], "task": ["push"]}
    for name, columns in {"data": rows, "meta/episodes/0": episodes, "meta/tasks": tasks}.items():
        parquet.write_table(arrow.table(columns), folder / f"{name}.parquet")
    frames = (frame for number in range(count) for frame in _frames(number))
    (folder / "video.mp4").write_bytes(reencode(frames, _SIDE).data[:])
    info = {"codebase_version": "v3.0", "fps": _FPS, "features": {"image": {"dtype": "video"}}}
    info |= {"data_path": "data.parquet", "video_path": "video.mp4"}
    (folder / "meta/info.json").write_text(json.dumps(info))


def _convert(command: str, raw: Path, out: Path) -> float:
    start = cpu_seconds()
    [conversion] = prepare(command, raw=str(raw), out=str(out))
    list(conversion.run(Executor()))
    return cpu_seconds() - start


def _measure(command: str, warm_up: Path, raw: Path, out: Path) -> dict[str, float]:
    _convert(command, warm_up, out / "warm-up")  # It imports what is needed.
    seconds = _convert(command, raw, out / "measured")
    shutil.rmtree(out)
    return {"cpu_s": seconds, "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3}


def run(root: Path, scale: float) -> dict[str, Any]:
    root, few, results, rows = root / "episode-conversion", max(int(50 * scale), 2), {}, []
    builders: dict[str, Callable[[Path, int], None]] = {"episodes": _robomimic, "lerobot": _lerobot}
    for command, build in builders.items():
        shutil.rmtree(root, ignore_errors=True)
        for count in (1, few, 10 * few):
            (root / str(count)).mkdir(parents=True)
            apart(functools.partial(build, root / str(count), count))
        small, large = results[command] = [
            apart(functools.partial(_measure, command, root / "1", root / str(n), root / "out"))
            for n in (few, 10 * few)
        ]
        times = [f"{small['cpu_s']:.2f}", f"{large['cpu_s']:.2f}"]
        memory = [round(small["peak_mb"]), round(large["peak_mb"])]
        rows.append([command, *times, f"{large['cpu_s'] / small['cpu_s']:.1f}x", *memory])
    shutil.rmtree(root)
    counts = [f"{few} episodes", f"{10 * few}"]
    header = ["", *(f"CPU s, {n}" for n in counts), "Ratio", *(f"Peak MB, {n}" for n in counts)]
    table("Episode conversion", header, rows)
    return results

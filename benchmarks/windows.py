"""The CPU time of shuffled windows of episodes, for ocl_data, LeRobot's reader and h5py."""

import functools
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import ocl_data
from benchmarks.data import coco_samples
from benchmarks.measure import WORKERS, apart, table, whole_epoch
from benchmarks.video_data import filmed
from ocl_data.preprocessing import NormalizeImage
from ocl_data.types import Array, Sample

_STEPS, _SIDE, _BATCH = 160, 224, 32
_ALONE = 6  # The batches that are timed without workers.
_OFFSETS = {"front": [-1, 0], "action": list(range(8))}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_TO_FLOATS = NormalizeImage()  # From 0 to 1, as LeRobot gives them.


def _made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """A run that was stopped leaves nothing under the final name."""
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            make(unfinished := Path(folder, path.name))
            unfinished.rename(path)
    return path


def _convert(converter: str, raw: Path, out: Path) -> None:
    command = ["convert", converter, "--raw", str(raw), "--out", str(out), "--workers", "0"]
    subprocess.run([sys.executable, "-m", "ocl_data.cli", *command], check=True, stdout=2)


def _config(folder: Path, workers: int = 0) -> list[str]:
    offsets = str(_OFFSETS).replace("'", "")
    data = ["dataset=folder", f"dataset.path='{folder}'", f"dataset.batch_size={_BATCH}"]
    recipe = ["recipe=basic_episodes", f"windows.offsets={offsets}", f"dataset.image_size={_SIDE}"]
    return [*data, *recipe, f"dataset.num_workers={workers}", "pixels.mean=0", "pixels.std=1"]


@dataclass
class Episodes:
    """The same episodes in each contender's format. `lerobot` is the Python that has LeRobot."""

    coco: Path
    root: Path
    count: int
    lerobot: Path | None

    def ask_lerobot(self, job: str, **arguments: Any) -> None:
        script = Path(__file__).with_name("lerobot_peer.py")
        command = [str(self.lerobot), "-I", str(script), json.dumps([job, arguments], default=str)]
        environment = os.environ | _OFFLINE | {"HF_HOME": str(self.root / "hf")}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"LeRobot failed to {job}:\n{done.stderr[-3000:]}")

    def _write_arrays(self, folder: Path) -> None:
        folder.mkdir()
        photos, rng = coco_samples(self.coco), np.random.default_rng(0)
        for number in range(self.count):
            scene, thing = photos[number % len(photos)], photos[-number % len(photos) - 1]
            front = np.stack(list(filmed(scene, thing, _STEPS, _SIDE, _SIDE)))
            action, state = rng.normal(0, 0.1, (2, _STEPS, 7)).cumsum(axis=1, dtype=np.float32)
            np.savez(folder / f"{number:04d}.npz", front=front, action=action, state=state)

    def _write_hdf5(self, episodes: list[Path], compression: str | None, path: Path) -> None:
        """A group for each episode. Compressed, each frame is a chunk, which suits windows best."""
        with h5py.File(path, "w") as file:
            for number, episode in enumerate(episodes):
                with np.load(episode) as arrays:
                    for name, value in arrays.items():
                        packed = {"compression": compression, "chunks": (1, *value.shape[1:])}
                        options = packed if compression and value.ndim == 4 else {}
                        file.create_dataset(f"data/demo_{number}/{name}", data=value, **options)

    def _precomputed(self, out: Path) -> None:
        shutil.copytree(self.root / "ours-video", out)
        ocl_data.precompute(*_config(out))

    def build(self) -> None:
        root = self.root
        root.mkdir(parents=True, exist_ok=True)
        episodes = sorted(_made_once(root / "arrays", self._write_arrays).iterdir())
        _made_once(root / "plain.h5", functools.partial(self._write_hdf5, episodes, None))
        zipped = _made_once(root / "gzip.h5", functools.partial(self._write_hdf5, episodes, "gzip"))
        _made_once(root / "ours-gzip", functools.partial(_convert, "episodes", zipped))
        if self.lerobot:
            write = functools.partial(self.ask_lerobot, "write", episodes=episodes)
            videos = _made_once(root / "lerobot", lambda path: write(root=path))
            _made_once(root / "ours-video", functools.partial(_convert, "lerobot", videos))
            _made_once(root / "ours-precomputed", self._precomputed)


class _Hdf5Windows(Dataset[Sample]):
    """As robomimic reads them, but it opens each array once, and normalises as quickly as ours."""

    def __init__(self, path: Path, count: int) -> None:
        self.path, self.count = path, count

    def __len__(self) -> int:
        return self.count * _STEPS

    @functools.cached_property
    def _episodes(self) -> list[dict[str, Any]]:
        data = h5py.File(self.path)["data"]
        return [dict(data[f"demo_{number}"]) for number in range(self.count)]

    def __getitem__(self, index: int) -> Sample:
        episode, frame = divmod(index, _STEPS)
        arrays = self._episodes[episode]
        made = {"__key__": f"demo_{episode}_{frame}", "state": arrays["state"][frame]}
        for name, offsets in _OFFSETS.items():
            steps = frame + np.array(offsets)
            inside = steps.clip(0, _STEPS - 1)
            read, padding = arrays[name][inside[0] : inside[-1] + 1], inside != steps
            made[name] = read[inside - inside[0]] if padding.any() else read
            made[f"{name}_padding"] = padding
        return made | {"front": _TO_FLOATS(made["front"])}


def _h5py(path: Path, count: int, workers: int = 0) -> Iterable[Sample]:
    cv2.setNumThreads(0)
    return DataLoader(_Hdf5Windows(path, count), _BATCH, shuffle=True, num_workers=workers)


def _ours(folder: Path, workers: int = 0) -> Iterable[Sample]:
    loader: Iterable[Sample] = ocl_data.from_config(*_config(folder, workers)).train_dataloader()
    return loader


def _cpu_ms(make: Callable[[int], Iterable[Sample]]) -> list[float]:
    """Of an epoch with its workers' start, and of some batches without workers. Not of set-up."""
    loader = make(WORKERS)
    with_workers = whole_epoch(lambda: loader)["cpu_ms"]
    next(batches := iter(make(0)))
    return [with_workers, whole_epoch(lambda: itertools.islice(batches, _ALONE))["cpu_ms"]]


def _check(folder: Path, keys: list[str], theirs: dict[str, Array], grey_levels: int) -> None:
    """Our windows with these keys are the peer's. Decoders of video round colours differently."""
    left = {key: row for row, key in enumerate(keys)}
    for batch in _ours(folder, WORKERS):
        for own, key in enumerate(batch["__key__"]):
            for name, values in theirs.items() if (row := left.pop(key, None)) is not None else ():
                error = (batch[name][own].double() - torch.from_numpy(values)[row].double()).abs()
                worst = error.mean((1, 2, 3)).max() if name == "front" else error.max()
                allowed = grey_levels / 255 if name == "front" else 0
                assert worst <= allowed, f"{name} of {key} in {folder.name} differs by {worst}"
        if len(left) <= 3 * len(keys) // 4:
            return
    raise AssertionError(f"{folder.name} lacks windows that the peer has")


def _check_h5py(data: Episodes, name: str) -> None:
    batch = next(iter(_h5py(data.root / name, data.count)))
    keys = batch.pop("__key__")
    _check(data.root / "ours-gzip", keys, {n: v.numpy() for n, v in batch.items()}, 0)


def _lerobot_ms(data: Episodes) -> list[float]:
    where = {"root": data.root / "lerobot", "out": data.root / "lerobot-batch.npz"}
    data.ask_lerobot("read", offsets=_OFFSETS, batch=_BATCH, workers=WORKERS, alone=_ALONE, **where)
    with np.load(where["out"]) as saved:
        return list(saved["cpu_ms"])


def _check_lerobot(data: Episodes, name: str) -> None:
    with np.load(data.root / "lerobot-batch.npz") as saved:
        batch = {n.replace("_is_pad", "_padding"): v for n, v in saved.items() if n != "cpu_ms"}
    keys = [f"{e}_{f}" for e, f in zip(batch["episode_index"], batch["frame_index"], strict=True)]
    _check(data.root / name, keys, batch, 1)


def _megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()) / 1e6


def run(coco: Path, root: Path, scale: float, rounds: int, lerobot: Path | None) -> dict[str, Any]:
    count = max(round(12 * scale), 2)
    data = Episodes(coco, root / f"windows-{count}", count, lerobot)
    apart(data.build)

    def ours(name: str) -> list[float]:
        return _cpu_ms(functools.partial(_ours, data.root / name))

    def hdf5(name: str) -> list[float]:
        return _cpu_ms(functools.partial(_h5py, data.root / name, count))

    # By the name of its data: each contender's title, its measurement, and the peer to beat.
    contenders: dict[str, tuple[str, Callable[[str], list[float]], str | None]] = {}
    if lerobot:
        contenders["lerobot"] = "LeRobot, AV1", lambda _: _lerobot_ms(data), None
        contenders["ours-video"] = "ocl_data, the same AV1", ours, "lerobot"
        contenders["ours-precomputed"] = "ocl_data, after `precompute`", ours, "lerobot"
    contenders["gzip.h5"] = "h5py, gzip chunks", hdf5, None
    contenders["ours-gzip"] = "ocl_data, converted from those", ours, "gzip.h5"
    contenders["plain.h5"] = "h5py, uncompressed", hdf5, None
    jobs = {name: functools.partial(measure, name) for name, (_, measure, _) in contenders.items()}
    runs = [{name: apart(job) for name, job in jobs.items()} for _ in range(rounds)]
    for name in ("gzip.h5", "plain.h5"):
        apart(functools.partial(_check_h5py, data, name))
    for name in ("ours-video", "ours-precomputed") if lerobot else ():
        apart(functools.partial(_check_lerobot, data, name))
    costs = {name: np.median([one[name] for one in runs], axis=0).tolist() for name in jobs}
    results, rows = {}, []
    for name, (title, _, peer) in contenders.items():
        size, cells = _megabytes(data.root / name), []
        for mode, own in enumerate(costs[name]):
            cells += [f"{own:.2f}", f"{costs[peer][mode] / own:.2f}x" if peer else ""]
        results[title] = {"cpu_ms": costs[name][0], "alone_ms": costs[name][1], "disk_mb": size}
        rows.append([title, *cells, f"{size:.1f}"])
    gain = "Peer over ours"
    header = ["", f"{WORKERS} workers", gain, "No workers", gain, "MB on disk"]
    table(f"Windows of 2 frames at {_SIDE} px and 8 actions, CPU ms per window", header, rows)
    if not lerobot:
        print("LeRobot was left out. Give --lerobot, the Python of an environment that has it.")
    return results

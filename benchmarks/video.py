"""The CPU time of random clips from video files, for ocl_data and its peers."""

import collections
import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from torch.utils.data import DataLoader, Dataset

from benchmarks import peers, remote, video_peers
from benchmarks.measure import WORKERS, Contender, apart, race, table, whole_epoch
from benchmarks.video_data import Videos
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.preprocessing import PrepareImage
from ocl_data.transforms import SampleClips, SimpleTransform
from ocl_data.types import Sample

_FRAMES, _BATCH = 4, 8
_PREPARE = PrepareImage(224, "bicubic", "center", False, *peers.IMAGENET)
_GREY_LEVEL = 1 / 255 / 0.224  # After normalising.


def ours(split: Path | str, clips: int) -> Iterable[Sample]:
    steps = [
        SampleClips(_FRAMES, ["video"], clips_per_video=clips),
        SimpleTransform({"video": _PREPARE}, batch_transform=False),
    ]
    module = WebdatasetDataModule(
        split, batch_size=_BATCH, num_workers=WORKERS, train_transforms=steps
    )
    loader: Iterable[Sample] = module.train_dataloader()
    return loader


def _keys(split: Path | str, clips: int) -> list[str]:
    return apart(lambda: [key for batch in ours(split, clips) for key in batch["__key__"]])


class _Clips(Dataset[Sample]):
    """The clips of our epoch, read by a peer. Resizing and normalising are ours."""

    def __init__(self, folder: Path, keys: list[str], read: video_peers.Reader) -> None:
        self.folder, self.keys, self.read = folder, keys, read

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Sample:
        name, first = self.keys[index].split("_")
        frames = self.read(self.folder / f"{name}.mp4", range(int(first), int(first) + _FRAMES))
        return {"__key__": self.keys[index], "video": _PREPARE(frames)}


def _peer(folder: Path, keys: list[str], read: video_peers.Reader) -> Iterable[Sample]:
    cv2.setNumThreads(0)
    return DataLoader(_Clips(folder, keys, read), _BATCH, num_workers=WORKERS)


def _check_agreement(contenders: dict[str, Contender]) -> None:
    """FFmpeg's versions round colours differently, but a neighbouring frame is much further off."""
    wanted = next(iter(contenders["PyAV"]()))["video"]
    for name, contender in contenders.items():
        error = float((next(iter(contender()))["video"] - wanted).abs().mean((2, 3, 4)).max())
        assert error <= (0 if name == "ocl_data" else _GREY_LEVEL), f"{name} differs by {error}"


def _race(videos: Videos, clips: int, readers: dict[str, Any], rounds: int) -> dict[str, Any]:
    apart(videos.build)
    keys = _keys(videos.ours, clips)
    contenders: dict[str, Contender] = {"ocl_data": lambda: ours(videos.ours, clips)}
    for name, read in readers.items():
        contenders[name] = functools.partial(_peer, videos.files, keys, read)
    apart(lambda: _check_agreement(contenders))
    return race(contenders, rounds, whole_epoch)


def _group_bytes(path: Path, starts: list[int]) -> int:
    """Of the keyframe groups that clips use, in a file without B-frames."""
    with av.open(path) as file:
        packets = [packet for packet in file.demux(video=0) if packet.size]
    groups = np.cumsum([packet.is_keyframe for packet in packets])
    sizes = np.bincount(groups, [packet.size for packet in packets])
    return int(sum(sizes[groups[n] : groups[n + _FRAMES - 1] + 1].sum() for n in starts))


def _fetched_over_used(videos: Videos, clips: int) -> float:
    """Over HTTP without a cache. The index counts as fetched."""
    with remote.served(videos.ours) as (url, sent):
        starts = collections.defaultdict(list)
        for name, first in (key.split("_") for key in _keys(url, clips)):
            starts[name].append(int(first))
    used = sum(_group_bytes(videos.files / f"{name}.mp4", some) for name, some in starts.items())
    return float(sent.value / used)


def run(coco: Path, root: Path, scale: float, rounds: int) -> dict[str, Any]:
    count, readers = max(round(8 * scale), 4), video_peers.installed()
    large = Videos(coco, root / "video", count, 300, 480, 854)
    short = Videos(coco, root / "video", 4 * count, 48, 256, 456)
    small = dataclasses.replace(large, reencode=256)
    results: dict[str, Any] = {
        "854x480, 300 frames": _race(large, 16, readers, rounds),
        "456x256, 48 frames": _race(short, 8, readers, rounds),
        "854x480 after --reencode 256": _race(small, 64, readers, rounds),
    }
    costs = {title: {n: one["cpu_ms"] for n, one in row.items()} for title, row in results.items()}
    best = {title: min(row[name] for name in readers) for title, row in costs.items()}
    rows = [
        [title, *(f"{ms:.1f}" for ms in row.values()), f"{best[title] / row['ocl_data']:.2f}x"]
        for title, row in costs.items()
    ]
    table("Video, CPU ms per clip", ["", "ocl_data", *readers, "Fastest peer over ours"], rows)
    original, _, reencoded = costs
    gain, fetched = best[original] / costs[reencoded]["ocl_data"], _fetched_over_used(small, 8)
    print(f"The fastest peer on the originals, over ours after --reencode 256: {gain:.1f}x")
    print(f"Over HTTP, bytes fetched over those of the keyframe groups used: {fetched:.2f}")
    return results | {"fetched_over_used": fetched}

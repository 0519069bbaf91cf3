"""The benchmark's video files: a camera that moves over real photographs."""

import io
import math
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import cv2
import numpy as np

import ocl_data
from benchmarks.data import coco_samples, photograph
from ocl_data.types import Array, Sample

_RATE = 30


def filmed(scene: Sample, thing: Sample, count: int, height: int, width: int) -> Iterator[Array]:
    """The camera pans, turns and zooms, with noise. A second photograph crosses the scene."""
    wide = photograph(scene, 3 * height // 2, 3 * width // 2)
    inset = photograph(thing, height // 3, width // 4)
    rng = np.random.default_rng(0)
    for number in range(count):
        swing = math.sin(number / 40)
        camera = cv2.getRotationMatrix2D((0.75 * width, 0.75 * height), 3 * swing, 1 + swing / 10)
        camera[0, 2] -= width * (0.25 + 0.15 * math.cos(number / 50))
        camera[1, 2] -= height / 4
        frame = cv2.warpAffine(wide, camera, (width, height))
        top, left = int(height / 3 * (1 + swing)), 3 * number % (width - inset.shape[1])
        frame[top : top + len(inset), left : left + inset.shape[1]] = inset
        yield (frame + rng.integers(-3, 4, (height, width, 1), np.int16)).clip(0, 255).astype("u1")


def encoded(frames: Iterator[Array], height: int, width: int) -> bytes:
    """With x264's defaults: a keyframe every 250 frames, B-frames, and CRF 23."""
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as made:
        stream = made.add_stream("libx264", _RATE)
        stream.height, stream.width = height, width
        stream.codec_context.thread_type = "FRAME"  # As the ffmpeg command has it.
        for frame in frames:
            made.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        made.mux(stream.encode())
    return file.getvalue()


@dataclass
class Videos:
    """`files` is what the peers read, and `ours` a split that holds the same bytes."""

    coco: Path
    root: Path
    count: int
    frames: int
    height: int
    width: int
    reencode: int | None = None

    @property
    def raw(self) -> Path:
        return self.root / f"{self.count}x{self.frames}x{self.height}"

    @property
    def files(self) -> Path:
        return self.raw.with_name(f"{self.raw.name}-{self.reencode or 'copied'}")

    @property
    def ours(self) -> Path:
        return self.files / "split"

    def build(self) -> None:
        self.raw.mkdir(parents=True, exist_ok=True)
        photos, size = coco_samples(self.coco), (self.height, self.width)
        for number in range(self.count):
            if not (path := self.raw / f"{number:04d}.mp4").exists():
                scene, thing = photos[number % len(photos)], photos[-number % len(photos) - 1]
                path.write_bytes(encoded(filmed(scene, thing, self.frames, *size), *size))
        options = ["--reencode", str(self.reencode)] * bool(self.reencode)
        command = ["convert", "videos", "--raw", str(self.raw), "--out", str(self.ours), *options]
        subprocess.run([sys.executable, "-m", "ocl_data.cli", *command], check=True, stdout=2)
        for sample in ocl_data.open_shards(self.ours, fields=["video.mp4"]):
            (self.files / f"{sample['__key__']}.mp4").write_bytes(sample["video.mp4"])

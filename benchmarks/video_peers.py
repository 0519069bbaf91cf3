"""Clips from video files with torchcodec, decord and PyAV, each set to its fastest exact way."""

import importlib
import itertools
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np

from ocl_data.types import Array

Reader = Callable[[Path, range], Array]


def with_torchcodec(path: Path, frames: range) -> Array:
    from torchcodec.decoders import VideoDecoder

    # "approximate" saves a scan of the file, and is exact where the frame rate is constant.
    video = VideoDecoder(
        path, dimension_order="NHWC", num_ffmpeg_threads=1, seek_mode="approximate"
    )
    return np.asarray(video.get_frames_in_range(frames.start, frames.stop).data)


def with_decord(path: Path, frames: range) -> Array:
    from decord import VideoReader

    return np.asarray(VideoReader(str(path), num_threads=1).get_batch(list(frames)).asnumpy())


def with_pyav(path: Path, frames: range) -> Array:
    with av.open(path) as file:
        stream = file.streams.video[0]
        stream.codec_context.thread_count = 1
        assert stream.average_rate and stream.time_base
        start = round(frames.start / stream.average_rate / stream.time_base)
        file.seek(start, stream=stream)
        shown = (frame for frame in file.decode(stream) if (frame.pts or 0) >= start)
        convert = av.video.reformatter.VideoReformatter().reformat
        clip = itertools.islice(shown, len(frames))
        return np.stack([convert(frame, format="rgb24", threads=1).to_ndarray() for frame in clip])


def installed() -> dict[str, Reader]:
    """Each is imported here, so that no contender is timed while it loads its library."""
    found: dict[str, Reader] = {"PyAV": with_pyav}
    for name, module, reader in (
        ("torchcodec", "torchcodec.decoders", with_torchcodec),
        ("decord", "decord", with_decord),
    ):
        try:
            importlib.import_module(module)
            found[name] = reader
        except (ImportError, OSError, RuntimeError) as error:
            print(f"{name} is left out: {str(error).splitlines()[0]}")
    return found

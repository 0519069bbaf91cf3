"""Encodes a video for training: small, and with a keyframe close before every frame."""

import collections
import itertools
import math
import tempfile
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from PIL import Image

from ocl_data.errors import ConfigError, DataError
from ocl_data.storage.on_disk import OnDisk
from ocl_data.types import Array
from ocl_data.video import decoding

RATE = 25  # For frames that have no times.
_TICK = Fraction(1, 90_000)
_X264 = {
    "crf": "20",
    "tune": "fastdecode",
    # x264's choices would otherwise depend on the number of cores and on their instruction set.
    "x264-params": "keyint=8:scenecut=0:bframes=0:threads=1:cpu-independent=1",
}
_BT709, _LIMITED_RANGE = 1, 1
_BEST_PSNR = 99.0


class Reencoded(NamedTuple):
    """An MP4 file, and its PSNR in dB against the resized frames, in RGB."""

    data: OnDisk
    psnr: float


def require_short_side(short_side: int, name: str) -> None:
    if not isinstance(short_side, int) or short_side < 2 or short_side % 2:
        raise ConfigError(f"{name} is {short_side!r}. Give an even number of pixels, such as 256.")


def scaled_size(height: int, width: int, short_side: int) -> tuple[int, int]:
    """The nearest even sides, as H.264 needs them. Only a side of one pixel grows."""
    scale = Fraction(min(short_side, height, width), min(height, width))
    rows, columns = (max(min(round(n * scale / 2), n // 2), 1) * 2 for n in (height, width))
    return rows, columns


def resized(pixels: Array, short_side: int, shown: tuple[int, int] | None = None) -> Array:
    """A frame H,W,3 as uint8, with antialiasing. It may also be grey, or have 16 bits.

    `shown` is its height and width in square pixels, if its own are not square.
    """
    if pixels.dtype.name not in ("uint8", "uint16") or pixels.shape[2:] not in ((1,), (3,)):
        raise DataError(
            f"its frames are {pixels.dtype} {list(pixels.shape)}, and must be uint8 H,W,3"
        )
    pixels = (pixels >> 8).astype(np.uint8) if pixels.itemsize > 1 else pixels
    pixels = pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels
    rows, columns = shown or pixels.shape[:2]
    height, width = scaled_size(rows, columns, short_side)
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))


def resized_ids(ids: Array, short_side: int, shown: tuple[int, int] | None = None) -> Array:
    """A mask H,W,... at the size of `resized`. Each pixel takes the id under its centre."""
    rows, columns = shown or ids.shape[:2]
    for axis, size in enumerate(scaled_size(rows, columns, short_side)):
        ids = ids.take((2 * np.arange(size) + 1) * ids.shape[axis] // (2 * size), axis)
    return ids


class _Quality:
    """Decodes packets as they are made, and compares them with the frames that went in."""

    def __init__(self, extradata: bytes) -> None:
        self.waiting = collections.deque[Array]()
        self._decoder: Any = av.CodecContext.create("h264", "r")
        self._decoder.extradata, self._decoder.thread_count = extradata, 1
        self._squares = self._values = 0

    def add(self, packet: Any) -> None:
        for frame in self._decoder.decode(packet):
            error = decoding.to_rgb(frame, decoding.Upright()).astype(np.int32)
            error -= self.waiting.popleft()
            self._squares += int(np.square(error).sum(dtype=np.int64))
            self._values += error.size

    def psnr(self) -> float:
        self.add(None)
        if not self._squares:
            return _BEST_PSNR
        return min(10 * math.log10(255**2 * self._values / self._squares), _BEST_PSNR)


def _add_stream(container: Any, height: int, width: int, rate: Fraction) -> Any:
    stream = container.add_stream("libx264", rate, options=dict(_X264))
    encoder, stream.time_base = stream.codec_context, _TICK
    encoder.height, encoder.width, encoder.pix_fmt = height, width, "yuv420p"
    encoder.time_base, encoder.thread_count, encoder.color_range = _TICK, 1, _LIMITED_RANGE
    encoder.colorspace = encoder.color_primaries = encoder.color_trc = _BT709
    container.start_encoding()
    return stream


def reencode(frames: Iterable[Array], short_side: int, times: Array | None = None) -> Reencoded:
    """H.264 of upright uint8 H,W,3 frames, shown at `times` in seconds. It holds few at once."""
    small = (resized(pixels, short_side) for pixels in frames)
    if (first := next(small, None)) is None:
        raise DataError("it has no frames")
    gap = float(np.median(np.diff(times))) if times is not None and len(times) > 1 else 1 / RATE
    rate = max(Fraction(1 / gap).limit_denominator(1001), Fraction(1, 1000))
    file, reformatter, stamp = tempfile.TemporaryFile(), VideoReformatter(), -1  # noqa: SIM115
    with av.open(file, "w", "mp4", container_options={"fflags": "+bitexact"}) as container:
        stream = _add_stream(container, *first.shape[:2], rate)  # type: ignore[call-arg]
        quality = _Quality(stream.codec_context.extradata)

        def write(frame: Any) -> None:
            for packet in stream.encode(frame):
                quality.add(packet)
                container.mux(packet)

        for number, pixels in enumerate(itertools.chain([first], small)):
            frame = reformatter.reformat(
                av.VideoFrame.from_ndarray(pixels, "rgb24"),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=_LIMITED_RANGE,
                interpolation=decoding.EXACT_BILINEAR,
                threads=1,
            )
            seconds = number * gap if times is None else times[number] - times[0]
            stamp = max(round(seconds / _TICK), stamp + 1)
            frame.pts, frame.time_base = stamp, _TICK
            quality.waiting.append(pixels)
            write(frame)
        write(None)
    return Reencoded(OnDisk(file), quality.psnr())

"""Decodes a video file from front to back. This defines its frames, and their numbers."""

import contextlib
import itertools
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from ocl_data.errors import DataError
from ocl_data.storage.on_disk import Data, as_stream
from ocl_data.types import Array
from ocl_data.video.containers import declared_size, gif_pixels

# Otherwise a decoder keeps columns that the stream crops on the left, to keep its rows aligned.
EXACT_CROP = {"flags": "+unaligned"}
# swscale's BILINEAR, ACCURATE_RND and BITEXACT, by number, as PyAV 17 names only the first.
EXACT_BILINEAR = 0x2 | 0x40000 | 0x80000
# Tags need not be UTF-8. PyAV 19 allows for that, and no longer takes the argument.
_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
SizeCheck = Callable[
    [int], None
]  # Is given the pixels of a frame, and raises if they are too many.


def any_size(pixels: int) -> None:
    pass


class Upright(NamedTuple):
    """What makes stored pixels upright: a transposition, and then two flips."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    def size(self, height: int, width: int) -> tuple[int, int]:
        return (width, height) if self.transpose else (height, width)

    def __call__(self, pixels: Array) -> Array:
        pixels = pixels.swapaxes(0, 1) if self.transpose else pixels
        return pixels[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]


def turn_of(frame: Any) -> Upright:
    """From the display matrix, with which a phone says how it was held."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return Upright()
    a, b, _, c, d, *_ = struct.unpack("=9i", bytes(matrix))
    if abs(b) > abs(a):
        return Upright(True, b < 0, c < 0)
    return Upright(False, d < 0, a < 0)


class _Converter(threading.local):
    """Setting up a colour conversion takes longer than running it, so each thread keeps one."""

    def __init__(self) -> None:
        self.reformatter = VideoReformatter()


_converter = _Converter()


def to_rgb(frame: Any, turn: Upright, height: int | None = None, width: int | None = None) -> Array:
    """Upright uint8 H,W,3, scaled if a size is given. It need not be contiguous."""
    rows, columns = (width, height) if turn.transpose else (height, width)
    made = _converter.reformatter.reformat(frame, columns, rows, "rgb24", threads=1)
    return turn(made.to_ndarray())


@contextlib.contextmanager
def failures() -> Iterator[None]:
    """FFmpeg's errors as ours. The caller adds which video it was."""
    try:
        yield
    except av.FFmpegError as error:
        raise DataError(f"it is damaged, or is no video ({error.strerror})") from error


@contextlib.contextmanager
def opened(data: Data, threads: int = 1, check: SizeCheck = any_size) -> Iterator[Any]:
    """The file's first video stream, if the size that it declares passes `check`."""
    if not len(data):
        raise DataError("it is empty")
    if (size := declared_size(data)) > len(data):
        raise DataError(f"it is cut: it has {len(data):,} of at least {size:,} bytes")
    check(gif_pixels(data))  # Opening a file decodes its first frame.
    local = {"protocol_whitelist": "none"}  # A playlist must not lead to other files or hosts.
    file = as_stream(data)
    with failures(), av.open(file, "r", container_options=local, **_ANY_TAGS) as found:
        cover = av.stream.Disposition.attached_pic
        streams = [stream for stream in found.streams.video if not stream.disposition & cover]
        if not streams or streams[0].codec_context is None:
            raise DataError("it holds no video that FFmpeg can decode")
        check(streams[0].codec_context.width * streams[0].codec_context.height)
        streams[0].codec_context.thread_count = threads
        # A capture may begin or end inside a frame.
        strict = {} if is_transport_stream(streams[0]) else {"err_detect": "explode"}
        streams[0].codec_context.options = EXACT_CROP | strict
        yield streams[0]


def is_transport_stream(stream: Any) -> bool:
    return bool(stream.container.format.name == "mpegts")


def packets_of(stream: Any) -> Iterator[Any]:
    """In the order of decoding. It raises where bytes were lost in the middle of the video."""
    lost = None
    for number, packet in enumerate(p for p in stream.container.demux(stream) if p.size):
        if lost is not None and not packet.is_keyframe and number > lost + 1:
            raise DataError(f"it is damaged: bytes are missing in or after packet {lost}")
        if packet.is_keyframe:  # Where recordings are joined, the count of their packets jumps.
            lost = None
        if packet.is_corrupt and not is_transport_stream(stream):
            raise DataError(f"it is cut or damaged in packet {number}")
        lost = number if packet.is_corrupt and lost is None else lost
        yield packet


def _decoded(stream: Any, packets: Iterable[Any]) -> Iterator[Any]:
    decoder, begun, number, patched = stream.codec_context, False, 0, list[int]()
    for number, packet in enumerate(itertools.chain(packets, [None])):
        if packet is not None:
            if patched:
                break
            begun, packet.pts = begun or packet.is_keyframe, number
        try:
            for frame in decoder.decode(packet):
                if frame.is_corrupt:
                    patched.append(frame.pts)
                yield frame
        except av.InvalidDataError as error:
            if begun:
                raise DataError(f"it is damaged in packet {number}") from error
    # Only the very last frame of a recording may be incomplete.
    if patched and not (is_transport_stream(stream) and packet is None and patched == [number - 1]):
        raise DataError(f"it is damaged in packet {patched[0]}")


def frames_of(stream: Any, packets: Iterable[Any] | None = None) -> Iterator[Any]:
    """All frames, each with the number of its packet as `pts`.

    Those before the first keyframe cannot be shown, and are not counted.
    """
    size = None
    for number, frame in enumerate(_decoded(stream, packets or packets_of(stream))):
        size = size or (frame.width, frame.height)
        if (frame.width, frame.height) != size:
            raise DataError(
                f"its size changes from {size[0]}x{size[1]} to {frame.width}x{frame.height} at "
                f"frame {number}. Cut it there, or scale it to one size"
            )
        yield frame
    if size is None:
        raise DataError("it has no frame that can be decoded")


def pixels_of(data: Data, check: SizeCheck = any_size) -> Iterator[Array]:
    """All frames, upright, one at a time."""
    with opened(data, check=check) as stream:
        turn = None
        for frame in frames_of(stream):
            turn = turn or turn_of(frame)
            yield to_rgb(frame, turn)


def from_start(data: Data, numbers: Iterable[int], threads: int = 1, **size: int | None) -> Array:
    """Some frames as T,H,W,3, by decoding all that come before them."""
    wanted = list(numbers)
    found: dict[int, Array | None] = dict.fromkeys(wanted)
    with opened(data, threads) as stream:
        turn = None
        for number, frame in zip(range(max(wanted) + 1), frames_of(stream), strict=False):
            turn = turn or turn_of(frame)
            if number in found:
                found[number] = to_rgb(frame, turn, **size)
    if found[max(wanted)] is None:
        raise DataError(f"it has only {number + 1} frames")
    return np.ascontiguousarray([found[number] for number in wanted])

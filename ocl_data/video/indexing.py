"""Makes the packet table of a video file.

Timestamps, keyframe flags and frame counts can all be wrong, so none is trusted. The file is
decoded from front to back, and then again from each keyframe, as a clip would be. A frame is given
a keyframe only if its pixels came out the same.
"""

import array
import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np
import xxhash
from msgspec.structs import replace

from ocl_data.storage.on_disk import Data
from ocl_data.types import Array
from ocl_data.video import decoding
from ocl_data.video.containers import TS_STRIDES, from_transport_stream
from ocl_data.video.table import FRAME, DecoderSetup, PacketTable

_COLOURS = ("color_range", "colorspace", "color_primaries", "color_trc")
_BLOCK_HEADER = 32  # Bytes between the position that a demuxer reports and the packet, at most.
_TS_GAP = 1 << 20  # Bytes of other streams within one video packet, at most.
_CHROMA_LOCATIONS = range(7)


class Indexed(NamedTuple):
    table: PacketTable
    packets: list[tuple[int, int]]  # Where each starts in the file, and its size.


def _digest(frame: Any) -> int:
    """Of the pixels, without the padding of their rows, and of what their colours mean."""
    digest = xxhash.xxh3_64(
        repr([frame.format.name, *(getattr(frame, n) for n in _COLOURS)]).encode()
    )
    components = frame.format.components
    if not (frame.format.is_planar and len(components) == len(frame.planes)):
        digest.update(np.ascontiguousarray(decoding.to_rgb(frame, decoding.Upright())).data)
        return digest.intdigest()
    for plane, component in zip(frame.planes, components, strict=True):
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
        digest.update(np.ascontiguousarray(rows[:, : plane.width * -(-component.bits // 8)]).data)
    return digest.intdigest()


class _Pass:
    """What a decode from front to back finds."""

    def __init__(self, data: Data) -> None:
        self.data, self.stride, self.keyframes = data, 0, list[int]()
        # By packet. An offset is -1 if the packet cannot be found in the file.
        self.offsets, self.sizes, self.times = array.array("q"), array.array("q"), array.array("d")
        # By frame. Its packet is -1 if that is not known.
        self.packets, self.digests = array.array("q"), array.array("Q")

    def _place(self, packet: Any, in_pieces: bool) -> tuple[int, int]:
        at, content = packet.pos, bytes(packet)
        if at is None or at < 0:
            return -1, 0
        if not in_pieces:
            found = bytes(self.data[at : at + _BLOCK_HEADER + len(content)]).find(content)
            return (at + found, len(content)) if found >= 0 else (-1, 0)
        for stride in [self.stride] if self.stride else TS_STRIDES:
            start = at if self.data[at : at + 1] == b"G" else at + stride - 188
            size = len(content) * 9 // 8
            while size < 2 * (len(content) + _TS_GAP):
                piece = self.data[start : start + size + 2 * stride]
                if from_transport_stream(piece, stride) == content:
                    self.stride = stride
                    return start, len(piece)
                size = 2 * size + stride
        return -1, 0

    def _numbered(self, stream: Any) -> Iterator[Any]:
        in_pieces = decoding.is_transport_stream(stream)
        for number, packet in enumerate(decoding.packets_of(stream)):
            lost = bool(self.offsets) and self.offsets[-1] < 0
            offset, size = (-1, 0) if lost else self._place(packet, in_pieces)
            self.offsets.append(offset)
            self.sizes.append(size)
            stamp = packet.dts if packet.pts is None else packet.pts
            self.times.append(math.nan if stamp is None else float(stamp * stream.time_base))
            if packet.is_keyframe:
                self.keyframes.append(number)
            yield packet

    def run(self, check: decoding.SizeCheck) -> DecoderSetup:
        with decoding.opened(self.data, check=check) as stream:
            decoder, first = stream.codec_context, None
            settings = {
                name: getattr(decoder, name) for name in (*_COLOURS, "bits_per_coded_sample")
            }
            extradata, pixel_format = decoder.extradata or b"", decoder.pix_fmt
            for frame in decoding.frames_of(stream, self._numbered(stream)):
                if first is None:  # A container may declare another size than its frames have.
                    check(frame.width * frame.height)
                    first = frame
                self.packets.append(-1 if frame.pts is None else frame.pts)
                self.digests.append(_digest(frame))
            assert first is not None
            self.first_pixels = decoding.to_rgb(first, decoding.Upright()).copy()
            self.rate = float(stream.average_rate or stream.guessed_rate or 25)
            self.is_stamped_in_order = stream.container.format.name == "avi"
            settings["reorder_depth"] = decoder.reorder_depth
            with contextlib.suppress(UnicodeError):
                if (tag := decoder.codec_tag).isalnum():  # It tells of an encoder's known bugs.
                    settings["codec_tag"] = tag
            shown = first.width, first.height, decoding.turn_of(first)
            return DecoderSetup(
                decoder.name, *shown, extradata, pixel_format, settings, {}, self.stride
            )

    def read(self, number: int) -> Any:
        return self.data[self.offsets[number] : self.offsets[number] + self.sizes[number]]

    def frame_times(self) -> Array:
        """Seconds from the first frame, always rising, also where the clock starts again."""
        packets = np.array(self.packets)
        times = np.array(self.times)[packets] if packets.min() >= 0 else packets * np.nan
        gaps = np.diff(np.sort(times) if self.is_stamped_in_order else times)
        usual = np.median(gaps[gaps > 0]) if (gaps > 0).any() else 1 / self.rate
        return np.concatenate([[0], np.cumsum(np.where(gaps > 0, gaps, usual))])


def _with_colours(header: DecoderSetup, found: _Pass) -> DecoderSetup | None:
    """Some containers say where chroma samples lie, which PyAV does not pass on. So try each."""
    for location in _CHROMA_LOCATIONS:
        tried = replace(
            header, options={"chroma_sample_location": str(location)} if location else {}
        )
        frames = tried.decoded(found.read, range(len(found.sizes)))
        first = next((frame for frame in frames if frame.pts == found.packets[0]), None)
        if first is None:
            break
        if np.array_equal(decoding.to_rgb(first, decoding.Upright()), found.first_pixels):
            return tried
    return None


def _add_starts(frames: Array, header: DecoderSetup, found: _Pass) -> bool:
    """Give each frame the nearest keyframe from which it decodes right. False if some has none."""
    starts = np.unique([0, *found.keyframes])
    nearest = starts.searchsorted(frames["packet"], "right") - 1
    left = np.argsort(frames["packet"])
    for back in (0, 1, 2, len(starts)):  # An open group of pictures needs the keyframe before.
        firsts, passed = starts[np.maximum(nearest[left] - back, 0)], np.zeros(len(frames), bool)
        for run, first in zip(
            np.split(left, np.flatnonzero(np.diff(firsts)) + 1), np.unique(firsts), strict=True
        ):
            packets = frames["packet"][run]
            for frame in header.decoded(found.read, range(first, frames["last"][run[-1]] + 1)):
                at = packets.searchsorted(frame.pts)
                if at < len(run) and packets[at] == frame.pts:
                    passed[run[at]] = _digest(frame) == found.digests[run[at]]
            frames["first"][run] = first
        if not len(left := left[~passed[left]]):
            return True
    return False


def damaged(problem: str) -> Indexed:
    """The table of a file that cannot be decoded: no frames, and one empty packet."""
    header = DecoderSetup("", 0, 0, decoding.Upright(), problem=problem)
    return Indexed(PacketTable(header, np.zeros(0, FRAME)), [(0, 0)])


def index_video(data: Data, check: decoding.SizeCheck = decoding.any_size) -> Indexed:
    """Raises a DataError if the file is damaged. If no table holds, the file is its one packet."""
    found = _Pass(data)
    header, frames = found.run(check), np.zeros(len(found.packets), FRAME)
    frames["time"], ordered = found.frame_times(), np.unique(found.packets)
    if found.offsets[-1] >= 0 and ordered[0] >= 0 and len(ordered) == len(frames):
        frames["packet"] = found.packets
        # A packet that gives no frame may be the second field of the one before it.
        following = np.append(ordered[1:], len(found.sizes))[ordered.searchsorted(found.packets)]
        frames["last"] = np.minimum(following - 1, frames["packet"] + 1)
        with contextlib.suppress(av.FFmpegError):
            if (tried := _with_colours(header, found)) and _add_starts(frames, tried, found):
                return Indexed(
                    PacketTable(tried, frames), list(zip(found.offsets, found.sizes, strict=True))
                )
    frames["first"], frames["packet"], frames["last"] = 0, np.arange(len(frames)), 0
    whole = DecoderSetup("", header.width, header.height, header.turn)
    return Indexed(PacketTable(whole, frames), [(0, len(data))])

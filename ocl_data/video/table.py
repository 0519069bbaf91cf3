"""The packet table of a video file, and decoding frames from it with no container opened."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import av
import msgspec
import numpy as np

from ocl_data.errors import DataError
from ocl_data.types import Array, Bytes
from ocl_data.video import decoding
from ocl_data.video.containers import from_transport_stream

# A frame comes of `packet`, if a new decoder is given the packets from `first` to `last`.
FRAME = np.dtype([("first", "<u4"), ("packet", "<u4"), ("last", "<u4"), ("time", "<f8")])
# These mark each frame that no other refers to. HEVC's mark holds only within a temporal layer.
_CAN_SKIP = ("h264", "mpeg1video", "mpeg2video")


class DecoderSetup(msgspec.Struct, frozen=True):
    """All that a decoder needs to know, beside the packets."""

    codec: str  # Empty if the file is decoded from its start. `packet` then counts its frames.
    width: int
    height: int
    turn: decoding.Upright
    extradata: bytes = b""
    pixel_format: str | None = None
    settings: dict[str, int | str] = {}  # Attributes of the decoder.
    options: dict[str, str] = {}
    stride: int = 0  # Of an MPEG transport stream, whose packets lie in pieces. Else 0.
    problem: str = ""  # Why a damaged file has no frames.

    def decoder(self) -> Any:
        made: Any = av.CodecContext.create(self.codec, "r")
        made.width, made.height, made.thread_count = self.width, self.height, 1
        every_frame = {"flags2": "+showall"}  # The table says which are sound.
        made.options = decoding.EXACT_CROP | every_frame | self.options
        if self.extradata:
            made.extradata = self.extradata
        if self.pixel_format:
            made.pix_fmt = self.pixel_format
        for name, value in self.settings.items():
            setattr(made, name, value)
        return made

    def decoded(
        self, read: Callable[[int], Bytes], packets: range, needed: Collection[int] | None = None
    ) -> Iterator[Any]:
        """Frames from a new decoder, each with its packet's number as `pts`.

        Outside the `needed` packets, frames that no other refers to are not decoded.
        """
        decoder, skips = self.decoder(), needed is not None and self.codec in _CAN_SKIP
        for number in packets:
            data = read(number)
            data = from_transport_stream(data, self.stride) if self.stride else data
            packet = av.Packet(len(data))  # Decoders read past the end, into padding that this has.
            packet.update(data)  # type: ignore[arg-type]
            packet.pts = number
            if skips:
                decoder.skip_frame = "DEFAULT" if number in needed else "NONREF"  # type: ignore[operator]
            try:
                yield from decoder.decode(packet)
            except av.InvalidDataError:  # Of a frame that needs an earlier keyframe than this one.
                continue
        yield from decoder.decode(None)


_parse_header = functools.lru_cache(maxsize=256)(msgspec.msgpack.Decoder(DecoderSetup).decode)


class PacketTable(NamedTuple):
    """A row of `frames` for each frame of the video, in the order in which they are shown."""

    header: DecoderSetup
    frames: Array

    @classmethod
    def parse(cls, setup: bytes) -> "PacketTable":
        end = 4 + int.from_bytes(setup[:4], "little")
        return cls(_parse_header(setup[4:end]), np.frombuffer(setup, FRAME, offset=end))

    def dump(self) -> bytes:
        header = msgspec.msgpack.encode(self.header)
        return len(header).to_bytes(4, "little") + header + self.frames.tobytes()

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.frames), *self.header.turn.size(self.header.height, self.header.width), 3

    def _runs(self, numbers: Sequence[int]) -> dict[int, list[tuple[int, int, int]]]:
        """By the packet to start at: each frame's place in the clip, its packet and its last."""
        runs: dict[int, list[tuple[int, int, int]]] = {}
        for place, (first, packet, last, _) in enumerate(self.frames[list(numbers)].tolist()):
            runs.setdefault(first, []).append((place, packet, last))
        return runs

    def packets(self, numbers: Sequence[int]) -> list[int]:
        """Those that some frames need, in ascending order."""
        runs = self._runs(numbers).items()
        return sorted({n for first, run in runs for n in range(first, max(f[2] for f in run) + 1)})

    def decode(self, numbers: Sequence[int], pieces: Sequence[Bytes]) -> Array:
        """Distinct frames as uint8 T,H,W,3, from the bytes of their `packets`."""
        header, video = self.header, np.empty((len(numbers), *self.shape[1:]), np.uint8)
        if numbers and not header.codec:
            return decoding.from_start(pieces[0], self.frames["packet"][list(numbers)].tolist())
        read = dict(zip(self.packets(numbers), pieces, strict=True)).__getitem__
        for first, run in self._runs(numbers).items():
            places = {packet: place for place, packet, _ in run}
            needed = {number for _, packet, last in run for number in range(packet, last + 1)}
            with decoding.failures():
                for frame in header.decoded(read, range(first, max(needed) + 1), needed):
                    if frame.pts in places:
                        video[places.pop(frame.pts)] = decoding.to_rgb(frame, header.turn)
            if places:
                raise DataError(f"frame {numbers[min(places.values())]} could not be decoded")
        return video

"""Takes an episode out of a video that several share, by copying packets. It loads FFmpeg."""

import tempfile
from collections.abc import Iterable
from typing import Any

import av
import numpy as np

from ocl_data.convert.formats.frame_members import only_frames
from ocl_data.errors import DataError
from ocl_data.shards.codecs import Blob
from ocl_data.shards.codecs.video import VideoFile
from ocl_data.shards.limits import Limits
from ocl_data.storage.on_disk import Data, OnDisk
from ocl_data.types import Array
from ocl_data.video import decoding
from ocl_data.video.table import PacketTable


def _from_keyframe(packets: Iterable[Any], start: float, stop: float) -> list[Any]:
    """From the last keyframe that the frames between two timestamps can start at, to their last."""
    kept, last, size, limits = list[Any](), 0, 0, Limits()
    for packet in packets:
        if packet.pts is None:
            raise DataError("it has frames without a time, so its episodes cannot be told apart")
        if packet.dts is not None and packet.dts >= stop:  # No frame is shown before it is decoded.
            break
        if packet.is_keyframe and packet.pts < start and not last:
            kept, size = [], 0
        kept.append(packet)
        limits.check("member_bytes", size := size + packet.size)
        last = len(kept) if start <= packet.pts < stop else last
    wanted = [n for n, packet in enumerate(kept) if start <= packet.pts < stop]
    if not wanted:
        return []
    earliest = min(kept[n].pts for n in wanted)
    keyframes = [n for n in range(wanted[0] + 1) if kept[n].is_keyframe and kept[n].pts <= earliest]
    if not keyframes:
        return kept[:last]
    # A frame that is shown before its keyframe belongs to the episode before.
    return [p for p in kept[keyframes[-1] : last] if p.pts >= kept[keyframes[-1]].pts]


def _packets(stream: Any, start: float, stop: float) -> list[Any]:
    for lead in (0, 2, 30, None):  # Seconds. A seek may land after its target.
        target = 0 if lead is None else max(round(start - lead / stream.time_base), 0)
        stream.container.seek(target, stream=stream)
        found = _from_keyframe(decoding.packets_of(stream), start, stop)
        if not target or (found and found[0].is_keyframe and found[0].pts <= start + _gap(stream)):
            break
    return found


def _gap(stream: Any) -> float:
    """The ticks of one frame."""
    return float(1 / (stream.average_rate or stream.guessed_rate or 1000) / stream.time_base)


def cut(data: Data, start: float, stop: float) -> tuple[Blob, Array]:
    """An MP4 of the frames from `start` to `stop` seconds, and the time of each in `data`.

    Where an episode begins between keyframes, the file also holds the packets that its frames
    need, and its packet table lists only the episode's.
    """
    file = tempfile.TemporaryFile()  # noqa: SIM115
    with decoding.opened(data, check=lambda n: Limits().check("image_pixels", n)) as stream:
        tick = stream.time_base
        packets = _packets(stream, start / tick, stop / tick)
        stamps = np.array([packet.pts for packet in packets], np.int64)
        wanted = np.flatnonzero((start / tick <= stamps) & (stamps < stop / tick))
        if not len(wanted):
            raise DataError(f"it has no frame from {max(start, 0):.3f} s to {stop:.3f} s")
        first = int(stamps[wanted].min())
        with av.open(file, "w", "mp4", container_options={"fflags": "+bitexact"}) as container:
            copy = container.add_stream_from_template(stream, opaque=True)
            copy.time_base = tick
            for packet in packets:
                packet.dts = None if packet.dts is None else packet.dts - first
                packet.pts, packet.stream = packet.pts - first, copy
                container.mux(packet)
    blob = VideoFile("video.mp4", "video", False).describe(OnDisk(file))
    table = PacketTable.parse(blob.setup)
    shown = np.arange(len(table.frames))
    if table.header.codec:  # Otherwise a frame's packet is not known.
        shown = shown[np.isin(table.frames["packet"], wanted)]
    if len(shown) != len(wanted):
        raise DataError(f"its {len(wanted)} packets from {start:.3f} s give {len(shown)} frames")
    return only_frames(blob, shown), np.sort(stamps[wanted]) * float(tick)

"""Writes and reads a video's members a frame at a time, so that no whole video is in memory."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ocl_data.errors import DataError
from ocl_data.shards.codecs import Blob, codec_of, npy, parse_layout, video_codec
from ocl_data.shards.codecs.base import back_to_back, format_layout
from ocl_data.shards.codecs.compression import compress
from ocl_data.shards.limits import Limits
from ocl_data.storage.on_disk import Data, OnDisk
from ocl_data.types import Array
from ocl_data.video import decoding
from ocl_data.video.table import PacketTable

SOURCE_FRAME = "source_frame"  # The field that says which frames of a file `--fps` has kept.


def spooled(pieces: Iterable[bytes]) -> tuple[OnDisk, list[tuple[int, int]]]:
    """The pieces in a temporary file, and the start and size of each."""
    sizes = []

    def measured() -> Iterator[bytes]:
        for piece in pieces:
            sizes.append(len(piece))
            yield piece

    return OnDisk.spooled(measured()), back_to_back(sizes)


def array_member(field: str, frames: Iterable[Array], count: int) -> Blob:
    """A frame field of `count` arrays that have one shape and dtype."""
    rest = iter(frames)
    first = next(rest)
    shape = count, *first.shape

    def pieces() -> Iterator[bytes]:
        yield compress(npy.header_bytes(first.dtype, shape))
        last, packed = None, b""
        for frame in itertools.chain([first], rest):
            if frame is not last:  # All unlabelled frames are one array.
                last, packed = frame, compress(frame.tobytes())
            yield packed

    data, places = spooled(pieces())
    return Blob(f"{field}.npy.gz", data, format_layout(first.dtype, shape), places[1:])


def frames_at_rate(times: Array, fps: float) -> Array:
    """The numbers of the frames that are nearest to the times 0, 1/fps, 2/fps and so on."""
    gaps = np.diff(times)
    ends = times + np.append(gaps, gaps[-1:] if len(gaps) else 0) / 2
    ticks = np.floor(ends * fps + 1e-6)  # A tick halfway between two frames takes the earlier.
    return np.flatnonzero(np.diff(ticks, prepend=-1)).astype(np.int64)


def only_frames(video: Blob, numbers: Array) -> Blob:
    """A video file whose packet table lists only some of its frames."""
    table = PacketTable.parse(video.setup)
    table = table._replace(frames=table.frames[numbers])
    return video._replace(layout=format_layout(np.dtype(np.uint8), table.shape), setup=table.dump())


def as_converted(video: Blob, others: Iterable[Blob]) -> Blob:
    """A file that has just got its table, cut to the frames that its sample's `source_frame` lists.

    Without that, a new index would undo `--fps` for the video and not for its masks.
    """
    count, codec = parse_layout(video.layout)[1][0], video_codec(video.name)
    for blob in others if codec and codec.field == "video" else ():
        if blob.name == f"{SOURCE_FRAME}.npy":
            kept = codec_of(blob.name).decode(blob.data[:], Limits())
            is_list = kept.dtype == np.int64 and kept.ndim == 1 and 0 < len(kept) < count
            if is_list and kept[0] == 0 and kept[-1] < count and (np.diff(kept) > 0).all():
                return only_frames(video, kept)
    return video


def listed_frames(data: Data, table: PacketTable) -> Iterator[Any]:
    """PyAV's frames, in one decode from front to back. After `--fps`, the table lists only some."""
    listed = set(table.frames["packet"].tolist())
    with decoding.opened(data) as stream:
        for number, frame in enumerate(decoding.frames_of(stream)):
            if (frame.pts if table.header.codec else number) in listed:
                yield frame


def stored_frames(member: Blob) -> tuple[Iterable[Array], Array | None]:
    """The frames of an array, of picture files or of a video file, and their times if known."""
    if video := video_codec(member.name):
        table = PacketTable.parse((member if member.frames else video.describe(member.data)).setup)
        if table.header.problem:
            raise DataError(table.header.problem)
        frames = listed_frames(member.data, table)
        return (decoding.to_rgb(one, table.header.turn) for one in frames), table.frames["time"]
    codec, limits = codec_of(member.name), Limits()
    if not member.frames:
        return codec.decode_blob(member, limits), None
    pieces = ([member.data[start : start + size]] for start, size in member.frames)
    return (codec.decode_frames(p, member.layout, range(1), b"", limits)[0] for p in pieces), None

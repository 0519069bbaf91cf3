"""Chosen frames of a video file that has no packet table.

Timestamps are used to skip to a keyframe only in the kinds of file that have sound ones, and only
if the decoded frames bear them out. Any other file is decoded from its start.
"""

import bisect
import itertools
from collections.abc import Callable
from typing import Any

import av
import numpy as np

from ocl_data.errors import DataError
from ocl_data.storage.on_disk import Data
from ocl_data.types import Array
from ocl_data.video import decoding

_CONTAINERS = ("mov", "matroska")
_CODECS = ("h264", "hevc", "vp9", "av1")  # Each of their packets is one frame.


def _times(packets: list[Any]) -> list[int] | None:
    """The timestamps of the frames in their order, if they can be trusted."""
    if not (packets and packets[0].is_keyframe) or any(p.pts is None for p in packets):
        return None
    times = sorted(packet.pts for packet in packets if not packet.is_discard)
    return times if times and len(set(times)) == len(times) and times[0] >= packets[0].pts else None


def _from_keyframe(
    stream: Any, packets: list[Any], times: list[int], numbers: range, **size: int
) -> Array | None:
    keyframes = (n for n, p in enumerate(packets) if p.is_keyframe and p.pts <= times[numbers[0]])
    start, found = max(keyframes), []
    decoded = itertools.chain.from_iterable(map(stream.decode, [*packets[start:], None]))
    shown = (frame for frame in decoded if frame.pts is None or frame.pts >= packets[start].pts)
    expected = range(bisect.bisect_left(times, packets[start].pts), numbers[-1] + 1)
    first_size = stream.codec_context.width, stream.codec_context.height
    for number, frame in zip(expected, shown, strict=False):
        resized = (frame.width, frame.height) != first_size
        if frame.pts != times[number] or frame.is_corrupt or resized:
            return None
        if number in numbers:
            found.append(decoding.to_rgb(frame, decoding.turn_of(frame), **size))
    return np.ascontiguousarray(np.stack(found)) if len(found) == len(numbers) else None


def chosen_frames(data: Data, choose: Callable[[int], range], threads: int, **size: int) -> Array:
    """The frames that `choose` names, given their number, as T,H,W,3."""
    with decoding.opened(data, threads) as stream:
        container = stream.container.format.name
        is_timed = (
            container.startswith(_CONTAINERS)
            and stream.codec_context.codec.canonical_name in _CODECS
        )
        packets = list(decoding.packets_of(stream))
        times = _times(packets) if is_timed else None
        length = len(times) if times else sum(1 for _ in decoding.frames_of(stream, packets))
        numbers = choose(length)
        if numbers[-1] >= length:
            raise DataError(f"it has only {length} frames")
        try:
            found = _from_keyframe(stream, packets, times, numbers, **size) if times else None
        except av.InvalidDataError:
            found = None
    return decoding.from_start(data, numbers, threads, **size) if found is None else found

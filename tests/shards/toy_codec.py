"""A toy video encoding. Most frames are stored as differences, so they need their keyframe."""

import numpy as np

from ocl_data.shards.codecs.base import Blob, Codec, format_layout

WIDTH = 8
TRAILER = b"end"


class Differences(Codec):
    """One byte for the distance between keyframes, then rows of 8 bytes, then a trailer."""

    kind = "differences"
    extensions = ("diff",)
    has_frames = True

    def dump(self, value):
        rows = np.diff(value, axis=0, prepend=value[:1])
        rows[::4] = value[::4]
        return b"\4" + rows.tobytes() + TRAILER

    def describe(self, data):
        frames = [(start, WIDTH) for start in range(1, len(data) - len(TRAILER), WIDTH)]
        layout = format_layout(np.dtype(np.uint8), (len(frames), WIDTH))
        return Blob(self.name, data, layout, frames, setup=data[:1])

    def load(self, data, limits):
        return _add_up(data[1 : -len(TRAILER)], data[0])

    def ranges(self, table, frames, setup):
        return table[_keyframe(frames, setup) : max(frames) + 1]

    def decode_frames(self, pieces, layout, frames, setup, limits):
        return _add_up(b"".join(pieces), setup[0])[np.array(frames) - _keyframe(frames, setup)]


def _keyframe(frames, setup):
    return min(frames) // setup[0] * setup[0]


def _add_up(data, distance):
    rows = np.frombuffer(data, np.uint8).reshape(-1, WIDTH)
    groups = [rows[start : start + distance] for start in range(0, len(rows), distance)]
    return np.concatenate([group.cumsum(0, np.uint8) for group in groups])

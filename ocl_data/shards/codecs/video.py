"""Video files, whose frames are read through the packet table in the index.

Without a table such a member is bytes, so this codec is not found by its extension alone.
"""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ocl_data.errors import DataError
from ocl_data.shards.codecs.base import Blob, Codec, Numbers, format_layout, parse_layout
from ocl_data.shards.limits import Limits
from ocl_data.storage.on_disk import Data
from ocl_data.types import Array, Bytes

if TYPE_CHECKING:  # At run time FFmpeg is loaded only where a video is read.
    from ocl_data.video.indexing import Indexed

EXTENSIONS = ("mp4", "m4v", "mov", "mkv", "webm", "avi", "ts", "m2ts", "mts", "mpg", "mpeg", "gif")
BARE_FIELD = "video"  # The field of a member that has only an extension, such as `0001.mp4`.


class VideoFile(Codec):
    """A member's `frames` are its packets, and its `setup` says which of them each frame needs."""

    kind = "video"
    bytes_in_format_1 = True
    has_frames = True
    has_packets = True

    def describe(self, data: Data, limits: Limits | None = None) -> Blob:
        """It decodes the file twice, and raises if it is damaged or past the limits."""
        from ocl_data.video.indexing import index_video

        check = functools.partial((limits or Limits()).check, "image_pixels")
        return self.with_table(data, index_video(data, check))

    def with_table(self, data: Data, indexed: "Indexed") -> Blob:
        layout = format_layout(np.dtype(np.uint8), indexed.table.shape)
        return Blob(self.name, data, layout, indexed.packets, indexed.table.dump())

    def load(self, data: Bytes, limits: Limits) -> Array:
        return self.decode_blob(self.describe(data, limits), limits)

    def decode_blob(self, blob: Blob, limits: Limits) -> Array:
        if not blob.frames:
            return self.load(blob.data[:], limits)
        frames = range(parse_layout(blob.layout)[1][0])
        places = self.ranges(np.array(blob.frames), frames, blob.setup).tolist()
        pieces = [blob.data[start : start + size] for start, size in places]
        return self.decode_frames(pieces, blob.layout, frames, blob.setup, limits)

    def ranges(self, table: Array, frames: Numbers, setup: bytes) -> Array:
        from ocl_data.video.table import PacketTable

        return table[PacketTable.parse(setup).packets(frames)]

    def decode_frames(
        self, pieces: Sequence[Bytes], layout: str, frames: Numbers, setup: bytes, limits: Limits
    ) -> Array:
        from ocl_data.video.table import PacketTable

        table = PacketTable.parse(setup)
        if table.header.problem:
            raise DataError(table.header.problem)
        limits.check("image_pixels", math.prod(table.shape[1:3]))
        try:
            limits.check("member_bytes", len(frames) * math.prod(table.shape[1:]))
        except DataError as error:
            raise type(error)(
                f"{error} `derive` decodes whole videos. A loader decodes fewer frames if its "
                "chain begins with `SampleClips` or `SplitClips`."
            ) from None
        return table.decode(frames, pieces)


def video_codec(name: str) -> VideoFile | None:
    """The codec that would read a member as a video, if its extension is that of one."""
    stem, _, extension = name.rpartition(".")
    is_video = extension.lower() in EXTENSIONS and not name.startswith("_")
    return VideoFile(name, stem or BARE_FIELD, False) if is_video else None

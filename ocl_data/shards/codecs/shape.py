"""A field such as `video.shape`, which the index answers without any read of the shards."""

from collections.abc import Sequence

from ocl_data.shards.codecs import Blob, Codec, decoder_of, parse_layout, video_codec
from ocl_data.shards.limits import Limits
from ocl_data.types import Bytes

SUFFIX = ".shape"


class Shape(Codec):
    """The shape of a member's value. Where the index has none, the member is decoded."""

    kind = "array"

    def decode(self, data: Bytes, limits: Limits) -> tuple[int, ...]:
        if type(decoder_of(self.name)) is Codec and (video := video_codec(self.name)):
            return self.decode_blob(video.describe(data), limits)
        return tuple(decoder_of(self.name).decode(data, limits).shape)

    def decode_files(self, files: Sequence[Bytes], limits: Limits) -> tuple[int, ...]:
        shape = self.decode(files[0], limits)
        return (len(files), *shape) if self.file_per_frame else shape

    def of_layout(self, layout: str) -> tuple[int, ...]:
        return parse_layout(layout)[1]

    def decode_blob(self, blob: Blob, limits: Limits) -> tuple[int, ...]:
        return parse_layout(blob.layout)[1] if blob.layout else super().decode_blob(blob, limits)

"""JPEG files that are read without being decoded, so that a GPU can decode them."""

from dataclasses import dataclass
from typing import Any

from ocl_data.shards.codecs.base import Codec
from ocl_data.shards.codecs.image import LAST_BYTES, ImageFile, _jpeg_size
from ocl_data.shards.limits import Limits
from ocl_data.types import Bytes

SUFFIX = " as JPEG"  # Beside `image`, the name `image as JPEG` asks to leave its files undecoded.


@dataclass(frozen=True, slots=True)
class JpegFile:
    data: bytes
    shape: tuple[int, int, int]  # Of its pixels.


class Undecoded(Codec):
    """A whole grey or YCbCr JPEG stays a file. Any other is decoded, or refused, as usual."""

    kind = "image"

    def load(self, data: Bytes, limits: Limits) -> Any:
        if data[-2:] != LAST_BYTES[0] or (size := _jpeg_size(data)) is None:
            return ImageFile(*self).load(data, limits)
        limits.check("image_pixels", size[0] * size[1])
        return JpegFile(bytes(data), (*size, 3))


def of_field(codecs: dict[str, Codec], field: str) -> dict[str, Codec]:
    """Other codecs for those members of a field that are single JPEG files by their names."""
    return {
        name: Undecoded(*codec)
        for name, codec in codecs.items()
        if codec.field == field and isinstance(codec, ImageFile) and not codec.file_per_frame
        if name.lower().endswith(("jpg", "jpeg"))
    }

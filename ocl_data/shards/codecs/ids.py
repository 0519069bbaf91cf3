"""Image files in a field of the kind `ids`, decoded to the numbers that they store."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from ocl_data.errors import DataError
from ocl_data.shards.codecs import image as pictures
from ocl_data.shards.codecs.base import Blob, Codec, Numbers, parse_layout
from ocl_data.shards.codecs.shape import Shape
from ocl_data.shards.codecs.video import VideoFile
from ocl_data.shards.limits import Limits
from ocl_data.types import Array, Bytes

_REMEDY = "store the ids as an array or as a grey or palette PNG, or give the field another kind"


class IdImage(pictures.ImageFile):
    def load(self, data: Bytes, limits: Limits) -> Array:
        """H,W,1 of palette indices or grey levels."""
        height, width = pictures.image_size(data, limits)
        limits.check("image_pixels", height * width)
        with pictures.open_image(data, limits) as image:
            if _is_lossy(image, data):
                raise DataError(f"it is compressed with loss, which blurs ids; {_REMEDY}")
            if pictures.has_several_frames(image):
                raise pictures.SeveralFramesError(f"it holds several frames; {_REMEDY}")
            if image.mode in ("P", "PA"):
                return np.array(image.getchannel(0))[..., None]
            if image.mode == "1":
                return np.array(np.asarray(image) != 0, np.uint8)[..., None]
            white = _stored_white(image, data)
            pixels = np.array(image)[..., None] if image.mode == "L" else None
        if pixels is None:
            pixels = super().load(data, limits)
        if pixels.shape[2] > 1 and (pixels != pixels[..., :1]).any():
            raise DataError(f"it is in colour, and colours are no ids; {_REMEDY}")
        ids = np.ascontiguousarray(pixels[..., :1])
        if white is None:
            return ids
        stretched = 255 if white < 256 else 65535
        return np.asarray(np.round(ids * (white / stretched)), ids.dtype)


def _is_lossy(image: Image.Image, data: Bytes) -> bool:
    if image.format == "WEBP":
        return b"VP8L" not in bytes(data[:4096])
    return image.format in ("JPEG", "MPO", "AVIF") or "jpeg" in str(image.info.get("compression"))


def _stored_white(image: Image.Image, data: Bytes) -> int | None:
    """The file's largest possible value, where Pillow stretches that to 8 or 16 bits."""
    if image.format == "PNG" and image.mode == "L" and data[24] < 8:
        return int(2 ** data[24] - 1)
    if image.format == "TIFF" and image.mode == "L":
        bits = max(image.tag_v2.get(258, (8,)))  # type: ignore[attr-defined]
        return int(2**bits - 1) if bits < 8 else None
    tiles = getattr(image, "tile", ())
    return next((tile[3][-1] for tile in tiles if tile[0].startswith("ppm")), None)


class IdVideo(VideoFile):
    def decode_frames(
        self, pieces: Sequence[Bytes], layout: str, frames: Numbers, setup: bytes, limits: Limits
    ) -> Array:
        raise DataError(f"a video file decodes to colours, which are no ids; {_REMEDY}")


class IdShape(Shape):
    """The index records the shape of a picture as RGB, since a kind can be declared later."""

    def decode(self, data: Bytes, limits: Limits) -> tuple[int, ...]:
        return id_shape(super().decode(data, limits))

    def decode_blob(self, blob: Blob, limits: Limits) -> tuple[int, ...]:
        return id_shape(super().decode_blob(blob, limits))

    def of_layout(self, layout: str) -> tuple[int, ...]:
        return id_shape(parse_layout(layout)[1])


def id_shape(shape: Sequence[Any]) -> tuple[Any, ...]:
    """The shape of an image file's ids, from that of its colours."""
    return (*shape[:-1], 1) if len(shape) > 2 and shape[-1] == 3 else tuple(shape)


def as_ids(codec: Codec) -> Codec:
    """The codec for a member of an `ids` field. Arrays and bytes need no other."""
    for usual, for_ids in (pictures.ImageFile, IdImage), (VideoFile, IdVideo), (Shape, IdShape):
        if isinstance(codec, usual):
            return for_ids(*codec)
    return codec

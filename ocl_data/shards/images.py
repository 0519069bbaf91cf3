"""Image files, decoded to the pixels that Pillow gives."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

from ocl_data.errors import DataError
from ocl_data.shards.limits import Limits
from ocl_data.storage.ranges import Bytes
from ocl_data.types import Array

_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP")
_PNG = b"\x89PNG"


@contextlib.contextmanager
def open_image(data: Bytes) -> Iterator[Image.Image]:
    """Open by content, whatever the file was called."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # We have our own.
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise DataError("it is not an image file") from None
    with image:
        yield image


def _jpeg_size(data: Bytes) -> tuple[int, int] | None:
    """Height and width, if this is a JPEG that simplejpeg decodes as Pillow would."""
    if data[:2] == b"\xff\xd8":
        with contextlib.suppress(ValueError, KeyError):
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            if colours in ("YCbCr", "Gray"):
                return height, width
    return None


def image_size(data: Bytes) -> tuple[int, int]:
    """Height and width as stored, from the header alone."""
    if data[:4] == _PNG and data[12:16] == b"IHDR":
        return int.from_bytes(data[20:24], "big"), int.from_bytes(data[16:20], "big")
    if size := _jpeg_size(data):
        return size
    with open_image(data) as image:
        return image.height, image.width


def is_deep_png(data: Bytes) -> bool:
    return data[:4] == _PNG and data[24:25] == b"\x10"


def decode_png(data: Bytes) -> Array:
    """A grey or RGB PNG as H,W,1 or H,W,3 at its own bit depth, which Pillow would cut to 8."""
    import cv2

    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if image is None:
        raise DataError("it is not a whole PNG file")
    if image.ndim == 2:
        return image[..., None]
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB if image.shape[2] == 3 else cv2.COLOR_BGRA2RGB)


def decode_image(data: Bytes, limits: Limits) -> Array:
    """H,W,3 in RGB, without EXIF rotation. uint8, or uint16 for a 16-bit file."""
    jpeg = _jpeg_size(data)
    height, width = jpeg or image_size(data)
    limits.check("image_pixels", height * width)
    if jpeg:
        with contextlib.suppress(ValueError):  # Pillow forgives more, and refuses a cut file.
            pixels: Array = simplejpeg.decode_jpeg(data, "RGB", fastdct=False, fastupsample=False)
            return pixels
    if is_deep_png(data):
        pixels = decode_png(data)
        return np.repeat(pixels, 3 // pixels.shape[2], axis=2)
    with open_image(data) as image:
        if image.mode.startswith(("I", "F")):
            return np.repeat(np.asarray(image)[..., None], 3, axis=2)
        return np.array(image.convert("RGB"))


def encode_image(image: Array | Image.Image, extension: str) -> bytes:
    if not isinstance(image, Image.Image):
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    file = io.BytesIO()
    image.save(file, Image.registered_extensions()[f".{extension}"], quality=95)
    return file.getvalue()

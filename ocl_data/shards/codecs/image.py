"""Image files, decoded to the pixels that Pillow gives."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image, ImageMode, TiffImagePlugin, UnidentifiedImageError

from ocl_data.errors import DataError
from ocl_data.shards.codecs import base
from ocl_data.shards.codecs.npy import as_array
from ocl_data.shards.limits import Limits
from ocl_data.types import Array, Bytes

FRAME_FILE = re.compile(r"(.+)\.(\d{6})\.(jpe?g|png)", re.IGNORECASE)  # Field, number, extension.
# Pillow's formats for photographs and masks. Its others are icons and the like, or run programs.
_WANTED = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000")
EXTENSIONS = {
    end[1:]: kind for end, kind in Image.registered_extensions().items() if kind in _WANTED
}
_FORMATS = tuple(dict.fromkeys(EXTENSIONS.values()))
_PNG = b"\x89PNG"
LAST_BYTES = (b"\xff\xd9", b"IEND\xaeB`\x82")  # Of a JPEG and of a PNG.


class SeveralFramesError(DataError):
    """A sound file, but an animation or a stack of pages."""


class ImageFile(base.Codec):
    kind = "image"
    extensions: tuple[str, ...] = ("jpg", "jpeg", "png", "ppm", "pgm", "pbm", "pnm")

    def load(self, data: Bytes, limits: Limits) -> Any:
        """H,W,3 in RGB, without EXIF rotation. uint8, unless the file has deeper values."""
        jpeg = _jpeg_size(data)
        height, width = jpeg or image_size(data, limits)
        limits.check("image_pixels", height * width)
        if jpeg:
            with contextlib.suppress(ValueError):  # Pillow, below, reads more kinds of JPEG.
                return simplejpeg.decode_jpeg(data, "RGB", fastdct=False, fastupsample=False)
        with open_image(data, limits) as image:
            if has_several_frames(image):
                problem = "it holds several frames, and a picture has one; store them as a video"
                if self.bytes_in_format_1:
                    problem += f", or ask for {self.name!r} to get the file's bytes"
                raise SeveralFramesError(problem)
            dtype = _dtype(image)
            if _is_deep_png(data) or (dtype.itemsize > 1 and not _is_deep_grey(image)):
                pixels = decode_png(data)
                return np.repeat(pixels, 3 // pixels.shape[2], axis=2)
            if _is_deep_grey(image):
                return np.repeat(np.asarray(image).astype(dtype)[..., None], 3, axis=2)
            return np.array(image.convert("RGB")).view(dtype)

    def describe(self, data: bytes) -> base.Blob:
        if self.zipped:
            return base.Blob(self.name, data)
        dtype: np.dtype[Any] = np.dtype(np.uint16 if _is_deep_png(data) else np.uint8)
        if not data.startswith((_PNG, b"\xff\xd8")):
            with open_image(data) as image:
                if has_several_frames(image):
                    return base.Blob(self.name, data)
                dtype = _dtype(image)
        return base.Blob(self.name, data, base.format_layout(dtype, (*image_size(data), 3)))

    @staticmethod
    def extension_for(value: Any, framed: bool) -> str | None:
        return "png" if isinstance(value, Image.Image) else None

    def dump(self, value: Any) -> bytes:
        extension = self.name.lower().removesuffix(".gz").rpartition(".")[2]
        _check_pixels(value, extension)
        return encode_image(value, extension)

    def encode(self, value: Any, framed: bool) -> base.Blob:
        """A list of images or of their files is a video, and each frame gets a file in the tar."""
        if not isinstance(value, list | tuple):
            return super().encode(value, framed)
        field, _, extension = self.name.rpartition(".")
        if not field or extension.lower() not in ("jpg", "jpeg", "png"):
            raise DataError("a video of image files needs a name like 'video.jpg' or 'video.png'")
        frames = [
            self.encode_file(bytes(frame), False)
            if isinstance(frame, Bytes)
            else self.describe(self.dump(base.unwrapped(frame)))
            for frame in value
        ]
        layouts = {frame.layout for frame in frames}
        if len(layouts) != 1:
            raise DataError(f"a video needs frames, all of one size, not {sorted(layouts)}")
        files = [frame.data[:] for frame in frames]
        return base.join_frames(f"{field}{base.FRAME}{extension}", files, layouts.pop())

    def check_file(self, data: bytes) -> None:
        """Decoding is slow, so a proper ending is enough. `describe` checks the header."""
        if self.zipped or not data.endswith(LAST_BYTES):
            with contextlib.suppress(SeveralFramesError):
                super().check_file(data)


class OtherImageFile(ImageFile):
    """WebP, TIFF and the rest of `EXTENSIONS`."""

    extensions = tuple(end for end in EXTENSIONS if end not in ImageFile.extensions)
    bytes_in_format_1 = True


def has_several_frames(image: Image.Image) -> bool:
    """The further frames of a camera's JPEG (MPO) are previews and depth maps, and do not count."""
    return image.format != "MPO" and getattr(image, "is_animated", False)


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _dtype(image: Image.Image) -> np.dtype[Any]:
    """The type that keeps the file's values. Pillow's mode does not tell it for every TIFF."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        bits = max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,)))
        kind = {2: "i", 3: "f"}.get(image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0], "u")
        return np.dtype(f"{kind}{-(-bits // 8)}")
    return np.dtype(ImageMode.getmode(image.mode).typestr if _is_deep_grey(image) else np.uint8)


@contextlib.contextmanager
def open_image(data: Bytes, limits: Limits | None = None) -> Iterator[Image.Image]:
    """Open an image in the format that its bytes show, whatever its extension says."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # See `Limits`.
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise DataError("it is not an image file") from None
    except Image.DecompressionBombError as error:  # Pillow's own limit follows ours upward.
        pixels = int(re.findall(r"\d+", str(error))[0])
        (limits or Limits()).check("image_pixels", pixels)
        Image.MAX_IMAGE_PIXELS = pixels
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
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


def image_size(data: Bytes, limits: Limits | None = None) -> tuple[int, int]:
    """Height and width as stored, from the header alone."""
    if data[:4] == _PNG and data[12:16] == b"IHDR":
        return int.from_bytes(data[20:24], "big"), int.from_bytes(data[16:20], "big")
    if size := _jpeg_size(data):
        return size
    with open_image(data, limits) as image:
        return image.height, image.width


def _is_deep_png(data: Bytes) -> bool:
    return data[:4] == _PNG and data[24:25] == b"\x10"


def decode_png(data: Bytes) -> Array:
    """A grey or RGB PNG or TIFF as H,W,1 or H,W,3 at its bit depth, which Pillow would cut to 8."""
    import cv2

    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if image is None:
        raise DataError(f"it is not a whole {'PNG' if data[:4] == _PNG else 'TIFF'} file")
    if image.ndim == 2:
        return image[..., None]
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB if image.shape[2] == 3 else cv2.COLOR_BGRA2RGB)


def encode_image(image: Array | Image.Image, extension: str) -> bytes:
    if not isinstance(image, Image.Image):
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    file = io.BytesIO()
    image.save(file, Image.registered_extensions()[f".{extension}"], quality=95)
    return file.getvalue()


def _check_pixels(image: Any, extension: str) -> None:
    """Raise if reading the image back as RGB would lose anything but an opaque alpha channel."""
    if isinstance(image, Image.Image):
        if not image.mode.startswith(("I", "F")):
            if (
                image.has_transparency_data
                and np.asarray(image.convert("RGBA"))[..., 3].min() < 255
            ):
                raise DataError(
                    "images are read as RGB, so it would lose its transparency; give "
                    "`image.convert('RGB')`, or `np.array(image.convert('RGBA'))` under a name "
                    "without an extension"
                )
            return
        image = np.asarray(image)
        if image.dtype.kind in "iu" and np.array_equal(image, image.astype(np.uint16)):
            image = image.astype(np.uint16)
    if not isinstance(image, np.ndarray):
        raise DataError(f"a {type(image).__name__} is no image; give an array or a file's bytes")
    image = as_array(image)
    channels = {2: 1, 3: image.shape[-1] if image.ndim else 0}.get(image.ndim)
    is_opaque = channels in (2, 4) and image.dtype == np.uint8 and (image[..., -1] == 255).all()
    if image.dtype == np.uint8 and (channels in (1, 3) or is_opaque):
        return
    is_deep = image.dtype == np.uint16 and extension == "png"
    if not (channels == 1 and (is_deep or image.dtype == bool)):
        raise DataError(
            f"{image.dtype} pixels of the shape {image.shape} would not read back from a "
            f".{extension}, which holds uint8 grey or RGB (a .png also uint16 grey). Drop the "
            "extension to store them as an array"
        )

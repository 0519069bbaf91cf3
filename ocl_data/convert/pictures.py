"""Checks raw image and mask files, and turns them into fields of a sample."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ocl_data.errors import DataError
from ocl_data.shards.codecs import codec_of, npy
from ocl_data.shards.codecs import image as images
from ocl_data.types import Array

SUFFIXES = images.EXTENSIONS


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError) as error:
        raise DataError(f"{where} cannot be read: {error}. Replace it.") from error


def image_entry(field: str, name: str, data: bytes, where: str) -> tuple[str, bytes]:
    """A sample's entry for an image file: its own bytes, or a PNG if readers lack its format."""
    extension = name.rpartition(".")[2].lower()
    with _reading(where):
        images.image_size(data)
        if codec_of(f"x.{extension}").kind == "image":
            return f"{field}.{extension}", data
        with images.open_image(data) as image:
            if image.format in ("JPEG", "PNG"):
                return f"{field}.{'png' if image.format == 'PNG' else 'jpg'}", data
            if getattr(image, "n_frames", 1) > 1:
                raise ValueError("it holds several frames; save them singly, or as a .npy video")
            if image.mode.startswith(("I", "F")):  # 16-bit, 32-bit or float pixels.
                return f"{field}.npy.gz", npy.encode_npy(np.array(image)[..., None], zipped=True)
            plain = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
            kept = image if plain else image.convert("RGB")
            return f"{field}.png", images.encode_image(kept, "png")


def check_size(data: bytes, height: int, width: int, where: str) -> None:
    """Refuse an image whose masks and boxes would not line up with it."""
    with _reading(where):
        stored = images.image_size(data)
    if stored != (height, width):
        remedy = (
            "It may carry an EXIF rotation, which readers do not apply: rotate the pixels "
            "themselves, with `exiftran -ai` for instance"
            if stored == (width, height)
            else "Resize the image or correct its annotation"
        )
        raise DataError(
            f"{where} is {stored[1]}x{stored[0]}, but its annotation is {width}x{height}. {remedy}."
        )


def read_ids(data: bytes, where: str) -> Array:
    """The ids of a palette or grey mask, as H,W,1. The palette is not applied."""
    with _reading(where), images.open_image(data) as image:
        ids = np.array(image)
    if ids.ndim == 3:
        if not (ids[..., :3] == ids[..., :1]).all():
            raise DataError(f"{where} holds colours, not ids. Save it as a palette or grey PNG.")
        ids = ids[..., 0]
    return ids[..., None].astype(np.uint8 if ids.dtype == bool else ids.dtype)

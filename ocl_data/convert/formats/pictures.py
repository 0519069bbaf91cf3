"""Reads a raw picture for any converter, and checks it against its annotations."""

import contextlib
import io
import struct
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from ocl_data.convert import notes
from ocl_data.convert.files import Files
from ocl_data.convert.formats import tiff
from ocl_data.errors import DataError
from ocl_data.shards.codecs import image as images
from ocl_data.shards.codecs import npy
from ocl_data.shards.limits import LimitError, Limits
from ocl_data.types import Array

Size = tuple[int, int]  # Height and width.
_KEPT = ("jpg", "jpeg", "png", "ppm", "pgm", "pbm", "pnm")  # Any WebDataset reader decodes these.
_BY_FORMAT = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png"}  # MPO is a phone's JPEG with a depth map.
_UPRIGHT = {  # What turns the stored pixels upright, by EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableError(DataError):
    """A file is damaged, or is not what its name says."""


class Annotated(NamedTuple):
    """Something that lies over a picture, such as "its mask m.png". Its size may be unknown."""

    what: str
    size: Size | None = None


class Picture(NamedTuple):
    """A picture as it is to be stored."""

    extension: str
    data: bytes
    size: Size
    note: str = ""


@contextlib.contextmanager
def decoding(where: str) -> Iterator[None]:
    """Any failure to decode in the block names the file."""
    try:
        yield
    except LimitError as error:
        raise LimitError(f"{where}: {error}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableError(f"{where} cannot be read: {error}. Replace it.") from error


@contextlib.contextmanager
def opened(data: bytes, where: str) -> Iterator[Image.Image]:
    """A file of one picture, which is within the readers' limits by its header."""
    with decoding(where), images.open_image(data) as image:
        limits = Limits()
        limits.check("member_bytes", len(data))
        limits.check("image_pixels", image.height * image.width)
        if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
            raise ValueError("it holds several frames; save them singly, or as a video")
        yield image


def orientation(image: Image.Image) -> int:
    """From 1, which is upright, to 8. Pillow itself turns a TIFF, so that counts as upright."""
    exif = Image.Exif()
    with warnings.catch_warnings(), contextlib.suppress(SyntaxError, ValueError, struct.error):
        warnings.simplefilter("ignore")  # Viewers do not turn a picture with damaged EXIF either.
        exif.load(image.info.get("exif") or b"")
        if (found := exif.get(ExifTags.Base.Orientation)) in _UPRIGHT:
            return int(found)
    return 1


def upright(image: Image.Image, turn: int) -> Image.Image:
    return image.transpose(_UPRIGHT[turn]) if turn in _UPRIGHT else image


def has_16_bit_colour(image: Image.Image, data: bytes) -> bool:
    """Whether it is a PNG of which Pillow keeps only 8 bits. Other such formats are refused."""
    if image.format == "PNG":
        return data[24] == 16 and not image.mode.startswith("I")
    is_deep = False
    if image.format == "JPEG2000" and not image.mode.startswith("I"):
        is_deep = data[data.find(b"\xff\x4f\xff\x51") + 42] & 0x7F > 7  # Its SIZ segment.
    elif image.format == "AVIF" and (at := data.find(b"av1C")) >= 0:
        is_deep = bool(data[at + 6] & 0x40)
    if is_deep:
        raise ValueError(
            f"it has more than 8 bits of colour, which Pillow cuts in {image.format}; save it as a "
            "16-bit PNG or TIFF"
        )
    return False


def _fits(size: Size, annotations: Sequence[Annotated]) -> bool:
    return all(one.size in (None, size) for one in annotations)


def _should_turn(
    stored: Size, turn: int, annotations: Sequence[Annotated], exif: str | None, where: str
) -> bool:
    """Whether to apply the orientation `turn`. It raises unless the result fits the annotations."""
    shown = stored[::-1] if turn > 4 else stored
    if turn == 1 or exif is not None or not annotations:
        turned = turn != 1 and exif != "ignore"
    elif _fits(stored, annotations) and _fits(shown, annotations):
        raise DataError(
            f"{where} has the EXIF orientation {turn}, and {annotations[0].what} fits it both "
            "ways. If it was drawn on the picture as viewers show it, pass `--exif apply`. If it "
            "was drawn on the pixels as they are stored, pass `--exif ignore`."
        )
    else:
        turned = _fits(shown, annotations)
    height, width = shown if turned else stored
    for what, size in annotations:
        if size is None or size == (height, width):
            continue
        remedy = "Resize the picture or correct its annotation"
        if size == (width, height) and turn > 4:
            remedy = f"It has the EXIF orientation {turn}: leave out `--exif`, or change it"
        elif size == (width, height):
            remedy = "It may carry an EXIF orientation in the copy that was annotated: use that one"
        raise DataError(
            f"{where} is {width}x{height}, but {what} is {size[1]}x{size[0]}. {remedy}."
        )
    return turned


def _of_array(pixels: Array, as_png: bool, note: str = "") -> Picture:
    """H,W,C as an array, or as a PNG of 16 bits, which loads as RGB."""
    size = pixels.shape[0], pixels.shape[1]
    if not as_png:
        return Picture("npy.gz", npy.encode_npy(pixels, zipped=True), size, note)
    import cv2

    bgr = np.ascontiguousarray(pixels[..., ::-1])
    return Picture("png", cv2.imencode(".png", bgr)[1].tobytes(), size, note)


def _lossless(image: Image.Image, **options: int) -> tuple[str, bytes]:
    if image.mode.startswith(("I", "F")):  # 16-bit, 32-bit or float pixels.
        return _of_array(np.array(image)[..., None], False)[:2]
    plain = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
    file = io.BytesIO()
    (image if plain else image.convert("RGB")).save(file, "PNG", exif=b"", **options)
    return "png", file.getvalue()


def read_picture(
    files: Files, path: str, exif: str | None, annotations: Sequence[Annotated] = ()
) -> Picture:
    """The file's own bytes, or a lossless copy if it is turned or other readers lack its format.

    `exif` is "apply" or "ignore". With None, a picture is upright unless its annotations have the
    size of its stored pixels, and it is an error if their size does not tell.
    """
    extension = path.rpartition(".")[2].lower()
    return picture_of(files.read(path), files.where(path), exif, annotations, extension)


def picture_of(
    data: bytes, where: str, exif: str | None, annotations: Sequence[Annotated], extension: str = ""
) -> Picture:
    """As `read_picture`, from a file's bytes."""
    with decoding(where):
        bands = tiff.read_bands(data)
    if bands is not None:
        _should_turn(bands.shape[:2], 1, annotations, exif, where)
        return _of_array(bands, bands.dtype == np.uint16 and bands.shape[2] == 3)
    with opened(data, where) as image:
        turn, stored = orientation(image), (image.height, image.width)
        is_deep_png = has_16_bit_colour(image, data) or (image.format == "PNG" and data[24] == 16)
        kept = extension if extension in _KEPT else _BY_FORMAT.get(str(image.format))
        if kept and not data.endswith(images.LAST_BYTES):
            image.load()  # It may be cut short.
    if _should_turn(stored, turn, annotations, exif, where):
        with opened(data, where) as image:
            if is_deep_png:
                return _of_array(tiff.upright(images.decode_png(data), turn), True, notes.TURNED)
            turned = upright(image, turn)
            size = turned.height, turned.width
            return Picture(*_lossless(turned, compress_level=1), size, notes.TURNED)
    note = notes.SIDEWAYS if turn != 1 else ""
    if kept:
        return Picture(kept, data, stored, note)
    with opened(data, where) as image:
        return Picture(*_lossless(image), stored, note)


def as_png(picture: Picture, where: str) -> bytes:
    if picture.extension == "png":
        return picture.data
    if picture.extension == "npy.gz":
        raise DataError(
            f"{where} has bands or values that no PNG holds. Store the frames as one array, with "
            "`write_shards`."
        )
    with opened(picture.data, where) as image:
        if image.mode.startswith("I"):  # A PGM of 16 bits.
            return _of_array(np.array(image).astype(np.uint16)[..., None], True).data
        return _lossless(image, compress_level=1)[1]


def video_entry(field: str, frames: Sequence[Picture], where: str) -> dict[str, list[bytes]]:
    """A sample's entry for a video. Frames in several formats all become PNG, which is lossless."""
    kinds = {frame.extension.replace("jpeg", "jpg") for frame in frames}
    if kinds in ({"jpg"}, {"png"}):
        return {f"{field}.{kinds.pop()}": [frame.data for frame in frames]}
    return {f"{field}.png": [as_png(frame, f"A frame of {where}") for frame in frames]}

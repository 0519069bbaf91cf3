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
from ocl_data.errors import DataError
from ocl_data.shards.codecs import image as images
from ocl_data.shards.codecs import npy
from ocl_data.shards.limits import LimitError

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
def opened(data: bytes, where: str) -> Iterator[Image.Image]:
    """A file of one picture. Any failure to decode it in the block names the file."""
    try:
        with images.open_image(data) as image:
            if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
                raise ValueError("it holds several frames; save them singly, or as a video")
            yield image
    except LimitError as error:
        raise LimitError(f"{where}: {error}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableError(f"{where} cannot be read: {error}. Replace it.") from error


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


def has_16_bit_colour(image: Image.Image) -> bool:
    """Pillow keeps only the upper 8 bits of such a picture. Ask before it is loaded."""
    tiles = getattr(image, "tile", ())
    return image.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in tiles)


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
    for what, size in (one for one in annotations if one.size not in (None, (height, width))):
        assert size is not None
        remedy = "Resize the picture or correct its annotation"
        if size == (width, height) and turn > 4:
            remedy = f"It has the EXIF orientation {turn}: leave out `--exif`, or change it"
        elif size == (width, height):
            remedy = "It may carry an EXIF orientation in the copy that was annotated: use that one"
        raise DataError(
            f"{where} is {width}x{height}, but {what} is {size[1]}x{size[0]}. {remedy}."
        )
    return turned


def _lossless(image: Image.Image, **options: int) -> tuple[str, bytes]:
    if image.mode.startswith(("I", "F")):  # 16-bit, 32-bit or float pixels.
        return "npy.gz", npy.encode_npy(np.array(image)[..., None], zipped=True)
    plain = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
    file = io.BytesIO()
    (image if plain else image.convert("RGB")).save(file, "PNG", exif=b"", **options)
    return "png", file.getvalue()


def read_picture(
    files: Files, path: str, exif: str | None, annotations: Sequence[Annotated] = ()
) -> Picture:
    """The file's own bytes, or a PNG if it has to be turned or other readers lack its format.

    `exif` is "apply" or "ignore". With None, a picture is upright unless its annotations have the
    size of its stored pixels, and it is an error if their size does not tell.
    """
    data, where = files.read(path), files.where(path)
    with opened(data, where) as image:
        turn, stored = orientation(image), (image.height, image.width)
        cut = notes.CUT_TO_8_BITS * has_16_bit_colour(image)
        extension = path.rpartition(".")[2].lower()
        kept = extension if extension in _KEPT else _BY_FORMAT.get(str(image.format))
        if kept and not data.endswith(images.LAST_BYTES):
            image.load()  # It may be cut short.
    if _should_turn(stored, turn, annotations, exif, where):
        with opened(data, where) as image:
            turned = upright(image, turn)
            size = turned.height, turned.width
            return Picture(*_lossless(turned, compress_level=1), size, cut or notes.TURNED)
    note = notes.SIDEWAYS * (turn != 1)
    if kept:
        return Picture(kept, data, stored, note)
    with opened(data, where) as image:
        return Picture(*_lossless(image), stored, cut or note)


def as_png(picture: Picture, where: str) -> bytes:
    with opened(picture.data, where) as image:
        return _lossless(image, compress_level=1)[1]


def video_entry(field: str, frames: Sequence[Picture], where: str) -> dict[str, list[bytes]]:
    """A sample's entry for a video. Frames in several formats all become PNG, which is lossless."""
    kinds = {frame.extension.replace("jpeg", "jpg") for frame in frames}
    if kinds in ({"jpg"}, {"png"}):
        return {f"{field}.{kinds.pop()}": [frame.data for frame in frames]}
    return {f"{field}.png": [as_png(frame, f"A frame of {where}") for frame in frames]}

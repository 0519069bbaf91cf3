"""Reads raw mask files as ids, for any converter.

One file cannot tell whether 255 is an object or void, or what a colour stands for. So a sample of
the dataset's masks settles that, and every mask is then checked against it.
"""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import ImageColor

from ocl_data.convert import notes
from ocl_data.convert.files import Files
from ocl_data.convert.formats import pictures
from ocl_data.errors import ConfigError, DataError, NotFoundError
from ocl_data.shards.codecs.image import decode_png
from ocl_data.types import Array

MODES = ("ids", "binary", "threshold")
_SAMPLED = 64
_WHITE = 0xFFFFFF


def _packed(rgb: Array) -> Array:
    """Colours ...,3 as numbers 0xRRGGBB."""
    return np.asarray(rgb[..., :3].astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32))


def _in_any_channel(marked: Array) -> Array:
    return np.asarray(np.atleast_3d(marked).any(axis=2), np.uint8)


def _voc_palette() -> tuple[int, ...]:
    """Pascal VOC's, which DAVIS and many tools use. An id's bits go to R, G and B in turn."""
    ids = np.arange(256)[:, None]
    rgb = sum((ids >> 3 * bit + np.arange(3) & 1) << 7 - bit for bit in range(3))
    return tuple(_packed(np.asarray(rgb)).tolist())


class Mask(NamedTuple):
    ids: Array  # H,W,1
    annotated: pictures.Annotated
    note: str = ""


class _File(NamedTuple):
    values: Array  # H,W of palette indices or grey levels, or H,W,3.
    palette: tuple[int, ...]
    lossy: bool
    one_bit: bool = False

    @property
    def grey(self) -> Array | None:
        """Its one channel, or None if it is in colour."""
        if self.values.ndim == 2:
            return self.values
        return self.values[..., 0] if (self.values == self.values[..., :1]).all() else None

    @property
    def white(self) -> int:
        return 65535 if self.values.dtype == np.uint16 else 255

    def levels(self) -> Array:
        """H,W or H,W,3 as a viewer shows them, from 0 to `white`."""
        if self.palette:
            return np.asarray(self.colours()[..., None] >> np.array([16, 8, 0]) & 0xFF)
        return self.values * np.uint8(255) if self.one_bit else self.values

    @property
    def is_black_and_white(self) -> bool:
        """In a palette, 255 is void unless its colour is white."""
        if (grey := self.grey) is None:
            return False
        if not any(((grey == 0) | (grey == white)).all() for white in {255, self.white}):
            return False
        return not (self.palette and grey.any()) or self.palette[255:] == (_WHITE,)

    def colours(self) -> Array:
        if self.palette:
            return np.asarray(np.resize(np.array(self.palette, np.int32), 256)[self.values])
        return _packed(self.values) if self.values.ndim == 3 else self.levels() * np.int32(0x010101)


def _read_array(data: bytes, where: str) -> _File:
    try:
        values = np.lib.format.read_array(io.BytesIO(data))
    except (ValueError, MemoryError) as error:
        raise DataError(f"{where} cannot be read: {error}. Save it with `numpy.save`.") from error
    if values.ndim < 2 or values.shape[2:] not in ((), (1,)) or values.dtype.kind not in "biuf":
        raise DataError(
            f"{where} is {values.dtype} {list(values.shape)}, not H,W ids. To store it as it is, "
            "leave its field out of --masks."
        )
    return _File(values, (), False)


def _read(files: Files, path: str, exif: str | None) -> _File:
    data, where = files.read(path), files.where(path)
    is_array = path.lower().endswith(".npy")
    found = _read_array(data, where) if is_array else _read_picture(data, where, exif)
    values, one_bit = found.values, found.values.dtype == bool
    if values.dtype.kind == "f" and (values != np.round(values)).any():
        raise DataError(f"{where} holds fractions, not ids. Save it with whole numbers.")
    values = values.view(np.uint8).clip(max=1) if one_bit else values
    values = values[..., 0] if values.shape[2:] == (1,) else values
    return found._replace(values=values, one_bit=one_bit)


def _without_alpha(pixels: Array) -> Array:
    """Transparent pixels are the background. Where the colours tell nothing, the alpha does."""
    values, alpha = pixels[..., :-1], pixels[..., -1]
    is_plain = (values == values[0, 0]).all()
    if alpha.min() == alpha.max():
        return alpha if is_plain and not alpha.any() else values
    visible = values * (alpha[..., None] > 0)
    return alpha if is_plain or not visible.any() else visible


def _read_picture(data: bytes, where: str, exif: str | None) -> _File:
    with pictures.opened(data, where) as image:
        tiles = getattr(image, "tile", ())
        maxima = [t[3][-1] for t in tiles if t[0].startswith("ppm") and image.mode in ("L", "I")]
        turn, deep = pictures.orientation(image), pictures.has_16_bit_colour(image)
        turned = pictures.upright(image, turn if exif == "apply" else 1)
        values = decode_png(data) if deep and turned is image else np.array(turned)
        palette = _packed(np.reshape(image.getpalette() or [], (-1, 3))).tolist()
        lossy = image.format in ("JPEG", "MPO") or (image.format == "WEBP" and b"VP8 " in data[:64])
        if image.format == "PNG" and image.mode == "L" and data[24] < 8:
            values //= 255 // (2 ** data[24] - 1)  # Pillow stretches 2 and 4 bits to 8.
        for maximum in maxima:  # And a PGM from the maximum in its header.
            white = 255 if image.mode == "L" else 65535
            values = np.round(values * (maximum / white)).astype(values.dtype)
    if turn != 1 and exif is None:
        raise DataError(
            f"{where} has the EXIF orientation {turn}. Pass `--exif apply` to turn pictures and "
            "masks upright, or `--exif ignore` to keep them as they are stored."
        )
    has_alpha = values.shape[2:] in ((2,), (4,))
    return _File(_without_alpha(values) if has_alpha else values, tuple(palette), lossy)


def parse_colours(text: str) -> tuple[int, ...]:
    try:
        colours = [ImageColor.getrgb(name.strip())[:3] for name in text.split(",")]
    except ValueError:
        colours = []
    if len(colours) < 2 or len(set(colours)) < len(colours):
        raise ConfigError(
            f"--mask-values is {text!r}. Write one of {', '.join(MODES)}, or distinct colours for "
            "the ids 0, 1, 2 and so on, like '#000000,#ff0000,#00ff00'."
        )
    return tuple(_packed(np.array(colours)).tolist())


@dataclass(frozen=True)
class MaskReader:
    """Reads the masks of one field.

    Attributes:
        given: `--mask-values`: one of `MODES`, or colours.
        palette: The colour of each id.
        black_and_white: The sampled masks hold only 0 and 255.
        in_colour: Some of them are in colour, so grey is one of the colours too.
    """

    files: Files
    exif: str | None
    given: str | None
    palette: tuple[int, ...] = ()
    black_and_white: bool = False
    in_colour: bool = False

    @classmethod
    def of(
        cls, files: Files, paths: Sequence[str], exif: str | None, given: str | None
    ) -> "MaskReader":
        if given is not None and given != "ids":
            return cls(files, exif, given, () if given in MODES else parse_colours(given))
        palettes, black_and_white, in_colour, marked = [], True, False, False
        for path in paths[:: -(-len(paths) // _SAMPLED) or 1]:
            with contextlib.suppress(DataError, NotFoundError):  # Raised when it is converted.
                found = _read(files, path, exif)
                palettes += [found.palette] if found.palette else []
                black_and_white &= found.is_black_and_white
                in_colour |= found.grey is None and not found.lossy
                marked |= bool(found.values.any())
        palette = next(iter(palettes), ())
        return cls(files, exif, given, palette, black_and_white and marked, in_colour)

    def __call__(self, path: str) -> Mask:
        found, where = _read(self.files, path, self.exif), self.files.where(path)
        ids, note = self._ids(found, where)
        return Mask(ids[..., None], pictures.Annotated(f"its mask {path}", ids.shape[:2]), note)

    def _ids(self, found: _File, where: str) -> tuple[Array, str]:
        if self.given == "threshold":
            bright = _in_any_channel((levels := found.levels()) > found.white // 2)
            return bright, notes.ALL_DARK * bool(levels.any() and not bright.any())
        if found.lossy and self.given != "ids":
            raise DataError(
                f"{where} is compressed with loss, which blurs ids. Save it as PNG or, for a white "
                "object on black, pass `--mask-values threshold`."
            )
        if self.given == "binary":
            return _in_any_channel(found.values != 0), ""
        if self.given not in (None, "ids"):
            return self._by_colour(found, where), ""
        grey = found.grey
        if grey is None or (self.in_colour and found.values.ndim == 3):
            return self._by_colour(found, where), notes.FROM_COLOURS
        return (grey, "") if self.given else self._checked(grey, found, where)

    def _checked(self, ids: Array, found: _File, where: str) -> tuple[Array, str]:
        used, counts = np.unique(ids, return_counts=True)
        if found.is_black_and_white and used[-1]:
            if self.black_and_white:
                return (ids != 0).view(np.uint8), notes.WHITE_IS_1
            return ids, notes.ONLY_VOID
        extremes = counts[(used == 0) | (used == 255)]
        if (
            not found.palette
            and len(used) > 24
            and used[-1] == 255
            and extremes.sum() > ids.size * 0.8
        ):
            raise DataError(
                f"{where} is black and white with {len(used) - 2} greys between, as soft edges "
                "give. Pass `--mask-values threshold`, or `--mask-values ids` if those are ids."
            )
        if self.black_and_white and used[-1] > 1:
            raise DataError(
                f"{where} holds the values {used.tolist()[:8]}, and other masks only 0 and 255. "
                "Pass `--mask-values binary` if all but 0 mark one object, or `--mask-values ids` "
                "if 255 is void."
            )
        both = used[(used >= 0) & (used < min(len(found.palette), len(self.palette)))].tolist()
        return ids, notes.OTHER_PALETTE * any(found.palette[n] != self.palette[n] for n in both)

    def _by_colour(self, found: _File, where: str) -> Array:
        palette = self.palette or _voc_palette()
        colours, places = np.unique(found.colours(), return_inverse=True)
        if not set(colours.tolist()) <= set(palette):
            seen = ",".join(f"#{colour:06x}" for colour in colours[:12].tolist())
            raise DataError(
                f"{where} holds {len(colours)} colours, and not all have a known id. List the "
                "colours of all masks in the order of their ids, from the background on, as in "
                f"`--mask-values '{seen}'`, or save the masks as palette or grey PNGs."
            )
        ids = np.array(list(map(palette.index, colours.tolist())))
        return ids.astype(np.min_scalar_type(len(palette) - 1))[places].reshape(
            found.values.shape[:2]
        )

"""Reads raw mask files as ids, for any converter.

One file cannot tell whether 255 is an object or void, or what a colour stands for. So a field's
masks are read in turn until one settles that, and every mask is then checked against the result.
"""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import ImageColor

from ocl_data.convert import notes
from ocl_data.convert.files import Files
from ocl_data.convert.formats import pictures, tiff
from ocl_data.errors import ConfigError, DataError, NotFoundError
from ocl_data.shards.codecs import codec_of
from ocl_data.shards.codecs.image import decode_png
from ocl_data.shards.limits import Limits
from ocl_data.types import Array, Kind

MODES = ("ids", "binary", "threshold")
ARRAYS = (".npy", ".npy.gz")
_VOID, _WHITE, _GREY = 255, 0xFFFFFF, 0x010101
_LOW = (
    16  # Ids are counted from 0, so some are below this. Greys that are meant to be seen are not.
)
Colours = tuple[int, ...]  # Each as 0xRRGGBB.


def _packed(rgb: Array) -> Array:
    return np.asarray(rgb[..., :3].astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32))


def _in_any_channel(marked: Array) -> Array:
    return np.asarray(np.atleast_3d(marked).any(axis=2), np.uint8)


def _voc_palette() -> Colours:
    """Pascal VOC's, which DAVIS and many tools use. An id's bits go to R, G and B in turn."""
    ids = np.arange(256)[:, None]
    rgb = sum((ids >> 3 * bit + np.arange(3) & 1) << 7 - bit for bit in range(3))
    return tuple(_packed(np.asarray(rgb)).tolist())


def _distinct(values: Array) -> list[int]:
    if values.dtype.kind == "u" and values.dtype.itemsize <= 2:
        return [int(value) for value in np.flatnonzero(np.bincount(values.ravel()))]
    return [int(value) for value in np.unique(values)]


class Mask(NamedTuple):
    ids: Array  # H,W,1
    annotated: pictures.Annotated
    note: str = ""


class _MaskFile(NamedTuple):
    values: Array  # H,W of palette indices or grey levels, or H,W,3.
    palette: Colours = ()
    lossy: bool = False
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

    def is_black_and_white(self, used: Sequence[int]) -> bool:
        """Given its distinct values. In a palette, 255 is void unless its colour is white."""
        if self.palette and self.palette[255:] != (_WHITE,):
            return False
        return [value for value in used if value] in ([255], [self.white])

    def colours(self) -> Array:
        if self.palette:
            return np.asarray(np.resize(np.array(self.palette, np.int32), 256)[self.values])
        return _packed(self.values) if self.values.ndim == 3 else self.levels() * np.int32(_GREY)


def _read_array(data: bytes, path: str, where: str) -> _MaskFile:
    with pictures.decoding(where):
        name = "ids.npy.gz" if path.lower().endswith(".gz") else "ids.npy"
        values = codec_of(name).decode(data, Limits())
    if values.ndim < 2 or values.shape[2:] not in ((), (1,)) or values.dtype.kind not in "biuf":
        raise DataError(
            f"{where} is {values.dtype} {list(values.shape)}, not H,W ids. To store it as it is, "
            "leave its field out of --masks."
        )
    return _MaskFile(values)


def _without_alpha(pixels: Array, where: str) -> Array:
    """Transparent pixels are the background. Where the colours tell nothing, the alpha does."""
    values, alpha = pixels[..., :-1], pixels[..., -1]
    is_plain = (values == values[0, 0]).all()
    if alpha.min() == alpha.max():
        return alpha if is_plain and not alpha.any() else values
    visible = values * (alpha[..., None] > 0)
    if is_plain or not visible.any():
        return alpha
    if not alpha.all() and alpha[~visible.any(axis=2)].any():
        raise DataError(
            f"{where} has both black and transparent pixels, and either may be the background. "
            "Save it without transparency, with a colour for each id."
        )
    return np.asarray(visible)


def _palette(listed: Sequence[int] | None) -> Colours:
    """Empty for the palette that makes each index its own grey, which says nothing."""
    colours = tuple(_packed(np.reshape(listed or [], (-1, 3))).tolist())
    return () if colours == tuple(range(0, _GREY * len(colours), _GREY)) else colours


def _read_picture(data: bytes, where: str, exif: str | None) -> _MaskFile:
    with pictures.decoding(where):
        bands = tiff.read_bands(data)
    if bands is not None:
        if bands.shape[2] not in (1, 3):
            raise DataError(f"{where} has {bands.shape[2]} bands. Save a mask as one band of ids.")
        return _MaskFile(bands)
    with pictures.opened(data, where) as image:
        tiles = getattr(image, "tile", ())
        maxima = [t[3][-1] for t in tiles if t[0].startswith("ppm") and image.mode in ("L", "I")]
        turn = pictures.orientation(image)
        values = decode_png(data) if pictures.has_16_bit_colour(image, data) else np.array(image)
        if image.mode == "I" and image.format == "PNG":  # As Pillow 10 opens 16 bits.
            values = values.astype(np.uint16)
        palette = _palette(image.getpalette()) if image.mode in ("P", "PA") else ()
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
    values = tiff.upright(values, turn if exif == "apply" else 1)
    has_alpha = values.shape[2:] in ((2,), (4,))
    return _MaskFile(_without_alpha(values, where) if has_alpha else values, palette, lossy)


def _read(files: Files, path: str, exif: str | None) -> _MaskFile:
    data, where = files.read(path), files.where(path)
    is_array = path.lower().endswith(ARRAYS)
    found = _read_array(data, path, where) if is_array else _read_picture(data, where, exif)
    values, one_bit = found.values, found.values.dtype == bool
    if values.dtype.kind == "f":
        if not ((values == np.round(values)) & (np.abs(values, dtype=float) < 2**31)).all():
            raise DataError(f"{where} holds fractions, not ids. Save it with whole numbers.")
        values = values.astype(np.int32)
    values = values.view(np.uint8).clip(max=1) if one_bit else values
    values = values[..., 0] if values.shape[2:] == (1,) else values
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    return found._replace(values=values, one_bit=one_bit)


def could_be_mask(files: Files, path: str) -> bool:
    """Whether a picture is grey, or mostly of few colours, as even a blurred mask is.

    For asking the user, never for deciding.
    """
    try:
        found = _read(files, path, "ignore")
    except DataError:
        return False
    if found.grey is not None:
        return True
    counts = np.sort(np.unique(found.colours(), return_counts=True)[1])
    pixels = int(counts.sum())
    commonest = counts[len(counts) - min(len(counts), 64, pixels // 8) :]
    return len(counts) <= min(4096, pixels // 2) or 2 * int(commonest.sum()) > pixels


def parse_colours(text: str) -> Colours:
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
        field: Its name, if errors should advise flags for this field alone.
        declared: The kind that the user or the layout has declared, which says what void is.
        form: What the values are: "ids", "colours", or "black and white".
        palette: The colour of each id.
        void: The id of pixels without a label.
    """

    files: Files
    exif: str | None
    given: str | None
    field: str = ""
    declared: Kind | None = None
    form: str = "ids"
    palette: Colours = ()
    void: int | None = _VOID

    @classmethod
    def of(
        cls,
        files: Files,
        paths: Sequence[str],
        exif: str | None,
        given: str | None,
        *,
        field: str = "",
        kind: Kind | None = None,
        colours: Colours = (),
    ) -> "MaskReader":
        """`colours` are those of the ids, from a table that came with the masks."""
        reader = cls(files, exif, given, field, kind)
        if given in (None, "ids"):
            return reader._settled(paths, colours)
        if given in MODES:
            return replace(reader, void=None)
        return replace(reader, form="colours", palette=parse_colours(str(given)), void=None)

    @property
    def kind(self) -> Kind:
        return self.declared or Kind("ids", self.void)

    def _flag(self, how: str) -> str:
        return f"`--mask-values {shlex.quote(f'{self.field}={how}' if self.field else how)}`"

    def _kind_flag(self, kind: str) -> str:
        return f"`--kind {shlex.quote((self.field or 'FIELD') + '=' + kind)}`"

    @property
    def _or_no_mask(self) -> str:
        return f" If it is no mask, pass {self._kind_flag('image')}." if self.field else ""

    def _readable(self, paths: Sequence[str]) -> Iterator[tuple[str, _MaskFile]]:
        """The others fail when they are converted, which a mask of another split never is."""
        for path in paths:
            try:
                found = _read(self.files, path, self.exif)
            except (DataError, NotFoundError):
                continue
            yield self.files.where(path), found

    def _longest_palette(self, paths: Sequence[str]) -> Colours:
        """Masks that each agree with this one agree with each other. Only headers are decoded."""
        longest: Sequence[int] = ()
        for path in paths:
            with (
                contextlib.suppress(DataError, NotFoundError),
                pictures.opened(self.files.read(path), path) as image,
            ):
                size = len(image.palette.palette) if image.mode == "P" and image.palette else 0
                if size > len(longest) and _palette(listed := image.getpalette() or []):
                    longest = listed
            if len(longest) == 3 * 256:
                break
        return _palette(longest)

    def _settled(self, paths: Sequence[str], table: Colours) -> "MaskReader":
        seen, is_binary, with_255 = {0}, True, ""
        for where, found in self._readable(paths):
            self._refuse_lossy(found, where)
            grey = found.grey
            is_listed = bool(table and found.palette) or (
                bool(table) and found.values.ndim == 3 and np.isin(found.colours(), table).all()
            )
            if grey is None or (is_listed and not self.given):
                return replace(self, form="colours", palette=table, void=None if table else _VOID)
            used = _distinct(grey)
            is_white = found.is_black_and_white(used)
            if found.palette and not is_white and (used != [0] or found.palette[0]):
                return replace(self, palette=self._longest_palette(paths))
            self._refuse_soft_edges(found, used, where)
            seen.update([_VOID] if is_white or (found.one_bit and table) else used)
            with_255 = where if _VOID in used else with_255
            if used == [0] or is_white or found.one_bit:
                continue
            is_binary = False
            if used[0] < 0 or used[-1] > _VOID:
                return replace(
                    self, void=-1 if grey.dtype.kind == "i" else np.iinfo(grey.dtype).max
                )
            if grey.dtype.itemsize == 1 and any(0 < value < _LOW for value in used):
                return self
        if not self.given and max(seen) >= len(table) and all(n * _GREY in table for n in seen):
            return replace(self, form="colours", palette=table, void=None)  # Saved as greys.
        if self.given or _VOID not in seen or (self.declared and self.declared.void == _VOID):
            return self
        if is_binary:
            return replace(self, form="black and white", void=None)
        if not self.declared and not any(0 < value < _LOW for value in seen):
            raise DataError(
                f"{with_255} and the other masks hold the greys {sorted(seen)[:12]}, so 255 may be "
                f"void or an id. Pass {self._flag('ids')} if it is void, {self._kind_flag('ids')} "
                f"if it is an id, or {self._flag('binary')} if all but 0 mark one object."
            )
        return self

    def __call__(self, path: str) -> Mask:
        found, where = _read(self.files, path, self.exif), self.files.where(path)
        ids, note = self._ids(found, where)
        return Mask(ids[..., None], pictures.Annotated(f"its mask {path}", ids.shape[:2]), note)

    def _ids(self, found: _MaskFile, where: str) -> tuple[Array, str]:
        if self.given == "threshold":
            return self._bright(found, where), ""
        self._refuse_lossy(found, where)
        if self.given == "binary":
            return self._marked(found, where), ""
        grey = found.grey
        if self.form == "colours" or grey is None or (self.palette and found.values.ndim == 3):
            is_listed = self.form == "colours" and self.palette
            return self._by_colour(found, where), "" if is_listed else notes.FROM_COLOURS
        if self.form == "black and white":
            return (grey != 0).view(np.uint8), notes.WHITE_IS_1
        if not self.given:
            self._check_ids(found, _distinct(grey), where)
        return grey, ""

    def _marked(self, found: _MaskFile, where: str) -> Array:
        if found.palette and found.palette[0] and not found.colours().all():
            raise DataError(
                f"{where} has black in its palette, but not first, so either may be the "
                "background. List the colours of all masks from the background on, as in "
                f"{self._flag('black,red')}, or pass {self._flag('ids')}."
            )
        return _in_any_channel(found.values != 0)

    def _bright(self, found: _MaskFile, where: str) -> Array:
        bright = _in_any_channel((levels := found.levels()) > found.white // 2)
        if levels.any() and not bright.any() and not found.lossy:
            raise DataError(
                f"{where} is not blank, but lies wholly below the threshold. If all but 0 marks "
                f"the object, pass {self._flag('binary')}."
            )
        return bright

    def _refuse_lossy(self, found: _MaskFile, where: str) -> None:
        if found.lossy and self.given != "ids":
            raise DataError(
                f"{where} is compressed with loss, which blurs ids. Save it as PNG or, for a white "
                f"object on black, pass {self._flag('threshold')}.{self._or_no_mask}"
            )

    def _refuse_soft_edges(self, found: _MaskFile, used: Sequence[int], where: str) -> None:
        if self.given or found.palette or used[-1] != 255 or len(used) < 4:
            return
        is_graded = len(used) > 24 or any(224 <= value < 250 for value in used)
        if is_graded and np.isin(found.values, (0, 255)).mean() > 0.8:
            raise DataError(
                f"{where} is black and white with {len(used) - 2} greys between, as soft edges "
                f"give. Pass {self._flag('threshold')}, or {self._flag('ids')} if those are ids."
            )

    def _check_ids(self, found: _MaskFile, used: Sequence[int], where: str) -> None:
        """Refuses a mask whose values may mean something else than those of the others."""
        self._refuse_soft_edges(found, used, where)
        if found.palette:
            self._check_palette(found.palette, used, where)
        if self.declared or self.void != _VOID:
            return
        if found.is_black_and_white(used) and not (found.palette and self.palette):
            raise DataError(
                f"{where} holds only 0 and {used[-1]}, and other masks hold other ids. Pass "
                f"{self._flag('binary')} if all but 0 mark one object, or {self._flag('ids')} if "
                "255 is void."
            )
        if _VOID in used[:-1]:
            raise DataError(
                f"{where} holds 255 among ids up to {used[-1]}, and other masks have 8 bits. Pass "
                f"{self._flag('ids')} if 255 is void, or {self._kind_flag('ids')} if it is an id."
            )

    def _check_palette(self, own: Colours, used: Sequence[int], where: str) -> None:
        shared = [n for n in used if n < min(len(own), len(self.palette))]
        listed = ",".join(f"#{colour:06x}" for colour in sorted({own[n] for n in shared})[:12])
        if differing := [n for n in shared if own[n] != self.palette[n]]:
            n = differing[0]
            raise DataError(
                f"{where} has #{own[n]:06x} at index {n} of its palette, and another mask has "
                f"#{self.palette[n]:06x}. If the indices are the ids, pass {self._flag('ids')}. If "
                f"the colours tell them, list those of all masks, as in {self._flag(listed)}."
            )
        if own[0] == _WHITE and listed == "#000000,#ffffff":
            raise DataError(
                f"{where} has white first in its palette, so its background may be white or black. "
                f"Pass {self._flag('ids')} if it is white, or {self._flag('threshold')} if black."
            )

    def _by_colour(self, found: _MaskFile, where: str) -> Array:
        palette = self.palette or _voc_palette()
        if found.values.dtype != np.uint8 and found.values.any():
            raise DataError(f"{where} has colours of more than 8 bits. Save it as one band of ids.")
        distinct, places = np.unique(found.colours(), return_inverse=True)
        colours = distinct.tolist()
        if unknown := [colour for colour in colours if colour not in palette]:
            seen = ",".join(f"#{colour:06x}" for colour in colours[:12])
            raise DataError(
                f"{where} holds {len(colours)} colours, and #{unknown[0]:06x} has no known id. "
                "List the colours of all masks in the order of their ids, from the background on, "
                f"as in {self._flag(seen)}, or save the masks as palette or grey PNGs."
                + self._or_no_mask
            )
        if self.form == "colours" and (twice := [c for c in colours if palette.count(c) > 1]):
            raise DataError(
                f"{where} holds #{twice[0]:06x}, which the table gives to several classes. Give "
                "each class a colour of its own, and export the masks again."
            )
        ids = np.array(list(map(palette.index, colours)), np.min_scalar_type(len(palette) - 1))
        return ids[places].reshape(found.values.shape[:2])

"""What an episode or a row holds under one name, and the member that stores it."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ocl_data.convert import notes
from ocl_data.convert.formats import pictures
from ocl_data.errors import ConfigError, DataError
from ocl_data.shards.codecs import Blob, codec_of, decoder_of, npy, parse_layout, video_codec
from ocl_data.shards.codecs.ids import IdImage
from ocl_data.shards.codecs.image import open_image
from ocl_data.shards.limits import Limits
from ocl_data.storage.on_disk import Data
from ocl_data.types import Array, Kind

IMAGE, IDS, TEXT = Kind("image"), Kind("ids"), Kind("text")
DEEP_VIDEO = "it is a video of depths, which would be read as 8-bit colours. --ignore it."
_SMALL_ROW = npy.BLOCK_BYTES // 4  # Larger rows are compressed one by one.
_READ_AT_ONCE = 16 << 20
_PICTURE_START = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|RIFF....WEBP", re.DOTALL)
_PICTURE_ENDS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # Of JPEG and PNG.


def field_name(name: str) -> str:
    """A source's name with `_` for dots and slashes. A field that began with `_` would be text."""
    field = re.sub(r"[./*\0]", "_", name)
    return (field.strip("_") if field.startswith("_") else field) or "value"


def is_picture(data: bytes) -> bool:
    return bool(_PICTURE_START.match(data))


class FieldValue:
    """One field of one sample, before it is stored.

    Attributes:
        steps: The length of its first axis. None if it is one value for the whole episode.
        note: What storing it did to its files. See `notes`.
    """

    note = ""

    @property
    def steps(self) -> int | None:
        return None

    def kind(self) -> Kind:
        """What it holds, by its own type or by its files' metadata."""
        return Kind()

    def member(self, field: str, kind: Kind, per_step: bool) -> Blob:
        raise NotImplementedError


class Single(FieldValue):
    """One value, in the encoding that `extension` names."""

    def __init__(self, extension: str, value: Any) -> None:
        self.extension, self.value = extension, value

    def kind(self) -> Kind:
        return TEXT if self.extension == "txt" else Kind()

    def member(self, field: str, kind: Kind, per_step: bool) -> Blob:
        name = f"{field}.{self.extension}"
        if isinstance(self.value, bytes):
            return codec_of(name).encode_file(self.value, False)
        return codec_of(name).encode(self.value, False)


class ArrayRows(FieldValue):
    """Some rows of an array or of an HDF5 dataset, which is read in pieces."""

    def __init__(self, data: Any, rows: range | None = None, *, whole: bool = False) -> None:
        self._data, self._whole = data, whole or not data.shape
        self._rows = range(data.shape[0] if data.shape else 1) if rows is None else rows
        self.shape: tuple[int, ...] = (len(self._rows), *data.shape[1:]) if data.shape else ()
        self.channels_first = self.flip_rows = False
        self.dtype = data.dtype
        if data.dtype.hasobject:
            raise DataError("it holds Python objects. Save it as numbers or text, or --ignore it.")
        Limits().check("member_bytes", math.prod(self.shape) * data.dtype.itemsize)

    @property
    def steps(self) -> int | None:
        return None if self._whole else self.shape[0]

    def kind(self) -> Kind:
        """By convention, uint8 T,H,W,3 is a camera."""
        is_video = len(self.shape) == 4 and self.dtype == np.uint8
        return IMAGE if is_video and self.shape[1 if self.channels_first else 3] == 3 else Kind()

    def _arranged(self, array: Array) -> Array:
        array = array.astype(array.dtype.newbyteorder("="), copy=False)  # torch has no other.
        array = np.moveaxis(array, 1, -1) if self.channels_first else array
        return array[:, ::-1] if self.flip_rows else array

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        rows = self._rows[start:stop]
        part = self._data[rows.start : rows.stop] if self.shape else self._data[()]
        return self._arranged(np.asarray(part))

    def _frames(self, row_bytes: int) -> Iterator[Array]:
        chunk = (getattr(self._data, "chunks", None) or (1,))[0]  # Each is inflated only once.
        step = max(_READ_AT_ONCE // row_bytes // chunk, 1) * chunk
        for start in range(0, len(self._rows), step):
            yield from self.read(start, start + step)

    def member(self, field: str, kind: Kind, per_step: bool) -> Blob:
        from ocl_data.convert.formats.frame_members import array_member  # It loads FFmpeg.

        if kind == IMAGE and len(self.shape) - per_step not in (2, 3, 4):
            raise ConfigError(
                f"its shape is {self.shape}, and a camera is T,H,W or T,H,W,C. Give it another "
                "kind with --kind."
            )
        if kind == IMAGE and len(self.shape) == 4:
            _, height, width, bands = self._arranged(np.empty((0, *self.shape[1:]))).shape
            Limits().check("image_pixels", height * width)
            if height in (1, 3, 4) and bands > 4:
                raise ConfigError(
                    f"its shape is {self.shape}, and a camera is T,H,W,C. If it is T,C,H,W, pass "
                    f"--channels-first {field}."
                )
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if not per_step:
            array = self.read()
            return Single(str(npy.Npy.extension_for(array, False)), array).member(
                field, kind, False
            )
        if row_bytes <= _SMALL_ROW or len(self.shape) == 1 or self.dtype.names:
            return npy.in_blocks(field, self.read())
        return array_member(field, self._frames(row_bytes), len(self._rows))


class Texts(FieldValue):
    """A text for each step."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts

    @property
    def steps(self) -> int:
        return len(self.texts)

    def kind(self) -> Kind:
        return TEXT

    def member(self, field: str, kind: Kind, per_step: bool) -> Blob:
        if not per_step:
            return Single("json", list(self.texts)).member(field, kind, False)
        Limits().check("member_bytes", 4 * len(self.texts) * max(map(len, self.texts)))
        return npy.in_blocks(field, np.array(self.texts, str))


def picture_mode(data: bytes, where: str) -> str:
    """One of "palette" (a PNG), "deep" (over 8 bits), "grey" (not a JPEG) and "colour"."""
    with pictures.decoding(where), open_image(data) as image:
        if image.mode.startswith(("I", "F")) or pictures.has_16_bit_colour(image, data):
            return "deep"
        if image.format == "PNG" and image.mode in ("P", "PA"):
            return "palette"
        return "grey" if image.mode in ("1", "L") and image.format != "JPEG" else "colour"


def _check_ids(blob: Blob, kind: Kind) -> Blob:
    """Refuse colours and lossy files now, and not when a loader meets them."""
    if kind.name == "ids" and (codec := decoder_of(blob.name)).kind == "image":
        for _, data in blob.files():
            IdImage(*codec).load(data[:], Limits())
    return blob


class OnePicture(FieldValue):
    """A picture file. It keeps its bytes, unless it is turned or has more than Pillow reads."""

    def __init__(self, data: bytes, where: str, exif: str | None) -> None:
        self._data, self._where, self._exif = data, where, exif

    def kind(self) -> Kind:
        mode = picture_mode(self._data, self._where)
        return {"palette": IDS, "colour": IMAGE}.get(mode, Kind())

    def member(self, field: str, kind: Kind, per_step: bool) -> Blob:
        extension, data, _, self.note = pictures.picture_of(self._data, self._where, self._exif, ())
        if data is not self._data and extension == "png" and self.note != notes.TURNED:
            with open_image(data := self._data) as image:
                extension = str(image.format).lower().replace("jpeg2000", "jp2")
        return _check_ids(decoder_of(f"{field}.{extension}").describe(data), kind)


class PictureFrames(FieldValue):
    """A picture file for each step. JPEG and PNG files keep their bytes."""

    def __init__(
        self, names: Sequence[str], read: Callable[[int], bytes], exif: str | None
    ) -> None:
        self._names, self._read, self._exif = names, read, exif

    @classmethod
    def of(cls, files: Sequence[bytes], exif: str | None) -> "PictureFrames":
        return cls([f"frame {n}" for n in range(len(files))], files.__getitem__, exif)

    @property
    def steps(self) -> int:
        return len(self._names)

    def kind(self) -> Kind:
        if not self._names:
            return IMAGE
        return OnePicture(self._read(0), self._names[0], self._exif).kind()

    def member(self, field: str, kind: Kind, per_step: bool) -> Blob:
        frames, size, limits = list[pictures.Picture](), 0, Limits()
        for number, name in enumerate(self._names):
            frames.append(frame := pictures.picture_of(self._read(number), name, self._exif, ()))
            limits.check("member_bytes", size := size + len(frame.data))
            if frame.size != frames[0].size:
                raise DataError(
                    f"{name} is {frame.size[1]}x{frame.size[0]}, but {self._names[0]} is "
                    f"{frames[0].size[1]}x{frames[0].size[0]}. Scale the frames to one size."
                )
            self.note = self.note or frame.note
        if all(frame.extension == "npy.gz" for frame in frames):  # Such as TIFFs of floats.
            decode, arrays = codec_of(f"{field}.npy.gz").decode, list[Array]()
            for frame in frames:
                arrays.append(decode(frame.data, limits))
                limits.check("member_bytes", len(frames) * arrays[-1].nbytes)
            return ArrayRows(np.stack(arrays)).member(field, kind, per_step)
        [(name, files)] = pictures.video_entry(field, frames, field).items()
        return _check_ids(codec_of(name).encode(files, True), kind)


class VideoFrames(FieldValue):
    """A video file, which keeps its bytes. It is decoded only once its length is asked for."""

    def __init__(self, extension: str, load: Callable[[], Data]) -> None:
        self._extension, self._load = extension, load

    @functools.cached_property
    def indexed(self) -> Blob:
        if (codec := video_codec(f"video.{self._extension}")) is None:
            raise DataError(f"a .{self._extension} file is no video. Leave it out with --ignore.")
        return codec.describe(self._load())

    @property
    def steps(self) -> int:
        return parse_layout(self.indexed.layout)[1][0]

    def kind(self) -> Kind:
        return IMAGE

    def member(self, field: str, kind: Kind, per_step: bool) -> Blob:
        return camera_member(field, self.indexed)


def camera_member(field: str, video: Blob) -> Blob:
    from ocl_data.video.table import PacketTable  # It loads FFmpeg.

    if re.match(r"gray(\d|f)", PacketTable.parse(video.setup).header.pixel_format or ""):
        raise DataError(DEEP_VIDEO)
    return video._replace(name=f"{field}.{video.name.rpartition('.')[2]}")


def from_strings(items: Sequence[bytes | str] | bytes | str) -> FieldValue:
    """One string or a list of them: picture files if they begin as such, and else texts."""
    if isinstance(items, bytes | str):
        if isinstance(items, bytes) and is_picture(items):
            return OnePicture(items, "the picture", "ignore")
        return Single("txt", _decoded(items))
    if items and isinstance(items[0], bytes) and is_picture(items[0]):
        return PictureFrames.of(items, "ignore")  # type: ignore[arg-type]
    return Texts(list(map(_decoded, items)))


def _decoded(item: bytes | str) -> str:
    try:
        return item if isinstance(item, str) else item.decode()
    except UnicodeDecodeError:
        raise DataError(
            "it holds bytes that are neither UTF-8 nor a picture. Leave it out with --ignore."
        ) from None


def unpadded(rows: ArrayRows) -> FieldValue:
    """Its pictures, if each row is a file that is filled up with zeros, as ALOHA stores JPEGs."""

    def file(number: int) -> bytes:
        return rows.read(number, number + 1).tobytes().rstrip(b"\0")

    if len(rows.shape) != 2 or rows.dtype != np.uint8:
        return rows
    if not (is_picture(first := file(0)) and first.endswith(_PICTURE_ENDS)):
        return rows
    return PictureFrames([f"frame {n}" for n in range(rows.shape[0])], file, "ignore")


def from_array(array: Array) -> FieldValue:
    if array.dtype.kind in "SU" and array.ndim <= 1:
        return from_strings(array.tolist())
    return unpadded(ArrayRows(array))

"""From a sample's values to the bytes of its members. What would not read back is refused."""

import enum
import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ocl_data.errors import DataError
from ocl_data.shards import arrays, codecs, images, validation
from ocl_data.shards.limits import Limits

_PLAIN_UP_TO = 512  # One tar block: compressing less saves nothing.
_BYTES = bytes | bytearray | memoryview
# These are extensions too, but as a field's whole name they say nothing about its bytes.
_PLAIN_WORDS = ("class", "count", "id", "index", "text", "transcript")
_FRAME_FILE = re.compile(r"(.+)\.(\d{6})\.(jpe?g|png)", re.IGNORECASE)


class TextFile(bytes):
    """The bytes of a text file, which are meant to be decoded whatever the field is called."""


class Blob(NamedTuple):
    """One member's bytes. Its frames, if it has any, are the last bytes, back to back."""

    name: str
    data: bytes
    layout: str = ""
    frame_sizes: Sequence[int] = ()


class Encoded(NamedTuple):
    key: str
    blobs: list[Blob]
    origin: str = ""
    inputs: int = 0  # In a column: the digest of what the row was derived from.


def key_text(key: Any) -> str:
    """The text that a key is stored as."""
    if isinstance(plain := _unwrapped(key), np.ndarray):
        if plain.ndim:
            raise DataError(f"The key {key!r} is an array. Give one text or number.")
        plain = plain[()]
    try:
        return str(plain, "utf-8") if isinstance(plain, _BYTES) else str(plain)
    except UnicodeDecodeError:
        raise DataError(f"The key {key!r} is not UTF-8. Make it a text, as with `hex`.") from None


def encode_sample(sample: Mapping[str, Any], frame_fields: Collection[str] = ()) -> Encoded:
    """A name with a format's extension picks that format; otherwise the value's type does."""
    key = key_text(sample["__key__"])
    if not key or key.startswith("__") or any(sign in key for sign in "./\0"):
        raise DataError(
            f"The key {key!r} cannot name a tar member. Keys must not be empty, begin with '__' "
            "or hold a dot or a slash; replace those characters."
        )
    blobs: dict[str, Blob] = {}
    for name, value in sample.items():
        if isinstance(name, str) and name.startswith("__") and name.endswith("__"):
            continue
        try:
            blob = _encode(name, value, frame_fields)
        except Exception as error:
            origin = f" (from {sample['__origin__']})" if "__origin__" in sample else ""
            raise DataError(f"Sample {key!r}{origin}: cannot store {name!r}: {error}") from error
        field = codecs.codec_of(blob.name).field
        if blobs.setdefault(field, blob) is not blob:
            raise DataError(f"Sample {key!r} has two entries for the field {field!r}. Rename one.")
    if not blobs:
        raise DataError(f"Sample {key!r} has no field to store. Give it one, or leave it out.")
    _refuse_false_frames(key, [blob.name for blob in blobs.values()])
    return Encoded(key, sorted(blobs.values()), str(sample.get("__origin__", "")))


def _refuse_false_frames(key: str, members: Sequence[str]) -> None:
    """Readers of a tar without its index take `video.000000.jpg` for the start of a video."""
    for match in filter(None, map(_FRAME_FILE.fullmatch, members)):
        if not int(match[2]) or f"{match[1]}{codecs.FRAME}{match[3]}" in members:
            raise DataError(
                f"Sample {key!r}: {match[0]!r} is the name of a video's frame. Give all frames as "
                f"a list under '{match[1]}.{match[3]}', or rename the field."
            )


def _encode(name: str, value: Any, frame_fields: Collection[str]) -> Blob:
    if not isinstance(name, str) or not name or any(sign in name for sign in "/*\0"):
        raise DataError("a field's name must be a text without '/' and '*'")
    codec, value = codecs.codec_of(name), _unwrapped(value)
    if name.startswith("_") and not isinstance(value, str | TextFile):
        raise DataError("a name that begins with '_' is read back as text; rename the field")
    if isinstance(value, _BYTES):
        return _file(name, value, codec.field in frame_fields)
    if "." not in name and not name.startswith("_"):  # A field may be called `text` or `id`.
        codec = codecs.Codec(name, "bytes", False)
    if codec.kind == "image" and isinstance(value, list | tuple):
        return _image_frames(name, value)
    is_chosen = _fits(codec.kind, value)
    if not is_chosen:
        name = f"{name}.{_extension(value, name in frame_fields)}"
        codec = codecs.codec_of(name)
    _require_field(name, codec)
    if codec.kind == "npy":
        return _array(name, validation.as_array(value), codec.field in frame_fields, codec.zipped)
    if codec.field in frame_fields:
        raise DataError("a frame field must be an array or a list of image files")
    data = _serialise(codec.kind, name, value, is_chosen)
    return stored_blob(name, arrays.compress(data) if codec.zipped else data)


def _unwrapped(value: Any) -> Any:
    """An enum's value, a tensor's array, and anything else as it is."""
    value = value.value if isinstance(value, enum.Enum) else value
    return value.detach().cpu().numpy() if hasattr(value, "detach") else value


def _require_field(name: str, codec: codecs.Codec) -> None:
    if not name.startswith(codec.field):
        raise DataError(f"it would be read as the field {codec.field!r}; rename it")


def _file(name: str, value: bytes | bytearray | memoryview, framed: bool) -> Blob:
    """Bytes, which are a file of the format that their name ends in, if it ends in one."""
    codec, data = codecs.codec_of(name), bytes(value)
    if name.lower() in _PLAIN_WORDS and not isinstance(value, TextFile):
        raise DataError(
            f"under this name, bytes would be read as {codec.kind}; call them '{name}.bin'"
        )
    _require_field(name, codec)
    try:
        validation.check_file(codec, data)
        return stored_blob(name, data, framed)
    except Exception as error:
        kind = f"{'gzipped ' * codec.zipped}{codec.kind}"
        raise DataError(
            f"its name says {kind}, which the bytes are not ({error}). Correct them or, to keep "
            f"them as they are, call the field '{name}.bin'"
        ) from error


def _fits(kind: str, value: Any) -> bool:
    """Whether the format that a name's last part suggests can hold the value."""
    if kind == "int":
        if isinstance(value, np.ndarray):
            return not value.ndim and value.dtype.kind in "iu"
        return isinstance(value, int | np.integer) and not isinstance(value, bool | np.timedelta64)
    if kind == "text":
        return isinstance(value, str)
    return kind in ("image", "npy", "npz", "json")


def _extension(value: Any, framed: bool) -> str:
    if isinstance(value, str):
        return "txt"
    if isinstance(value, np.ndarray | np.generic):
        return "npy.gz" if framed or value.nbytes + 128 > _PLAIN_UP_TO else "npy"
    if isinstance(value, Image.Image):
        return "png"
    if isinstance(value, Mapping) and any(hasattr(item, "shape") for item in value.values()):
        return "npz"
    return "json"


def _serialise(kind: str, name: str, value: Any, is_chosen: bool) -> bytes:
    if kind == "image":
        return _image(value, name.lower().removesuffix(".gz").rpartition(".")[2])
    if kind == "npz":
        validation.check_keys(value.keys())
        entries = {key: validation.as_array(_unwrapped(item)) for key, item in value.items()}
        return arrays.encode_npz(entries)
    if kind == "json":
        text = _JSON[is_chosen].encode(value)
        if isinstance(value, dict | list | tuple) and "{" in text:
            validation.check_json(value)
        return text.encode()
    return str.encode(value if kind == "text" else str(int(value)))


def _image(pixels: Any, extension: str) -> bytes:
    validation.check_pixels(pixels, extension)
    return images.encode_image(pixels, extension)


def _plain(value: Any, arrays_too: bool) -> Any:
    """An enum or a NumPy or torch value for JSON. Arrays become lists only if it was asked for."""
    if isinstance(value, enum.Enum):
        validation.check_json([value.value])
        return value.value
    is_time = getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M")
    if not hasattr(value, "tolist") or is_time:
        raise DataError(
            f"there is no format for a {type(value).__name__}; give an array, bytes, a text or JSON"
        )
    if getattr(value, "ndim", 1) and not arrays_too:
        raise DataError(
            "an array inside a list or a nested dict would come back as a list; stack the arrays, "
            "put them in a flat dict, or end the field's name in '.json' to get lists"
        )
    return value.tolist()


_JSON = {
    chosen: json.JSONEncoder(default=functools.partial(_plain, arrays_too=chosen))
    for chosen in (False, True)
}


def _array(name: str, array: Any, framed: bool, zipped: bool) -> Blob:
    layout = codecs.format_layout(array.dtype, array.shape)
    if framed and not array.ndim:
        raise DataError("a frame field needs a first axis of frames")
    # Frames are decoded by their layout, which has no room for a structured dtype's fields.
    addressed = framed and array.dtype.names is None
    if framed and zipped:
        members = arrays.encode_frames(array)
        sizes = [len(member) for member in members[1:]]
        return Blob(name, b"".join(members), layout, sizes if addressed else ())
    sizes = [array[:1].nbytes] * len(array) if addressed else []
    return Blob(name, arrays.encode_npy(array, zipped=zipped), layout, sizes or ())


def stored_blob(name: str, data: bytes, framed: bool = False) -> Blob:
    """Bytes as they are. Only a gzipped video is packed anew, to give its frames addresses."""
    codec = codecs.codec_of(name)
    if framed and codec.kind == "npy":
        video = codecs.decode(codec, data, Limits(member_bytes=1 << 40))
        return _array(name, video, True, codec.zipped)
    return Blob(name, data, codecs.layout_of(name, data))


def _image_frames(name: str, frames: Sequence[Any]) -> Blob:
    field, _, extension = name.rpartition(".")
    if not field or extension.lower() not in ("jpg", "jpeg", "png"):
        raise DataError("a video of image files needs a name like 'video.jpg' or 'video.png'")
    files = [
        _file(name, frame, False)
        if isinstance(frame, _BYTES)
        else stored_blob(name, _image(_unwrapped(frame), extension.lower()))
        for frame in frames
    ]
    layouts = {file.layout for file in files}
    if len(layouts) != 1:
        raise DataError(f"a video needs frames, all of one size, not {sorted(layouts)}")
    layout = layouts.pop().replace(":", f":{len(files)},")
    data, sizes = b"".join(file.data for file in files), [len(file.data) for file in files]
    return Blob(f"{field}{codecs.FRAME}{extension}", data, layout, sizes)

"""From a sample's values to the bytes of its members."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ocl_data.errors import DataError
from ocl_data.shards import arrays, codecs, images
from ocl_data.shards.limits import Limits

_PLAIN_UP_TO = 512  # One tar block: compressing less saves nothing.
_BYTES = bytes | bytearray | memoryview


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


def encode_sample(sample: Mapping[str, Any], frame_fields: Collection[str] = ()) -> Encoded:
    """A name with a format's extension picks that format; otherwise the value's type does."""
    key = str(sample["__key__"])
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
    return Encoded(key, sorted(blobs.values()), str(sample.get("__origin__", "")))


def _encode(name: str, value: Any, frame_fields: Collection[str]) -> Blob:
    if not isinstance(name, str) or not name or any(sign in name for sign in "/*\0"):
        raise DataError("a field's name must be a text without '/' and '*'")
    codec = codecs.codec_of(name)
    if hasattr(value, "detach"):  # A torch tensor.
        value = value.detach().cpu().numpy()
    if isinstance(value, _BYTES):
        return stored_blob(name, bytes(value), codec.field in frame_fields)
    if name.startswith("_") and not isinstance(value, str):
        raise DataError("a name that begins with '_' is read back as text; rename the field")
    if codec.kind == "image" and isinstance(value, list | tuple):
        return _image_frames(name, value)
    if "." not in name and not name.startswith("_"):  # A field may be called `text` or `id`.
        codec = codecs.Codec(name, "bytes", False)
    if not _fits(codec.kind, value):
        name = f"{name}.{_extension(value, name in frame_fields)}"
        codec = codecs.codec_of(name)
    if codec.kind == "npy":
        return _array(name, np.asarray(value), codec.field in frame_fields, codec.zipped)
    if codec.field in frame_fields:
        raise DataError("a frame field must be an array or a list of image files")
    data = _serialise(codec.kind, name, value)
    return stored_blob(name, arrays.compress(data) if codec.zipped else data)


def _fits(kind: str, value: Any) -> bool:
    """Whether the format that a name's last part suggests can hold the value."""
    if kind == "int":
        return isinstance(value, int | np.integer) and not isinstance(value, bool)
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


def _serialise(kind: str, name: str, value: Any) -> bytes:
    if kind == "image":
        return images.encode_image(value, name.lower().removesuffix(".gz").rpartition(".")[2])
    if kind == "npz":
        return arrays.encode_npz(value)
    if kind == "json":
        return json.dumps(value, default=_plain).encode()
    return str(value).encode()


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise DataError(
        f"there is no format for a {type(value).__name__}; give an array, bytes, a text or JSON"
    )


def _array(name: str, array: Any, framed: bool, zipped: bool) -> Blob:
    layout = codecs.format_layout(array.dtype, array.shape)
    if framed and not array.ndim:
        raise DataError("a frame field needs a first axis of frames")
    if framed and zipped:
        members = arrays.encode_frames(array)
        return Blob(name, b"".join(members), layout, [len(member) for member in members[1:]])
    sizes = [array[0].nbytes] * len(array) if framed and len(array) else ()
    return Blob(name, arrays.encode_npy(array, zipped=zipped), layout, sizes)


def stored_blob(name: str, data: bytes, framed: bool = False) -> Blob:
    """Bytes as they are. Only a gzipped video is packed anew, to give its frames addresses."""
    codec = codecs.codec_of(name)
    if framed and codec.kind == "npy":
        video = codecs.decode(codec, data, Limits(member_bytes=1 << 40))
        return _array(name, video, True, codec.zipped)
    return Blob(name, data, codecs.layout_of(name, data))


def _image_frames(name: str, frames: Sequence[Any]) -> Blob:
    field, _, extension = name.rpartition(".")
    files = [
        bytes(frame) if isinstance(frame, _BYTES) else images.encode_image(frame, extension)
        for frame in frames
    ]
    layouts = {codecs.layout_of(name, file) for file in files}
    if len(layouts) != 1 or not field:
        raise DataError(
            f"a video needs a name like 'video.jpg' and frames of one size, not {sorted(layouts)}"
        )
    layout = layouts.pop().replace(":", f":{len(files)},")
    sizes = [len(file) for file in files]
    return Blob(f"{field}{codecs.FRAME}{extension}", b"".join(files), layout, sizes)

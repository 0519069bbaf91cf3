"""From a sample's values to the bytes of its members. What would not read back is refused."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ocl_data.errors import DataError
from ocl_data.shards.codecs import FRAME, Blob, codec_for, codec_of, field_of_blob, video_codec
from ocl_data.shards.codecs.base import unwrapped
from ocl_data.shards.codecs.image import FRAME_FILE
from ocl_data.storage.on_disk import OnDisk
from ocl_data.types import Bytes


class TextFile(bytes):
    """The bytes of a text file, which are meant to be decoded whatever the field is called."""


class Encoded(NamedTuple):
    key: str
    blobs: list[Blob]
    origin: str = ""
    inputs: int = 0  # In a column: the digest of what the row was derived from.


def key_text(key: Any) -> str:
    """The text that a key is stored as."""
    if isinstance(plain := unwrapped(key), np.ndarray):
        if plain.ndim:
            raise DataError(f"The key {key!r} is an array. Give one text or number.")
        plain = plain[()]
    try:
        return str(plain, "utf-8") if isinstance(plain, Bytes) else str(plain)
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
        field = field_of_blob(blob)
        if blobs.setdefault(field, blob) is not blob:
            raise DataError(f"Sample {key!r} has two entries for the field {field!r}. Rename one.")
    if not blobs:
        raise DataError(f"Sample {key!r} has no field to store. Give it one, or leave it out.")
    _refuse_false_frames(key, [blob.name for blob in blobs.values()])
    return Encoded(key, in_order(blobs.values()), str(sample.get("__origin__", "")))


def in_order(blobs: Iterable[Blob]) -> list[Blob]:
    return sorted(blobs, key=lambda blob: blob.name)


def _refuse_false_frames(key: str, members: Sequence[str]) -> None:
    """Readers of a tar without its index take `video.000000.jpg` for the start of a video."""
    for match in filter(None, map(FRAME_FILE.fullmatch, members)):
        if not int(match[2]) or f"{match[1]}{FRAME}{match[3]}" in members:
            raise DataError(
                f"Sample {key!r}: {match[0]!r} is the name of a video's frame. Give all frames as "
                f"a list under '{match[1]}.{match[3]}', or rename the field."
            )


def _encode(name: str, value: Any, frame_fields: Collection[str]) -> Blob:
    if not isinstance(name, str) or not name or any(sign in name for sign in "/*\0"):
        raise DataError("a field's name must be a text without '/' and '*'")
    if isinstance(value, Blob):  # A converter has encoded it.
        return value
    codec, value, video = codec_of(name), unwrapped(value), video_codec(name)
    if video and video.field in frame_fields and isinstance(value, Bytes | OnDisk):
        return video.describe(value)
    if name.startswith("_") and not isinstance(value, str | TextFile):
        raise DataError("a name that begins with '_' is read back as text; rename the field")
    if not isinstance(value, Bytes):
        codec = codec_for(name, value, name in frame_fields)
        return codec.encode(value, codec.field in frame_fields)
    if name.lower() in codec.plain_words and not isinstance(value, TextFile):
        raise DataError(
            f"under this name, bytes would be read as {codec.kind}; call them '{name}.bin'"
        )
    return codec.encode_file(bytes(value), codec.field in frame_fields)

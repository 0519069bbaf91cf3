"""From a sample's values to the bytes of its members. What would not read back is refused."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ocl_data.errors import DataError
from ocl_data.shards.codecs import FRAME, Blob, codec_for, codec_of, field_of_blob, video_codec
from ocl_data.shards.codecs.base import unwrapped
from ocl_data.shards.codecs.ids import IdImage
from ocl_data.shards.codecs.image import FRAME_FILE, ImageFile
from ocl_data.shards.limits import Limits
from ocl_data.shards.manifest import Layer
from ocl_data.storage.on_disk import OnDisk
from ocl_data.types import Bytes, Kind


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


def encode_sample(
    sample: Mapping[str, Any],
    frame_fields: Collection[str] = (),
    kinds: Mapping[str, Kind] | None = None,
) -> Encoded:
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
            blob = _encode_as_declared(name, value, frame_fields, kinds or {})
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


def kinds_for_update(layer: Layer) -> dict[str, Kind]:
    """The declared kinds. An undeclared field of image files is read as pictures, and stays so."""
    pictures = {
        field: Kind("image")
        for field, entry in layer.fields.items()
        if all(isinstance(codec_of(name), ImageFile) for name in entry["members"])
    }
    return pictures | {field: Kind.parse(kind) for field, kind in layer.kinds.items()}


def refuse_mixed_palettes(
    samples: Iterable[Mapping[str, Any]], kinds: Collection[str]
) -> Iterator[Mapping[str, Any]]:
    """Among other pictures, a palette image may be a picture too. Only a kind can tell."""
    seen: dict[str, bool] = {}
    for number, sample in enumerate(samples):
        for name, value in sample.items() if isinstance(sample, Mapping) else ():
            if isinstance(value, Image.Image) and codec_of(str(name)).field not in kinds:
                has_palette = _has_palette(value)
                if seen.setdefault(name, has_palette) != has_palette:
                    raise DataError(
                        f"Sample {number}: only some images of {name!r} have a palette; "
                        f"{_declare(name)}."
                    )
        yield sample


def _has_palette(value: Any) -> bool:
    return isinstance(value, Image.Image) and value.mode == "P"


def _declare(field: str) -> str:
    return f"say what it holds with `kinds={{{field!r}: 'ids'}}` or `kinds={{{field!r}: 'image'}}`"


def _encode_as_declared(
    name: str, value: Any, frame_fields: Collection[str], kinds: Mapping[str, Kind]
) -> Blob:
    """A palette image keeps its indices, unless its field is of the kind `image`."""
    if not isinstance(name, str) or not name or any(sign in name for sign in "/*\0"):
        raise DataError("a field's name must be a text without '/' and '*'")
    if isinstance(value, Blob):  # A converter has encoded it.
        return value
    codec = codec_of(name)
    is_file = "." in name and isinstance(codec, ImageFile)
    field = codec.field if is_file else name
    kind = kinds.get(field)
    is_frames = is_file and isinstance(value, list | tuple)
    palettes = list(filter(_has_palette, value if is_frames else [value]))
    if palettes and kind != Kind("image"):
        if kind is None and any(image.has_transparency_data for image in palettes):
            raise DataError(f"it would lose its transparency; {_declare(field)}")
        if is_file and (kind is None or kind.name != "ids"):
            raise DataError(f"its palette would be read as colours; {_declare(field)}")
        value = list(map(_indices, value)) if is_frames else _indices(value)
    blob = _encode(name, value, frame_fields)
    if kind and kind.name == "ids" and isinstance(stored := codec_of(blob.name), ImageFile):
        IdImage(*stored).decode_blob(blob, Limits())  # Raises for colours and for lossy files.
    return blob


def _indices(value: Any) -> Any:
    return np.asarray(value)[..., None] if _has_palette(value) else value


def _encode(name: str, value: Any, frame_fields: Collection[str]) -> Blob:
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

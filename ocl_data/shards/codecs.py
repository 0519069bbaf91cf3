"""From a member's name and bytes to a field's name and value."""

import functools
import importlib
import io
import json
import pickle
import re
import zipfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ocl_data.errors import DataError
from ocl_data.shards import arrays, images
from ocl_data.shards.limits import Limits
from ocl_data.storage.ranges import Bytes

FRAME = ".*."  # In the index, `video.*.jpg` stands for video.000000.jpg, video.000001.jpg, ...
_STRINGS = re.compile(rb'"(?:[^"\\]|\\.)*"?', re.DOTALL)
_KINDS = {
    extension: kind
    for kind, extensions in {
        "image": "jpg jpeg png ppm pgm pbm pnm",
        "npy": "npy",
        "npz": "npz",
        "json": "json jsn",
        "text": "txt text transcript",
        "int": "cls cls2 class count index inx id",
        "pickle": "pyd pickle pkl",
        "torch": "pt pth",
    }.items()
    for extension in extensions.split()
}


class Codec(NamedTuple):
    field: str
    kind: str  # A key of `_DECODERS`.
    zipped: bool


@functools.lru_cache(maxsize=4096)
def codec_of(name: str) -> Codec:
    """Peel at most one compression and one format extension off a member's name."""
    if name.startswith("_"):
        return Codec(name, "text", False)
    stem, _, last = name.replace(FRAME, ".").rpartition(".")
    zipped = last.lower() in ("gz", "gzip")
    if zipped and stem:
        name = stem
        stem, _, last = stem.rpartition(".")
    if last.lower() in _KINDS:
        return Codec(stem or last.lower(), _KINDS[last.lower()], zipped)
    return Codec(name, "bytes", zipped)


def _decode_json(data: Bytes, limits: Limits) -> Any:
    raw = bytes(data)
    if raw.count(b"[") + raw.count(b"{") > limits.json_depth:
        signs = np.frombuffer(_STRINGS.sub(b"", raw), np.uint8) | 0x20  # Folds [ ] onto { }.
        opens = signs[(signs == ord("{")) | (signs == ord("}"))] == ord("{")
        depths = np.cumsum(opens.view(np.int8) * 2 - 1, dtype=np.int32)
        limits.check("json_depth", int(depths.max(initial=0)))
    return json.loads(raw)


def _decode_pickle(data: Bytes, limits: Limits) -> Any:
    if not limits.allow_pickle:
        raise arrays.pickle_refused()
    return pickle.loads(data)


def _decode_torch(data: Bytes, limits: Limits) -> Any:
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            limits.check("member_bytes", sum(entry.file_size for entry in archive.infolist()))
    try:  # Imported by name: only shards that hold tensors make this part need torch.
        load = importlib.import_module("torch").load
        return load(io.BytesIO(data), map_location="cpu", weights_only=not limits.allow_pickle)
    except pickle.UnpicklingError as error:
        raise arrays.pickle_refused() from error


_DECODERS: dict[str, Callable[[Bytes, Limits], Any]] = {
    "image": images.decode_image,
    "npy": arrays.decode_npy,
    "npz": arrays.decode_npz,
    "json": _decode_json,
    "text": lambda data, limits: str(data, "utf-8"),
    "int": lambda data, limits: int(bytes(data)),
    "pickle": _decode_pickle,
    "torch": _decode_torch,
    "bytes": lambda data, limits: bytes(data),
}


def decode(codec: Codec, data: Bytes, limits: Limits) -> Any:
    if codec.zipped:
        if codec.kind == "npy":
            return arrays.decode_npy(data, limits, zipped=True)
        data = arrays.inflate(data, limits)
    return _DECODERS[codec.kind](data, limits)


def decode_frames(codec: Codec, frames: Sequence[Bytes], layout: str, limits: Limits) -> Any:
    dtype, shape = parse_layout(layout)
    if codec.kind == "npy":
        return arrays.decode_frames(frames, dtype, shape[1:], limits, zipped=codec.zipped)
    limits.check("member_bytes", len(frames) * int(np.prod(shape[1:])))
    return np.stack([decode(codec, frame, limits) for frame in frames])


def undecodable(where: str, name: str, error: Exception) -> DataError:
    kind = type(error) if isinstance(error, DataError) else DataError
    cause = error if isinstance(error, DataError) else f"{type(error).__name__}: {error}"
    return kind(
        f"{where}: cannot decode member {name!r}: {str(cause).rstrip('.')}. To go without it, "
        "leave it out of `fields` or pass on_error='skip'."
    )


def format_layout(dtype: np.dtype[Any], shape: Sequence[int]) -> str:
    """A decoded member's dtype and shape as the index holds them, such as `|u1:480,640,3`."""
    return f"{dtype.str}:{','.join(map(str, shape))}"


@functools.lru_cache(maxsize=4096)
def parse_layout(layout: str) -> tuple[str, tuple[int, ...]]:
    dtype, _, shape = layout.partition(":")
    return dtype, tuple(int(size) for size in shape.split(",") if size)


def layout_of(name: str, data: Bytes) -> str:
    """The layout of an array or image member, from its header. Empty for all others."""
    codec = codec_of(name)
    if codec.kind == "npy":
        header = arrays.read_header(data, zipped=codec.zipped)
        return format_layout(header.dtype, header.shape)
    if codec.kind == "image" and not codec.zipped:
        dtype = np.dtype(np.uint16 if images.is_deep_png(data) else np.uint8)
        return format_layout(dtype, (*images.image_size(data), 3))
    return ""

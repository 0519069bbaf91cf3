"""The kinds of fields for which a split declares none, and the axes of pictures and masks."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ocl_data.inspect.layouts import converted_kinds
from ocl_data.shards.codecs import codec_of, decoder_of, image, video_codec
from ocl_data.types import Array, Kind

Shape = tuple[int, ...]
PICTURE_FIELDS = ("image", "video")  # The names that converters and recipes give a picture.


def is_video_file(name: str) -> bool:
    """Without a packet table, a GIF is a picture, and `.ts` may well be something else."""
    return video_codec(name) is not None and not name.lower().endswith(("gif", ".ts"))


def default_kinds(
    axes: Mapping[str, int], members: Iterable[str], source: Mapping[str, Any]
) -> dict[str, Kind]:
    """What the files' encodings, and the converter that wrote them, say of the fields.

    Args:
        axes: The number of axes of each field that is an array.
        members: The names of a sample's files, after its key.
        source: Of the manifest.
    """
    found = {name: Kind("image") for name in PICTURE_FIELDS if 2 <= axes.get(name, 0) <= 4}
    for member in members:
        codec = video_codec(member) or decoder_of(member)
        if is_video_file(member) or isinstance(decoder_of(member), image.ImageFile):
            found[member] = Kind("image")  # The field has this name if the file stays bytes.
        if isinstance(codec, image.ImageFile) or codec.has_packets:
            if codec.field in axes:
                found[codec.field] = Kind("image")
        elif member.rpartition(".")[2] in ("cls", "cls2"):  # WebDataset's encoding of a class.
            found[codec_of(member).field] = Kind("label")
    return found | converted_kinds(source, axes)


def with_kinds(summary: dict[str, Any], declared: Mapping[str, Kind]) -> dict[str, Any]:
    """Adds each field's kind to what `info` reports of shards. None if they declare no kinds."""
    for name, entry in summary["fields"].items():
        entry["kind"] = str(declared.get(name, Kind())) if declared else None
    return summary


def _has_channels_first(shape: Shape) -> bool:
    return len(shape) > 2 and shape[-1] > 4 and shape[-3] in (1, 3)


def image_shape(shape: Shape, per_frame: bool) -> Shape:
    """(T,)H,W,C, from that, (T,)C,H,W or (T,)H,W."""
    if len(shape) == 2 + per_frame:
        return (*shape, 1)
    return (*shape[:-3], *shape[-2:], shape[-3]) if _has_channels_first(shape) else shape


def channels_last(pixels: Array, per_frame: bool) -> Array:
    if pixels.ndim == 2 + per_frame:
        return pixels[..., None]
    return np.moveaxis(pixels, -3, -1) if _has_channels_first(pixels.shape) else pixels


def without_channels(mask: Array) -> Array:
    """Of a mask with three channels: its grey level, or else its colour as the id 0xRRGGBB."""
    if mask.ndim < 3 or mask.shape[-1] not in (1, 3):
        return mask
    if mask.shape[-1] == 1 or (mask == mask[..., :1]).all():
        return mask[..., 0]
    return np.asarray(mask.astype(np.int64) @ [1 << 16, 1 << 8, 1])

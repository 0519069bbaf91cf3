"""Finds the codec for a member's name, or for a value. Each encoding has a module here."""

import functools
from typing import Any

# Importing a module registers its codecs.
from ocl_data.shards.codecs import image, integer, json, npy, npz, pickle, text  # noqa: F401
from ocl_data.shards.codecs.base import BY_EXTENSION, DECODERS, FRAME, Blob, Codec, parse_layout
from ocl_data.shards.codecs.video import video_codec

__all__ = [
    "FRAME",
    "Blob",
    "Codec",
    "codec_for",
    "codec_of",
    "decoder_of",
    "field_of_blob",
    "parse_layout",
    "video_codec",
]


@functools.lru_cache(maxsize=4096)
def codec_of(name: str) -> Codec:
    """A member's codec in format 1. Its field is the name without `.gz` and a known extension."""
    if name.startswith("_"):
        return text.Text(name, name, False, FRAME in name)
    field = name
    stem, _, last = name.replace(FRAME, ".").rpartition(".")
    zipped = last.lower() in ("gz", "gzip")
    if zipped and stem:
        field = stem
        stem, _, last = stem.rpartition(".")
    if known := BY_EXTENSION.get(last.lower()):
        return known(name, stem or last.lower(), zipped, FRAME in name)
    return Codec(name, field, zipped, FRAME in name)


@functools.lru_cache(maxsize=4096)
def decoder_of(name: str) -> Codec:
    """Like `codec_of`, but it also decodes what format 1 leaves as bytes, such as `image.webp`."""
    codec, (stem, _, last) = codec_of(name), name.rpartition(".")
    if type(codec) is Codec and (known := DECODERS.get(last.lower())):
        return known(name, stem or last.lower(), False)
    return codec


def field_of_blob(blob: Blob) -> str:
    """`video.mp4` is the field `video` if it has a packet table."""
    return ((video_codec(blob.name) if blob.frames else None) or codec_of(blob.name)).field


def codec_for(name: str, value: Any, framed: bool) -> Codec:
    """The codec that the name's extension asks for, or else the one for the value's type."""
    # A name without a dot has no extension: a field may be called `text` or `id`.
    if ("." in name or name.startswith("_")) and codec_of(name).accepts(value):
        return codec_of(name)
    for known in dict.fromkeys(BY_EXTENSION.values()):
        if extension := known.extension_for(value, framed):
            return codec_of(f"{name}.{extension}")
    return json.FallbackJson(*codec_of(f"{name}.json"))

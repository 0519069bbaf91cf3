"""The folder layout of TensorFlow Datasets: feature definitions, and the default read order."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ocl_data.convert.formats.tfrecord import Feature
from ocl_data.shards.codecs.image import decode_png, image_size
from ocl_data.shards.limits import Limits
from ocl_data.types import Array

_CYCLE = _BLOCK = 16
_PNG_CHANNELS = {2: 3, 3: 3, 4: 2, 6: 4}  # By the colour type in the header.


class Leaf(NamedTuple):
    """One feature. `lengths` are those of the sequences that hold it, -1 where they vary."""

    kind: str
    dtype: str
    shape: tuple[int, ...]
    lengths: tuple[int, ...]


class Ragged(NamedTuple):
    values: Any
    row_lengths: Any


def _class_and_body(node: Mapping[str, Any]) -> tuple[str, Any]:
    """A node's class and body, in any of the forms that releases of TFDS have written."""
    if "type" in node:
        name, body = node["type"], node["content"]
    else:
        name = node["pythonClassName"]
        [(form, body)] = (entry for entry in node.items() if isinstance(entry[1], dict))
        body = body["json"] if form == "jsonFeature" else body
    return name.rpartition(".")[2], json.loads(body) if isinstance(body, str) else body


def leaves(node: Mapping[str, Any]) -> Iterator[tuple[str, Leaf]]:
    """The features of a `features.json`, by their keys in an Example."""
    return ((key, leaf) for key, leaf, _ in described_leaves(node))


def described_leaves(
    node: Mapping[str, Any], path: str = "", lengths: tuple[int, ...] = ()
) -> Iterator[tuple[str, Leaf, Mapping[str, Any]]]:
    """As `leaves`, each with all that the file says of it."""
    kind, body = _class_and_body(node)
    if kind == "FeaturesDict":
        plain = isinstance(node.get("content"), dict)
        for name, child in sorted((body if plain else body["features"]).items()):
            yield from described_leaves(child, f"{path}/{name}".lstrip("/"), lengths)
    elif kind in ("Sequence", "Dataset"):
        length = int(body.get("length") or -1)
        yield from described_leaves(body["feature"], path, (*lengths, length))
    else:
        shape = body.get("shape", ())
        sizes = shape.get("dimensions", ()) if isinstance(shape, dict) else shape
        sizes = [4] if kind == "BBoxFeature" else [int(size or -1) for size in sizes]
        dtype = body.get("dtype", "float32" if kind == "BBoxFeature" else "int64")
        yield path, Leaf(kind, dtype, tuple(sizes), lengths), body


def _only(values: Any, key: str) -> Any:
    if len(values) != 1:
        raise ValueError(f"{key!r} has {len(values)} values instead of one")
    return values[0]


def _frames(pngs: Sequence[memoryview]) -> Array:
    limits, size = Limits(), 0
    for png in pngs:
        if bytes(png[:4]) != b"\x89PNG" or bytes(png[12:16]) != b"IHDR":
            raise ValueError("a frame is not a PNG file")
        limits.check("image_pixels", pixels := math.prod(image_size(png)))
        depth, colours = png[24:26]
        size += pixels * _PNG_CHANNELS.get(colours, 1) * max(depth // 8, 1)
    limits.check("member_bytes", size)
    return np.stack(list(map(decode_png, pngs)))


def decode(features: Mapping[str, Feature], key: str, leaf: Leaf) -> Any:
    if len(leaf.lengths) > 1:
        flat = decode(features, f"{key}/ragged_flat_values", leaf._replace(lengths=(-1,)))
        rows = features[f"{key}/ragged_row_lengths_0"].ints(np.int64)
        if (rows < 0).any() or sum(rows.tolist()) != len(flat):
            raise ValueError(f"the rows of {key!r} do not add up to its {len(flat)} values")
        return Ragged(flat, rows)
    feature = features[key]
    if leaf.kind in ("Video", "Image"):  # The bit depth is the PNG's; definitions may lack it.
        frames = _frames(feature.strings())
        return frames if leaf.kind == "Video" or leaf.lengths else _only(frames, key)
    if leaf.kind == "Text":
        texts = [str(text, "utf-8") for text in feature.strings()]
        return np.array(texts, dtype=str) if leaf.lengths else _only(texts, key)
    values = feature.floats() if leaf.dtype.startswith("float") else feature.ints(leaf.dtype)
    return values.reshape((*leaf.lengths, *leaf.shape))


def read_order(lengths: Sequence[int], interleaved: bool = True) -> Iterator[tuple[int, int]]:
    """(file, record) as `tfds.load` gives them: 16 records from each of 16 files in turn."""
    files = iter(enumerate(lengths))
    slots: list[tuple[int, range] | None] = [None] * (_CYCLE if interleaved else 1)
    left = len(lengths)
    while left:
        for number, slot in enumerate(slots):
            if slot is None and (opened := next(files, None)):
                slot = opened[0], range(opened[1])
            if slot is not None:
                file, rest = slot
                yield from ((file, record) for record in rest[:_BLOCK])
                slots[number] = (file, rest[_BLOCK:]) if len(rest) >= _BLOCK else None
                left -= len(rest) < _BLOCK

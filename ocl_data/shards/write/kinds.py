"""Checks declared kinds against what is stored, and records them in a split that exists."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from ocl_data.errors import ConfigError, suggest
from ocl_data.shards import manifest
from ocl_data.shards.codecs import decoder_of, video_codec
from ocl_data.shards.index import Index, Row
from ocl_data.shards.manifest import Layer, Manifest
from ocl_data.shards.write.compaction import finish_compaction
from ocl_data.shards.write.turn import Turn, in_turn
from ocl_data.shards.write.writer import summarise_fields
from ocl_data.storage import Store, urls
from ocl_data.types import Kind

Kinds = Mapping[str, str | Kind]
Fields = Mapping[str, Mapping[str, Any]]  # A layer's summary of its fields.

# The kinds that are arrays: how many axes they may have, with or without one for frames.
_ARRAYS = {
    "image": (range(2, 5), "H,W or H,W,C"),
    "ids": (range(2, 5), "whole numbers H,W or H,W,1"),
    "planes": (range(3, 6), "K,H,W or K,H,W,1"),
    "depth": (range(2, 5), "H,W or H,W,1"),
    "flow": (range(3, 5), "H,W,2"),
    "boxes": (range(1, 4), "K,4"),
    "features": (range(1, 65), "an array of numbers"),
}


def _fits_shape(kind: str, shape: Sequence[int | None], is_picture_file: bool) -> bool:
    """The index gives a picture file three channels, whatever the file has."""
    if len(shape) not in _ARRAYS[kind][0]:
        return False
    if kind == "boxes":
        return shape[-1] in (4, 0, None)
    if kind == "planes" and is_picture_file:
        return len(shape) == 4
    if kind in ("ids", "depth") and len(shape) == 4:
        return is_picture_file or shape[-1] in (1, None)
    return True


def _holds(dtype: np.dtype[Any], value: int) -> bool:
    return dtype.kind != "b" and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _contradiction(kind: Kind, entry: Mapping[str, Any]) -> str:
    """Why a field cannot be of this kind. Empty if it can, as far as the index knows."""
    members, shape = entry["members"], entry.get("shape")
    formats = {(video_codec(name) or decoder_of(name)).kind for name in members}
    dtypes = [np.dtype(name) for name in entry["dtype"].split("|")] if "dtype" in entry else []
    if kind.name in ("text", "label") and formats & {"image", "video"}:
        return "it is stored as pictures"
    if kind.name == "text" and (formats == {"int"} or any(d.kind in "biuf" for d in dtypes)):
        return "it holds numbers"
    if kind.name not in _ARRAYS:
        return ""
    wanted = _ARRAYS[kind.name][1]
    not_arrays = {"text", "int"} if kind.name in ("boxes", "features") else {"text", "int", "json"}
    if formats & not_arrays:
        return f"it is stored as {', '.join(members)}, not as {wanted}"
    is_lossy = "video" in formats or any(n.lower().endswith(("jpg", "jpeg")) for n in members)
    if kind.name in ("ids", "planes") and is_lossy:
        return f"it is stored as {', '.join(members)}, whose compression changes values"
    numbers = "biu" if kind.name == "ids" else "biuf"
    fits = shape is None or _fits_shape(kind.name, shape, "image" in formats)
    if not fits or any(dtype.kind not in numbers for dtype in dtypes):
        return f"it is {entry['dtype']} of shape {shape}, not {wanted}"
    if kind.void is not None and dtypes and not any(_holds(d, kind.void) for d in dtypes):
        return f"it is {entry['dtype']}, which cannot hold {kind.void}"
    return ""


def check_kinds(kinds: Kinds, fields: Fields, where: str) -> None:
    """Refuse a kind that names none of the `fields`, or that their shapes or dtypes contradict."""
    parsed = {field: Kind.parse(kind) for field, kind in kinds.items()}
    for field, kind in parsed.items():
        for name in filter(None, (field, kind.of)):
            if name not in fields:
                raise ConfigError(
                    f"{where} has no field {name!r}, which the kind {field}={kind} names. Its "
                    f"fields are {sorted(fields)}.{suggest(name, fields)}"
                )
        problem = _contradiction(kind, fields[field])
        if kind.of and parsed.get(kind.of, Kind("image")).name != "image":
            problem = f"{kind.of!r} is {parsed[kind.of]}, not a picture"
        if problem:
            raise ConfigError(
                f"{where}: the field {field!r} cannot be of the kind {kind}, since {problem}. "
                "Correct the field, or give it another kind, such as `array`."
            )


def check_rows(kinds: Kinds, rows: Sequence[Row], where: str) -> None:
    """Refuse some new samples if they contradict a kind. They need not have every field."""
    fields = summarise_fields(Index.from_rows(rows)) if kinds and rows else {}
    present = {field: Kind.parse(kind) for field, kind in kinds.items() if field in fields}
    check_kinds({field: Kind(k.name, k.void) for field, k in present.items()}, fields, where)


def all_fields(layers: Iterable[Layer]) -> dict[str, dict[str, Any]]:
    return {field: entry for layer in layers for field, entry in layer.fields.items()}


def carried_kinds(old: Layer, fields: Fields) -> dict[str, str]:
    """The kinds of `old`, for a new index of its members. With tables, `mp4` is called `video`."""
    now = {member: field for field, entry in fields.items() for member in entry["members"]}
    names = {
        field: now[member]
        for field, entry in old.fields.items()
        for member in entry["members"]
        if member in now and field not in fields
    }
    kinds = {}
    for field, text in old.kinds.items():
        kind = Kind.parse(text)
        kind = Kind(kind.name, of=names[kind.of]) if kind.of in names else kind
        kinds[names.get(field, field)] = str(kind)
    return {field: kind for field, kind in kinds.items() if field in fields}


def _layers_with(found: Manifest, folder: str, kinds: Kinds, keep: bool) -> dict[str, Layer]:
    fields = all_fields(found.layers.values())
    given = {field: Kind.parse(kind) for field, kind in kinds.items()}
    if keep:
        given = {f: kind for f, kind in given.items() if f in fields and f not in found.kinds}
    if given:
        check_kinds(found.kinds | given, fields, urls.redact(folder))
    layers = {}
    for name, layer in found.layers.items():
        own = {field: str(kind) for field, kind in given.items() if field in layer.fields}
        layers[name] = replace(layer, kinds=layer.kinds | own)
    return layers


def declare_kinds(store: Store, folder: str, kinds: Kinds, *, keep: bool = False) -> Manifest:
    """Record kinds in a split's manifest. No tar changes, and neither does the fingerprint.

    It takes a turn of its own, but only if there is something to record. With `keep`, fields that
    have a kind keep it, and kinds of fields that the split lacks are left out.
    """

    def commit(turn: Turn) -> Manifest:
        finish_compaction(turn)
        if (newest := turn.newest) is None:
            raise manifest.conflict(folder)
        columns = _layers_with(newest, folder, kinds, keep)
        base = columns.pop("")
        if newest.is_as_written:  # It stays so, and can still be indexed or converted again.
            return turn.commit(replace(newest, base=base, columns=columns))
        return turn.commit(manifest.successor(newest, "declare kinds", base=base, columns=columns))

    found = manifest.require(store, folder)
    if _layers_with(found, folder, kinds, keep) == found.layers:
        return found
    return in_turn(store, folder, commit)

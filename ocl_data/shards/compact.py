"""Folds changed shards back into plainly named ones, and frees earlier versions."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from ocl_data.shards import manifest
from ocl_data.shards.columns import open_for_change
from ocl_data.shards.manifest import Layer, Manifest
from ocl_data.storage import urls
from ocl_data.storage.store import Store
from ocl_data.types import Url

_REMOVABLE = re.compile(r"(changes|columns|\.unfinished)/.*|index-[0-9a-f]{16}\.npz")
_VERSION = re.compile(r"[./]v(\d+)-[^/]*(/[^/]*\.receipt)?$")


def _plain_paths(found: Manifest, layer: str) -> list[str]:
    numbers = range(len(found.base.shards))
    return [f"columns/{layer}/{manifest.shard_name(n)}" for n in numbers] if layer else found.names


def _fold(store: Store, folder: str, layer: Layer, paths: list[str]) -> Layer:
    for shard, path in zip(layer.shards, paths, strict=True):
        if shard.path != path:
            store.copy(urls.join(folder, shard.path), urls.join(folder, path))
    shards = [msgspec.structs.replace(s, path=p) for s, p in zip(layer.shards, paths, strict=True)]
    return msgspec.structs.replace(layer, shards=shards)


def compact(url: Url, *, storage_options: Mapping[str, Any] | None = None) -> int:
    """Give all live shards their plain names again, and delete earlier versions' files.

    The fingerprint stays the same. Returns the number of bytes by which the folder shrank.
    """
    store, folder = Store(storage_options), urls.normalise(url)
    files = store.sizes(folder)
    found = open_for_change(store, folder, compacting=True).manifest
    if found.version > found.oldest and not found.compacting:
        # From here on no live version uses a plain name that is about to be overwritten.
        given_up = {"oldest": found.version + 1, "compacting": True}
        found = manifest.commit(store, folder, found, "compact (begun)", **given_up)
    if found.compacting:
        base, *columns = (
            (name, _fold(store, folder, layer, _plain_paths(found, name)))
            for name, layer in found.layers.items()
        )
        folded = {"base": base[1], "columns": dict(columns), "compacting": False}
        found = manifest.commit(store, folder, found, "compact", oldest=found.version + 1, **folded)
    unused = set(filter(_REMOVABLE.fullmatch, store.sizes(folder))) - found.paths()
    # A file for a later version belongs to a writer that has begun since.
    versions = {path: int(m[1]) if (m := _VERSION.search(path)) else 0 for path in unused}
    store.remove(
        folder, [p for p, v in versions.items() if v <= found.oldest and (v or p in files)]
    )
    return sum(files.values()) - sum(store.sizes(folder).values())

"""The steps of `ocl_data.compact`. A conversion that replaces a split ends with them too."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import xxhash
from msgspec.structs import replace

from ocl_data.errors import ConfigError
from ocl_data.shards import manifest
from ocl_data.shards.manifest import Manifest, Stored
from ocl_data.shards.write import ownership
from ocl_data.shards.write.ownership import PLAIN_SHARD
from ocl_data.shards.write.turn import TURNS, Turn
from ocl_data.storage import Store, urls

log = logging.getLogger(__name__)


def moves(found: Manifest) -> dict[str, str]:
    """For each file in use that has a versioned name, its plain one, like shard-000000.tar."""
    names = {shard.path: name for shard, name in zip(found.base.shards, found.names, strict=True)}
    for name, column in found.columns.items():
        for number, shard in enumerate(column.shards):
            names[shard.path] = f"columns/{name}/{manifest.shard_name(number)}"
    if found.is_as_written:
        names[found.base.index.path] = manifest.index_name(found.base.index.checksum)
    return {path: name for path, name in names.items() if path != name}


def strangers(store: Store, folder: str, found: Manifest, files: Collection[str]) -> list[str]:
    """Files with a shard's plain name that no version names, and that are no copy of ours."""
    if found.compacting:
        return []
    names = moves(found)
    live = (file for layer in found.layers.values() for file in (layer.index, *layer.shards))
    expected = {names[file.path]: file.checksum for file in live if file.path in names}
    unknown = {path for path in files if path in expected or PLAIN_SHARD.fullmatch(path)}
    if unknown := unknown - found.paths():
        named = {path for old in manifest.history(store, folder, found) for path in old.paths()}
        if any(path.startswith(f"{manifest.UNFINISHED}/") for path in named):
            return []  # In format 1, a stopped conversion left the old shards under plain names.
        unknown -= named

    def is_copy(path: str) -> bool:
        digest = xxhash.xxh3_128()
        for chunk in store.chunks(urls.join(folder, path)):
            digest.update(chunk)
        return digest.hexdigest() == expected[path]

    return sorted(path for path in unknown if not (path in expected and is_copy(path)))


def require_free_names(turn: Turn) -> None:
    """Raise if compacting would put a shard in the place of someone else's file."""
    assert turn.newest is not None
    wanted = set(moves(turn.newest).values()) & turn.files.keys()
    if taken := strangers(turn.store, turn.folder, turn.newest, wanted):
        raise ConfigError(
            f"{urls.redact(turn.folder)} holds {taken[0]!r}, which is no part of the split, and "
            "one of its shards would get that name. Move the file away, and compact again."
        )


def _renamed(found: Manifest, names: Mapping[str, str]) -> dict[str, Any]:
    def moved(file: Stored) -> Stored:
        return replace(file, path=names.get(file.path, file.path))

    layers = {
        name: replace(layer, index=moved(layer.index), shards=list(map(moved, layer.shards)))
        for name, layer in found.layers.items()
    }
    return {"base": layers.pop(""), "columns": layers}


def fold(turn: Turn) -> None:
    """Copy the files in use to their plain names, and commit. Needs a split of one version."""
    found = turn.newest
    assert found is not None and found.oldest == found.version
    if not ((names := moves(found)) or found.compacting):
        return
    if found.is_as_written and "indexed" not in found.source:
        # First, so that other programs never see shards of the old split among the new ones.
        turn.discard([path for path in turn.files if PLAIN_SHARD.fullmatch(path)])
    for path, name in names.items():
        turn.claim.copy(path, name)
    if unsafe := turn.doomed.intersection(names.values()):
        log.warning(
            "%s keeps a second copy of %d file(s), because a writer that was stopped may still "
            "delete the first. Once that job has ended, delete the folder %s and run "
            "`ocl-data compact`.",
            *(urls.redact(turn.folder), len(unsafe), TURNS),
        )
    safe = {path: name for path, name in names.items() if name not in unsafe}
    folded = replace(found, compacting=False, **_renamed(found, safe))
    if not found.is_as_written:
        turn.commit(manifest.successor(folded, "compact", oldest=found.version + 1))
    elif any(map(manifest.version_of, turn.doomed)):  # Those numbers must not be used again.
        turn.commit(folded)
    else:  # The count starts again, so that the folder equals one that was written only once.
        turn.commit(replace(folded, version=1, oldest=1))


def unused(found: Manifest, files: Collection[str]) -> list[str]:
    """Our files that `found` does not name: earlier versions' and unfinished work."""
    live, has_history = {*found.paths(), *moves(found).values()}, not found.is_as_written
    return [
        path
        for path in ownership.own_files(files)
        if path not in live
        and not PLAIN_SHARD.fullmatch(path)  # It may be another program's.
        and not (has_history and path.startswith("versions/"))
    ]


def tidy(turn: Turn) -> None:
    """`fold`, then delete the unused files, except those that others wrote during this turn."""
    fold(turn)
    assert turn.newest is not None
    turn.discard(unused(turn.newest, turn.files))


def finish_compaction(turn: Turn) -> None:
    """Finish what a stopped compaction or conversion began, if one did."""
    if (before := turn.newest) and before.compacting:
        fold(turn)
        turn.discard(moves(before))

"""`compact`: gives a split's shards their plain names again, and frees earlier versions."""

from collections.abc import Mapping
from typing import Any

from ocl_data.shards import manifest
from ocl_data.shards.write import ownership
from ocl_data.shards.write.compaction import moves, require_free_names, tidy, unused
from ocl_data.shards.write.turn import Turn, is_abandoned
from ocl_data.storage import Store, urls
from ocl_data.types import Url


def compact(url: Url, *, storage_options: Mapping[str, Any] | None = None) -> int:
    """Give all live shards their plain names again, and delete earlier versions' files.

    The files of unfinished runs go too, so a writer that is still running gets a `ConflictError`.
    The fingerprint stays the same. Returns the number of bytes by which the folder shrank.
    """
    store, folder = Store(storage_options), urls.normalise(url)
    found = manifest.require(store, folder)
    files = ownership.sizes(store, folder, found)
    is_compact = found.version == found.oldest and not (found.compacting or moves(found))
    if is_compact and not (unused(found, files) or any(map(is_abandoned, files))):
        return 0
    with Turn(store, folder) as turn:
        if (newest := turn.newest) is None:
            raise manifest.conflict(folder)
        require_free_names(turn)
        if newest.version > newest.oldest:
            # First give up the earlier versions, whose plain files are about to be overwritten.
            given_up = {"oldest": newest.version + 1, "compacting": True}
            turn.commit(manifest.successor(newest, "compact (begun)", **given_up))
        tidy(turn)
    return sum(files.values()) - sum(ownership.sizes(store, folder, turn.newest).values())

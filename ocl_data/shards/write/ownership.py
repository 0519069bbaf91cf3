"""Which files in a split's folder are the split's own. No other file is ever deleted."""

import itertools
import os
import re
from collections.abc import Collection
from pathlib import Path

from ocl_data.shards import manifest
from ocl_data.shards.manifest import Manifest
from ocl_data.storage import Store, urls

_SHARD, _INDEX = r"shard-\d{6,}\.tar", r"index-[0-9a-f]{16}\.npz"
_COLUMN, _WORK = r"\w[\w-]*", "[0-9a-f]{32}"
# In format 1, a token may have 8 digits, and the name of an index may have none.
_CHANGED = rf"shard-\d{{6,}}\.v\d+-[0-9a-f]{{8,12}}\.tar|v\d+-([0-9a-f]{{12}}-)?{_INDEX}"
_TEMPORARY = r"\.tmp-([0-9a-f]{32}|ocl_data-\w+)"
_NAMES_BY_FOLDER = {
    "": f"{_SHARD}|{_INDEX}",
    "versions/": manifest.VERSION_NAME,
    "changes/": f"{_CHANGED}|[0-9a-f]{{12}}-{_INDEX}",
    f"changes/{_WORK}/": f"[0-9a-f]{{12}}-({_SHARD}|{_INDEX})",
    f"columns/{_COLUMN}/": f"{_SHARD}|{_CHANGED}",
    r"\.unfinished/": "job",
    rf"\.unfinished/({_WORK}|({_COLUMN}\.)?v\d+-[0-9a-f]{{16}})/": rf"\d{{6,}}\.receipt|{_SHARD}",
}
_OWN = re.compile("|".join(f"{at}({names}|{_TEMPORARY})" for at, names in _NAMES_BY_FOLDER.items()))
_SIGNS_OF_A_SPLIT = manifest.NAME, manifest.STARTED
PLAIN_SHARD = re.compile(_SHARD)


def own_files(files: Collection[str]) -> list[str]:
    """Of all paths in a folder, those that have one of our names and lie in no other split."""
    pairs = itertools.product(_SIGNS_OF_A_SPLIT, files)
    nested = tuple(path.removesuffix(sign) for sign, path in pairs if path.endswith(f"/{sign}"))
    return [path for path in files if _OWN.fullmatch(path) and not path.startswith(nested)]


def linked_files(store: Store, folder: str, newest: Manifest | None) -> dict[str, int]:
    """The split's files in subfolders that are symbolic links, which a listing leaves out.

    Other splits may use such a folder too, so only files that a version of this one names count,
    and none that lie within another split.
    """
    if newest is None or not urls.is_local(folder):
        return {}
    root = Path(folder).resolve()
    if not any(map(os.path.islink, [root / "changes", root / "columns", *root.glob("columns/*")])):
        return {}
    versions = manifest.history(store, folder, newest)
    layers = (layer for old in versions for layer in old.all_layers.values())
    found = {}
    for file in {file for layer in layers for file in (layer.index, *layer.shards)}:
        path = root / file.path
        real = path.parent.resolve()
        if real == path.parent or not path.is_file() or path.stat().st_size != file.size:
            continue
        around = {real, *real.parents} - {root, *root.parents}
        if not any(os.path.exists(above / sign) for above in around for sign in _SIGNS_OF_A_SPLIT):
            found[file.path] = file.size
    return found


def sizes(store: Store, folder: str, newest: Manifest | None) -> dict[str, int]:
    """Every file below a split's folder, and its `linked_files`."""
    return store.sizes(folder) | linked_files(store, folder, newest)

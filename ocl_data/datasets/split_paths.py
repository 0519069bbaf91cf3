"""Finds the splits in a folder that a converter wrote."""

import os

from ocl_data.shards import manifest
from ocl_data.storage import Store, urls
from ocl_data.types import Url

_FOLDERS = {
    "train": ("train", "training"),
    "val": ("val", "validation", "valid"),
    "test": ("test", "testing"),
}


def _is_split(store: Store, folder: str) -> bool:
    if urls.is_local(folder):
        return os.path.isdir(folder)
    return store.read_optional(urls.join(folder, manifest.NAME), hidden_is_absent=True) is not None


def splits_at(store: Store, path: Url) -> dict[str, str]:
    """The folder of each split. A path that holds none is itself the training split."""
    root, found = urls.normalise(str(path)), {}
    if store.read_optional(urls.join(root, manifest.NAME), hidden_is_absent=True) is None:
        for split, names in _FOLDERS.items():
            folders = (urls.join(root, name) for name in names)
            if folder := next((one for one in folders if _is_split(store, one)), None):
                found[split] = folder
    return found or {"train": root}

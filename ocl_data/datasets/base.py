"""Base classes that the trainers of both Lightning packages accept."""

import importlib
import importlib.util
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING

import pytorch_lightning


def _has_lightning_package() -> bool:
    """Whether `lightning` is the real package. A user's own module of that name is not run."""
    spec = importlib.util.find_spec("lightning")
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return all(PathFinder.find_spec(part, folders) for part in ("pytorch", "fabric"))


if TYPE_CHECKING or not _has_lightning_package():
    DataModule = pytorch_lightning.LightningDataModule
    Callback = pytorch_lightning.Callback
else:
    # `lightning.pytorch` is a copy with unrelated classes, and checks with isinstance.
    _other = importlib.import_module("lightning.pytorch")

    class DataModule(pytorch_lightning.LightningDataModule, _other.LightningDataModule):
        pass

    class Callback(pytorch_lightning.Callback, _other.Callback):
        pass

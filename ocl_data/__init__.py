"""Vision datasets as plain WebDataset shards, streamed into PyTorch Lightning.

Names load on first use, so importing this package imports neither torch nor Hydra.
"""

import importlib
from typing import TYPE_CHECKING, Any

import ocl_data.moved  # noqa: F401

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ocl_data import datasets, errors, preprocessing, transforms
    from ocl_data.columns.compact import compact
    from ocl_data.columns.derive import derive
    from ocl_data.columns.update import update
    from ocl_data.columns.writing import drop_column
    from ocl_data.config import from_config, register_resolvers
    from ocl_data.convert.runner import write_shards
    from ocl_data.inspect.pages import show
    from ocl_data.shards.view import open_shards

__all__ = [
    "compact",
    "datasets",
    "derive",
    "drop_column",
    "errors",
    "from_config",
    "open_shards",
    "preprocessing",
    "register_resolvers",
    "show",
    "transforms",
    "update",
    "write_shards",
]
_HOMES = {
    "compact": "columns.compact",
    "derive": "columns.derive",
    "drop_column": "columns.writing",
    "from_config": "config",
    "open_shards": "shards.view",
    "register_resolvers": "config",
    "show": "inspect.pages",
    "update": "columns.update",
    "write_shards": "convert.runner",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"ocl_data.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"ocl_data.{name}")
    raise AttributeError(f"module 'ocl_data' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)

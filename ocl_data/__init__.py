"""Vision datasets as plain WebDataset shards, streamed into PyTorch Lightning.

Names load on first use, so importing this package imports neither torch nor Hydra.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ocl_data import datasets as datasets
    from ocl_data import errors as errors
    from ocl_data import evaluation as evaluation
    from ocl_data import metrics as metrics
    from ocl_data import preprocessing as preprocessing
    from ocl_data import transforms as transforms
    from ocl_data.columns.compact import compact as compact
    from ocl_data.columns.copy import copy as copy
    from ocl_data.columns.derive import derive as derive
    from ocl_data.columns.precompute import precompute as precompute
    from ocl_data.columns.update import update as update
    from ocl_data.columns.writing import drop_column as drop_column
    from ocl_data.config import from_config as from_config
    from ocl_data.config import register_resolvers as register_resolvers
    from ocl_data.convert.samples import write_shards as write_shards
    from ocl_data.evaluation import evaluate as evaluate
    from ocl_data.inspect.pages import show as show
    from ocl_data.shards.view import open_shards as open_shards

_DEFINED_IN = {
    "compact": "columns.compact",
    "copy": "columns.copy",
    "derive": "columns.derive",
    "drop_column": "columns.writing",
    "evaluate": "evaluation",
    "from_config": "config",
    "open_shards": "shards.view",
    "precompute": "columns.precompute",
    "register_resolvers": "config",
    "show": "inspect.pages",
    "update": "columns.update",
    "write_shards": "convert.samples",
}
__all__ = sorted(
    [*_DEFINED_IN, "datasets", "errors", "evaluation", "metrics", "preprocessing", "transforms"]
)


def __getattr__(name: str) -> Any:
    if name in _DEFINED_IN:
        return getattr(importlib.import_module(f"ocl_data.{_DEFINED_IN[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"ocl_data.{name}")
    raise AttributeError(f"module 'ocl_data' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)

"""Puts ocl_data's configs on Hydra's search path. Every Hydra program imports this module."""

from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

_ROOT = Path(__file__).resolve().parents[2]
# A wheel holds the configs inside the package, and a checkout beside it.
CONFIGS = next(path for path in (_ROOT / "ocl_data/configs", _ROOT / "configs") if path.is_dir())


class OclDataSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(provider="ocl_data", path=f"file://{CONFIGS}")

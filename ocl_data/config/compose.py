"""From Hydra overrides to a DataModule, with errors that name the cause."""

import contextlib
import importlib
import inspect
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydra_plugins.ocl_data_configs import CONFIGS
from ocl_data.config.resolvers import register_resolvers
from ocl_data.errors import ConfigError, OclDataError, suggest

if TYPE_CHECKING:
    from ocl_data.datasets import WebdatasetDataModule


_NO_DATASET = "Name a dataset, as in dataset=shapes. `ocl-data list` shows them all."


def shipped(group: str) -> dict[str, str]:
    """The names of the shipped dataset or recipe configs, each with its first comment."""
    found = {}
    for path in sorted(Path(CONFIGS, group).glob("*.yaml")):
        comments = re.findall(r"^# (?!@package)(.*)", path.read_text(), re.MULTILINE)
        found[path.stem] = comments[0] if comments else ""
    return {name: comment for name, comment in found.items() if name != "base"}


def compose(*overrides: str) -> DictConfig:
    """Inside a Hydra program, its own search path is used, so its own configs are found too."""
    if "dataset=null" in overrides:
        raise ConfigError(_NO_DATASET)
    register_resolvers()
    context: Any = contextlib.nullcontext()
    if not GlobalHydra.instance().is_initialized():
        context = hydra.initialize_config_dir(str(CONFIGS), version_base="1.3")
    with context:
        try:
            return hydra.compose("ocl_data", [o for o in overrides if o != "recipe=null"])
        except MissingConfigException as error:
            group, _, name = (error.missing_cfg_file or "").rpartition("/")
            if not error.options:
                raise ConfigError(str(error)) from None
            raise ConfigError(
                f"There is no {group} called {name!r}.{suggest(name, error.options)} "
                "`ocl-data list` shows them all."
            ) from None
        except HydraException as error:
            raise ConfigError(_explain_override(str(error), overrides)) from None


def _explain_override(message: str, overrides: tuple[str, ...]) -> str:
    if "You must specify 'dataset'" in message:
        return _NO_DATASET
    for override in overrides:
        if match := re.match(r"(\+*[\w.]+?)\.(\d+[^\d.=][\w.]*)=(.*)", override):
            names = match[2].split(".")
            nested = "".join(f"{{{name}:" for name in names) + match[3] + "}" * len(names)
            return f"Hydra takes no dotted name with a leading digit. Write '{match[1]}={nested}'."
    if not (match := re.search(r"Could not override '([^']+)'", message)):
        return message
    groups = [override for override in overrides if re.match(r"(dataset|recipe)=", override)]
    holder, _, name = match[1].rpartition(".")
    known = ["dataset", "recipe"]
    if holder and any(group.startswith("dataset") for group in groups):
        known = list(OmegaConf.select(hydra.compose("ocl_data", groups), holder) or ())
    if not holder and name in hydra.compose("ocl_data", ["dataset=base"]).dataset:
        return f"There is no setting {name!r}. Did you mean 'dataset.{name}'?"
    return (
        f"There is no setting {match[1]!r}.{suggest(name, known)} To add it, write +{match[1]}=..."
    )


def _explain_target(node: Any, path: str) -> str | None:
    """A mistyped `_target_` or argument somewhere in a config."""
    children = node.items() if isinstance(node, dict) else enumerate(node)
    for name, child in children:
        if isinstance(child, dict | list) and (found := _explain_target(child, f"{path}.{name}")):
            return found
    if not isinstance(node, dict) or not isinstance(node.get("_target_"), str):
        return None
    module, _, name = node["_target_"].rpartition(".")
    with contextlib.suppress(ImportError, ValueError, TypeError):
        home = importlib.import_module(module)
        if not hasattr(home, name):
            return f"{path}: {module} has no {name!r}.{suggest(name, dir(home))}"
        known = inspect.signature(getattr(home, name)).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
            for given in (key for key in node if key not in known and not key.startswith("_")):
                return f"{path}: {name} has no argument {given!r}.{suggest(given, known)}"
    return None


def instantiate(config: DictConfig) -> Any:
    """`hydra.utils.instantiate` for a dataset config, raising errors that are meant for users."""
    register_resolvers()
    try:
        return hydra.utils.instantiate(config, _convert_="all")
    except OmegaConfBaseException as error:
        if match := re.search(r"Environment variable '(\w+)' not found", str(error)):
            raise ConfigError(
                f"The environment variable {match[1]} is not set. Set it to the folder or URL "
                f"that `ocl-data convert` wrote to, as in `export {match[1]}=outputs`."
            ) from None
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    except HydraException as error:
        if isinstance(error.__cause__, OclDataError):
            raise error.__cause__ from None
        explained = _explain_target(OmegaConf.to_container(config), "dataset")
        raise ConfigError(explained or str(error)) from error


def from_config(*overrides: str) -> "WebdatasetDataModule":
    """The DataModule for Hydra overrides, also inside a running Hydra program.

    Example:
        `from_config("dataset=coco", "recipe=dinosaur_coco", "dataset.batch_size=64")`
    """
    module: WebdatasetDataModule = instantiate(compose(*overrides).dataset)
    return module

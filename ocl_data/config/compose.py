"""From Hydra overrides to a DataModule, with errors that name the cause."""

import contextlib
import re
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydra_plugins.ocl_data_configs import CONFIGS
from ocl_data.config import mistakes
from ocl_data.config.resolvers import register_resolvers
from ocl_data.errors import ConfigError, OclDataError, suggest

if TYPE_CHECKING:
    from ocl_data.datasets import WebdatasetDataModule


_GROUP = r"(dataset|recipe|encoder|hydra\.searchpath)=(?!null$)"
_NO_CHOICE = ("recipe=null", "encoder=null")
_NO_DATASET = "Name a dataset, as in dataset=shapes. `ocl-data datasets` shows them all."


def shipped(group: str) -> dict[str, str]:
    """The names of the shipped configs of a group, each with its first comment."""
    found = {}
    for path in sorted(Path(CONFIGS, group).glob("*.yaml")):
        comments = re.findall(r"^# (?!@package)(.*)", path.read_text(), re.MULTILINE)
        found[path.stem] = comments[0] if comments else ""
    return {name: comment for name, comment in found.items() if name != "base"}


def recipes_for(dataset: str) -> list[str]:
    """The recipes that a shipped dataset config names in its `# Recipes:` line."""
    path = Path(CONFIGS, "dataset", f"{dataset}.yaml")
    line = re.search(r"^# Recipes:(.*)", path.read_text(), re.M) if path.is_file() else None
    return [name for name in re.findall(r"\w+", line[1]) if name != "none"] if line else []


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
            config = hydra.compose("ocl_data", [o for o in overrides if o not in _NO_CHOICE])
        except MissingConfigException as error:
            group, _, name = (error.missing_cfg_file or "").rpartition("/")
            if not error.options:
                raise ConfigError(str(error)) from None
            raise ConfigError(
                f"There is no {group} called {name!r}.{suggest(name, error.options)} "
                "`ocl-data list` shows them all."
            ) from None
        except HydraException as error:
            if not str(error) and error.__cause__:  # It only stands for an error of OmegaConf's.
                raise mistakes.unloadable(_failed_file(error, overrides), error.__cause__) from None
            raise ConfigError(_explain_override(error, overrides)) from None
        except mistakes.UNLOADABLE as error:
            raise mistakes.unloadable(_failed_file(error, overrides), error) from None
    _refuse_empty_dicts(config, overrides)
    return config


def _refuse_empty_dicts(config: DictConfig, overrides: tuple[str, ...]) -> None:
    """Hydra merges a dict into a dict, so `name={}` looks as if it empties one and does nothing."""
    for match in filter(None, (re.fullmatch(r"\+*([\w.]+)=\{\s*\}", o) for o in overrides)):
        node = OmegaConf.select(config, match[1], throw_on_resolution_failure=False)
        if isinstance(node, DictConfig) and node:
            raise ConfigError(
                f"`{match[0]}` removes nothing, since a dict is merged into the one that is there. "
                f"It would still have: {', '.join(map(str, node))}. Write {match[1]}=null to "
                "remove all."
            )


def _failed_file(error: BaseException, overrides: tuple[str, ...]) -> str:
    """The file that Hydra was loading. Few of its errors name it, but their frames hold it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    paths = [frame.f_locals["full_path"] for frame in frames if "full_path" in frame.f_locals]
    if paths and not isinstance(error, RecursionError):
        return str(paths[-1])
    return f"The config of `{' '.join(overrides)}`"


def _explain_merge(override: str, overrides: tuple[str, ...]) -> str | None:
    """For a list given in place of a dict, or the reverse."""
    key, _, value = override.lstrip("+").partition("=")
    before = hydra.compose("ocl_data", [o for o in overrides if re.match(_GROUP, o)])
    node = OmegaConf.select(before, key, throw_on_resolution_failure=False)
    if isinstance(node, ListConfig) and value.startswith("{"):
        return f"`{override}` gives a dict, but {key} is a list. Write '{key}=[a,b]'."
    if isinstance(node, DictConfig) and value.startswith("["):
        return f"`{override}` gives a list, but {key} is a dict. {mistakes.how_to_merge(key)}"
    if isinstance(node, DictConfig) and value.startswith("{"):
        return (
            f"`{override}` does not fit the dict {key}: it names an entry that is not there, or "
            f"gives a list for a dict. To add an entry, begin with `+`. To change one, follow "
            f"this layout:\n{OmegaConf.to_yaml(node).rstrip()}"
        )
    return None


def _explain_override(error: HydraException, overrides: tuple[str, ...]) -> str:
    message = str(error)
    if "You must specify 'dataset'" in message:
        return _NO_DATASET
    for override in overrides:
        if match := re.match(r"(\+*[\w.]+?)\.(\d+[^\d.=][\w.]*)=(.*)", override):
            names = match[2].split(".")
            nested = "".join(f"{{{name}:" for name in names) + match[3] + "}" * len(names)
            return f"Hydra takes no dotted name with a leading digit. Write '{match[1]}={nested}'."
    if isinstance(error, OverrideParseException):
        return (
            f"`{error.override}` is not a valid override ({message.splitlines()[0]}). Write "
            "name=value, name=[1,2] or name={key:value}, with every bracket and quote closed."
        )
    if match := re.match(r"Error merging override (.*)", message):
        return _explain_merge(match[1], overrides) or message
    if not (match := re.search(r"Could not override '([^']+)'", message)):
        return message
    groups = [override for override in overrides if re.match(_GROUP, override)]
    for override in (o for o in overrides if o.startswith(f"{match[1]}={{")):
        if explained := _explain_merge(override, overrides):
            return explained
    holder, _, name = match[1].rpartition(".")
    if holder == "encoder" and not any(group.startswith("encoder=") for group in groups):
        return f"{match[1]} needs an encoder. Name one, as in encoder=dino_vitb16."
    known = ["dataset", "recipe", "encoder"]
    if holder and any(group.startswith("dataset") for group in groups):
        node = OmegaConf.select(
            hydra.compose("ocl_data", groups), holder, throw_on_resolution_failure=False
        )
        known = list(map(str, node)) if isinstance(node, DictConfig) else []
    if not holder and name in hydra.compose("ocl_data", ["dataset=base"]).dataset:
        return f"There is no setting {name!r}. Did you mean 'dataset.{name}'?"
    return (
        f"There is no setting {match[1]!r}.{suggest(name, known)} To add it, write +{match[1]}=..."
    )


def _explain_value(config: DictConfig, error: OmegaConfBaseException) -> ConfigError:
    if match := re.search(r"Environment variable '(\w+)' not found", str(error)):
        return ConfigError(
            f"The environment variable {match[1]} is not set. Set it to the folder or URL "
            f"that `ocl-data convert` wrote to, as in `export {match[1]}=outputs`."
        )
    try:
        OmegaConf.to_container(config, resolve=True)  # Unlike Hydra, this names the key.
    except OmegaConfBaseException as named:
        error = named
    return ConfigError(f"{error.full_key or 'The config'}: {str(error).splitlines()[0]}")


def instantiate(config: DictConfig) -> Any:
    """`hydra.utils.instantiate` for a dataset config, raising errors that are meant for users."""
    register_resolvers()
    try:
        mistakes.check_arguments(config)
        return hydra.utils.instantiate(config, _convert_="all")
    except OmegaConfBaseException as error:
        raise _explain_value(config, error) from error
    except HydraException as error:
        if isinstance(error.__cause__, OclDataError):
            raise error.__cause__ from None
        raise ConfigError(mistakes.explain_target(config) or str(error)) from error


def from_config(*overrides: str) -> "WebdatasetDataModule":
    """The DataModule for Hydra overrides, also inside a running Hydra program.

    Example:
        `from_config("dataset=coco", "recipe=dinosaur_coco", "dataset.batch_size=64")`
    """
    config = compose(*overrides)
    dataset, recipe = config.get("dataset"), config.get("recipe")
    if not isinstance(dataset, DictConfig) or "_target_" not in dataset:
        raise ConfigError(
            f"`{' '.join(overrides)}` gives no dataset with a `_target_`. A dataset's file is a "
            "dict of settings that begins with `defaults: [base, _self_]`."
        )
    if isinstance(recipe, DictConfig) and "dataset" in recipe:
        raise ConfigError(
            f"The recipe in `{' '.join(overrides)}` would have no effect. Begin its file with the "
            "line `# @package _global_`, and save it as UTF-8 without a byte order mark."
        )
    if "encoder" in config and "encoder" not in dataset:
        raise ConfigError(
            f"The encoder in `{' '.join(overrides)}` would have no effect. Begin its file with "
            "`# @package _global_` and `defaults: [own, _self_]`."
        )
    module: WebdatasetDataModule = instantiate(dataset)
    module._overrides = overrides
    return module

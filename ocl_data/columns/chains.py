"""Finds the transform that `derive` was given: a function, or a chain in a YAML file."""

import io
import json
import pkgutil
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from omegaconf import DictConfig, ListConfig, OmegaConf

from hydra_plugins.ocl_data_configs import CONFIGS
from ocl_data.config import mistakes
from ocl_data.config.compose import instantiate, shipped
from ocl_data.convert.formats.text import decode_text
from ocl_data.errors import ConfigError, require_known, suggest

_SHIPPED = "ocl_data.transforms.", "ocl_data.preprocessing.", "ocl_data.columns."
_SETTINGS = {
    "fields": mistakes.NAMES,
    "undecoded": mistakes.NAMES,
    "batch_size": (int | None, "a whole number"),
    "frame_fields": mistakes.NAMES,
    "metadata_fields": mistakes.NAMES,
    "aligned_with": (str | None, "the name of a field"),
    "kinds": (dict | None, "a dict of fields and their kinds"),
    "kinds_from": (dict | None, "a dict of new fields and stored ones"),
    "version": (str | int | None, "a text, such as v2"),
}


class FoundTransform(NamedTuple):
    transform: Any  # A function or a chain.
    label: str | None  # What the command line calls it.
    settings: Mapping[str, Any] = {}  # Those that a YAML file gives beside its steps.
    digest: str | None = None  # Of a YAML file's steps, and of the models that they load.
    is_shipped: bool = False  # It runs no code of the user's, so the digest tells all.


def digest_of(*values: Any) -> str:
    """An object that JSON cannot hold, such as a config's lambda, counts by its type alone."""
    text = json.dumps(values, default=lambda value: type(value).__name__, skipkeys=True)
    return xxhash.xxh3_64_hexdigest(text.encode())


def _shipped_nodes(node: Any) -> Iterator[DictConfig]:
    """The parts of a config that name a shipped class. Interpolations are not followed."""
    if not isinstance(node, DictConfig | ListConfig):
        return
    plain: Any = OmegaConf.to_container(node)
    if isinstance(plain, dict) and str(plain.get("_target_")).startswith(_SHIPPED):
        yield node  # type: ignore[misc]
    for key, value in plain.items() if isinstance(plain, dict) else enumerate(plain):
        if isinstance(value, dict | list):
            yield from _shipped_nodes(node[key])


def _revisions(config: DictConfig) -> list[str]:
    """The revision of each model or file that a step loads."""
    revisions = []
    for node in _shipped_nodes(config):
        try:
            kind = pkgutil.resolve_name(node["_target_"])
        except (ImportError, AttributeError, ValueError):
            continue  # `instantiate` explains it.
        if hasattr(kind, "current_revision"):
            revisions.append(instantiate(node).current_revision())
    return revisions


def _is_shipped(value: Any) -> bool:
    """Whether a resolved config holds only plain values and shipped classes."""
    if isinstance(value, dict):
        is_ours = "_target_" not in value or str(value["_target_"]).startswith(_SHIPPED)
        return is_ours and all(map(_is_shipped, value.values()))
    if isinstance(value, list):
        return all(map(_is_shipped, value))
    return isinstance(value, str | int | float | None)


def _read_config(path: Path) -> DictConfig:
    try:
        config = OmegaConf.load(io.StringIO(decode_text(path.read_bytes(), str(path))))
    except mistakes.UNLOADABLE as error:
        raise mistakes.unloadable(str(path), error) from None
    if not isinstance(config, DictConfig):
        raise ConfigError(f"{path} must map names to steps, at its top or under `transforms`.")
    return config if "transforms" in config else OmegaConf.create({"transforms": config})


def _load_chain(name: str) -> FoundTransform:
    path = Path(CONFIGS, "derive", f"{name}.yaml") if name in shipped("derive") else Path(name)
    if not path.is_file():
        raise ConfigError(
            f"{name!r} is no YAML file, no module:function, and none of {list(shipped('derive'))}."
            + suggest(name, shipped("derive"))
        )
    config = _read_config(path)
    try:
        revisions = _revisions(config)
        settings: dict[str, Any] = instantiate(config)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error
    require_known(path, map(str, settings), ("transforms", *_SETTINGS))
    for key, expected in _SETTINGS.items():
        mistakes.require_type(f"{path}: `{key}`", settings.get(key), *expected)
    steps = settings.pop("transforms")
    if not steps or (isinstance(steps, dict) and all(step is None for step in steps.values())):
        raise ConfigError(f"{path} has no steps. Map names to steps, each with a `_target_`.")
    resolved: Any = OmegaConf.to_container(config, resolve=True)
    digest = digest_of(metadata.version("ocl_data"), resolved["transforms"], revisions)
    return FoundTransform(steps, name, settings, digest, _is_shipped(resolved["transforms"]))


def _import(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # The user's module may raise anything.
        raise ConfigError(
            f"Cannot import {name!r} ({mistakes.import_problem(error)}). Write it as "
            "module:function, for a module that Python can import."
        ) from error


def find_transform(given: Any) -> FoundTransform:
    if not isinstance(given, str | Path):
        name = f"{getattr(given, '__module__', '')}:{getattr(given, '__qualname__', '<>')}"
        found = FoundTransform(given, None if "<" in name or name.startswith("__main__") else name)
    elif ":" in str(given) and not Path(given).exists():
        found = FoundTransform(_import(str(given)), str(given))
    else:
        found = _load_chain(str(given))
    if not (callable(found.transform) or isinstance(found.transform, Mapping | list | tuple)):
        kind = type(found.transform).__name__
        raise ConfigError(f"{given!r} is a {kind}. Name a function or a chain.")
    return found

"""Finds sources by name: ours in `own/`, `episodes/` and `published/`, and plugins."""

import functools
import importlib
import itertools
import logging
import pkgutil
from importlib.metadata import entry_points
from typing import TypeGuard

from ocl_data.convert import own, published
from ocl_data.convert.source import Source
from ocl_data.errors import ConfigError, suggest
from ocl_data.storage import urls
from ocl_data.types import names

ENTRY_POINT = "ocl_data.sources"
_OF_EPISODES = [f"ocl_data.convert.episodes.{n}" for n in ("own", "lerobot", "rlds", "parquet")]
log = logging.getLogger(__name__)


def _is_source(value: object) -> TypeGuard[type[Source]]:
    return isinstance(value, type) and issubclass(value, Source) and "name" in vars(value)


def _shipped_sources() -> set[type[Source]]:
    listed = (pkgutil.iter_modules(p.__path__, f"{p.__name__}.") for p in (own, published))
    modules = [*(module.name for package in listed for module in package), *_OF_EPISODES]
    found = (value for name in modules for value in vars(importlib.import_module(name)).values())
    return set(filter(_is_source, found))


def _plugins() -> set[type[Source]]:
    found = set()
    for entry in entry_points(group=ENTRY_POINT):
        try:
            if not _is_source(plugin := entry.load()):
                raise TypeError("it is not a subclass of Source that sets `name`")
            found.add(plugin)
        except Exception as error:
            log.warning("The source %r (%s) failed to load: %r", entry.name, entry.value, error)
    return found


def _import_name(source: type[Source]) -> str:
    return f"{source.__module__}:{source.__qualname__}"


def _aliases(source: type[Source]) -> list[str]:
    return [alias.lower() for alias in names(vars(source).get("aliases", ()))]


@functools.cache
def _candidates() -> dict[str, list[type[Source]]]:
    """The sources of each name and alias. Names take priority over aliases, ours over plugins."""
    shipped = _shipped_sources()
    groups = shipped, _plugins() - shipped
    found: dict[str, list[type[Source]]] = {}
    for by_alias, group in itertools.product((False, True), groups):
        taken = set(found)
        for source in sorted(group, key=_import_name):
            for name in _aliases(source) if by_alias else [source.name.lower()]:
                if name not in taken:
                    found.setdefault(name, []).append(source)
                elif source not in found[name] and source not in shipped:
                    log.warning(
                        "The name %r of %s is taken by %s. Rename it to use it.",
                        *(name, _import_name(source), _import_name(found[name][0])),
                    )
    for name, claimants in found.items():
        if len(set(claimants)) > 1:
            log.warning("%s", _clash_message(name, claimants))
    return found


def _clash_message(name: str, claimants: list[type[Source]]) -> str:
    return (
        f"The dataset {name!r} is registered by {' and '.join(map(_import_name, claimants))}. "
        "To convert it, uninstall or rename all but one."
    )


def all_sources() -> dict[str, type[Source]]:
    """Each source by its name. A name that several packages register is left out."""
    unique = ((n, found[0]) for n, found in sorted(_candidates().items()) if len(set(found)) == 1)
    return {name: source for name, source in unique if source.name.lower() == name}


def _named(name: str) -> type[Source]:
    known = _candidates()
    if name not in known:
        raise ConfigError(
            f"There is no dataset {name!r}.{suggest(name, known)} "
            "`ocl-data convert --help` lists them."
        )
    if len(set(known[name])) > 1:
        raise ConfigError(_clash_message(name, known[name]))
    return known[name][0]


def find(name: str) -> list[type[Source]]:
    """The sources that a name stands for. `clevr+cater` is two."""
    found = []
    for source in map(_named, name.lower().split("+")):
        found += [source, *(_named(n.lower()) for n in names(vars(source).get("also", ())))]
    return list(dict.fromkeys(found))


def command_for(split_url: str) -> str | None:
    """The command that makes the split at a URL, judged by its last two folder names."""
    split, dataset = urls.name(split_url), urls.parent(split_url)
    for name, source in all_sources().items():
        if (options := source.options_for(urls.name(dataset))) is not None:
            splits = f" --splits {split}" if split in source.on_request else ""
            return f"ocl-data convert {name}{options}{splits} --out {urls.parent(dataset)}"
    return None

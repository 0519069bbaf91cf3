"""Finds sources by name: ours in `sources/`, and other packages' through an entry point."""

import functools
import importlib
import logging
import pkgutil
from importlib.metadata import entry_points

from ocl_data.convert import sources
from ocl_data.convert.source import Source
from ocl_data.errors import ConfigError, suggest
from ocl_data.storage import urls

ENTRY_POINT = "ocl_data.sources"
log = logging.getLogger(__name__)


@functools.cache
def all_sources() -> dict[str, type[Source]]:
    found: list[object] = []
    for module in pkgutil.iter_modules(sources.__path__, f"{sources.__name__}."):
        found += vars(importlib.import_module(module.name)).values()
    for entry in entry_points(group=ENTRY_POINT):
        try:
            found.append(entry.load())
        except Exception as error:
            log.warning("The source %r (%s) failed to load: %r", entry.name, entry.value, error)
    named = (c for c in found if isinstance(c, type) and issubclass(c, Source))
    return dict(sorted((c.name, c) for c in set(named) if "name" in vars(c)))


def find(name: str) -> list[type[Source]]:
    """The sources that a name stands for. `clevr+cater` is two."""
    known = {alias: c for c in all_sources().values() for alias in vars(c).get("aliases", ())}
    known |= all_sources()
    found = []
    for part in name.lower().split("+"):
        if part not in known:
            raise ConfigError(
                f"There is no dataset {part!r}.{suggest(part, known)} "
                "`ocl-data convert --help` lists them."
            )
        found += [known[part], *(known[other] for other in vars(known[part]).get("also", ()))]
    return list(dict.fromkeys(found))


def command_for(split_url: str) -> str | None:
    """The command that makes the split at a URL, judged by its last two folder names."""
    split, dataset = urls.name(split_url), urls.parent(split_url)
    for name, source in all_sources().items():
        if (options := source.options_for(urls.name(dataset))) is not None:
            splits = f" --splits {split}" if split in source.on_request else ""
            return f"ocl-data convert {name}{options}{splits} --out {urls.parent(dataset)}"
    return None

"""What `ocl-data datasets` and `ocl-data list` report of each dataset. Nothing is fetched."""

from typing import NamedTuple

from ocl_data.config.compose import recipes_for, shipped
from ocl_data.convert import registry
from ocl_data.convert.conversion import converted_splits
from ocl_data.convert.source import Download, Source
from ocl_data.errors import ConfigError, suggest


class Dataset(NamedTuple):
    name: str
    description: str
    download_bytes: int | None  # None unless the size of every file is published.
    known_bytes: int  # Of the files whose size is published.
    login: bool
    by_hand: bool
    converted: list[str]
    recipes: list[str]


def _sources(name: str) -> list[Source]:
    """None for a config that reads the user's own data, or no shards."""
    try:
        return [source for kind in registry.find(name) if (source := kind()).folder]
    except ConfigError:
        return []


def _downloads(source: Source) -> list[Download]:
    usual = (split for split in source.all_splits() if split not in source.on_request)
    return [file for split in usual for file in source.downloads(split)]


def _describe(name: str, description: str, prefix: str) -> Dataset:
    sources = _sources(name)
    files = {file.url: file for source in sources for file in _downloads(source)}.values()
    streamed = any(type(source).streams is not Source.streams for source in sources)
    known = sum(file.size or 0 for file in files)
    return Dataset(
        name,
        description,
        download_bytes=None if streamed or any(file.size is None for file in files) else known,
        known_bytes=known,
        login=any(file.login for file in files),
        by_hand=any(file.manual for file in files),
        converted=converted_splits(sources[0], prefix) if sources else [],
        recipes=recipes_for(name),
    )


def datasets(prefix: str, only: tuple[str, ...] = ()) -> list[Dataset]:
    """Each dataset config and each published source, or `only` those, by name."""
    published = {name: kind for name, kind in registry.all_sources().items() if kind().folder}
    found = {n: (kind.__doc__ or "").strip().partition("\n")[0] for n, kind in published.items()}
    found |= shipped("dataset")
    if unknown := [name for name in only if name not in found]:
        raise ConfigError(
            f"There is no dataset {unknown[0]!r}.{suggest(unknown[0], found)} `ocl-data datasets` "
            "lists them."
        )
    return [_describe(name, found[name], prefix) for name in only or sorted(found)]

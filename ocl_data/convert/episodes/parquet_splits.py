"""Which Parquet files form which split, by Hugging Face's rules: the card, or else their names."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import yaml
from fsspec.utils import glob_translate

from ocl_data.convert.episodes.base import TRAIN, split_words
from ocl_data.convert.episodes.tree import RawTree
from ocl_data.errors import ConfigError, DataError, NotFoundError

CARD = "README.md"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)
_SHARD = re.compile(r"(?:(.*)/)?(\w+(?:\.\w+)*)-(\d{5})-of-(\d{5})[^/]*")
_SPLIT_OF_WORD = {"tra": TRAIN, "val": "validation", "dev": "validation"}  # The others are `test`.


class _DataFiles(msgspec.Struct):
    split: str
    path: str | list[str]


class _Config(msgspec.Struct):
    config_name: str | int | float = "default"
    default: bool = False
    data_dir: str | None = None
    data_files: str | list[str | _DataFiles] | None = None


class _DatasetCard(msgspec.Struct):
    configs: list[_Config | str] | None = None  # Old cards list only names.
    dataset_info: dict[str, Any] | list[dict[str, Any]] | None = None


def read_card(tree: RawTree, exists: bool) -> _DatasetCard:
    if not exists or (match := _FRONT_MATTER.match(tree.text(CARD))) is None:
        return _DatasetCard()
    try:
        return msgspec.convert(yaml.safe_load(match[1]) or {}, _DatasetCard, strict=False)
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        raise DataError(
            f"{tree.where(CARD)} does not begin with a dataset card: {error}. Correct it, or leave "
            f"it out with --ignore {CARD}."
        ) from None


def chosen_config(card: _DatasetCard, name: str | None) -> _Config:
    configs = {str(c.config_name): c for c in card.configs or () if isinstance(c, _Config)}
    if name is None:
        defaults = [
            c for n, c in configs.items() if c.default or n == "default" or len(configs) < 2
        ]
        if defaults or not configs:
            return max(defaults, key=lambda config: config.default, default=_Config())
    if name not in configs:
        known = f"one of {', '.join(configs)} with --config" if configs else "no --config"
        raise ConfigError(f"{CARD} has {len(configs)} configurations. Name {known}.")
    return configs[name]


def class_names(names: Any) -> list[str]:
    """From a list, or from a card's map of each id to its name."""
    if isinstance(names, Mapping):
        by_id = {str(number): name for number, name in names.items()}
        names = [by_id.get(str(number)) for number in range(len(by_id))]
    if not isinstance(names, list) or None in names:
        raise DataError("The names of a ClassLabel must be those of the ids from 0. Correct them.")
    return list(map(str, names))


def card_labels(card: _DatasetCard, config: _Config) -> dict[str, list[str]]:
    """The class names that the card gives its top columns."""
    infos = card.dataset_info if isinstance(card.dataset_info, list) else [card.dataset_info or {}]
    found = {}
    for info in infos:
        if str(info.get("config_name", config.config_name)) == str(config.config_name):
            for column in info.get("features") or ():
                kind = column.get("dtype") if isinstance(column, dict) else None
                if isinstance(kind, dict) and isinstance(label := kind.get("class_label"), dict):
                    found[str(column.get("name"))] = class_names(label.get("names"))
    return found


def _by_names(paths: Sequence[str], start: int) -> dict[str, list[str]]:
    """`start` is the length of the folder that they all lie in."""
    found = defaultdict[str, list[str]](list)
    for path in paths:
        if (match := _SHARD.fullmatch(path[start:])) and match[1] == "data":
            found[match[2]].append(path)
    for part in (0, 2):  # The folders, and then the file's name.
        for path in () if found else paths:
            words = split_words(path[start:].rpartition("/")[part])
            if len(splits := {_SPLIT_OF_WORD.get(word[:3], "test") for word in words}) > 1:
                raise DataError(f"{path} is named after the splits {sorted(splits)}. Rename it.")
            for split in splits:
                found[split].append(path)
    return found or {TRAIN: list(paths)}


def files_by_split(config: _Config, paths: Sequence[str]) -> dict[str, list[str]]:
    folder = f"{(config.data_dir or '').removeprefix('./').strip('/')}/".lstrip("./")
    if config.data_files is None:
        return _by_names([path for path in paths if path.startswith(folder)], len(folder))
    found = defaultdict[str, list[str]](list)
    for entry in [config.data_files] if isinstance(config.data_files, str) else config.data_files:
        split, given = (TRAIN, entry) if isinstance(entry, str) else (entry.split, entry.path)
        for pattern in [given] if isinstance(given, str) else given:
            rule = re.compile(glob_translate(folder + pattern.removeprefix("./")))
            found[split] += [p for p in paths if rule.match(p) and p not in found[split]]
    return found


def require_all_shards(tree: RawTree, splits: Mapping[str, Sequence[str]]) -> None:
    """Refuse a split without files, and a gap among files that are numbered 3-of-12."""
    remedy = "Restore the files, or pass --partial to convert those that are there."
    for split, paths in splits.items():
        if not paths:
            raise NotFoundError(f"{tree.where()} has no files of the split {split!r}. {remedy}")
        series = defaultdict[tuple[str, str, int], set[int]](set)
        for match in filter(None, map(_SHARD.fullmatch, paths)):
            series[match[1] or "", match[2], int(match[4])].add(int(match[3]))
        for (folder, name, count), numbers in series.items():
            if len(numbers) < count:
                raise NotFoundError(
                    f"{tree.where(folder)} has {len(numbers)} of the {count} files of {name!r}. "
                    f"{remedy}"
                )

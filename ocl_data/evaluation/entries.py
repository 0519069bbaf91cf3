"""Reads the `protocols` of `evaluate`: which split is scored by which rules, under which name."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ocl_data.errors import ConfigError, require_choice, require_known
from ocl_data.metrics import PROTOCOLS, Protocol


@dataclass(frozen=True)
class ProtocolEntry:
    """One row of the table."""

    name: str
    protocol: Protocol
    overrides: tuple[str, ...]  # All of them, with the dataset and the recipe.
    split: str


def chosen(group: str, overrides: Iterable[str]) -> str | None:
    """The config that the overrides choose from a group, such as `dataset`."""
    found = [match[1] for one in overrides if (match := re.fullmatch(rf"\+*{group}=(.*)", one))]
    return found[-1] if found else None


def _overrides(given: Any) -> tuple[str, ...]:
    listed = (given,) if isinstance(given, str) else given
    if not (isinstance(listed, Sequence) and all(isinstance(one, str) for one in listed)):
        raise ConfigError(
            f"Overrides are a list of texts, as in ['dataset.eval_batch_size=8'], not {given!r}."
        )
    return tuple(listed)


def entry_of(given: Any, shared: Sequence[str], split: str) -> ProtocolEntry:
    """From a protocol's name, a list of overrides, or a dict of those and more."""
    if isinstance(given, Protocol | str):
        given = {"protocol": given}
    elif not isinstance(given, Mapping):
        given = {"overrides": given}
    require_known("An entry of `protocols`", given, ("protocol", "overrides", "split"))
    overrides = (*shared, *_overrides(given.get("overrides", ())))
    recipe = chosen("recipe", overrides)
    protocol = given.get("protocol", recipe)
    if protocol is None:
        raise ConfigError(
            f"{list(overrides)} names no protocol. Add its recipe, as in 'recipe=spot_coco', or "
            "give {'overrides': [...], 'protocol': Protocol(...)} for rules of your own."
        )
    if not isinstance(protocol, Protocol):
        require_choice("protocol", protocol, PROTOCOLS)
        protocol = PROTOCOLS[protocol]
    recipe = recipe or protocol.recipe
    dataset = chosen("dataset", overrides) or protocol.dataset
    if dataset is None:
        raise ConfigError(
            "A protocol of your own brings no dataset. Give it as {'overrides': ['dataset=...', "
            "'recipe=...'], 'protocol': ...}."
        )
    groups = [f"dataset={dataset}", *([f"recipe={recipe}"] if recipe else [])]
    rest = [one for one in overrides if not re.match(r"\+*(dataset|recipe)=", one)]
    # Only a paper's own rules go by its name.
    name = recipe if recipe and protocol == PROTOCOLS.get(recipe) else "custom"
    return ProtocolEntry(name, protocol, (*groups, *rest), given.get("split", split))


def _named(entry: ProtocolEntry, name: str) -> ProtocolEntry:
    if name in PROTOCOLS and name != entry.name:
        raise ConfigError(
            f"{name!r} is a paper's protocol, and the entry of that name has other rules "
            f"({entry.name}). Give it a name of your own."
        )
    return replace(entry, name=name)


def entries_of(protocols: Any, overrides: Any, split: str) -> list[ProtocolEntry]:
    """Entries that share a protocol are told apart by their datasets."""
    shared = _overrides(overrides or ())
    if chosen("recipe", shared):
        raise ConfigError("Each protocol brings its recipe. Name it in `protocols` instead.")
    if not protocols:
        raise ConfigError(f"`protocols` is empty. Name some of {list(PROTOCOLS)}.")
    if isinstance(protocols, Mapping) and not protocols.keys() & {"protocol", "overrides"}:
        return [_named(entry_of(one, shared, split), str(name)) for name, one in protocols.items()]
    given = [protocols] if isinstance(protocols, str | Mapping | Protocol) else list(protocols)
    if all(isinstance(one, str) and "=" in one for one in given):
        given = [given]
    entries = [entry_of(one, shared, split) for one in given]
    uses = Counter(entry.name for entry in entries)
    for number, entry in enumerate(entries):
        if uses[entry.name] > 1:
            dataset = chosen("dataset", entry.overrides)
            entries[number] = replace(entry, name=f"{entry.name}/{dataset}")
    [(name, count)] = Counter(entry.name for entry in entries).most_common(1)
    if count > 1:
        raise ConfigError(
            f"{count} entries of `protocols` would be called {name!r}. Remove one, or name each in "
            "a dict, as in {'small': [...], 'large': [...]}."
        )
    return entries

"""From what a user names (folders, tars, brace patterns, globs) to the shards that are there."""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from braceexpand import UnbalancedBracesError, braceexpand

from ocl_data.errors import ConfigError, DataError, NotFoundError
from ocl_data.shards import manifest, tars
from ocl_data.shards.limits import Limits
from ocl_data.shards.manifest import Manifest
from ocl_data.shards.read.catalog import Catalog, Table, fingerprint_of
from ocl_data.shards.write import scan
from ocl_data.storage import Store, chains, urls
from ocl_data.types import Location

_WILDCARD = re.compile(r"[*?\[]")


class NoShardsError(NotFoundError):
    """Nothing has been converted at a location."""

    folder = ""


class Unindexed(NamedTuple):
    """Tars that can only be read from front to back."""

    urls: list[str]
    fingerprint: str  # Of names and local sizes: the content is unknown until it is read.

    def __repr__(self) -> str:
        return f"Unindexed({list(map(urls.redact, self.urls))}, {self.fingerprint!r})"


class _Listed(NamedTuple):
    folder: str
    number: int


def expand(location: Location) -> list[str]:
    """One URL per entry of a list and of a brace pattern."""
    entries = [location] if isinstance(location, str | os.PathLike) else list(location)
    found: list[str] = []
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            raise ConfigError(f"A shard location is a path or a URL, not {entry!r}.")
        text = os.fspath(entry)
        text = text if os.path.exists(text) else chains.unchained(text)
        try:
            expanded = [text] if os.path.exists(text) else braceexpand(text, escape=False)
        except UnbalancedBracesError:
            raise ConfigError(f"The braces in {urls.redact(text)} do not match.") from None
        found += map(urls.normalise, expanded)
    if not found:
        raise ConfigError("The list of shards is empty. Name a split's folder, or some tars.")
    return found


def _is_pattern(url: str) -> bool:
    return bool(_WILDCARD.search(urls.split_query(url)[0].rpartition("://")[2].partition("/")[2]))


def _is_tar(url: str) -> bool:
    return urls.name(url).lower().endswith(tars.SUFFIXES) or os.path.isfile(url)


def _no_shards(folder: str, problem: str) -> NoShardsError:
    error = NoShardsError(f"{urls.redact(folder)} {problem}")
    error.folder = folder
    return error


class Finder:
    """Lists shards. With `manifests` off it sees only the tars themselves."""

    def __init__(self, store: Store, *, manifests: bool = True) -> None:
        self._store, self._use_manifests = store, manifests
        self.manifests: dict[str, Manifest | None] = {}
        self._names: dict[str, dict[str, int]] = {}

    def _names_in(self, folder: str, *, optional: bool) -> dict[str, int] | None:
        """The names that a folder's manifest gives its shards."""
        if not self._use_manifests:
            return None
        if folder not in self.manifests:
            found = manifest.load(self._store, folder, hidden_is_absent=optional)
            self.manifests[folder], marker = found, urls.join(folder, manifest.STARTED)
            if not found and self._store.read_optional(marker, hidden_is_absent=True):
                raise _no_shards(folder, "is not finished. Run its conversion again.")
        if (found := self.manifests[folder]) is None:
            return None
        if folder not in self._names:
            self._names[folder] = {name: number for number, name in enumerate(found.names)}
        return self._names[folder]

    def _is_foreign(self, folder: str) -> bool:
        found = self.manifests.get(folder)
        return found is not None and "indexed" in found.source

    def _may_have_more(self, folder: str) -> bool:
        """Whether another program may have added tars since the folder was indexed."""
        return self._is_foreign(folder) and not urls.is_http(folder)

    def find(self, location: Location) -> Iterator[_Listed | str]:
        for url in expand(location):
            if _is_pattern(url) and not os.path.exists(url):
                yield from self._in_pattern(url)
            elif _is_tar(url):
                yield self._tar(url)
            else:
                yield from self._in_folder(url)

    def _in_pattern(self, pattern: str) -> Iterator[_Listed | str]:
        folder, matches = urls.parent(pattern), []
        if not _is_pattern(folder) and (names := self._names_in(folder, optional=True)):
            matches = [urls.join(folder, n) for n in fnmatch.filter(names, urls.name(pattern))]
        if not matches or self._may_have_more(folder):
            matches = sorted({*matches, *self._store.glob(pattern)})
        if _is_pattern(folder):
            matches = self._as_splits_list(matches, urls.name(pattern))
        if not matches:
            raise _no_shards(folder, f"has nothing that matches {urls.name(pattern)}.")
        for url in matches:
            yield from [self._tar(url)] if _is_tar(url) else self._in_folder(url)

    def _as_splits_list(self, matches: Sequence[str], name: str) -> list[str]:
        """Each split among the matches gives its shards, not the tars of its updates or columns."""
        folders = {urls.parent(url) for url in matches if _is_tar(url)}
        splits = {at: names for at in folders if (names := self._names_in(at, optional=True))}
        inner = tuple(urls.join(at, part) + "/" for at in splits for part in ("changes", "columns"))
        listed = (urls.join(at, n) for at in splits for n in fnmatch.filter(splits[at], name))
        return sorted({*listed, *(url for url in matches if not url.startswith(inner))})

    def _tar(self, url: str) -> _Listed | str:
        folder, name = urls.parent(url), urls.name(url)
        names = self._names_in(folder, optional=True)
        if names is not None and name in names:
            return _Listed(folder, names[name])
        if urls.is_local(url) and not os.path.isdir(folder):
            raise _no_shards(folder, f"does not exist, so neither does {name}.")
        if names is not None and not (os.path.isfile(url) or self._is_foreign(folder)):
            raise NotFoundError(
                f"{urls.redact(url)} is not among the {len(names)} shards of its split. Name "
                f"the folder, {urls.redact(folder)}, instead of a range of shards."
            )
        return url

    def _in_folder(self, folder: str) -> Iterator[_Listed | str]:
        if (names := self._names_in(folder, optional=False)) is not None:
            yield from (_Listed(folder, number) for number in names.values())
            if not self._may_have_more(folder):
                return
        if urls.is_http(folder):
            raise _no_shards(
                folder, f"has no {manifest.NAME}. Name its tars with a brace pattern instead."
            )
        if urls.is_local(folder):
            paths = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
        else:
            paths = sorted({path.partition("/")[0] for path in self._store.sizes(folder)})
        found = [p for p in paths if p.lower().endswith(tars.SUFFIXES) and not p.startswith(".")]
        if not found and names is None:
            inside = f" It holds {paths[:8]}; is one of those the split?" if paths else ""
            raise _no_shards(folder, f"holds no shards.{inside}")
        yield from (urls.join(folder, path) for path in found if path not in (names or ()))


def _can_scan(store: Store, url: str) -> bool:
    if not urls.is_local(url):
        return False
    with store.open(url) as file:
        return not tars.is_compressed(file.read(8))


def resolve(
    location: Location, store: Store, limits: Limits, fingerprint: str | None = None
) -> Catalog | Unindexed:
    """Open a location. With a `fingerprint`, open that very version or refuse."""
    finder = Finder(store)
    shards = list(finder.find(location))
    manifests = {folder: found for folder, found in finder.manifests.items() if found}
    if fingerprint and len(manifests) == 1 and all(isinstance(s, _Listed) for s in shards):
        [(folder, newest)] = manifests.items()
        numbers = [shard.number for shard in shards if isinstance(shard, _Listed)]
        return _pinned(store, folder, newest, numbers, fingerprint)
    loose = [shard for shard in shards if isinstance(shard, str)]
    opened: Catalog | Unindexed
    if all([_can_scan(store, url) for url in loose]):  # noqa: C419 (each must exist)
        opened = Catalog(list(_open(shards, manifests, store, limits)))
    elif len(loose) < len(shards):
        raise ConfigError(
            f"{urls.redact(loose[0])} has no index, while other shards of the same split have "
            "one. Run `ocl-data index` on it, or repack it with `ocl-data convert webdataset`."
        )
    else:
        sizes = (os.path.getsize(url) if urls.is_local(url) else "" for url in loose)
        digests = (f"{urls.name(url)}:{size}" for url, size in zip(loose, sizes, strict=True))
        opened = Unindexed(loose, manifest.fingerprint(digests))
    if fingerprint and fingerprint != opened.fingerprint:
        raise _other_data(expand(location)[0], opened.fingerprint, fingerprint)
    return opened


def _open(
    shards: Sequence[_Listed | str], manifests: dict[str, Manifest], store: Store, limits: Limits
) -> Iterator[tuple[Table, int]]:
    tables: dict[str, Table] = {}
    for _, run in groupby(shards, lambda s: urls.parent(s) if isinstance(s, str) else None):
        loose = []
        for shard in run:
            if isinstance(shard, str):
                loose.append(shard)
                continue
            if shard.folder not in tables:
                tables[shard.folder] = Table(store, shard.folder, manifests[shard.folder])
            yield tables[shard.folder], shard.number
        if loose:
            table = Table(store, *scan.index_in_cache(store, loose, limits), loose)
            yield from ((table, number) for number in range(len(loose)))


def _pinned(
    store: Store, folder: str, newest: Manifest, numbers: list[int], fingerprint: str
) -> Catalog:
    whole = numbers == list(range(len(newest.base.shards)))
    for version in reversed(manifest.history(store, folder, newest)):
        count = len(version.base.shards)
        chosen = list(range(count)) if whole else [number for number in numbers if number < count]
        if fingerprint_of([(version, number) for number in chosen]) == fingerprint:
            if version.version < newest.oldest:
                raise DataError(
                    f"{urls.redact(folder)}: the pinned version {version.version} ({fingerprint}) "
                    f"was compacted away. Restore a copy, or pin {newest.fingerprint}."
                )
            table = Table(store, folder, version)
            return Catalog([(table, number) for number in chosen])
    raise _other_data(folder, fingerprint_of([(newest, n) for n in numbers]), fingerprint)


def _other_data(url: str, found: str, pinned: str) -> DataError:
    return DataError(
        f"{urls.redact(url)} holds other data: its fingerprint is {found}, and {pinned} is "
        "pinned. `ocl-data log` lists its versions. Point at the right data, or change the pin."
    )

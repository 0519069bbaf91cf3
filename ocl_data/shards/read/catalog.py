"""The indexed samples at a location, numbered through all its shards."""

import copy
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import IO, NamedTuple

import numpy as np
import xxhash

from ocl_data.errors import (
    ConfigError,
    DataError,
    MissingFieldError,
    OclDataError,
    StorageError,
    suggest,
)
from ocl_data.shards import manifest
from ocl_data.shards.codecs import Codec, codec_of, decoder_of, parse_layout
from ocl_data.shards.codecs.ids import id_shape
from ocl_data.shards.index import Index, Row
from ocl_data.shards.manifest import Layer, Manifest, Stored
from ocl_data.shards.naming import Naming, crowded_groups, decodes_to_colours
from ocl_data.shards.read.selection import Selection
from ocl_data.shards.write.writer import file_checksum
from ocl_data.storage import File, Store, urls
from ocl_data.storage.cache import Cache
from ocl_data.storage.retry import retrying
from ocl_data.types import Array, Kind


def open_index(store: Store, folder: str, stored: Stored) -> Index:
    """Verify and map an index. A remote one is first copied to this machine."""
    url = urls.join(folder, stored.path)
    if not urls.is_local(url):
        return _open_copy(store, File(url, stored.size, stored.checksum))
    if retrying(url, lambda: file_checksum(url)) != stored.checksum:
        raise _damaged_index(url)
    return Index.open(url)


def _open_copy(store: Store, file: File, verified: bool = False) -> Index:
    """Map a copy in the cache or, if that cannot keep one, in a temporary file without a name."""
    cache, name, reopen = (
        Cache(store),
        urls.redact(file.url),
        partial(_open_copy, store, file, True),
    )
    for _ in range(2):  # A damaged copy is fetched again.
        try:
            descriptor = cache.open_index(file)
        except DataError:
            raise _damaged_index(file.url) from None
        if descriptor is None:
            break
        with os.fdopen(descriptor, "rb") as kept:
            if verified or _checksum_of(kept) == file.checksum:
                return Index.of_file(kept, name, reopen)
        cache.drop(file)
    try:
        with tempfile.TemporaryFile() as temporary:
            temporary.writelines(store.chunks(file.url))
            if _checksum_of(temporary) != file.checksum:
                raise _damaged_index(file.url)
            return Index.of_file(temporary, name, reopen)
    except OclDataError:
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot keep a copy of {name} in {store.cache_dir} or in the temporary folder "
            f"({error}). Set OCL_DATA_CACHE or `cache_dir` to a folder with room for it."
        ) from None


def _checksum_of(file: IO[bytes]) -> str:
    digest = xxhash.xxh3_128()
    file.seek(0)
    while block := file.read(1 << 20):
        digest.update(block)
    return digest.hexdigest()


def _damaged_index(url: str) -> DataError:
    return DataError(
        f"{urls.redact(url)} is damaged: its checksum is not the one in the manifest. "
        "Restore it, or convert or index the split again."
    )


class Table:
    """One version of one split. Row i of its base and of each column is the same sample."""

    def __init__(
        self,
        store: Store,
        folder: str,
        found: Manifest,
        tars: Sequence[str] | None = None,
        precomputed: Collection[str] = (),
    ) -> None:
        """`tars` says where the shards are, if the index is kept apart from them.

        Of the precomputed columns, it has only those that are named.
        """
        self.folder, self.manifest = folder, found
        self.layers = found.layers | {name: found.precomputed[name] for name in precomputed}
        self.starts = np.cumsum([0, *(shard.samples for shard in found.base.shards)])
        self.indexes: dict[str, Index] = {}
        self.files: dict[str, list[File]] = {}
        for name, layer in self.layers.items():
            self.indexes[name] = open_index(store, folder, layer.index)
            places = tars or [urls.join(folder, shard.path) for shard in layer.shards]
            self.files[name] = [
                File(url, shard.size, shard.checksum)
                for url, shard in zip(places, layer.shards, strict=True)
            ]

    def check_rows(self) -> None:
        for name, layer in self.layers.items():
            if len(self.indexes[name]) != self.starts[-1]:
                raise DataError(
                    f"{urls.redact(urls.join(self.folder, layer.index.path))} has "
                    f"{len(self.indexes[name])} rows for {self.starts[-1]} samples. Restore the "
                    "split, or convert or index it again."
                )

    def rows(self, layer: str, shard: int) -> list[Row]:
        return list(map(self.indexes[layer].row, range(*self.starts[shard : shard + 2])))

    def naming(self, layers: Collection[str]) -> Naming:
        """A member stays bytes if its field has no dtype, or is a video but no frame field."""
        indexes = [self.indexes[layer] for layer in layers]
        names = sorted({name for index in indexes for name in index.names})
        found = [self.layers[layer] for layer in layers]
        entries = (entry for layer in found for entry in layer.fields.values())
        as_bytes = {n for entry in entries if "dtype" not in entry for n in entry["members"]}
        for layer in found:
            as_bytes |= {n for n, f in layer.video_members.items() if f not in layer.frame_fields}
        videos = frozenset(name for layer in found for name in layer.video_members)
        ids = frozenset(name for layer in found for name in id_files(layer))
        return Naming(tuple(names), crowded_groups(indexes), frozenset(as_bytes), videos, ids)


def id_files(layer: Layer) -> Iterator[str]:
    """The names of the image and video files in a layer's fields of the kind `ids`."""
    for field, kind in layer.kinds.items():
        if Kind.parse(kind).name == "ids" and field in layer.fields:
            yield from filter(decodes_to_colours, layer.fields[field]["members"])


class Shapes(NamedTuple):
    """What the index knows of one field, for every row."""

    distinct: list[tuple[int, ...]]
    of_row: Array  # Points into `distinct`; -1 where the field is absent or no array.
    framed: bool  # Whether frames have addresses of their own in every row.
    largest: int  # In stored bytes.
    is_video_file: bool = False


class Catalog:
    def __init__(self, shards: Sequence[tuple[Table, int]]) -> None:
        self.tables = list(dict.fromkeys(table for table, _ in shards))
        for table in self.tables:
            table.check_rows()
        numbers = {table: number for number, table in enumerate(self.tables)}
        self.shards = list(shards)
        counts = [table.manifest.base.shards[number].samples for table, number in shards]
        self.starts: Array = np.cumsum([0, *counts])
        firsts = [table.starts[number] for table, number in shards]
        self._shifts = np.array(firsts, np.int64) - self.starts[:-1]
        self._tables = np.array([numbers[table] for table, _ in shards], np.int64)
        self._numbers = np.array([number for _, number in shards], np.int64)
        self.fingerprint = fingerprint_of([(table.manifest, number) for table, number in shards])

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def files(self) -> list[File]:
        return [files[number] for table, number in self.shards for files in table.files.values()]

    @property
    def names(self) -> list[str]:
        indexes = (index for table in self.tables for index in table.indexes.values())
        return sorted({name for index in indexes for name in index.names})

    @cached_property
    def naming(self) -> Naming:
        parts = [table.naming(table.indexes) for table in self.tables]
        crowded = frozenset(group for part in parts for group in part.crowded)
        as_bytes = frozenset(name for part in parts for name in part.as_bytes)
        videos = frozenset(name for part in parts for name in part.videos)
        ids = frozenset(name for part in parts for name in part.ids)
        return Naming(tuple(self.names), crowded, as_bytes, videos, ids)

    @property
    def fields(self) -> list[str]:
        """What reading gives when no fields are named."""
        return sorted(Selection(self.naming, None).fields)

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        """The declared kinds of its fields. Splits that are read as one must agree on them."""
        found: dict[str, tuple[Kind, str]] = {}
        for table in self.tables:
            for field, kind in table.manifest.kinds.items():
                first, folder = found.setdefault(field, (kind, table.folder))
                if first != kind:
                    raise ConfigError(
                        f"The field {field!r} is {first} in {urls.redact(folder)}, but {kind} in "
                        f"{urls.redact(table.folder)}. Read them apart, or give both one kind "
                        f"with `ocl-data index --kind {field}=KIND`."
                    )
        return {field: kind for field, (kind, _) in found.items()}

    def with_kinds(self, kinds: Mapping[str, Kind]) -> "Catalog":
        """The same samples, read as if these kinds were declared for fields that have none."""
        added = {field: kind for field, kind in kinds.items() if field not in self.kinds}
        if not added:
            return self
        ids = {field for field, kind in added.items() if kind.name == "ids"}
        files = (
            name
            for name, codec in self.naming.unasked().items()
            if ids & {codec.field, decoder_of(name).field} and decodes_to_colours(name)
        )
        other = copy.copy(self)
        other.kinds = self.kinds | added
        other.naming = self.naming._replace(ids=self.naming.ids.union(files))
        return other

    def shard_of(self, rows: Array) -> Array:
        return self.starts.searchsorted(rows, "right") - 1

    def places(self, rows: Array) -> tuple[Array, Array, Array]:
        """The rows' tables, their shards in those tables, and their rows in those tables."""
        at = self.shard_of(rows)
        return self._tables[at], self._numbers[at], rows + self._shifts[at]

    def addresses(self, rows: Array) -> list[tuple[int, int, int]]:
        """The `places`, row by row."""
        return list(zip(*(column.tolist() for column in self.places(rows)), strict=True))

    def keys(self, rows: Array) -> list[str]:
        places = self.addresses(rows)
        return [self.tables[table].indexes[""].text("keys", row) for table, _, row in places]

    def find(self, key: str) -> list[int]:
        rows = []
        for number, table in enumerate(self.tables):
            for row in table.indexes[""].find(key):
                shard = table.starts.searchsorted(row, "right") - 1
                listed = (self._tables == number) & (self._numbers == shard)
                rows += (row - self._shifts[listed]).tolist()
        return sorted(rows)

    def find_source(self, key: str) -> list[int]:
        """The rows with this key or, for a key that slicing made, with the key it came from."""
        stem = key
        while stem:
            if rows := self.find(stem):
                return rows
            stem, _, suffix = stem.rpartition("_")
            if not suffix.lstrip("-").isdigit():
                break
        example = f" Keys look like {self.keys(np.zeros(1, int))[0]!r}." if len(self) else ""
        raise MissingFieldError(f"No sample has the key {key!r}.{example}")

    def shapes(self, field: str) -> Shapes:
        distinct: list[tuple[int, ...]] = []
        by_table, framed, largest = [], True, 0
        codecs = Selection(self.naming, [field]).codecs.values()
        stored = {
            codec.name for codec in codecs if codec.field == field and type(codec) is not Codec
        }
        for table in self.tables:
            of_row = np.full(table.starts[-1], -1, np.int32)
            for layer, index in table.indexes.items():
                index.check()
                named = [n for n, name in enumerate(index.names) if name in stored]
                members = index.arrays["members"]
                chosen = np.flatnonzero(np.isin(members["name"], named))
                used, inverse = np.unique(members["layout"][chosen], return_inverse=True)
                layouts = [index.layout(number) for number in used.tolist()]
                ids = [len(distinct) + n if layout else -1 for n, layout in enumerate(layouts)]
                distinct += [parse_layout(layout)[1] for layout in layouts]
                rows = index.arrays["members_starts"].searchsorted(chosen, "right") - 1
                of_row[rows] = np.array(ids, np.int32)[inverse]
                if layer and named:  # What a stale row's shape will be is not known.
                    of_row[index.arrays["stale"]] = -1
                frames = index.arrays["frames_starts"]
                framed &= bool((frames[chosen + 1] > frames[chosen]).all())
                largest = max(largest, int(members["size"][chosen].max(initial=0)))
                index.release()
            by_table.append(of_row)
        parts = [
            by_table[at][table.starts[number] : table.starts[number + 1]]
            for at, (table, number) in zip(self._tables, self.shards, strict=True)
        ]
        of_row = np.concatenate([np.zeros(0, np.int32), *parts])
        if stored & self.naming.ids:
            distinct = list(map(id_shape, distinct))
        return Shapes(distinct, of_row, framed, largest, bool(stored & self.naming.videos))


def field_of(name: str) -> str:
    return codec_of(name).field


def fingerprint_of(shards: Sequence[tuple[Manifest, int]]) -> str:
    return manifest.fingerprint(found.shard_digest(number) for found, number in shards)


def missing_field(field: str, present: Sequence[str], where: str) -> MissingFieldError:
    return MissingFieldError(
        f"{where} has no field {field!r}; it has {sorted(present)}.{suggest(field, present)}"
    )

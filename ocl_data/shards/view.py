"""`open_shards`: a split as a read-only sequence."""

import operator
import pkgutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from ocl_data.errors import ConfigError, MissingFieldError
from ocl_data.shards import manifest
from ocl_data.shards.limits import Limits
from ocl_data.shards.read import locations
from ocl_data.shards.read.catalog import Catalog
from ocl_data.shards.read.reader import Reader
from ocl_data.shards.write.encoding import key_text
from ocl_data.storage import RangeReader, urls
from ocl_data.storage.store import Store
from ocl_data.types import Array, Kind, Location, Sample, Url, names

_READ_AHEAD = 64


def read_rows(reader: Reader, rows: Array) -> Iterator[Sample]:
    size = _READ_AHEAD * (16 if reader.metadata else 1)
    for start in range(0, len(rows), size):
        fetch = reader.fetch(rows[start : start + size])
        yield from map(fetch.sample, range(len(fetch.keys)))


def checked_reader(
    catalog: Catalog,
    fields: Collection[str] | None,
    ranges: RangeReader,
    limits: Limits,
    *,
    metadata: bool = False,
) -> Reader:
    """A reader of fields that must exist."""
    wanted = None if fields is None else names(fields)
    reader = Reader(catalog, wanted, ranges, limits, metadata=metadata)
    if missing := reader.missing(wanted or ()):
        raise next(iter(missing.values()))
    return reader


class Shown(dict[str, Any]):
    """A sample that a notebook displays as pictures. In all else it is a dict."""

    # What the display needs of its split: the manifest's `source`, which has the class names, the
    # declared kinds, and the names of the files, whose encodings stand in for kinds.
    source: Mapping[str, Any] = {}
    kinds: Mapping[str, Kind] = {}
    members: Sequence[str] = ()

    def _repr_html_(self) -> str:
        # Found by name, because `inspect` builds on this package and only a notebook needs it.
        return str(pkgutil.resolve_name("ocl_data.inspect.pages:card_html")(self))


class Shards(Sequence[Sample]):
    """Decoded samples by position or by key. Made by `open_shards`.

    It can stand in for a split's shards in the DataModule, as any sequence of samples can.
    """

    def __init__(self, reader: Reader, rows: Array | None = None) -> None:
        self._reader, self._catalog = reader, reader.catalog
        self._subset = rows

    @property
    def _rows(self) -> Array:
        return np.arange(len(self._catalog)) if self._subset is None else self._subset

    @property
    def fingerprint(self) -> str:
        """Identifies the content of the shards and their columns, wherever they are stored."""
        if self._subset is None:
            return self._catalog.fingerprint
        rows = self._subset.astype("<i8").tobytes().hex()
        return manifest.fingerprint([self._catalog.fingerprint, rows])

    @property
    def fields(self) -> list[str]:
        """The names of all stored fields, those of columns included."""
        return self._catalog.fields

    @property
    def kinds(self) -> dict[str, str]:
        """What each field holds, such as "image" or "ids". Empty if the split declares nothing."""
        declared = {field: kind.name for field, kind in self._catalog.kinds.items()}
        return dict.fromkeys(self.fields, "array") | declared if declared else {}

    @property
    def labels(self) -> dict[str, Any]:
        """The names of classes by field, where the dataset has them."""
        return dict(self._catalog.tables[0].manifest.source.get("labels", {})) if len(self) else {}

    def __len__(self) -> int:
        return len(self._catalog if self._subset is None else self._subset)

    @overload
    def __getitem__(self, position: int) -> Sample: ...
    @overload
    def __getitem__(self, position: slice) -> "Shards": ...
    def __getitem__(self, position: int | slice) -> "Sample | Shards":
        if isinstance(position, slice):
            return Shards(self._reader, self._rows[position])
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"There is no sample {position} among {len(self)}.")
        position %= len(self)
        return self._read(position if self._subset is None else int(self._subset[position]))

    def _read(self, row: int) -> Sample:
        sample = Shown(self._reader.fetch(rows := np.array([row])).sample(0))
        [(table, _, _)] = self._catalog.addresses(rows)
        sample.source = self._catalog.tables[table].manifest.source
        sample.kinds, sample.members = self._catalog.kinds, self._catalog.naming.names
        return sample

    def __iter__(self) -> Iterator[Sample]:
        return read_rows(self._reader, self._rows)

    def __repr__(self) -> str:
        return f"<Shards: {len(self)} samples of {self.fields}>"

    def by_key(self, key: str) -> Sample:
        """The sample with this key, found through the index."""
        found = self._catalog.find(key_text(key))
        rows = [row for row in found if self._subset is None or row in self._subset]
        if not rows:
            raise MissingFieldError(f"No sample has the key {key!r}.")
        if len(rows) > 1:
            raise ConfigError(
                f"The samples {rows[:5]} all have the key {key!r}. Ask by position, or open only "
                "the shard that you mean."
            )
        return self._read(rows[0])

    def metadata(self, *fields: str) -> list[Sample]:
        """The key and the given small fields of every sample, without reading any other field.

        `"image.shape"` gives the shape of the field `image`, from the index.
        """
        shaped = {f: self._catalog.shapes(f[:-6]) for f in fields if f.endswith(".shape")}
        shaped = {field: shapes for field, shapes in shaped.items() if shapes.distinct}
        stored, own = [field for field in fields if field not in shaped], self._reader
        reader = checked_reader(self._catalog, stored, own.ranges, own.limits, metadata=True)
        samples = list(read_rows(reader, self._rows))
        for field, shapes in shaped.items():
            unknown = self._rows[shapes.of_row[self._rows] < 0]
            whole = Reader(self._catalog, [field[:-6]], own.ranges, own.limits)
            list(read_rows(whole, unknown))  # Raises for a stale row. Others lack the field.
            for sample, number in zip(samples, shapes.of_row[self._rows], strict=True):
                sample[field] = shapes.distinct[number] if number >= 0 else None
        return samples

    def where(self, predicate: Callable[..., Any], *fields: str) -> "Shards":
        """The subset for which `predicate` holds on these `metadata` fields (None if absent)."""
        kept = [bool(predicate(*map(entry.get, fields))) for entry in self.metadata(*fields)]
        return Shards(self._reader, self._rows[np.array(kept, bool)])


def open_catalog(
    url: Location, store: Store, limits: Limits, fingerprint: str | None = None
) -> Catalog:
    opened = locations.resolve(url, store, limits, fingerprint)
    if not isinstance(opened, Catalog):
        raise ConfigError(
            f"{urls.redact(opened.urls[0])} is compressed, or remote without an index, so its "
            "samples have no addresses. Stream it with the DataModule or `Pipe.from_shards`, "
            "index plain tars with `ocl-data index`, or run `ocl-data convert webdataset`."
        )
    return opened


def open_shards(
    url: Location,
    *,
    fields: Collection[str] | None = None,
    fingerprint: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: Url | None = None,
    allow_pickle: bool = False,
    limits: Mapping[str, int] | None = None,
) -> Shards:
    """Open shards as a read-only sequence of decoded samples.

    Args:
        url: A split's folder, a tar, a brace pattern, a glob, or a list of those.
        fields: Read only these. By default, all.
        fingerprint: Read this very version of the data, or refuse.
        storage_options: Passed to fsspec.
        cache_dir: Keep whole copies of remote shards here. Defaults to `$OCL_DATA_CACHE`.
        allow_pickle: Load pickled members, which can run any code.
        limits: Other bounds for `member_bytes`, `image_pixels` and `json_depth`.
    """
    store, bounds = Store(storage_options, cache_dir), Limits.of(limits, allow_pickle)
    catalog = open_catalog(url, store, bounds, fingerprint)
    reader = checked_reader(catalog, fields, RangeReader(store), bounds)
    reader.expect_random_access()
    return Shards(reader)

"""Where a split's samples come from: indexed shards, a sequence, or tars without an index."""

import copy
import dataclasses
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocl_data.convert import registry
from ocl_data.errors import ConfigError, NotFoundError, OclDataError
from ocl_data.loading.chain import Trace
from ocl_data.loading.randomness import permute, reseed, seed_own
from ocl_data.loading.spaces import Draw
from ocl_data.shards import locations
from ocl_data.shards.catalog import Catalog
from ocl_data.shards.limits import Limits
from ocl_data.shards.locations import NoShardsError, Unindexed
from ocl_data.shards.reader import Reader
from ocl_data.shards.stream import Members, StreamReader
from ocl_data.shards.view import Shards
from ocl_data.storage import urls
from ocl_data.storage.ranges import RangeReader
from ocl_data.storage.store import Store
from ocl_data.transforms.base import require_sample
from ocl_data.transforms.pipe import Pipe
from ocl_data.types import Array, Sample

Load = Callable[[int, Trace], Sample]


@dataclass(frozen=True)
class Reading:
    """How shards are opened and read."""

    store: Store
    limits: Limits
    skip_bad: bool = False
    scattered: bool = False  # Every batch touches shards from all over the split.


class ShardSource:
    rows: Array | None = None  # If the split is only some of the catalog's.

    def __init__(self, catalog: Catalog, fields: Collection[str] | None, reading: Reading) -> None:
        self.catalog, self.fingerprint = catalog, catalog.fingerprint
        self.name = urls.redact(urls.parent(catalog.files[0].url)) if catalog.files else "no shard"
        self.reader = Reader(catalog, fields, RangeReader(reading.store), reading.limits)
        if reading.scattered:
            self.reader.expect_random_access()

    def __len__(self) -> int:
        return len(self.catalog)

    def require(self, fields: Collection[str]) -> None:
        self.reader.require(fields)

    def fetch(
        self, rows: Array, frames: Sequence[range] | None = None, fields: Collection[str] = ()
    ) -> Load:
        return _loader(self.reader, rows, frames, fields)

    def fetch_metadata(self, fields: Collection[str]) -> Callable[[Array], Load]:
        own = self.reader
        reader = Reader(self.catalog, fields, own.ranges, own.limits, metadata=True)
        return lambda rows: _loader(reader, rows, None, ())

    def close(self) -> None:
        self.reader.ranges.close()


def _loader(
    reader: Reader, rows: Array, frames: Sequence[range] | None, fields: Collection[str]
) -> Load:
    fetch = reader.fetch(rows, frames, fields)

    def load(number: int, trace: Trace) -> Sample:
        trace.saw(fetch.keys[number], fetch.shard(number))
        members = fetch.read(number)
        trace.lap("read")
        trace.activity.note("decoding")
        sample = fetch.decode(number, members)
        trace.lap("decode")
        return sample

    return load


class SequenceSource:
    """Anything with `len` and indexing that gives dicts, such as a torch map-style dataset."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = samples
        self.name = f"the {type(samples).__name__}"
        self.may_draw = type(samples) not in (list, tuple)
        self.fingerprint = str(getattr(samples, "fingerprint", f"sequence of {len(samples)}"))

    def __len__(self) -> int:
        return len(self._samples)

    def fetch(self, rows: Array, frames: object = None, fields: object = ()) -> Load:
        def load(number: int, trace: Trace) -> Sample:
            row = int(rows[number])
            trace.note("reading", f"item {row} of {self.name}")
            if self.may_draw:
                seed_own("dataset", self._samples)
            try:
                found = self._samples[row]
            except OclDataError:
                raise
            except Exception as error:
                raise OclDataError(f"Item {row} of {self.name} failed: {error!r}") from error
            if isinstance(self._samples, list | tuple):  # A step may work in place.
                found = copy.deepcopy(found)
            sample = {"__key__": str(row)} | require_sample(found, f"Item {row} of {self.name}")
            trace.saw(str(sample["__key__"]), self.name)
            trace.lap("read")
            return sample

        return load

    def fetch_metadata(self, fields: Collection[str]) -> Callable[[Array], Load]:
        return self.fetch

    def close(self) -> None:
        """There is nothing to close."""


class TarSource:
    """Tars that are read from front to back. Readers that outnumber them share them."""

    def __init__(self, tars: Unindexed, fields: Collection[str] | None, reading: Reading) -> None:
        self.urls, self.fingerprint = tars
        self.name = "tars without an index"
        self._reader = StreamReader(fields, reading.store, reading.limits)

    def _undecoded(
        self, draw: Draw, reader: int, readers: int, trace: Trace
    ) -> Iterator[tuple[int, int, str, Members]]:
        count = len(self.urls)
        order = np.arange(count)
        if draw.shuffle:
            order = permute(order, count, draw.key("shards"))
        share, sharers = reader // count, len(range(reader % count, readers, count))
        for shard in order[reader % count :: readers].tolist():
            samples = enumerate(self._reader.undecoded(self.urls[shard]))
            name = urls.redact(self.urls[shard])
            trace.note("reading", f"the start of {name}")
            try:
                for row, (key, members) in itertools.islice(samples, share, None, sharers):
                    trace.lap("read")
                    yield shard, row, key, members
                    trace.note("reading", f"on from sample {key!r} of {name}")
            except OclDataError as error:
                trace.tolerate(error)

    def stream(
        self, draw: Draw, reader: int, readers: int, buffer_size: int, turn: int, trace: Trace
    ) -> Iterator[Sample]:
        found = Pipe(self._undecoded(draw, reader, readers, trace))
        for shard, row, key, members in found.shuffle(buffer_size if draw.shuffle else 1):
            trace.saw(key, self.urls[shard])
            trace.activity.note("decoding")
            reseed(draw.key("item", shard, row, turn))
            try:
                sample = self._reader.decode(self.urls[shard], key, members)
            except OclDataError as error:
                trace.tolerate(error)
                continue
            trace.lap("decode")
            yield sample

    def close(self) -> None:
        """A tar is open only while it is streamed."""


Source = ShardSource | SequenceSource | TarSource


def _is_location(data: Any) -> bool:
    if isinstance(data, str | os.PathLike):
        return True
    listed = isinstance(data, list | tuple) or type(data).__name__ == "ListConfig"
    return listed and all(isinstance(entry, str | os.PathLike) for entry in data)


def _of_view(view: Shards, fields: Collection[str] | None, reading: Reading) -> ShardSource:
    """What `open_shards` gave keeps its own storage, limits, fields and rows."""
    own = view._reader
    reading = dataclasses.replace(reading, store=own.ranges.store, limits=own.limits)
    source = ShardSource(own.catalog, [*(own.fields or ()), *(fields or ())] or None, reading)
    source.rows, source.fingerprint = view._subset, view.fingerprint
    return source


def open_source(
    data: Any, fields: Collection[str] | None, reading: Reading, fingerprint: str | None
) -> Source:
    if not _is_location(data):
        if isinstance(data, Mapping) or not all(
            hasattr(data, m) for m in ("__len__", "__getitem__")
        ):
            raise ConfigError(
                f"A split is a path, a list of paths, a Mix or a sequence of samples, not a "
                f"{type(data).__name__}. Write other iterables to shards with `write_shards`."
            )
        source = _of_view(data, fields, reading) if type(data) is Shards else SequenceSource(data)
        if fingerprint not in (None, source.fingerprint):
            raise ConfigError(
                f"The samples given do not have the pinned fingerprint {fingerprint}."
            )
        return source
    try:
        opened = locations.resolve(data, reading.store, reading.limits, fingerprint)
    except NoShardsError as error:
        command = registry.command_for(error.folder)
        remedy = f"Make it with `{command}`" if command else "Write it with `ocl-data convert`"
        raise NotFoundError(urls.redact(f"{error} {remedy}, or check DATASET_PREFIX.")) from None
    if isinstance(opened, Catalog):
        return ShardSource(opened, fields, reading)
    return TarSource(opened, fields, reading)

"""The two protocols of a source: samples by row, or samples as a stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ocl_data.loading.monitor import Monitor
from ocl_data.plan.items import Items, Rows
from ocl_data.plan.seeds import EpochSeed
from ocl_data.shards.limits import Limits
from ocl_data.shards.manifest import Layer
from ocl_data.shards.read.catalog import Shapes
from ocl_data.shards.read.reader import Cut, Reader
from ocl_data.storage import Store
from ocl_data.types import Array, Kind, Sample

Load = Callable[[int, Monitor], Sample]  # Gives the n-th of the samples that were fetched.


@dataclass(frozen=True)
class ReadOptions:
    store: Store
    limits: Limits
    skip_bad: bool = False
    scattered: bool = False  # Every batch touches shards from all over the split.
    kinds: Mapping[str, Kind] = field(default_factory=dict)  # For fields whose split declares none.


class SampleSource:
    fingerprint: str
    draws = False  # Reading may use the global random generators.
    shares_arrays = False  # Someone else may hold the arrays of its samples.

    @property
    def read_fingerprint(self) -> str:
        """Identifies what its fields are read from. Saved states hold it."""
        return self.fingerprint

    def missing(self, fields: Collection[str]) -> dict[str, Exception]:
        """Those of the fields that no sample has, each with its error. Empty if that is unknown."""
        return {}

    def known_fields(self) -> set[str]:
        """Fields that reading is known to give, for some samples at least."""
        return set()

    def kinds(self) -> dict[str, Kind]:
        """The kinds that it declares for its fields."""
        return {}

    def layers(self) -> list[tuple[str, Layer]]:
        """Each layer of its splits, with the name of its column or "". Empty without an index."""
        return []

    def split_names(self) -> set[str]:
        """The names of the splits that it reads, by their folders and as they were converted."""
        return set()

    def aligned_fields(self) -> Iterator[tuple[str, str, set[str]]]:
        """Each column that lies over an image, that image, and the fields that must move alike."""
        return iter(())

    def summary(self) -> dict[str, Any] | None:
        """What `ocl-data info` prints."""
        return None

    def reader(self) -> Reader | None:
        """What reads its shards, if they can have precomputed columns. See `with_reader`."""
        return None

    def close(self) -> None:
        """Close open files. It can still be read afterwards."""


class IndexedSource(SampleSource, ABC):
    """Any row can be read, so epochs can be planned. Only `__len__` and `fetch` are needed."""

    indexed: Literal[True] = True
    name: str  # For messages.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, rows: Array) -> Load:
        """Start reading rows."""

    def rows_ahead(self) -> int:
        """How many rows to give `announce` at a time. 0 if that would not help."""
        return 0

    def announce(self, rows: Array) -> None:
        """Name the rows that the next calls of `fetch` will ask for."""

    def items(self, part: int) -> Items:
        """The rows that belong to the split."""
        return Rows(len(self), part)

    def allow_runs(self, fields: Collection[str]) -> None:
        """From now on, `fetch` may give these planes of objects as `Runs`."""

    def fetch_metadata(self, fields: Collection[str]) -> Callable[[Array], Load]:
        """Like `fetch`, for when only these small fields are needed, of many rows."""
        return self.fetch

    def value_marks(self, rows: Array, fields: Collection[str]) -> Array:
        """A number for each row. Rows with the same number have the same values in `fields`."""
        return rows

    def lasting_identity(self) -> tuple[Path, str] | None:
        """A cache folder, and a text that changes with anything that is read. None if unknown."""
        return None

    def shapes(self, field: str) -> Shapes | None:
        """The field's shape in each row. A source that knows them has the next two methods."""
        return None

    def keys(self, rows: Array) -> list[str]:
        raise NotImplementedError

    def fetch_frames(self, rows: Array, fields: Collection[str], frames: Sequence[Cut]) -> Load:
        """Like `fetch`, but of `fields` it reads only each row's `frames`."""
        raise NotImplementedError

    def with_reader(self, reader: Reader) -> "IndexedSource":
        """The same source, whose rows are fetched by another reader of its shards."""
        raise NotImplementedError

    def shard_starts(self, items: Items) -> Array | None:
        """The positions among `items` at which another shard begins, and their end."""
        return None


class StreamSource(SampleSource, ABC):
    """It can only be read from front to back, so epochs are streamed."""

    indexed: Literal[False] = False
    why_streamed: str  # Completes "The split is streamed, because".

    @abstractmethod
    def stream(
        self, seed: EpochSeed, reader: int, readers: int, buffer: int, round: int, monitor: Monitor
    ) -> Iterator[Sample]:
        """The share of one of `readers`, shuffled in a `buffer` if `seed` says so.

        It calls `reseed` before each sample, with another seed in each `round` of an epoch.
        """


AnySource = IndexedSource | StreamSource

"""Tars without an index, which are read from front to back."""

import itertools
import logging
import os
from collections.abc import Collection, Iterator

import numpy as np

from ocl_data.errors import OclDataError
from ocl_data.loading.monitor import Monitor
from ocl_data.loading.randomness import reseed
from ocl_data.loading.sources.base import ReadOptions, StreamSource
from ocl_data.plan.seeds import EpochSeed, permute
from ocl_data.shards.read.locations import Unindexed
from ocl_data.shards.read.selection import Selection
from ocl_data.shards.read.stream import Members, StreamReader, Survey
from ocl_data.steps.pipe import Pipe
from ocl_data.storage import urls
from ocl_data.types import Sample

log = logging.getLogger(__name__)


class TarSource(StreamSource):
    why_streamed = "its shards are compressed, or remote without an index"
    _surveyed: frozenset[str] = frozenset()  # The fields that `_survey` looked for.
    _survey = Survey(set(), {})

    def __init__(self, tars: Unindexed, fields: Collection[str] | None, options: ReadOptions):
        self._urls, self.fingerprint = tars
        self._reader = StreamReader(fields, options.store, options.limits, options.kinds)

    def missing(self, fields: Collection[str]) -> dict[str, Exception]:
        if not self._surveyed.issuperset(fields):
            self._surveyed = self._surveyed.union(fields)
            self._survey = self._reader.survey(self._urls, self._surveyed)
        return {field: error for field, error in self._survey.missing.items() if field in fields}

    def known_fields(self) -> set[str]:
        return self._survey.found

    def split_names(self) -> set[str]:
        return {os.path.basename(urls.parent(url)) for url in self._urls}

    def _undecoded(
        self, seed: EpochSeed, reader: int, readers: int, monitor: Monitor
    ) -> Iterator[tuple[int, int, str, Members, Selection]]:
        """If there are more readers than tars, several take turns with the samples of one."""
        count, stored = len(self._urls), np.arange(len(self._urls))
        order = permute(stored, count, seed.key("shards")) if seed.shuffle else stored
        turn, sharers = reader // count, len(range(reader % count, readers, count))
        for shard in map(int, order[reader % count :: readers]):
            samples = enumerate(self._reader.selected(self._urls[shard]))
            name = urls.redact(self._urls[shard])
            monitor.origins.note("reading", f"the start of {name}")
            try:
                for row, (key, members, chosen) in itertools.islice(samples, turn, None, sharers):
                    monitor.timings.lap("read")
                    yield shard, row, key, members, chosen
                    monitor.origins.note("reading", f"on from sample {key!r} of {name}")
            except OclDataError as error:
                monitor.bad.skip_or_raise(error)
                log.warning("All further samples of %s are skipped, and count as one.", name)

    def stream(
        self, seed: EpochSeed, reader: int, readers: int, buffer: int, round: int, monitor: Monitor
    ) -> Iterator[Sample]:
        found = Pipe(self._undecoded(seed, reader, readers, monitor))
        for shard, row, key, members, chosen in found.shuffle(buffer if seed.shuffle else 1):
            monitor.origins.note_reading(key, self._urls[shard])
            monitor.origins.activity.note("decoding")
            reseed(seed.key("item", shard, row, round))
            try:
                sample = self._reader.decode(self._urls[shard], key, members, chosen)
            except OclDataError as error:
                monitor.bad.skip_or_raise(error)
                continue
            monitor.timings.lap("decode")
            yield sample

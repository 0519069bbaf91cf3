"""What is noted while samples load: where they came from, which were bad, and the time spent."""

import functools
import logging
import time
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ocl_data.errors import DataError, NotFoundError, TransformError
from ocl_data.loading.workers.activity import Activity
from ocl_data.storage import urls

log = logging.getLogger(__name__)
_REMEMBERED_KEYS = 50_000
_redacted = functools.lru_cache(maxsize=1024)(urls.redact)


class BadSampleError(TransformError, DataError):
    """A step found the sample itself damaged, so `on_error="skip"` applies."""


class Origins:
    """Names samples with their shards: in errors, and in the report on a worker that is stuck."""

    def __init__(self, activity: Activity | None = None) -> None:
        self.activity = activity or Activity()
        self.batch_keys: list[Any] = []  # Of the batch that was collated last.
        self._noted: object = None  # The key, or the keys, that `activity` names.
        self._shards: OrderedDict[str, str] = OrderedDict()
        self._last_shard = "an unknown shard"

    def note(self, stage: str, subject: str) -> None:
        """Say what happens next, for the report if it never ends."""
        self._noted = None
        self.activity.note(stage, subject)

    def note_sample(self, stage: str, sample: Any, is_batch: bool) -> None:
        key = sample.get("__key__") if type(sample) is dict else None
        known, self._noted = key is not None and key is self._noted, key
        self.activity.note(stage, None if known else self.where(sample, is_batch))

    def note_reading(self, key: str, shard: str) -> None:
        self._noted = key
        self.activity.note("reading", f"sample {key!r} of {_redacted(shard)}")
        self._shards[key] = self._last_shard = shard
        if len(self._shards) > _REMEMBERED_KEYS:
            self._shards.popitem(last=False)

    def shard(self, key: str) -> str:
        while key and key not in self._shards:  # A clip's key is its video's with a suffix.
            key = key.rpartition("_")[0]
        return _redacted(self._shards.get(key, self._last_shard))

    def where(self, sample: Any, is_batch: bool) -> str:
        """A batch that holds no keys is taken for the one that was collated last."""
        key = sample.get("__key__") if isinstance(sample, Mapping) else None
        if key is not None and not isinstance(key, list):
            return f"sample {key!r} of {self.shard(str(key))}"
        if key := key or (self.batch_keys if is_batch else None):
            shards = list(dict.fromkeys(self.shard(str(one)) for one in key))
            return f"the batch with the keys {key[:8]} from {', '.join(shards[:3])}"
        return f"a sample without a key from {self.shard('')}"

    def failure(
        self, what: str, sample: Any, is_batch: bool, error: Exception, lacks_field: bool = False
    ) -> TransformError:
        kind = BadSampleError if lacks_field or isinstance(error, DataError) else TransformError
        where = self.where(sample, is_batch)
        return kind(f"{what} failed on {where}: {type(error).__name__}: {error}")


@dataclass
class BadSamples:
    skip: bool = False
    log: bool = False  # For where no loader collects and logs them.
    messages: list[str] = field(default_factory=list)

    def skip_or_raise(self, error: Exception) -> None:
        if not (self.skip and isinstance(error, DataError | NotFoundError)):
            raise error
        self.messages.append(str(error))
        if self.log:
            log.warning("Skipped bad sample %d: %s", len(self.messages), error)

    def take(self) -> list[str]:
        taken, self.messages = self.messages, []
        return taken


@dataclass
class Timings:
    seconds: defaultdict[str, float] | None = None  # By stage. None unless it is being profiled.
    _last: float = 0.0

    def lap(self, stage: str | None) -> None:
        """Count the time since the last lap towards `stage`."""
        if self.seconds is not None:
            now = time.perf_counter()
            if stage is not None:
                self.seconds[stage] += now - self._last
            self._last = now


@dataclass
class Monitor:
    bad: BadSamples = field(default_factory=BadSamples)
    origins: Origins = field(default_factory=Origins)
    timings: Timings = field(default_factory=Timings)

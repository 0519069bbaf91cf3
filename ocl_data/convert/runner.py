"""Runs a conversion job: groups its records into shards, writes those, and publishes the splits.

The bytes are the same for any number of workers, and after a resume.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ocl_data.convert.executors import Executor
from ocl_data.convert.output import Output
from ocl_data.convert.receipts import ShardTask
from ocl_data.errors import require_positive
from ocl_data.runtime.progress import progress_bar
from ocl_data.shards.manifest import Manifest
from ocl_data.shards.write.encoding import Encoded, encode_sample
from ocl_data.types import Kind, Sample, names

_MAX_HELD = 256 << 20  # Bytes of records that are collected for one worker's shard.


@dataclass(frozen=True)
class Job:
    """One pass over raw data, which fills one split or several.

    The main process iterates `records()`, and workers turn each record into a sample with
    `make`. A record that only says where its data is lets workers read in parallel; a record
    that holds its data suits files that can only be read from the front.

    Attributes:
        splits: The splits that this pass fills.
        records: Gives (split, record) pairs in a fixed order. For a single split, use `Job.of`.
        make: From a record to a sample, which may say where it came from in `__origin__`. For
            None, the record is left out.
        inputs: JSON that changes whenever the raw data does, such as sizes and times of files.
        samples_per_shard: Aim for shards of about 100 MB.
        frame_fields: Videos, whose frames get addresses of their own.
        metadata_fields: Small fields that the index keeps a copy of. None picks them by size.
        labels: Names of classes and the like, kept in the manifest. `records` may still add some.
        kinds: What each field holds, such as "image" or "ids:void=255". `records` may still add
            some, and a split records those of the fields that it has.
    """

    splits: Sequence[str]
    records: Callable[[], Iterable[tuple[str, Any]]]
    make: Callable[[Any], Sample | Encoded | None] = lambda record: record
    inputs: Any = None
    samples_per_shard: int = 1000
    frame_fields: tuple[str, ...] = ()
    metadata_fields: tuple[str, ...] | None = None
    labels: Mapping[str, Any] = field(default_factory=dict)
    kinds: Mapping[str, str | Kind] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "frame_fields", names(self.frame_fields))
        if self.metadata_fields is not None:
            object.__setattr__(self, "metadata_fields", names(self.metadata_fields))

    @classmethod
    def of(cls, split: str, records: Callable[[], Iterable[Any]], *args: Any, **kw: Any) -> "Job":
        """A job for one split, whose `records()` gives bare records."""

        def paired() -> Iterable[tuple[str, Any]]:
            found = records()
            pairs = ((split, record) for record in found)
            return Counted(pairs, len(found)) if hasattr(found, "__len__") else pairs  # type: ignore[arg-type]

        return cls([split], paired, *args, **kw)


@dataclass(frozen=True)
class Counted:
    """Records whose number is known ahead, for the progress bar."""

    records: Iterable[Any]
    count: int

    def __iter__(self) -> Iterator[Any]:
        return iter(self.records)

    def __len__(self) -> int:
        return self.count


def _encode(
    make: Callable[[Any], Sample | Encoded | None],
    frame_fields: Collection[str],
    records: Iterable[Any],
) -> Iterator[Encoded]:
    for record in records:
        if (sample := make(record)) is not None:
            yield sample if isinstance(sample, Encoded) else encode_sample(sample, frame_fields)


def _records_by_shard(
    records: Iterable[tuple[str, Any]], splits: Collection[str], size: int, lazily: bool
) -> Iterator[tuple[str, Iterable[Any]]]:
    """Each shard's split and records: in a list, or in an iterator if they are written as read."""
    wanted = (pair for pair in records if pair[0] in splits)
    waiting: dict[str, list[Any]] = {}
    held = 0
    for split, record in wanted:
        waiting.setdefault(split, []).append(record)
        held += sum(len(blob.data) for blob in record.blobs) if isinstance(record, Encoded) else 0
        if len(waiting[split]) == size:
            held = 0
            yield split, waiting.pop(split)
        elif (lazily or held > _MAX_HELD) and len(splits) == 1:
            held, left = 0, size - len(waiting[split])
            rest = (record for _, record in itertools.islice(wanted, left))
            yield split, itertools.chain(waiting.pop(split), rest)
    yield from waiting.items()


class Writing(NamedTuple):
    """A job, with the output of each split that is wanted of it."""

    job: Job
    outputs: Mapping[str, Output]
    title: str


def _write(writing: Writing, splits: Collection[str], executor: Executor) -> dict[str, Manifest]:
    """Write the shards that these splits lack, and their indexes."""
    job, outputs, title = writing
    counts, records = dict.fromkeys(splits, 0), job.records()
    whole = hasattr(records, "__len__") and len(counts) == len(job.splits)
    total = len(records) if whole else None  # type: ignore[arg-type]

    def tasks() -> Iterator[ShardTask]:
        shards = _records_by_shard(records, counts, job.samples_per_shard, executor.in_process)
        for split, group in shards:
            number = counts[split]
            counts[split] += 1
            if outputs[split].is_finished(number):
                advance(sum(1 for _ in group))
                continue
            samples = functools.partial(_encode, job.make, job.frame_fields, group)
            task = outputs[split].task(number, samples, job.metadata_fields)
            if executor.in_process or isinstance(group, list):
                yield task
            else:  # The shard is too large to send to a worker, so this process writes it.
                advance(task().samples)

    with progress_bar(title, total) as advance:
        for shard in executor.run(tasks()):
            advance(shard.samples)
    return {
        split: outputs[split].index(
            count,
            frame_fields=list(job.frame_fields),
            metadata_fields=None if job.metadata_fields is None else list(job.metadata_fields),
            kinds=job.kinds,
        )
        for split, count in counts.items()
    }


def run_jobs(
    writings: Sequence[Writing],
    executor: Executor,
    check: Callable[[Mapping[Output, Manifest]], None],
) -> dict[Output, Manifest]:
    """Write what is missing from each output, and then publish them all, unless `check` raises.

    So a failure does not leave the splits of two divisions of the same samples side by side.
    """
    made: dict[Output, Manifest] = {}
    unpublished = []
    with contextlib.ExitStack() as stack:
        for writing in writings:
            require_positive(samples_per_shard=writing.job.samples_per_shard)
            outputs = writing.outputs
            made |= {out: found for out in outputs.values() if (found := out.finished())}
            if splits := [split for split, out in outputs.items() if out not in made]:
                for split in splits:
                    stack.enter_context(outputs[split].writing())
                    unpublished.append(outputs[split])
                made |= {outputs[s]: m for s, m in _write(writing, splits, executor).items()}
        check(made)
        for output in unpublished:
            made[output] = output.publish(made[output])
    return made

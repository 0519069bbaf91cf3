"""`write_shards`: samples from a Python program, written as one split."""

import dataclasses
import functools
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ocl_data.convert.executors import Executor
from ocl_data.convert.output import Output
from ocl_data.convert.replacing import OVERWRITE
from ocl_data.convert.runner import Job, Writing, run_jobs
from ocl_data.errors import ConfigError, DataError, require_known
from ocl_data.shards.manifest import Manifest
from ocl_data.shards.read.stored import read_joined
from ocl_data.shards.view import Shards
from ocl_data.shards.write.encoding import Encoded, encode_sample, refuse_mixed_palettes
from ocl_data.shards.write.kinds import check_kinds
from ocl_data.shards.write.writer import warn_of_unknown_fields
from ocl_data.storage import Store, urls
from ocl_data.types import Kind, Url, names


def _encode_samples(
    samples: Iterable[Mapping[str, Any]], frame_fields: Collection[str], kinds: Mapping[str, Kind]
) -> Iterator[Encoded]:
    for number, sample in enumerate(refuse_mixed_palettes(samples, kinds)):
        if not isinstance(sample, Mapping):
            raise DataError(
                f"Sample {number} is a {type(sample).__name__}, but a sample is a dict of fields. "
                "Wrap it in one, with `Pipe.named('text')` for instance."
            )
        yield encode_sample({"__key__": f"{number:07d}", **sample}, frame_fields, kinds)


def _stored_job(view: Shards, job: Job) -> Job:
    """The job that copies a view's stored bytes, if those give the samples that it decodes."""
    reader, catalog = view._reader, view._catalog
    layers = [layer for table in catalog.tables for layer in table.manifest.layers.values()]
    chosen = reader.selection
    frames = {field for layer in layers for field in layer.frame_fields} & chosen.fields
    unasked = {codec.field for n, codec in catalog.naming.unasked().items() if n in chosen.members}
    indexes = (index for table in catalog.tables for index in table.indexes.values())
    kinds = {
        field: kind if kind.of in chosen.fields else dataclasses.replace(kind, of=None)
        for field, kind in catalog.kinds.items()
        if field in chosen.fields
    }
    job = dataclasses.replace(job, kinds={**kinds, **job.kinds}, labels=view.labels)
    as_stored = (
        unasked == chosen.fields
        and set(job.frame_fields) <= frames
        and not any("indexed" in table.manifest.source for table in catalog.tables)
        and not any(index.arrays["stale"].any() for index in indexes)
    )
    if not as_stored:
        return job
    records = functools.partial(read_joined, catalog, view._rows, chosen.members, reader.ranges)
    stored = Job.of("", records, frame_fields=tuple(sorted(frames)))
    return dataclasses.replace(job, records=stored.records, frame_fields=stored.frame_fields)


def write_shards(
    samples: Iterable[Mapping[str, Any]],
    url: Url,
    *,
    samples_per_shard: int = 1000,
    frame_fields: Collection[str] = (),
    metadata_fields: Collection[str] | None = None,
    kinds: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> str:
    """Write samples as one split, and return its fingerprint.

    A split that `write_shards` wrote at `url` before is replaced in one step, at the end, but not
    by no samples or by the rest of a generator that has been read.

    Args:
        samples: Dicts of fields. `"image": array` picks the encoding, and `"image.jpg": bytes`
            is stored as it is. `__key__` defaults to the position, in seven digits.
            What `open_shards` gave keeps its stored bytes, frame tables and kinds.
        url: The split's folder, on any storage that fsspec can write to.
        samples_per_shard: Aim for shards of about 100 MB.
        frame_fields: Video arrays, whose frames can then be read one by one.
        metadata_fields: Fields that the index keeps a copy of, for filters and `Balance`. By
            default, every member of up to 256 bytes.
        kinds: What each field holds, such as `{"rgb": "image", "seg": "ids:void=255"}`.
        storage_options: Passed to fsspec.
        overwrite: Replace whatever split or shards are there.
    """
    frames = names(frame_fields)
    declared = {name: Kind.parse(kind) for name, kind in (kinds or {}).items()}
    job = Job.of(
        "",
        lambda: _encode_samples(samples, frames, declared),
        samples_per_shard=samples_per_shard,
        frame_fields=frames,
        metadata_fields=None if metadata_fields is None else names(metadata_fields),
        kinds=declared,
    )
    if isinstance(samples, Shards):
        job = _stored_job(samples, job)
    folder, source = urls.normalise(url), {"labels": job.labels} if job.labels else {}
    # There is no signature for an arbitrary iterable, so a stopped run is never resumed.
    output = Output(Store(storage_options), folder, source, overwrite)
    where, held = urls.redact(folder), output.old.samples if output.old and not overwrite else 0
    is_used = inspect.isgenerator(samples) and inspect.getgeneratorstate(samples) != "GEN_CREATED"

    def refusal(problem: str) -> ConfigError:
        return ConfigError(
            f"{where} holds {held:,} samples and stays as it is, because {problem}. Make the "
            f"samples anew, or replace the split with {OVERWRITE}."
        )

    def check(written: Mapping[Output, Manifest]) -> None:
        if fields := written[output].base.fields:
            require_known("`frame_fields`", frames, fields)
            check_kinds(declared, fields, where)
        elif held:
            raise refusal("no samples were given")

    if held and is_used:
        raise refusal("the given generator has been read before")
    made = run_jobs([Writing(job, {"": output}, urls.name(folder))], Executor(), check)[output]
    warn_of_unknown_fields(made.base, where, metadata_fields=job.metadata_fields)
    return made.fingerprint

"""`derive`: from a function or a YAML chain to a stored column."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ocl_data.columns.chains import digest_of, find_transform
from ocl_data.columns.writing import Derivation, derive_column, require_column
from ocl_data.convert.executors import Executor
from ocl_data.errors import ConfigError
from ocl_data.shards import manifest
from ocl_data.shards.limits import Limits
from ocl_data.shards.manifest import Layer, Manifest
from ocl_data.storage import Store, urls
from ocl_data.types import Kind, Url, names

if TYPE_CHECKING:
    from ocl_data.steps.base import Transform


def _short_name(label: str) -> str:
    """Without the module or the folder, which may be spelled in several ways."""
    return re.split(r"[:/ ]", label)[-1].removesuffix(".yaml")


def _recorded_settings(column: Layer, name: str, label: str | None) -> dict[str, Any]:
    """What a refresh takes from the column."""
    was = column.derived.get("transform")
    if was and label and _short_name(was) != _short_name(label):
        raise ConfigError(
            f"The column {name!r} was derived with {was}, not with {label}. Refresh it with the "
            "same, or derive it whole by leaving out `refresh`."
        )
    return {key: column.derived.get(key) for key in ("fields", "batch_size", "aligned_with")} | {
        "frame_fields": column.frame_fields,
        "metadata_fields": column.metadata_fields,
    }


def _chain_kinds(settings: Mapping[str, Any], split: Manifest) -> dict[str, str | Kind]:
    """With `kinds_from`, a copy of a mask keeps the void value of the original."""
    copies = (settings.get("kinds_from") or {}).items()
    inherited = {new: split.kinds[old] for new, old in copies if old in split.kinds}
    return {**(settings.get("kinds") or {}), **inherited}


def derive(
    url: Url,
    name: str,
    transform: Callable[..., Any] | Mapping[str, "Transform"] | Url,
    *,
    fields: Sequence[str] | None = None,
    version: str | None = None,
    refresh: bool = False,
    kinds: Mapping[str, str] | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    frame_fields: Sequence[str] | None = None,
    metadata_fields: Sequence[str] | None = None,
    aligned_with: str | None = None,
    workers: int = 0,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    allow_pickle: bool = False,
) -> str:
    """Store new fields of every sample as a column, and return the split's new fingerprint.

    Deriving again replaces that column alone.

    Args:
        url: The split's folder.
        name: The column's name.
        transform: A function from a sample to a dict of new fields, or its "module:function"; or
            a chain of one-to-one steps, as a dict, a YAML file or the name of a shipped one.
        fields: What it reads. By default, what a chain declares, else all fields of the base.
        version: Any text, which you change whenever the transform's code, settings, weights or
            files do. Under an equal version, a stopped run goes on and a refresh keeps rows.
            A YAML chain of shipped steps needs none.
        refresh: Renew the stale rows, with the settings that the column records. Without an
            equal version, that computes all rows.
        kinds: What each new field holds, such as `{"seg": "ids", "dino": "features:of=image"}`.
        batch_size: Hand a function collated batches of this size. It returns batched values.
        device: Move those batches here first.
        frame_fields: New fields whose frames get addresses of their own.
        metadata_fields: New fields that the index keeps a copy of. By default, small ones.
        aligned_with: The image field that the new fields lie over, as features do. Chains that
            would flip or crop one without the other are then refused.
        workers: Processes. With 0, it runs in this one.
        scheduler: The address of a Dask cluster to run on instead.
        storage_options: Passed to fsspec.
        allow_pickle: Load pickled members, which can run any code.
    """
    from ocl_data.columns.compute import Compute  # These import torch, which takes seconds.
    from ocl_data.loading.fields import fields_to_read

    store, folder = Store(storage_options), urls.normalise(url)
    found = find_transform(transform)
    split = manifest.require(store, folder)
    settings, declared = dict(found.settings), _chain_kinds(found.settings, split)
    if refresh:
        column = require_column(split, folder, name)
        settings |= _recorded_settings(column, name, found.label)
        declared |= column.kinds
    given = {
        "fields": fields,
        "version": version,
        "batch_size": batch_size,
        "frame_fields": frame_fields,
        "metadata_fields": metadata_fields,
        "aligned_with": aligned_with,
    }
    settings |= {key: value for key, value in given.items() if value is not None}
    compute = Compute(name, found.transform, settings.get("batch_size"), device)
    read = names(settings.get("fields") or fields_to_read(compute.steps)) or None
    frames, undecoded = (names(settings.get(key) or ()) for key in ("frame_fields", "undecoded"))
    metadata = None if (chosen := settings.get("metadata_fields")) is None else names(chosen)
    # An empty version is what an unset shell variable gives, and must not count as equal.
    version = None if settings.get("version") in (None, "") else str(settings["version"])
    identity = None
    if version or found.is_shipped:
        what = found.digest or (found.label and _short_name(found.label))
        is_batched = compute.batch_size is not None
        identity = digest_of(version, what, read, frames, metadata, undecoded, is_batched)
    record = {
        "transform": found.label,
        "version": version,
        "batch_size": compute.batch_size,
        "aligned_with": settings.get("aligned_with"),
    }
    derivation = Derivation(
        compute,
        read,
        identity,
        kinds={field: Kind.parse(kind) for field, kind in {**declared, **(kinds or {})}.items()},
        frame_fields=frames,
        metadata_fields=metadata,
        undecoded=undecoded,
        record=record,
        limits=Limits(allow_pickle=allow_pickle),
    )
    return derive_column(store, folder, name, derivation, Executor(workers, scheduler), refresh)

"""`derive`: from a function or a YAML chain to a stored column."""

import io
import logging
import pkgutil
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf

from hydra_plugins.ocl_data_configs import CONFIGS
from ocl_data.columns.change import open_for_change
from ocl_data.columns.writing import Derivation, derive_column, open_column
from ocl_data.config import mistakes
from ocl_data.config.compose import instantiate, shipped
from ocl_data.convert.executors import Executor
from ocl_data.convert.formats.text import decode_text
from ocl_data.errors import ConfigError, require_known, suggest
from ocl_data.shards.limits import Limits
from ocl_data.storage import Store, urls
from ocl_data.types import Url, names

if TYPE_CHECKING:
    from ocl_data.steps.base import Transform

log = logging.getLogger(__name__)
_SETTINGS = {
    "fields": mistakes.NAMES,
    "batch_size": (int | None, "a whole number"),
    "frame_fields": mistakes.NAMES,
    "metadata_fields": mistakes.NAMES,
    "aligned_with": (str | None, "the name of a field"),
}


def _load_chain(name: str) -> tuple[dict[str, Any], str]:
    path = Path(CONFIGS, "derive", f"{name}.yaml") if name in shipped("derive") else Path(name)
    if not path.is_file():
        raise ConfigError(
            f"{name!r} is no YAML file, no module:function, and none of {list(shipped('derive'))}."
            + suggest(name, shipped("derive"))
        )
    text = decode_text(path.read_bytes(), str(path))
    try:
        config = OmegaConf.load(io.StringIO(text))
    except mistakes.UNLOADABLE as error:
        raise mistakes.unloadable(str(path), error) from None
    if not isinstance(config, DictConfig):
        raise ConfigError(f"{path} must map names to steps, at its top or under `transforms`.")
    whole = config if "transforms" in config else OmegaConf.create({"transforms": config})
    try:
        built: dict[str, Any] = instantiate(whole)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error
    require_known(path, map(str, built), ("transforms", "undecoded", *_SETTINGS))
    for key, expected in (_SETTINGS | {"undecoded": mistakes.NAMES}).items():
        mistakes.require_type(f"{path}: `{key}`", built.get(key), *expected)
    steps = built["transforms"]
    if not steps or (isinstance(steps, dict) and all(step is None for step in steps.values())):
        raise ConfigError(f"{path} has no steps. Map names to steps, each with a `_target_`.")
    return built, text


def _resolve(transform: Any) -> tuple[Any, str | None, dict[str, Any], str]:
    """The function or chain, the name to record for it, and a YAML file's settings and text."""
    given, settings, text = transform, dict[str, Any](), ""
    if not isinstance(transform, str | Path):
        name = f"{getattr(given, '__module__', '')}:{getattr(given, '__qualname__', '<>')}"
        label = None if "<" in name or name.startswith("__main__") else name
    elif ":" in (label := str(transform)) and not Path(label).exists():
        try:
            given = pkgutil.resolve_name(label)
        except Exception as error:  # The user's module may raise anything.
            raise ConfigError(
                f"Cannot import {label!r} ({mistakes.import_problem(error)}). Write it as "
                "module:function, for a module that Python can import."
            ) from error
    else:
        settings, text = _load_chain(label)
        given = settings.pop("transforms")
    if not (callable(given) or isinstance(given, Mapping | list | tuple)):
        raise ConfigError(f"{transform!r} is a {type(given).__name__}. Name a function or a chain.")
    return given, label, settings, text


def derive(
    url: Url,
    name: str,
    transform: Callable[..., Any] | Mapping[str, "Transform"] | Url,
    *,
    fields: Sequence[str] | None = None,
    refresh: bool = False,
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

    Deriving again replaces that column alone. A stopped run goes on where it was.

    Args:
        url: The split's folder.
        name: The column's name.
        transform: A function from a sample to a dict of new fields, or its "module:function"; or
            a chain of one-to-one steps, as a dict, a YAML file or the name of a shipped one.
        fields: What it reads. By default, what a chain declares, else all fields of the base.
        refresh: Compute only the stale rows, with the settings that the column records. A
            transform with other code, settings or weights is refused. If that cannot be told,
            all rows are computed, with a warning.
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
    from ocl_data.columns.refreshing import Identity, is_named_otherwise
    from ocl_data.loading.fields import fields_to_read

    store, folder = Store(storage_options), urls.normalise(url)
    given, label, settings, text = _resolve(transform)
    undecoded = names(settings.get("undecoded") or ())
    values = fields, batch_size, frame_fields, metadata_fields, aligned_with
    settings |= {k: v for k, v in zip(_SETTINGS, values, strict=True) if v is not None}
    if refresh:
        column = open_column(store, folder, name).manifest.columns[name]
        old = column.derived
        settings = {key: old.get(key) for key in _SETTINGS} | {
            "frame_fields": column.frame_fields,
            "metadata_fields": column.metadata_fields,
            "batch_size": batch_size or old.get("batch_size"),
        }
    compute = Compute(name, given, settings.get("batch_size"), device)
    declared = () if refresh else fields_to_read(compute.steps)
    read = names(settings.get("fields") or declared) or None
    identity = Identity((compute.is_chain, *(step.transform for step in compute.steps)))
    record = identity.record()
    if refresh:
        reason = identity.why_incomparable(old)
        if is_named_otherwise(old, given, label, text) if reason else not identity.matches(old):
            raise ConfigError(
                f"The column {name!r} was derived with {old['transform'] or 'a function'}, whose "
                "code, settings or weights were other than those given now. Refresh it with the "
                "same, or derive it whole by leaving out `refresh`. Every global and attribute "
                "that it uses counts, even a start time or a counter, and so does all of an "
                "object that it keeps or hands on."
            )
        label = old.get("transform")
        if not reason:
            record = {key: old[key] for key in ("identity", "earlier_identities") if key in old}
        else:
            table = open_for_change(store, folder)
            if not table.indexes[name].arrays["stale"].any():
                return table.manifest.fingerprint
            log.warning("Computing all rows of %r, not only the stale ones, as %s.", name, reason)
            refresh = False
    metadata = settings.get("metadata_fields")
    record = {"transform": label, **record, "batch_size": compute.batch_size}
    derivation = Derivation(
        compute,
        read,
        f"{record['identity'] or uuid.uuid4().hex} {device} {read} {sorted(settings.items())}",
        names(settings.get("frame_fields") or ()),
        None if metadata is None else names(metadata),
        record | {"aligned_with": settings.get("aligned_with")},
        Limits(allow_pickle=allow_pickle),
        undecoded,
    )
    with identity.running():
        return derive_column(store, folder, name, derivation, Executor(workers, scheduler), refresh)

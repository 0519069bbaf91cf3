"""`derive`: from a function or a YAML chain to a stored column."""

import logging
import pkgutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from omegaconf import DictConfig, OmegaConf

from hydra_plugins.ocl_data_configs import CONFIGS
from ocl_data.columns.change import open_for_change
from ocl_data.columns.refreshing import Identity, is_named_otherwise, refusal
from ocl_data.columns.writing import Derivation, derive_column, recorded
from ocl_data.config.compose import instantiate, shipped
from ocl_data.convert.executors import Executor
from ocl_data.convert.text import decode_text
from ocl_data.errors import ConfigError, require_positive, suggest
from ocl_data.loading.chain import Step, apply_steps, may_draw, named_steps
from ocl_data.loading.collate import collate, map_leaves
from ocl_data.loading.fields import fields_to_read
from ocl_data.loading.monitor import Monitor
from ocl_data.loading.randomness import Generators, isolated, reseed
from ocl_data.plan.seeds import derive_seed
from ocl_data.shards.limits import Limits
from ocl_data.storage import urls
from ocl_data.storage.store import Store
from ocl_data.transforms.base import Transform
from ocl_data.transforms.context import Context
from ocl_data.transforms.functions import Map
from ocl_data.transforms.streams import batched
from ocl_data.types import Sample, Url, names

log = logging.getLogger(__name__)
_SETTINGS = ("fields", "batch_size", "frame_fields", "metadata_fields", "aligned_with")


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(v, torch.Tensor) and v.ndim for v in value)


@dataclass(frozen=True)
class _Compute:
    """Runs steps as evaluation would. Its results are the entries that the steps added."""

    steps: Sequence[Step]
    batch_size: int | None
    device: str | None
    is_chain: bool

    def _added(self, before: Sample, after: Sample) -> Sample:
        """A chain may work on its inputs on the way. A function's changes to them are errors."""
        return {
            k: v
            for k, v in after.items()
            if k not in before or not (self.is_chain or v is before[k])
        }

    def _group(self, samples: list[Sample], monitor: Monitor) -> list[Sample]:
        made = []
        for sample in samples:
            reseed(derive_seed(sample["__key__"]))
            made.append(
                apply_steps(
                    [s for s in self.steps if not s.transform.is_batch_transform], sample, monitor
                )
            )
        results = list(map(self._added, samples, made))
        if not (steps := [step for step in self.steps if step.transform.is_batch_transform]):
            return results
        batch = collate(made, pad=False)
        batch = map_leaves(batch, lambda v: v.to(self.device) if isinstance(v, torch.Tensor) else v)
        with torch.no_grad():
            added = self._added(batch, apply_steps(steps, batch, monitor))
        transposed = any(map(_is_tensor_list, batch.values()))
        for name, values in added.items():
            if (
                transposed
                and _is_tensor_list(values)
                and {len(v) for v in values} == {len(samples)}
            ):
                raise ConfigError(
                    f"The list {name!r} may hold a tensor per sample or, as the batch's own lists "
                    "do, per position. Stack it into one tensor with the samples first."
                )
            if not hasattr(values, "__len__") or len(values) != len(samples):
                raise ConfigError(
                    f"{name!r} must have one entry for each of the batch's {len(samples)} samples."
                )
        return [result | {k: v[n] for k, v in added.items()} for n, result in enumerate(results)]

    def __call__(self, samples: Iterable[Sample], shard: str) -> Iterator[Sample]:
        monitor = Monitor()
        monitor.origins.note_reading("", shard)
        groups = (self._group(group, monitor) for group in batched(samples, self.batch_size or 1))
        context = Context(0, 0, training=False, shuffle=False)
        generators = Generators(may_draw(self.steps))
        for group in isolated(context, lambda: groups, generators):
            yield from group


def _load_chain(name: str) -> tuple[dict[str, Any], str]:
    path = Path(CONFIGS, "derive", f"{name}.yaml") if name in shipped("derive") else Path(name)
    if not path.is_file():
        raise ConfigError(
            f"{name!r} is no YAML file, no module:function, and none of {list(shipped('derive'))}."
            + suggest(name, shipped("derive"))
        )
    text = decode_text(path.read_bytes(), str(path))
    try:
        config = OmegaConf.create(text)
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML. Correct it: {error}") from None
    if not isinstance(config, DictConfig):
        raise ConfigError(f"{path} must map names to steps, at its top or under `transforms`.")
    built: dict[str, Any] = instantiate(
        config if "transforms" in config else OmegaConf.create({"transforms": config})
    )
    for key in set(built) - {"transforms", *_SETTINGS}:
        raise ConfigError(
            f"{path} takes transforms and {_SETTINGS}, not {key!r}.{suggest(key, _SETTINGS)}"
        )
    return built, text


def _import(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Cannot import {name!r} ({error}). Write it as module:function."
        ) from error


def _import_name(function: Any) -> str | None:
    name = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '<>')}"
    return None if "<" in name or name.startswith("__main__") else name


def _check_device(device: str | None) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"Cannot use the device {device!r} ({cause}). Try 'cpu'.") from None


def derive(
    url: Url,
    name: str,
    transform: Callable[..., Any] | Mapping[str, Transform] | Url,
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
    store, folder, chain = Store(storage_options), urls.normalise(url), dict[str, Any]()
    spelled, text = _import_name(transform), ""
    given: Any = transform
    if isinstance(transform, str | Path):
        spelled = str(transform)
        if ":" in spelled and not Path(spelled).exists():
            given = _import(spelled)
        else:
            chain, text = _load_chain(spelled)
            given = chain.pop("transforms")
    if not (callable(given) or isinstance(given, Mapping | list | tuple)):
        raise ConfigError(f"{transform!r} is a {type(given).__name__}. Name a function or a chain.")
    values = fields, batch_size, frame_fields, metadata_fields, aligned_with
    settings: dict[str, Any] = chain | {
        key: value for key, value in zip(_SETTINGS, values, strict=True) if value is not None
    }
    if refresh:
        old = recorded(store, folder, name)
        settings = {key: old.get(key) for key in _SETTINGS} | {
            "batch_size": batch_size or old.get("batch_size")
        }
    size = settings.get("batch_size")
    require_positive(batch_size=size)
    _check_device(device)
    is_chain = isinstance(given, Transform) or not callable(given)
    steps = named_steps(
        [given]
        if isinstance(given, Transform)
        else given
        if is_chain
        else {name: Map(given, [], bool(size))}
    )
    for step in steps:
        if not step.transform.one_to_one:
            raise ConfigError(f"The {step} is not one-to-one, and a column has one row per sample.")
    read = names(settings.get("fields") or (() if refresh else fields_to_read(steps))) or None
    compute = _Compute(steps, size, device, is_chain)
    identity = Identity((is_chain, *(step.transform for step in steps)))
    record = identity.record()
    if refresh:
        doubt = identity.doubt(old)
        if is_named_otherwise(old, given, spelled, text) if doubt else not identity.matches(old):
            raise refusal(name, old)
        spelled = old.get("transform")
        if not doubt:
            record = {key: old[key] for key in ("identity", "earlier_identities") if key in old}
        else:
            table = open_for_change(store, folder)
            if not table.indexes[name].arrays["stale"].any():
                return table.manifest.fingerprint
            log.warning("Computing all rows of %r, not only the stale ones, as %s.", name, doubt)
            refresh = False
    metadata = settings.get("metadata_fields")
    record = {"transform": spelled, **record, "batch_size": size}
    derivation = Derivation(
        compute,
        read,
        f"{record['identity'] or uuid.uuid4().hex} {device} {read} {sorted(settings.items())}",
        names(settings.get("frame_fields") or ()),
        None if metadata is None else names(metadata),
        record | {"aligned_with": settings.get("aligned_with")},
        Limits(allow_pickle=allow_pickle),
    )
    with identity.running():
        return derive_column(store, folder, name, derivation, Executor(workers, scheduler), refresh)

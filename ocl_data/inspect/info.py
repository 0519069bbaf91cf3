"""What `ocl-data info`, `preview` and `profile` find out about shards and configs."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ocl_data import preprocessing as P
from ocl_data.config.compose import from_config
from ocl_data.datasets.module import SPLITS, WebdatasetDataModule
from ocl_data.errors import ConfigError, NotFoundError
from ocl_data.inspect.cards import Card, Hints, card, samples_of
from ocl_data.inspect.profile import Profile, profile
from ocl_data.transforms.base import get_field


def _module(overrides: Sequence[str]) -> WebdatasetDataModule:
    module: Any = from_config(*overrides)
    if not isinstance(module, WebdatasetDataModule):
        raise ConfigError(f"This needs a WebdatasetDataModule, not a {type(module).__name__}.")
    return module


def _names(module: WebdatasetDataModule, only: str | None, order: Sequence[str]) -> list[str]:
    """Splits and named sets. `val` stands for all of its sets."""
    if only:
        return (list(module._sets(only)) if only in SPLITS else []) or [only]
    return [name for split in order for name in module._sets(split)]


def _split(module: WebdatasetDataModule, name: str | None, order: Sequence[str]) -> str:
    return _names(module, name, order)[0]


def config_info(overrides: Sequence[str], only: str | None) -> dict[str, Any]:
    """Per split: its shards, how its epochs run, and the batch that the model gets."""
    module, found, absent = _module(overrides), dict[str, Any](), list[Exception]()
    for name in _names(module, only, SPLITS):
        try:
            split = module._open(name)
            loader, specs = module._side_loader(name), module.element_spec(name)
            if module._specs[name == "train"]:
                module._check_spec(name, next(iter(loader)))
        except NotFoundError as error:
            absent.append(error)
            found[name] = {"error": str(error)}
            continue
        found[name] = {
            "stored": list(filter(None, (one.source.summary() for one in split.inputs))),
            "fingerprint": split.fingerprint,
            "planned": loader.planned,
            "streamed_because": split.streamed_because,
            "samples": split.size,
            "batches": len(loader) if hasattr(loader, "__len__") else None,
            "batch": {field: spec._asdict() for field, spec in specs.items()},
        }
    if len(absent) == len(found):
        raise absent[0]
    return found


def _functions(function: Any) -> Iterator[Any]:
    inner = getattr(function, "transforms", None)  # As in torchvision's Compose.
    yield from itertools.chain(*map(_functions, inner)) if isinstance(inner, list) else [function]


def _hints(steps: Sequence[Any]) -> Hints:
    """Normalisations and box formats, followed through renames."""
    hints = Hints()
    for step in steps:
        by_field = getattr(step, "transforms", None)
        for name, chain in by_field.items() if isinstance(by_field, dict) else ():
            for function in _functions(chain):
                mean, std = getattr(function, "mean", None), getattr(function, "std", None)
                if not (mean is None and std is None) and not isinstance(function, P.Denormalize):
                    values = (
                        np.ravel(0 if mean is None else mean),
                        np.ravel(1 if std is None else std),
                    )
                    hints.statistics[name] = values[0].tolist(), values[1].tolist()
        for function in _functions(getattr(step, "transform", None)):
            if isinstance(function, P.CanonicalizeBboxes):
                hints.box_formats[function.key] = "xyxy"
            elif isinstance(function, P.AddBBoxFromInstanceMasks):
                hints.box_formats[function.target_box_key] = "cxcywh"
            elif isinstance(function, P.RenameFields):
                tables: list[dict[str, Any]] = [hints.statistics, hints.box_formats]
                for known in tables:
                    known.update({t: known[s] for s, t in function.mapping.items() if s in known})
    return hints


def config_cards(
    overrides: Sequence[str], name: str | None, count: int, fields: Sequence[str] | None = None
) -> list[Card]:
    """After all chains, in batches of one where possible, so that no padding hides a sample."""
    module = _module(overrides)
    name = _split(module, name, ("val", "train", "test"))
    hints = _hints(
        [step.transform for step in (*module._open(name).all_steps, *module._device_steps)]
    )
    loader = module._side_loader(name, 1)
    batches = (module.apply_device_transforms(b, training=name == "train") for b in loader)
    samples = itertools.islice(itertools.chain.from_iterable(map(samples_of, batches)), count)
    if fields:
        return [card({f: get_field(s, f) for f in ("__key__", *fields)}, hints) for s in samples]
    return [card(sample, hints) for sample in samples]


def config_profile(overrides: Sequence[str], name: str | None, batches: int) -> Profile:
    module = _module(overrides)
    split = _split(module, name, SPLITS)
    module._open(split)
    return profile(
        lambda workers, timings: module._side_loader(split, None, workers, timings),
        lambda batch: module.apply_device_transforms(batch, training=split == "train"),
        module.num_workers,
        batches,
    )

"""What `ocl-data info` reports of a config. For shards alone, see `shards.summary`."""

from collections.abc import Sequence
from typing import Any

from ocl_data.config.compose import from_config
from ocl_data.datasets.module import SPLITS, WebdatasetDataModule
from ocl_data.errors import ConfigError, NotFoundError


def find_splits(
    overrides: Sequence[str], only: str | None, order: Sequence[str] = SPLITS
) -> tuple[WebdatasetDataModule, list[str]]:
    """A config's DataModule, and its splits and named sets. `only="val"` gives all `val` sets."""
    module: Any = from_config(*overrides)
    if not isinstance(module, WebdatasetDataModule):
        raise ConfigError(f"This needs a WebdatasetDataModule, not a {type(module).__name__}.")
    if only:
        return module, (list(module._sets(only)) if only in SPLITS else []) or [only]
    return module, [name for split in order for name in module._sets(split)]


def config_info(overrides: Sequence[str], only: str | None) -> dict[str, Any]:
    """Per split: its shards, how its epochs run, and the batch that the model gets."""
    module, names = find_splits(overrides, only)
    found, absent = dict[str, Any](), list[Exception]()
    for name in names:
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

"""What `ocl-data info` reports of a config. For shards alone, see `shards.summary`."""

from collections.abc import Sequence
from typing import Any

from ocl_data.config.compose import from_config
from ocl_data.datasets.dummy import DummyDataModule
from ocl_data.datasets.module import SPLITS, WebdatasetDataModule
from ocl_data.errors import ConfigError, NotFoundError, require_choice
from ocl_data.inspect.kinds import with_kinds
from ocl_data.loading import spec


def find_splits(
    overrides: Sequence[str], only: str | None, order: Sequence[str] = SPLITS
) -> tuple[WebdatasetDataModule, list[str]]:
    """A config's DataModule, and its splits and named sets. `only="val"` gives all `val` sets."""
    return splits_of(from_config(*overrides), only, order)


def splits_of(
    module: object, only: str | None, order: Sequence[str] = SPLITS
) -> tuple[WebdatasetDataModule, list[str]]:
    if not isinstance(module, WebdatasetDataModule):
        raise ConfigError(f"This needs a WebdatasetDataModule, not a {type(module).__name__}.")
    if only:
        return module, (list(module._sets(only)) if only in SPLITS else []) or [only]
    return module, [name for split in order for name in module._sets(split)]


def dummy_batches(module: DummyDataModule, split: str) -> Sequence[Any]:
    require_choice("--split", split, SPLITS)
    batches: Sequence[Any] = getattr(module, f"{split}_dataloader")()
    return batches


def _dummy_info(module: DummyDataModule, split: str) -> dict[str, Any]:
    batches = dummy_batches(module, split)
    specs = spec.merge([spec.spec_of(batch) for batch in batches]) if batches else {}
    return {
        "stored": [],
        "generated": True,
        "samples": getattr(module, f"{split}_size"),
        "batches": len(batches),
        "batch": {field: one._asdict() for field, one in specs.items()},
    }


def config_info(overrides: Sequence[str], only: str | None) -> dict[str, Any]:
    """Per split: its shards, how its epochs run, and the batch that the model gets."""
    made: object = from_config(*overrides)
    if isinstance(made, DummyDataModule):
        return {split: _dummy_info(made, split) for split in ([only] if only else SPLITS)}
    module, names = splits_of(made, only)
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
        stored = [(one.source.summary(), one.source.kinds()) for one in split.inputs]
        found[name] = {
            "stored": [with_kinds(summary, kinds) for summary, kinds in stored if summary],
            "fingerprint": split.fingerprint,
            "planned": loader.planned,
            "streamed_because": split.streamed_because,
            "samples": split.size,
            "batches": len(loader) if hasattr(loader, "__len__") else None,
            "batch": {field: one._asdict() for field, one in specs.items()},
            "kinds": {
                f: str(i.kind) for f, i in split.batch_fields.items() if i.kind and f in specs
            },
        }
    if len(absent) == len(found):
        raise absent[0]
    return found

"""The samples that a config gives the model, made ready for `ocl-data preview`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ocl_data import preprocessing as P
from ocl_data.inspect.cards import Card, Hints, card
from ocl_data.inspect.info import find_splits
from ocl_data.transforms.base import get_field


def _row(batch: Any, number: int) -> Any:
    """One sample of a collated batch."""
    if isinstance(batch, Mapping):
        return {name: _row(value, number) for name, value in batch.items() if name != "batch_size"}
    if isinstance(batch, list) and batch and hasattr(batch[0], "shape"):  # A transposed list.
        return [_row(column, number).tolist() for column in batch]
    indexable = isinstance(batch, list) or bool(getattr(batch, "shape", ()))
    return batch[number] if indexable and number < len(batch) else batch


def _functions(function: Any) -> Iterator[Any]:
    inner = getattr(function, "transforms", None)  # As in torchvision's Compose.
    yield from itertools.chain(*map(_functions, inner)) if isinstance(inner, list) else [function]


def _hints(steps: Sequence[Any]) -> Hints:
    """The normalisation and box format that the steps leave in each field, also if renamed."""
    hints = Hints()
    for step in steps:
        by_field = getattr(step, "transforms", None)
        for name, chain in by_field.items() if isinstance(by_field, dict) else ():
            for function in _functions(chain):
                mean, std = getattr(function, "mean", None), getattr(function, "std", None)
                if not (mean is None and std is None) and not isinstance(function, P.Denormalize):
                    hints.statistics[name] = (
                        np.ravel(0 if mean is None else mean).tolist(),
                        np.ravel(1 if std is None else std).tolist(),
                    )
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
    overrides: Sequence[str], only: str | None, count: int, fields: Sequence[str] | None = None
) -> list[Card]:
    """After all chains, in batches of one where possible, so that no padding hides a sample."""
    module, names = find_splits(overrides, only, ("val", "train", "test"))
    name = names[0]
    steps = *module._open(name).all_steps, *module._device_steps
    hints = _hints([step.transform for step in steps])
    loader = module._side_loader(name, 1)
    batches = (module.apply_device_transforms(b, training=name == "train") for b in loader)
    rows = (_row(batch, n) for batch in batches for n in range(int(batch.get("batch_size", 1))))
    samples = itertools.islice(rows, count)
    if fields:
        return [card({f: get_field(s, f) for f in ("__key__", *fields)}, hints) for s in samples]
    return [card(sample, hints) for sample in samples]

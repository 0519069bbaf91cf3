"""The samples that a config gives the model, made ready for `ocl-data preview`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ocl_data import preprocessing as P
from ocl_data.config.compose import from_config
from ocl_data.datasets.dummy import DummyDataModule
from ocl_data.inspect.cards import Card, Hints, card
from ocl_data.inspect.info import dummy_batches, splits_of
from ocl_data.inspect.layouts import BoxFormat, Names, class_names, common_entries
from ocl_data.loading.mask_notes import KINDS, SHAPES
from ocl_data.steps.base import get_field
from ocl_data.types import Kind

_DUMMY_KINDS = {"image": Kind("image"), "mask": Kind("planes")}


def _row(batch: Any, number: int) -> Any:
    """One sample of a collated batch."""
    if isinstance(batch, Mapping):
        fields = (name for name in batch if name not in ("batch_size", KINDS, SHAPES))
        return {name: _row(batch[name], number) for name in fields}
    if isinstance(batch, list) and batch and hasattr(batch[0], "shape"):  # A transposed list.
        return [_row(column, number).tolist() for column in batch]
    indexable = isinstance(batch, list) or bool(getattr(batch, "shape", ()))
    return batch[number] if indexable and number < len(batch) else batch


def _functions(function: Any) -> Iterator[Any]:
    inner = getattr(function, "transforms", None)  # As in torchvision's Compose.
    yield from itertools.chain(*map(_functions, inner)) if isinstance(inner, list) else [function]


def _is_own(function: Any) -> bool:
    """A user's own function may map class ids to others, which the stored names would misname."""
    kind = type(function)
    return kind.__name__ == "Lambda" or not kind.__module__.startswith(("ocl_data", "torchvision"))


def _keeps_ids(function: Any) -> bool:
    if isinstance(function, P.PrepareMask):
        return function.kind == "dense"
    if type(function).__module__.startswith("torchvision"):
        return not _is_own(function)
    return isinstance(function, P.DenseMaskToTensor | P.ResizeNearestExact | P.CheckFormat)


def _filled_masks(function: Any, names: Names) -> Names:
    """The fields that a step fills with class ids, each with the names of those."""
    things = names.get("instance_class") or names.get("instance_category", {})
    if isinstance(function, P.PrepareInstanceMasks):
        return {"instance_mask": things, "segmentation_mask": things}
    if isinstance(function, P.InstanceMasksToDenseMasks):
        key = function.category_key
        found = things if key == "instance_category" else names.get(key, {})
        return {function.instance_mask_key: found}
    if isinstance(function, P.AddSegmentationMaskFromInstanceMask):
        return {function.target_key: names.get(function.instance_mask_key, {})}
    if isinstance(function, P.VOCInstanceMasksToDenseMasks):
        found = names.get(function.class_mask_key, {})
        return {function.instance_mask_key: found, function.classes_key: found}
    if isinstance(function, P.MergeCocoThingsAndStuff):
        stuff = names.get(function.stuff_key, {})
        return {function.output_key: stuff | names.get(function.things_key, {})}
    if isinstance(function, P.ConvertCocoStuff164kMasks):
        stored = names.get(function.stuffthings_key, {})
        return {function.output_key: {n + 1: name for n, name in stored.items()}}
    return {}


def _hints(steps: Sequence[Any], names: Names) -> Hints:
    """The normalisation, box format and class names that the steps leave in each field."""
    hints = Hints(names=names)
    for step in steps:
        by_field = getattr(step, "transforms", None)
        for name, chain in by_field.items() if isinstance(by_field, dict) else ():
            for function in _functions(chain):
                if not _keeps_ids(function):
                    names.pop(name, None)
                mean, std = getattr(function, "mean", None), getattr(function, "std", None)
                if not (mean is None and std is None) and not isinstance(function, P.Denormalize):
                    hints.statistics[name] = (
                        np.ravel(0 if mean is None else mean).tolist(),
                        np.ravel(1 if std is None else std).tolist(),
                    )
        for function in _functions(getattr(step, "transform", None)):
            if function is not None and _is_own(function):
                for name in getattr(step, "fields", None) or list(names):
                    names.pop(name, None)
            for name, table in _filled_masks(function, names).items():
                names[name] = {n: text for n, text in table.items() if n}  # 0 is the background.
            if isinstance(function, P.CanonicalizeBboxes):
                before = hints.box_formats.get(function.key, BoxFormat())
                hints.box_formats[function.key] = before._replace(order="xyxy")
            elif isinstance(function, P.RescaleBboxes):
                hints.box_formats[function.key] = BoxFormat("xyxy")
            elif isinstance(function, P.AddBBoxFromInstanceMasks):
                hints.box_formats[function.target_box_key] = BoxFormat("cxcywh", is_relative=True)
            elif isinstance(function, P.RenameFields):
                names.update({source: {} for source in function.mapping if source not in names})
                tables: list[dict[str, Any]] = [hints.statistics, hints.box_formats, names]
                for known in tables:
                    known.update({t: known[s] for s, t in function.mapping.items() if s in known})
    return hints


def normalisation(steps: Sequence[Any]) -> dict[str, tuple[Sequence[float], Sequence[float]]]:
    """The mean and the deviation by which the steps normalise each field."""
    return _hints(steps, {}).statistics


def _batches(made: object, only: str | None) -> tuple[Iterable[Any], Hints]:
    if isinstance(made, DummyDataModule):
        chain = made.train_transforms if only == "train" else made.eval_transforms
        hints = _hints(chain, {})
        hints.kinds = {n: _DUMMY_KINDS[t] for n, t in made.data_types.items() if t in _DUMMY_KINDS}
        return dummy_batches(made, only or "val"), hints
    module, names = splits_of(made, only, ("val", "train", "test"))
    name = names[0]
    split = module._open(name, finished=True)
    catalogs = [getattr(one.source, "_catalog", None) for one in split.inputs]  # Only of shards.
    sources = [t.manifest.source for one in catalogs if one is not None for t in one.tables]
    labels = {} if None in catalogs else common_entries([s.get("labels", {}) for s in sources])
    steps = *split.all_steps, *module._device_steps
    hints = _hints([step.transform for step in steps], class_names(labels))
    hints.kinds = {field: info.kind for field, info in split.batch_fields.items() if info.kind}
    hints.per_frame = [field for field, info in split.batch_fields.items() if info.per_frame]
    loader = module._side_loader(name, 1)
    return (module.apply_device_transforms(b, training=name == "train") for b in loader), hints


def config_cards(
    overrides: Sequence[str],
    only: str | None,
    count: int,
    fields: Sequence[str] | None = None,
    given: Mapping[str, Kind] | None = None,
) -> list[Card]:
    """After all chains, in batches of one where possible, so that no padding hides a sample."""
    batches, hints = _batches(from_config(*overrides), only)
    hints.kinds |= given or {}
    rows = (_row(batch, n) for batch in batches for n in range(int(batch.get("batch_size", 1))))
    samples = itertools.islice(rows, count)
    if fields:
        return [card({f: get_field(s, f) for f in ("__key__", *fields)}, hints) for s in samples]
    return [card(sample, hints) for sample in samples]

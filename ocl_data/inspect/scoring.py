"""What `ocl-data score` reports: saved predictions under each protocol that fits a split."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ocl_data.errors import ConfigError, DataError, MissingFieldError, require_known
from ocl_data.inspect.info import find_splits
from ocl_data.inspect.predictions import Predictions
from ocl_data.metrics import PROTOCOLS, ObjectDiscovery
from ocl_data.runtime.progress import progress_bar
from ocl_data.types import Sample


def _batches(name: str, overrides: Sequence[str], split: str) -> Iterator[Sample]:
    """Of one sample each, so that predictions may differ in their numbers of slots and frames."""
    module, sets = find_splits([f"recipe={name}", *overrides, "dataset.eval_batch_size=1"], split)
    if len(sets) > 1:
        raise ConfigError(f"There are several sets: {sets}. Name one with --split.")
    loader = module._side_loader(sets[0], workers=module._running.num_workers)
    with progress_bar(name, module._open(sets[0]).size) as advance:
        for batch in loader:
            yield batch
            advance(1)


def _scored(
    name: str, batches: Iterator[Sample], predictions: Predictions, partial: bool
) -> dict[str, Any]:
    metric, scored, total = ObjectDiscovery(name), 0, 0
    for batch in batches:
        [key], total = batch["__key__"], total + 1
        frames = batch["frame_index"][0] if "frame_index" in batch else None
        if (slots := predictions.of(key, frames)) is not None:
            try:
                metric.update(slots[None], batch)
            except ConfigError as error:
                raise DataError(f"{key!r} in {predictions.path}, for {name}: {error}") from None
            scored += 1
        elif not partial:
            raise DataError(
                f"{predictions.path} has no masks for the sample {key!r}. Its keys are like "
                f"{min(predictions.keys)!r}. Add it, or score only those it has with --partial."
            )
    if not scored:
        raise DataError(
            f"No key of {predictions.path}, such as {min(predictions.keys)!r}, is that of a "
            "sample in this split. Check the dataset and --split."
        )
    scores = {score: value.item() for score, value in metric.compute().items()}
    return {"scores": scores, "scored": scored, "samples": total}


def score(
    path: Path, overrides: Sequence[str], split: str, only: Sequence[str], partial: bool
) -> dict[str, Any]:
    """`protocols` has the scores, and `unfit` the reason for each protocol that was left out."""
    require_known("--protocol", only, PROTOCOLS)
    if any(override.lstrip("+").startswith("recipe=") for override in overrides):
        raise ConfigError("Each protocol brings its recipe. Choose one with --protocol instead.")
    predictions, found, unfit = Predictions(path), {}, {}
    for name in only or [n for n, p in PROTOCOLS.items() if p.video == predictions.of_videos]:
        try:
            found[name] = _scored(name, _batches(name, overrides, split), predictions, partial)
        except (MissingFieldError, ConfigError) as error:
            if only:
                raise
            unfit[name] = str(error)
    if not found:
        reasons = {reason: name for name, reason in reversed(unfit.items())}
        listed = "".join(f"\n  {name}: {reason}" for reason, name in reversed(reasons.items()))
        kind = "videos, T,K,h,w" if predictions.of_videos else "images, K,h,w"
        raise ConfigError(
            "No protocol fits these predictions and this split. By their number of axes, they are "
            f"of {kind}.{listed}"
        )
    return {
        "protocols": found,
        "unfit": unfit,
        "unused": sorted(predictions.keys - predictions.used),
    }

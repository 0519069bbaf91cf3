"""What the DataModule has to know and say under Lightning."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ocl_data.datasets.trainers import fit_loop
from ocl_data.loading.chain import Step
from ocl_data.loading.loader import Loader

log = logging.getLogger(__name__)


def warn_of_rounding(split: str, size: int | None, world: int) -> None:
    """Warn that `self.log(sync_dist=True)` is slightly off when ranks hold unequal counts."""
    if world > 1 and (size is None or size % world):
        log.warning(
            "The %s split does not divide evenly among %d ranks. Lightning rounds the mean sample "
            "count of ranks down, which inflates `self.log(..., sync_dist=True)` a little. For an "
            "exact mean, pass it batch_size=float(batch['batch_size']), or use torchmetrics.",
            *(split, world),
        )


def wrapping(trainer: Any, loader: Loader | None) -> dict[str, bool]:
    """An entry for the saved state, if the trainer has the loader only inside another iterable."""
    combined = fit_loop.combined_loader(trainer) if trainer and loader is not None else None
    if combined is None or loader is None:
        return {}
    held = (one._options.progress for one in combined.flattened if isinstance(one, Loader))
    return {} if loader._options.progress in held else {"wrapped": True}


def warn_if_wrapped(state: Mapping[str, Any]) -> None:
    if state.get("wrapped") and state["step"]:
        warnings.warn(
            f"The checkpoint is from step {state['step']} of epoch {state['epoch']}, and Lightning "
            "had the loader only inside another iterable. If that one reads ahead or regroups "
            "batches, this resume skips or repeats some. Return the loader itself from "
            "`train_dataloader`, and change batches with a step.",
            stacklevel=2,
        )


def map_own(loaders: Any, batch: Any, steps: Sequence[Step], run: Callable[[Any], Any]) -> Any:
    """With several training loaders, `run` only the batches of those that have these steps."""

    def of_one(loader: Any, part: Any) -> Any:
        if isinstance(loader, Mapping):
            return {name: of_one(one, part[name]) for name, one in loader.items()}
        if isinstance(loader, list | tuple):
            return type(part)(map(of_one, loader, part))
        own = isinstance(loader, Loader) and loader._split.device_steps is steps
        return run(part) if own and part is not None else part

    return of_one(loaders, batch) if isinstance(loaders, Mapping | list | tuple) else run(batch)

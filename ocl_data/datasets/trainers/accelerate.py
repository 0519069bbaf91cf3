"""What Accelerate's own loaders do for it, done for a loader that is already divided."""

import contextlib
import importlib
from typing import Any

from ocl_data.datasets.trainers import callers
from ocl_data.datasets.trainers.torch_loader import Numbered, TorchLoader
from ocl_data.errors import ConfigError
from ocl_data.plan.state import Position


class Prepared:
    """Stands for a loader in Accelerate's gradient state, which asks it where an epoch ends."""

    remainder = -1  # No batch is padded, so `gather_for_metrics` has nothing to cut off.

    def __init__(self, accelerator: Any, device_placement: bool | None) -> None:
        if accelerator.split_batches:
            raise ConfigError(
                "Accelerate's split_batches=True would divide batches that are already one rank's. "
                "Turn it off, and divide the DataModule's `batch_size` by the number of processes."
            )
        self._accelerator = accelerator
        self._moves = accelerator.device_placement if device_placement is None else device_placement
        self.end_of_dataloader = False

    def run(self, numbered: Numbered) -> Numbered:
        """Move batches to the device, and look one ahead so that the last one is known."""
        accelerator, utils = self._accelerator, importlib.import_module("accelerate.utils")
        self.end_of_dataloader = False
        accelerator.gradient_state._add_dataloader(self)
        try:
            with contextlib.closing(numbered):
                coming = next(numbered, None)
                while coming is not None:
                    step, last, batch = coming
                    coming = None if last else next(numbered, None)
                    if self._moves:
                        device, non_blocking = accelerator.device, accelerator.non_blocking
                        batch = utils.send_to_device(batch, device, non_blocking)
                    self.end_of_dataloader = coming is None
                    yield step, coming is None, batch
        finally:
            accelerator.gradient_state._remove_dataloader(self)


class AccelerateLoader(TorchLoader):
    _prepared: Prepared | None = None

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`prepare` asks this, and would otherwise build a loader that divides the data again."""
        if call := callers.accelerator_call():
            self._prepared = Prepared(*call)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """`prepare` marks all that it returns."""

    @property
    def use_stateful_dataloader(self) -> bool:
        """Makes `save_state` and `load_state` include the position."""
        return self._split.training

    @property
    def total_batch_size(self) -> int:
        return self._options.batch_size * self._place()[1]

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def _loaded(self, position: Position) -> Numbered:
        numbered = super()._loaded(position)
        return self._prepared.run(numbered) if self._prepared else numbered

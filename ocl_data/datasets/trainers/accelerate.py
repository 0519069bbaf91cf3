"""What Accelerate's own loaders do for it, done for a loader that is already divided."""

import contextlib
import importlib
from collections.abc import Generator
from typing import Any

from ocl_data.errors import ConfigError

Numbered = Generator[tuple[int, bool, Any], None, None]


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

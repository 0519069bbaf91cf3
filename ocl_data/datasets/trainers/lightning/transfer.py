"""Lightning's hook after a batch's transfer to the device, through which device steps run."""

import types
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ocl_data.datasets.trainers.lightning import fit_loop
from ocl_data.datasets.trainers.torch_loader import TorchLoader

if TYPE_CHECKING:
    from ocl_data.datasets.module import WebdatasetDataModule

HOOK = "on_after_batch_transfer"


def add_hook(data: "WebdatasetDataModule") -> None:
    """Lightning calls a DataModule's hook instead of the model's, so add it only if needed."""
    if data._device_steps:
        vars(data)[HOOK] = types.MethodType(_after_transfer, data)


def hide_warning(data: "WebdatasetDataModule") -> None:
    """Lightning would say that the model's hook is not run, but ours runs it."""
    if HOOK in vars(data):
        warnings.filterwarnings("ignore", f"You have overridden `{HOOK}` in both")


def _finish_own(
    data: "WebdatasetDataModule", loaders: Any, batch: Any, training: bool, alone: bool = True
) -> Any:
    """Run the device steps on those parts of a batch that come from this DataModule.

    An unknown iterable counts as a wrapper of its loader only if the batch has no other part.
    """
    if isinstance(loaders, Mapping):
        parts = loaders.items()
        return {name: _finish_own(data, one, batch[name], training, False) for name, one in parts}
    if isinstance(loaders, list | tuple):
        pairs = zip(loaders, batch, strict=True)
        return type(batch)(_finish_own(data, *pair, training, False) for pair in pairs)
    steps, pending, own = data._device_steps, None, alone
    if isinstance(loaders, TorchLoader):
        pending, own = loaders._pending, loaders.dataset.device_steps is steps
    return steps.finish(batch, data.seed, training, pending) if own and batch is not None else batch


def _after_transfer(data: "WebdatasetDataModule", batch: Any, dataloader_idx: int = 0) -> Any:
    trainer = data.trainer
    if trainer is None:
        return data.apply_device_transforms(batch)
    if (loaders := fit_loop.active_loaders(trainer)) is not None:
        one_by_one = fit_loop.is_sequential(loaders)
        loaders = loaders.flattened[dataloader_idx] if one_by_one else loaders.iterables
    batch = _finish_own(data, loaders, batch, trainer.training)
    batch = trainer.precision_plugin.convert_input(batch)
    batch = type(data).on_after_batch_transfer(data, batch, dataloader_idx)  # A subclass's.
    return trainer.lightning_module.on_after_batch_transfer(batch, dataloader_idx)

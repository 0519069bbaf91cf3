"""Lightning's hooks around a batch's transfer to the device, through which device steps run."""

import functools
import types
from typing import TYPE_CHECKING, Any

import torch

from ocl_data.datasets import finishing
from ocl_data.datasets.base import DataModule
from ocl_data.datasets.trainers import lightning

if TYPE_CHECKING:
    from ocl_data.datasets.module import WebdatasetDataModule

HOOKS = ("on_after_batch_transfer", "transfer_batch_to_device")


def add_hooks(data: "WebdatasetDataModule") -> None:
    """Lightning calls a DataModule's hook instead of the model's, so add it only if needed."""
    if data._device_steps:
        vars(data)["on_after_batch_transfer"] = types.MethodType(_after_transfer, data)
    if data._deferring:
        vars(data)["transfer_batch_to_device"] = types.MethodType(_transfer, data)


def _transfer(
    data: "WebdatasetDataModule", batch: Any, device: torch.device, dataloader_idx: int = 0
) -> Any:
    """The rest of the batch is moved by a subclass's hook, or else by the model's."""
    batch, own = finishing.send_unfinished(batch, device), type(data).transfer_batch_to_device
    if data.trainer is None or own is not DataModule.transfer_batch_to_device:
        return own(data, batch, device, dataloader_idx)
    return data.trainer.lightning_module.transfer_batch_to_device(batch, device, dataloader_idx)


def _after_transfer(data: "WebdatasetDataModule", batch: Any, dataloader_idx: int = 0) -> Any:
    trainer = data.trainer
    if trainer is None:
        return data._on_device(batch, True)
    if trainer.training:
        steps = functools.partial(data.apply_device_transforms, training=True)
        batch = lightning.map_own(trainer.train_dataloader, batch, data._device_steps, steps)
    else:
        batch = data._on_device(batch, False)
    batch = trainer.precision_plugin.convert_input(batch)
    batch = type(data).on_after_batch_transfer(data, batch, dataloader_idx)  # A subclass's.
    return trainer.lightning_module.on_after_batch_transfer(batch, dataloader_idx)

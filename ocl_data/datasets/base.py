"""A DataModule base that the trainers of both Lightning packages accept."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

import pytorch_lightning

if TYPE_CHECKING or importlib.util.find_spec("lightning") is None:
    DataModule = pytorch_lightning.LightningDataModule
else:
    # `lightning.pytorch` is a copy with unrelated classes, and checks with isinstance.
    class DataModule(
        pytorch_lightning.LightningDataModule,
        importlib.import_module("lightning.pytorch").LightningDataModule,
    ):
        pass

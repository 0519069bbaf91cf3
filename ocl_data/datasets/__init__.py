"""The DataModules."""

from ocl_data.datasets.dummy import DummyDataModule
from ocl_data.datasets.module import WebdatasetDataModule
from ocl_data.loading.collate import collate_with_autopadding, collate_with_batch_size
from ocl_data.loading.mix import Mix

__all__ = [
    "DummyDataModule",
    "Mix",
    "WebdatasetDataModule",
    "collate_with_autopadding",
    "collate_with_batch_size",
]

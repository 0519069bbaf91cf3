"""The loader that a DataModule hands out, which serves every trainer."""

from typing import Any

from ocl_data.datasets.dataset import dataset_of
from ocl_data.datasets.device import DeviceSteps
from ocl_data.datasets.trainers.accelerate import AccelerateLoader
from ocl_data.datasets.trainers.lightning.loader import LightningLoader, place_in
from ocl_data.loading.loader import LoaderOptions


class TrainerLoader(LightningLoader, AccelerateLoader):
    """It is made before it is known which trainer will get it."""


class UnsizedLoader(TrainerLoader):
    """Has no `__len__`, as far as a subclass of `DataLoader` can do without one."""

    __len__ = None  # type: ignore[assignment]

    def __getattribute__(self, name: str) -> Any:
        if name == "__len__":
            raise AttributeError(name)
        return super().__getattribute__(name)

    def __bool__(self) -> bool:
        return True


def make_loader(
    options: LoaderOptions, trainer: Any = None, device_steps: DeviceSteps | None = None
) -> TrainerLoader:
    """The loader fails if `device_steps` are not run on its batches."""
    dataset = dataset_of(options)
    dataset.place, dataset.device_steps = place_in(trainer), device_steps
    return (TrainerLoader if options.has_length else UnsizedLoader)(dataset)

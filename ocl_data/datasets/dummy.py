"""`DummyDataModule`: random data of given shapes, for trying a model without a dataset."""

import re
from collections import UserList
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ocl_data.datasets.base import DataModule
from ocl_data.datasets.splits import FixedSteps
from ocl_data.errors import ConfigError
from ocl_data.loading.chain import Steps, by_kind, named_steps, stream_steps
from ocl_data.loading.collate import collate_with_autopadding, to_tensors
from ocl_data.loading.monitor import Monitor
from ocl_data.steps.context import Context, within
from ocl_data.steps.pipe import Pipe
from ocl_data.types import Array

_TYPES = re.compile(r"image|binary|uniform|mask|categorical(_-?\d+){1,2}")
_Batches = UserList[Any]  # Not a list, which Lightning would take for several loaders.


def _draw(kind: str, shape: Sequence[int]) -> Array:
    if kind == "image":
        return np.random.randint(0, 256, shape, np.uint8)
    if kind == "binary":
        return np.random.randint(0, 2, shape).astype(bool)
    if kind == "uniform":
        return (np.random.randint(0, 1 << 24, shape) / (1 << 24)).astype(np.float32)
    if kind == "mask":
        return np.moveaxis(np.eye(shape[0])[np.random.randint(0, shape[0], shape[1:])], -1, 0)
    low, high = [0, *map(int, kind.split("_")[1:])][-2:]
    dtype = np.uint8 if 0 <= low <= high <= 256 else np.int64
    return np.random.randint(low, high, shape).astype(dtype)


class DummyDataModule(DataModule):
    """Each loader draws new samples from NumPy's global generator.

    `data_types` are "image" (uint8), "binary", "uniform" (float32 in [0, 1)), "categorical_N",
    "categorical_A_B" and "mask" (one-hot along the first axis). Shards, workers and the shuffle
    buffer are accepted and ignored, so that it can stand in for `WebdatasetDataModule`.
    """

    def __init__(
        self,
        data_shapes: Mapping[str, Sequence[int]],
        data_types: Mapping[str, str],
        batch_size: int = 4,
        eval_batch_size: int | None = None,
        train_transforms: Steps = None,
        eval_transforms: Steps = None,
        train_size: int | None = None,
        val_size: int | None = None,
        test_size: int | None = None,
        train_shards: Any = None,
        val_shards: Any = None,
        test_shards: Any = None,
        num_workers: int | None = None,
        *,
        shuffle_buffer_size: int | None = None,
        image_size: int | Sequence[int] | None = None,
        mask_size: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        for setting, given in {"data_shapes": data_shapes, "data_types": data_types}.items():
            if not isinstance(given, Mapping):
                raise ConfigError(
                    f"`{setting}` is {given!r}, and must be a dict with an entry for each field, "
                    "as in +dataset.data_shapes.image=[8,8,3] +dataset.data_types.image=image."
                )
        for name in data_shapes:
            if not _TYPES.fullmatch(str(data_types.get(name))):
                raise ConfigError(
                    f"The data type of {name!r} is {data_types.get(name)!r}. Choose image, binary, "
                    "uniform, mask, categorical_N or categorical_A_B."
                )
        self.data_shapes, self.data_types = data_shapes, data_types
        self.batch_size = 4 if batch_size is None else batch_size
        self.eval_batch_size = eval_batch_size or self.batch_size
        self.train_size = 3 * self.batch_size + 1 if train_size is None else train_size
        self.val_size = 2 * self.batch_size if val_size is None else val_size
        self.test_size = 2 * self.batch_size if test_size is None else test_size
        self.image_size, self.mask_size = image_size, mask_size
        self._steps = {True: named_steps(train_transforms), False: named_steps(eval_transforms)}
        self.train_transforms = FixedSteps(self._steps[True])
        self.eval_transforms = FixedSteps(self._steps[False])

    def _loader(self, size: int, training: bool) -> _Batches:
        kinds = [(name, self.data_types[name], shape) for name, shape in self.data_shapes.items()]
        samples = [
            {"__key__": str(number)} | {name: _draw(kind, shape) for name, kind, shape in kinds}
            for number in range(size)
        ]
        (sample_steps, batch_steps), monitor = by_kind(self._steps[training]), Monitor()
        pipe = stream_steps(sample_steps, Pipe(samples), monitor)
        pipe = pipe.batch(self.batch_size if training else self.eval_batch_size)
        pipe = pipe.map(collate_with_autopadding)
        pipe = stream_steps(batch_steps, pipe, monitor)
        context = Context(int(np.random.randint(1 << 31)), 0, training, shuffle=False)
        return _Batches(list(within(context, lambda: pipe.map(to_tensors))))

    def train_dataloader(self) -> _Batches:
        return self._loader(self.train_size, True)

    def val_dataloader(self) -> _Batches:
        return self._loader(self.val_size, False)

    def test_dataloader(self) -> _Batches:
        return self._loader(self.test_size, False)

    def predict_dataloader(self) -> _Batches:
        return self.test_dataloader()

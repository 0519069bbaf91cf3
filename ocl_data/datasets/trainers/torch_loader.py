"""The loader as a torch `DataLoader`, which trainers accept and do not divide again."""

import contextlib
from collections.abc import Generator
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from ocl_data.datasets.dataset import SplitDataset
from ocl_data.datasets.device import READ_AHEAD, BatchPlace, PendingBatches
from ocl_data.errors import ConfigError
from ocl_data.loading.collate import CollateFn, map_leaves
from ocl_data.loading.loader import Loader
from ocl_data.plan.progress import Progress
from ocl_data.plan.seeds import EpochSeed
from ocl_data.plan.state import Position

Numbered = Generator[tuple[int, bool, Any], None, None]
_FIXED = {
    *("batch_sampler", "batch_size", "dataset", "drop_last", "generator", "in_order", "sampler"),
    *("multiprocessing_context", "num_workers", "persistent_workers", "pin_memory"),
    *("pin_memory_device", "prefetch_factor", "timeout", "worker_init_fn"),
}


def _no_indices(*_: object) -> NoReturn:
    raise ConfigError(
        "An ocl_data loader chooses its own samples, so its sampler gives no indices and no other "
        "DataLoader can be built from it. To skip batches that were trained on, save "
        "`loader.state_dict()` and call `loader.load_state_dict(state)`."
    )


class EpochSampler(DistributedSampler[int], SequentialSampler):
    """Receives `set_epoch`. Its base classes tell trainers to neither divide nor reorder data."""

    __iter__ = __len__ = _no_indices

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        self.progress.follow_epoch(epoch)


class _BatchSampler:
    """DeepSpeed reads the batch size here, and Lightning makes a copy for `predict`."""

    __iter__ = _no_indices

    def __init__(self, sampler: object, batch_size: int, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last


class TorchLoader(Loader, DataLoader[Any]):  # type: ignore[misc]
    """Nothing of `DataLoader` runs: it only lends its type and the names of its attributes.

    Trainers make a loader anew from its dataset to change the sampler, so the dataset holds all
    options, and the other arguments are ignored.

    Attributes:
        check_device_transforms: Fail if the DataModule's `device_transforms` are not run on the
            batches of a pass.
    """

    dataset: SplitDataset
    check_device_transforms = True
    _sampler_type = EpochSampler
    _pending: PendingBatches | None = None  # Of the pass that a trainer's own loop is making.

    def __init__(self, dataset: SplitDataset, **_: Any) -> None:
        options = dataset.options
        workers, training = options.workers, options.pipeline.options.training
        sampler = self._sampler_type(options.progress)
        vars(self).update(
            dataset=dataset,
            sampler=sampler,
            batch_sampler=_BatchSampler(sampler, options.batch_size, training),
            batch_size=options.batch_size,
            drop_last=training,
            num_workers=workers.num_workers,
            prefetch_factor=workers.prefetch_factor if workers.num_workers else None,
            persistent_workers=workers.persistent_workers,
            pin_memory=bool(workers.pin_memory),
            timeout=(workers.num_workers and workers.timeout) or 0,
            pin_memory_device="",
            in_order=True,
            generator=None,
            worker_init_fn=None,
        )
        super().__init__(options)

    multiprocessing_context = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED:
            self._refuse_setting(name)
        else:
            object.__setattr__(self, name, value)

    def _refuse_setting(self, name: str) -> None:
        raise AttributeError(
            f"`{name}` of an ocl_data loader cannot be changed. Set the DataModule's arguments "
            "instead, and ask it for a new loader."
        )

    def __repr__(self) -> str:
        length, share = self._epoch.length, self._epoch.share
        batches = "batches" if length is None else f"{length} batches"
        return (
            f"<Loader of the {self._split.name} split: {batches} of {self.batch_size} on rank "
            f"{share.rank} of {share.world}, {'planned' if self.planned else 'streamed'}>"
        )

    @property
    def collate_fn(self) -> CollateFn:
        return self._options.collate_fn

    @collate_fn.setter
    def collate_fn(self, function: CollateFn) -> None:
        self._options.collate_fn = function
        self._divide(self._epoch.share[:2])

    def _pending_batches(self, position: Position) -> PendingBatches:
        """For a pass that begins now."""
        return PendingBatches(self.dataset.device_steps)

    def _check_device_steps(self) -> None:
        """For a trainer to call after it has used a batch."""
        if self._pending and self.check_device_transforms:
            self._pending.check()

    def _keys_recur(self, position: Position) -> bool:
        """Whether whole batches come again in an epoch, as repeats do unless they are shuffled."""
        pipeline, items = self._options.pipeline, self._options.pipeline.items
        if self._split.shuffle and self._options.batch_size > 1:
            return False
        if position.cycle or pipeline.endless or not items.fixed:
            return True
        last = np.arange(max(items.size - 1, 0), items.size)
        return bool(items.take(last, EpochSeed())["occurrence"].any())

    def _batch_place(self, position: Position) -> BatchPlace:
        place = BatchPlace(position.epoch, self._split.name, self._epoch.share.rank, position.cycle)
        if self.dataset.device_steps:
            return place._replace(keys_recur=self._keys_recur(position))
        return place

    def batch_at(self, epoch: int, step: int, device: torch.device | str | None = None) -> Any:
        """This rank's batch at a step of an epoch, both counted from 0, with its augmentation.

        The position stays where it is. With a `device`, the batch is moved there and the
        `device_transforms` run on it, with the draws that they had at that step.
        """
        batch = super().batch_at(epoch, step)
        if device is None:
            return batch
        batch = map_leaves(batch, lambda leaf: leaf.to(device) if torch.is_tensor(leaf) else leaf)
        place = self._batch_place(self._position_of(epoch, step))._replace(step=step + 1)
        steps = self.dataset.device_steps
        return (
            steps.run(batch, self._progress.seed, self._split.training, place) if steps else batch
        )

    def _loaded(self, position: Position) -> Numbered:
        """The batches before they are handed out. A trainer's loader may read ahead in them."""
        return super()._numbered(position)

    def _numbered(self, position: Position) -> Numbered:
        pending, training = self._pending_batches(position), self._split.training
        checks = self.check_device_transforms and not pending.checked_by_trainer
        place = self._batch_place(position)
        with contextlib.closing(self._loaded(position)) as batches:
            for step, last, batch in batches:
                if checks:
                    pending.check(READ_AHEAD)
                pending.add(batch, place._replace(step=step), training)
                yield step, last, batch
        pending.ended = True
        if checks and not pending.may_end_unused:
            pending.check()

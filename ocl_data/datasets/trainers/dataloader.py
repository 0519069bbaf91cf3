"""The loader as a torch `DataLoader`, which trainers accept and do not divide again."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from ocl_data.datasets.dataset import SplitDataset, dataset_of
from ocl_data.datasets.trainers import callers, fit_loop
from ocl_data.datasets.trainers.accelerate import Numbered, Prepared
from ocl_data.datasets.trainers.fit_progress import TrainerProgress, begin_epoch
from ocl_data.errors import ConfigError, OclDataError
from ocl_data.loading import ranks
from ocl_data.loading.collate import CollateFn
from ocl_data.loading.loader import Loader, LoaderOptions
from ocl_data.loading.workers.pool import Batches
from ocl_data.plan.state import Position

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


def _raise(error: Exception) -> NoReturn:
    raise error


class _Sampler(DistributedSampler[int], SequentialSampler):
    """Receives `set_epoch`. Its base classes tell trainers to neither divide nor reorder data."""

    __iter__ = __len__ = _no_indices

    def __init__(self, progress: TrainerProgress) -> None:
        self.progress = progress
        self.state: object = None  # The last one that its loader was given.

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        call = callers.lightning_call()
        if not call.direct:
            if not fit_loop.is_fitting(self.progress.trainer):
                self.progress.follow_epoch(epoch)
        elif call.trainer is not None and call.objects[-1] is call.trainer.fit_loop:
            samplers = _samplers(call.trainer)
            if self is next(filter(None, samplers), None):  # Once for all loaders.
                _load_saved_states(call.trainer)
                begin_epoch(call.trainer, [one.progress if one else None for one in samplers])


class _BatchSampler:
    """DeepSpeed reads the batch size here, and Lightning makes a copy for `predict`."""

    __iter__ = _no_indices

    def __init__(self, sampler: object, batch_size: int, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last


def _samplers(trainer: Any) -> list[_Sampler | None]:
    """For each of the trainer's training loaders, its sampler if that is one of ours."""
    combined = fit_loop.combined_loader(trainer)
    loaders = () if combined is None else combined.flattened
    found = (getattr(loader, "sampler", None) for loader in loaders)
    return [sampler if isinstance(sampler, _Sampler) else None for sampler in found]


def _load_saved_states(trainer: Any) -> None:
    for loader, state in fit_loop.saved_states(trainer):
        sampler = getattr(loader, "sampler", None)
        if isinstance(sampler, _Sampler) and sampler.state is not state and "first_step" in state:
            loader.load_state_dict(state)


class _Fetches(Iterator[Any]):
    """Tells the trainer's epoch of every fetch, also once the batches have run out."""

    def __init__(self, batches: Batches, progress: TrainerProgress) -> None:
        self._batches, self._progress = batches, progress

    def __next__(self) -> Any:
        self._progress.note_fetch()
        return next(self._batches)


class TrainerLoader(Loader, DataLoader[Any]):
    """Nothing of `DataLoader` runs: it only lends its type and the names of its attributes.

    Lightning makes a loader anew from its dataset to change the sampler, so the dataset holds all
    options, and the other arguments are ignored.
    """

    dataset: SplitDataset
    sampler: _Sampler
    _progress: TrainerProgress
    _prepared: Prepared | None = None

    def __init__(self, dataset: SplitDataset, **_: Any) -> None:
        options = dataset.options
        assert isinstance(options.progress, TrainerProgress)
        workers, training = options.workers, options.pipeline.options.training
        sampler = _Sampler(options.progress)
        vars(self).update(
            dataset=dataset,
            sampler=sampler,
            batch_sampler=_BatchSampler(sampler, options.batch_size, training),
            batch_size=options.batch_size,
            drop_last=training,
            num_workers=workers.num_workers,
            prefetch_factor=workers.prefetch_factor if workers.num_workers else None,
            persistent_workers=workers.persistent_workers,
            pin_memory=workers.pin_memory,
            timeout=(workers.num_workers and workers.timeout) or 0,
            pin_memory_device="",
            in_order=True,
            generator=None,
            worker_init_fn=None,
        )
        super().__init__(options)

    multiprocessing_context = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _FIXED:
            object.__setattr__(self, name, value)
        elif not callers.lightning_call().direct:  # Its `worker_init_fn` seeds, as we do anyway.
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

    @property
    def _iterator(self) -> None:
        """Lightning sets this to None to stop a DataLoader's workers."""

    @_iterator.setter
    def _iterator(self, _: None) -> None:
        self.close()

    def _place(self) -> tuple[int, int]:
        """Ranks that hold parts of one model get the same data, as Lightning's strategy says."""
        if ranks.connected() and not self._options.place:
            self.dataset.place = _place_in(callers.lightning_call().trainer) or self.dataset.place
        return self._options.place or self.dataset.place or ranks.rank_and_world()

    # Lightning

    def _fitting_trainer(self) -> Any:
        """The trainer, if this call comes from its fit loop by way of its training loaders."""
        call = callers.lightning_call()
        if call.trainer is None or not call.through(fit_loop.combined_loader(call.trainer)):
            return None
        samplers = _samplers(call.trainer)
        if self.sampler not in samplers:  # It is hidden inside another iterable.
            return None
        earlier = samplers[: samplers.index(self.sampler)]
        if any(other and other.progress is self._progress for other in earlier):
            self._progress = self.sampler.progress = copy.copy(self._progress)
        return call.trainer

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer = self._fitting_trainer()
        super().load_state_dict(state)
        self.sampler.state = state
        if trainer is not None:
            self._progress.reopen_epoch(trainer)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        try:
            if (trainer := self._fitting_trainer()) is None:
                return super().__iter__()
            self._progress.fit_begins(trainer)
            self._progress.trainer = trainer
            if not self._progress.is_following:
                _load_saved_states(trainer)
                self._progress.reopen_epoch(trainer)
            self._join_ranks()
            self._agree()
            self._adapt()
        except OclDataError as error:  # Raised here, Lightning would hide it behind its own.
            return map(_raise, [error])
        return _Fetches(self._closable(self._fit_pass(trainer)), self._progress)

    def _fit_pass(self, trainer: Any) -> Batches:
        record = self._progress.begin_pass()
        start = record.start._replace(epoch=0) if trainer.overfit_batches else record.start
        with contextlib.closing(self._numbered(start)) as batches:
            for _, _, batch in batches:
                record.fetched += 1
                if record.fetched == 3:  # Even with one fetched ahead, the first has been used.
                    self._warn_of_unused_device_steps()
                yield batch
        record.ended = True

    def _warn_of_unused_device_steps(self) -> None:
        if self._split.device_steps and not self._options.progress.on_device:
            warnings.warn(
                "`device_transforms` have not run, because the trainer has only this loader. Give "
                "it the DataModule, or call `apply_device_transforms(batch)` of the DataModule in "
                "your `on_after_batch_transfer`. That also finishes the images of "
                "`normalize_on_device` and `decode_on_device`.",
                stacklevel=2,
            )

    # Accelerate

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

    def _numbered(self, position: Position) -> Numbered:
        numbered = super()._numbered(position)
        return self._prepared.run(numbered) if self._prepared else numbered


class UnsizedLoader(TrainerLoader):
    """Has no `__len__`, as far as a subclass of `DataLoader` can do without one."""

    __len__ = None  # type: ignore[assignment]

    def __getattribute__(self, name: str) -> Any:
        if name == "__len__":
            raise AttributeError(name)
        return super().__getattribute__(name)

    def __bool__(self) -> bool:
        return True


def _place_in(trainer: Any) -> tuple[int, int] | None:
    connected = trainer is not None and ranks.connected()
    shared = getattr(trainer.strategy, "distributed_sampler_kwargs", None) if connected else None
    return (shared["rank"], shared["num_replicas"]) if shared else None


def make_loader(options: LoaderOptions, trainer: Any = None) -> TrainerLoader:
    dataset = dataset_of(options)
    dataset.place = _place_in(trainer)
    return (TrainerLoader if options.has_length else UnsizedLoader)(dataset)

"""What a loader does when Lightning's loops iterate it, and when a hook does."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from ocl_data.datasets.device import PendingBatches
from ocl_data.datasets.trainers import callers
from ocl_data.datasets.trainers.lightning import callback, fit_loop
from ocl_data.datasets.trainers.lightning.fit_progress import TrainerProgress, begin_epoch
from ocl_data.datasets.trainers.torch_loader import EpochSampler, TorchLoader
from ocl_data.errors import OclDataError
from ocl_data.loading import ranks
from ocl_data.loading.workers.pool import Batches
from ocl_data.plan.state import Position


def _raise(error: Exception) -> NoReturn:
    raise error


class _FitSampler(EpochSampler):
    """Lightning announces an epoch through `set_epoch`, also after a resume."""

    progress: TrainerProgress
    state: object = None  # The last one that its loader was given.

    def set_epoch(self, epoch: int) -> None:
        call = callers.lightning_call()
        if not call.direct:
            if not fit_loop.is_fitting(self.progress.trainer):
                super().set_epoch(epoch)
        elif call.trainer is not None and call.objects[-1] is call.trainer.fit_loop:
            samplers = _samplers(call.trainer)
            if self is next(filter(None, samplers), None):  # Once for all loaders.
                _load_saved_states(call.trainer)
                begin_epoch(call.trainer, [one.progress if one else None for one in samplers])


def _samplers(trainer: Any) -> list[_FitSampler | None]:
    """For each of the trainer's training loaders, its sampler if that is one of ours."""
    combined = fit_loop.combined_loader(trainer)
    loaders = () if combined is None else combined.flattened
    found = (getattr(loader, "sampler", None) for loader in loaders)
    return [sampler if isinstance(sampler, _FitSampler) else None for sampler in found]


def _load_saved_states(trainer: Any) -> None:
    for loader, state in fit_loop.saved_states(trainer):
        sampler = getattr(loader, "sampler", None)
        ours = isinstance(sampler, _FitSampler)
        if ours and loader.sampler.state is not state and "first_step" in state:
            loader.load_state_dict(state)


class _Fetches(Iterator[Any]):
    """Tells the trainer's epoch of every fetch, also once the batches have run out."""

    def __init__(self, batches: Batches, progress: TrainerProgress) -> None:
        self._batches, self._progress = batches, progress

    def __next__(self) -> Any:
        self._progress.note_fetch()
        return next(self._batches)


def place_in(trainer: Any) -> tuple[int, int] | None:
    """The data-parallel rank and world size. Ranks that share a model get the same data."""
    connected = trainer is not None and ranks.connected()
    shared = getattr(trainer.strategy, "distributed_sampler_kwargs", None) if connected else None
    return (shared["rank"], shared["num_replicas"]) if shared else None


class LightningLoader(TorchLoader):
    sampler: _FitSampler
    _progress: TrainerProgress
    _sampler_type = _FitSampler

    def _refuse_setting(self, name: str) -> None:
        """Lightning's own `worker_init_fn` is ignored, since the workers are seeded anyway."""
        if not callers.lightning_call().direct:
            super()._refuse_setting(name)

    @property
    def _iterator(self) -> None:
        """Lightning sets this to None to stop a DataLoader's workers."""

    @_iterator.setter
    def _iterator(self, _: None) -> None:
        self.close()

    def _place(self) -> tuple[int, int]:
        if ranks.connected() and not self._options.place:
            self.dataset.place = place_in(callers.lightning_call().trainer) or self.dataset.place
        return self._options.place or self.dataset.place or ranks.rank_and_world()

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
            self._progress = self.sampler.progress = copy.deepcopy(self._progress)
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
            self._progress.wrapped = self not in fit_loop.combined_loader(trainer).flattened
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
                yield batch
        record.ended = True

    def _pass(self) -> Batches:
        """Any pass but one that the fit loop itself makes over this loader."""
        if not (self._split.training and self._is_side_pass()):
            yield from super()._pass()
            return
        self._join_ranks()
        self._agree()
        with contextlib.closing(self._numbered(self._progress.side_start())) as batches:
            yield from (batch for _, _, batch in batches)

    def _is_side_pass(self) -> bool:
        """Whether this pass is beside the training, as a hook's is, and so must move nothing.

        Otherwise it is a plain loop's, or that of an iterable which the trainer trains on.
        """
        progress, call = self._progress, callers.lightning_call()
        trainer = call.trainer
        if fit_loop.is_fitting(trainer) and call.through(fit_loop.combined_loader(trainer)):
            progress.wrapped = True
            if any(one and one.progress is progress for one in _samplers(trainer)):
                return True  # Another loader of this DataModule keeps the position.
            progress.begin_wrapped_pass(trainer)
            return False
        if fit_loop.is_running(progress.trainer):
            return True
        if not fit_loop.is_running(attached := progress.attached):
            return False
        # A wrapper may take its first batches in `train_dataloader`, or in a thread of its own.
        in_hook = trainer is attached or call.through(attached)
        if in_hook and (progress.saved_by_trainer or not fit_loop.is_making_loaders(attached)):
            return True
        progress.wrapped |= fit_loop.is_fitting(attached)
        return False

    def _pending_batches(self, position: Position) -> PendingBatches:
        pending, call = super()._pending_batches(position), callers.lightning_call()
        if (loaders := fit_loop.active_loaders(call.trainer)) is None or not call.through(loaders):
            return pending
        callback.attach(call.trainer)
        if self in loaders.flattened:
            if position.cycle and self._pending:
                pending.follow(self._pending)
            self._pending, pending.checked_by_trainer = pending, True
        elif getattr(call.trainer.datamodule, "_device_steps", None) is self.dataset.device_steps:
            pending.may_end_unused = True  # A wrapper may read a short pass whole, ahead of them.
        return pending

"""Reads and sets the loaders and counters of Lightning's loops, which are not public.

No other module touches them, and `check_supported` fails if Lightning has moved one.
"""

import math
import operator
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ocl_data.datasets.trainers import callers
from ocl_data.errors import OclDataError

SUPPORTED = "2.5.0 to 2.6"  # As in pyproject.toml.
_USED = """
    _active_loop
    _checkpoint_connector._loaded_checkpoint
    _results
    fit_loop._combined_loader
    fit_loop._combined_loader_states_to_load
    fit_loop._data_fetcher
    fit_loop._data_source
    fit_loop._loaded_from_state_dict
    fit_loop._restart_stage
    fit_loop.restarted_mid_epoch
    fit_loop.restarted_on_epoch_end
    fit_loop.resumed_on_epoch_end
    fit_loop.epoch_progress.total.processed
    fit_loop.epoch_progress.current.started
    fit_loop.epoch_loop._batches_that_stepped
    fit_loop.epoch_loop._restarting
    fit_loop.epoch_loop.reset_restart_stage
    fit_loop.epoch_loop.restarted_on_train_batch_end
    fit_loop.epoch_loop.batch_progress.is_last_batch
    fit_loop.epoch_loop.batch_progress.total.processed
    fit_loop.epoch_loop.batch_progress.current.ready
    fit_loop.epoch_loop.val_loop.batch_progress.current.reset
""".split()  # noqa: SIM905
_USED_IN_AN_EPOCH = [
    "fit_loop._combined_loader._iterator",
    "fit_loop._data_fetcher.done",
    "fit_loop._data_fetcher.fetched",
]


class Count(NamedTuple):
    """How much the weights have been trained on, as the trainer counts."""

    epoch: int
    batches: int  # In that epoch.
    total: int  # Batches in all epochs.


def check_supported(trainer: Any, paths: list[str] = _USED) -> None:
    for path in paths:
        try:
            operator.attrgetter(path)(trainer)
        except AttributeError:
            package = sys.modules[type(trainer).__module__.partition(".")[0]]
            raise OclDataError(
                f"This Lightning ({getattr(package, '__version__', 'of unknown version')}) has no "
                f"`Trainer.{path}`, which ocl_data needs to resume exactly. Install a version "
                f"from {SUPPORTED}, or upgrade ocl_data."
            ) from None


def is_running(trainer: Any) -> bool:
    return trainer is not None and trainer.state.status == "running"


def is_fitting(trainer: Any) -> bool:
    return is_running(trainer) and trainer.state.fn == "fit"


def combined_loader(trainer: Any) -> Any:
    """The `CombinedLoader` in which Lightning keeps its training loaders, even a single one."""
    check_supported(trainer)
    return trainer.fit_loop._combined_loader


def active_loaders(trainer: Any) -> Any:
    """The `CombinedLoader` of the loop that is running, if there is one."""
    if not is_running(trainer):
        return None
    return getattr(trainer._active_loop, "_combined_loader", None)


def is_sequential(loaders: Any) -> bool:
    """Whether a `CombinedLoader` goes through its loaders one after another."""
    return bool(loaders._mode == "sequential")


def is_making_loaders(trainer: Any) -> bool:
    """Whether this call comes from the trainer's own call of `train_dataloader`."""
    return callers.lightning_call().through(trainer.fit_loop._data_source)


def is_in_epoch(trainer: Any) -> bool:
    """Whether this call comes from the steps of a training epoch, and not from its set-up."""
    return callers.lightning_call().through(trainer.fit_loop.epoch_loop)


def is_restored(trainer: Any) -> bool:
    """Whether the counters come from a checkpoint, and no epoch has ended since."""
    return bool(trainer.fit_loop._loaded_from_state_dict)


def current_epoch(trainer: Any) -> int:
    """Unlike `trainer.current_epoch`, this is also right just after a resume."""
    return int(trainer.fit_loop.epoch_progress.total.processed)


def saved_states(trainer: Any) -> list[tuple[Any, Any]]:
    """Loaders with their states in a checkpoint, where Lightning has not handed those over.

    It does not at the end of an epoch, or if the loaders were set up before it restored its loop.
    """
    states = trainer.fit_loop._combined_loader_states_to_load
    if loading := trainer._checkpoint_connector._loaded_checkpoint.get("loops"):
        states = loading["fit_loop"]["state_dict"].get("combined_loader", [])
    elif not is_restored(trainer):
        return []
    stateful = [one for one in combined_loader(trainer).flattened if hasattr(one, "state_dict")]
    return list(zip(stateful, states, strict=True)) if len(stateful) == len(states) else []


def reopen(trainer: Any, epoch: int) -> None:
    """Lightning counts an epoch that it stopped half-way as done, and would drop its rest."""
    progress = trainer.fit_loop.epoch_progress
    counters: list[Mapping[str, int]] = [vars(progress.total), vars(progress.current)]
    if loading := trainer._checkpoint_connector._loaded_checkpoint.get("loops"):
        counters = list(loading["fit_loop"]["epoch_progress"].values())
    for counts in counters:
        if isinstance(counts, dict) and counts["processed"] == epoch + 1:
            counts.update(processed=epoch, completed=epoch)


def _counters(trainer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of epochs and of batches: the checkpoint's while it is being loaded."""
    loop = trainer.fit_loop
    if loading := trainer._checkpoint_connector._loaded_checkpoint.get("loops"):
        saved = loading["fit_loop"]
        return saved["epoch_progress"], saved["epoch_loop.batch_progress"]
    return loop.epoch_progress.state_dict(), loop.epoch_loop.batch_progress.state_dict()


def resume_point(trainer: Any) -> tuple[int, int]:
    """By a restored trainer's counters alone: the epoch to go on with, and its batches so far."""
    epochs, batches = _counters(trainer)
    begun, ended = epochs["total"]["started"], epochs["total"]["processed"]
    taken = batches["current"]["ready"]
    if not taken:
        return ended, 0
    if batches["is_last_batch"] and batches["current"]["processed"] == taken:
        return begun, 0
    return begun - 1, taken


def rewind(trainer: Any, epoch: int) -> None:
    """Make the checkpoint that is being loaded go on with the first batch of its epoch."""
    reopen(trainer, epoch)
    batches = _counters(trainer)[1]
    batches["current"] = dict.fromkeys(batches["current"], 0)
    batches["total"] = dict.fromkeys(batches["total"], batches["total"]["processed"])
    batches["is_last_batch"] = False


def _set(counts: Any, begun: int, processed: int, completed: int) -> None:
    counts.ready = counts.started = begun
    counts.processed, counts.completed = processed, completed


class FitEpoch:
    """One epoch of the fit loop, from the moment at which Lightning announces it."""

    def __init__(self, trainer: Any) -> None:
        check_supported(trainer, _USED_IN_AN_EPOCH)
        self.trainer, self._loop = trainer, trainer.fit_loop
        self._epochs = self._loop.epoch_progress
        self._batches = self._loop.epoch_loop.batch_progress
        self.start = Count(current_epoch(trainer), 0, self._batches.total.processed)
        self._batches_done = False  # Its batches were all trained on before a resume.
        self._fetched_at = -1, 0  # The batch and optimiser step counts at the latest fetch.
        self.uneven = False  # Some step did not fetch exactly one batch from `dataloader_iter`.

    @property
    def is_current(self) -> bool:
        """False once the counters have been set back, as the `Tuner` does."""
        first_epoch = self.start.epoch - self._batches_done
        return bool(
            self._batches.total.processed >= self.start.total
            and current_epoch(self.trainer) >= first_epoch
        )

    @property
    def _in_step(self) -> bool:
        return bool(self._batches.current.ready > self._batches.current.processed)

    @property
    def _steps_fetch(self) -> bool:
        """Whether `training_step` takes `dataloader_iter`, and fetches batches by itself."""
        return hasattr(self._loop._data_fetcher, "iterator_wrapper")

    def note_fetch(self) -> None:
        ready = self._batches.current.ready
        self._fetched_at = ready, self.trainer.global_step
        self.uneven |= self._steps_fetch and self._loop._data_fetcher.fetched != ready - 1

    def trained(self) -> Count:
        """A batch counts once the optimiser has stepped on it, since no gradient is saved."""
        epoch, first, total = self.start
        ready, steps_before = self._fetched_at
        fetched_for_it = ready == self._batches.current.ready - (not self._steps_fetch)
        stepped = self._in_step and fetched_for_it and self.trainer.global_step > steps_before
        taken = self._batches.total.processed - total + stepped
        if self._batches_done:
            return self.start
        if self._has_ended(first + taken, bool(taken), stepped):
            return Count(epoch + 1, 0, total + taken)
        taken = max(taken - (first + taken) % self.trainer.accumulate_grad_batches, 0)
        return Count(epoch, first + taken, total + taken)

    def _has_ended(self, batches: int, has_trained: bool, stepped: bool) -> bool:
        trainer, fetcher = self.trainer, self._loop._data_fetcher
        handed_out = fetcher.fetched - len(getattr(fetcher, "batches", ())) if fetcher else 0
        in_hand = not stepped and (self._in_step or (handed_out > batches and not self.uneven))
        if has_trained and self._batches.is_last_batch and not in_hand:
            return True
        interrupted = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        return current_epoch(trainer) > self.start.epoch and not interrupted

    @property
    def was_closed(self) -> bool:
        """Whether the restored checkpoint was written after Lightning had ended an epoch."""
        return bool(self._loop.restarted_on_epoch_end or self._loop.resumed_on_epoch_end)

    @property
    def has_batches(self) -> bool:
        return bool(self._batches.current.processed)

    @property
    def was_past_last_batch(self) -> bool:
        return bool(self._batches.is_last_batch and not self._in_step)

    @property
    def was_mid_epoch(self) -> bool:
        """Whether the restored checkpoint's epoch is the one that Lightning now goes on with."""
        moved_on = self._loop.epoch_loop.restarted_on_train_batch_end and self.was_past_last_batch
        return bool(self._loop.restarted_mid_epoch and not moved_on)

    def go_on_from(self, count: Count) -> None:
        """Set the counters so that the next batch is the one after `count`."""
        epoch_loop, length = self._loop.epoch_loop, self.trainer.num_training_batches
        epoch, batches, total = self.start = count
        self._batches_done = not batches and current_epoch(self.trainer) == epoch - 1
        if self._batches_done:  # The hooks at its end are still to come.
            epoch -= 1
            batches = length if math.isfinite(length) else self._batches.current.ready
        begun = bool(batches or self._batches_done or self._epochs.total.started > epoch)
        for counts in (self._epochs.total, self._epochs.current):
            _set(counts, epoch + begun, epoch, epoch)
        self._loop._restart_stage = "restarted_mid_epoch" if begun else "none"
        # After a checkpoint from `on_train_batch_end`, Lightning completes that batch by itself.
        owed = int(epoch_loop.restarted_on_train_batch_end)
        epoch_loop._restarting = bool(batches or self._batches_done)
        if not epoch_loop._restarting:
            epoch_loop._batches_that_stepped += owed
            epoch_loop.reset_restart_stage()
            owed = 0
        _set(self._batches.total, total, total, total - owed)
        _set(self._batches.current, batches, batches, batches - owed)
        self._batches.is_last_batch = self._batches_done
        epoch_loop.val_loop.batch_progress.current.reset()  # An interrupted validation runs whole.

    def prepare_fetcher(self, again: bool, cycled: list[bool]) -> None:
        """Lightning fetches one batch early from loaders without a length; `again` replaces it.

        `cycled` tells, for each loader, whether it had run out before the checkpoint.
        """
        fetcher, combined = self._loop._data_fetcher, self._loop._combined_loader
        if self._batches_done:
            fetcher.batches, fetcher.done = [], True
            return
        if again:
            iter(fetcher)
        if any(cycled):
            check_supported(self.trainer, ["fit_loop._combined_loader._iterator._consumed"])
            ran_out = combined._iterator._consumed
            ran_out[:] = map(operator.or_, ran_out, cycled)

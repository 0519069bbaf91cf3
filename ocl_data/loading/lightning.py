"""Progress under a Lightning trainer, whose own count says what has been trained on.

The loader cannot tell by itself: Lightning fetches ahead from loaders without a length, never
exhausts those with one, and decides on its own whether a resumed epoch goes on.
"""

import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ocl_data.loading.progress import Position, Progress

log = logging.getLogger(__name__)


def is_fitting(trainer: Any) -> bool:
    return trainer is not None and (trainer.state.fn, trainer.state.status) == ("fit", "running")


def warn_of_rounding(split: str, size: int | None, world: int) -> None:
    """Padding samplers hide this fault of Lightning's; exact splits expose it."""
    if world > 1 and (size is None or size % world):
        log.warning(
            "The %s split does not divide evenly among %d ranks. Lightning rounds the mean sample "
            "count of ranks down, which inflates `self.log(..., sync_dist=True)` a little. For an "
            "exact mean, pass it batch_size=float(batch['batch_size']), or use torchmetrics.",
            *(split, world),
        )


class _Anchor(NamedTuple):
    """The trainer's counts at the moment when it stood at `Progress.position`."""

    loop: Any
    batches: int
    epochs: int


class TrainerProgress(Progress):
    """Follows `trainer` while that is fitting, and otherwise counts like a plain loop."""

    trainer: Any = None
    _anchor: _Anchor | None = None
    _closed = False  # Lightning had ended the epoch early when the loaded state was saved.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"position": self.now(), "trainer": None, "_anchor": None}

    @property
    def _fitting(self) -> bool:
        return is_fitting(self.trainer)

    def _taken(self) -> int:
        if self._anchor is None:
            return 0
        total: int = self._anchor.loop.epoch_loop.batch_progress.total.processed
        return total - self._anchor.batches

    def now(self) -> Position:
        if not (self._anchor and (taken := self._taken())):
            return self.position
        if self._anchor.loop.epoch_loop.batch_progress.is_last_batch:
            return self.position.next_epoch()
        return self.position._replace(step=self.position.step + taken)

    def _settle(self) -> None:
        self.loaded &= not self._taken()
        self.position, self._anchor = self.now(), None

    def fit_begins(self, trainer: Any) -> None:
        """A new trainer starts from epoch 0, whatever was taken from this DataModule before."""
        self._settle()
        self.trainer = trainer
        if not (self.loaded or trainer.fit_loop.epoch_loop.batch_progress.total.processed):
            self.position, self.resumed = Position(), False

    def start(self) -> Position:
        if not self._fitting:
            self._settle()
            return super().start()
        position = self.now()
        if self._anchor is None and position.begun and not self._goes_on():
            return position.next_epoch()  # Lightning fetches before it announces the epoch.
        return position

    def _goes_on(self) -> bool:
        """Without `max_steps`, Lightning drops the rest of an epoch that it has closed."""
        return self.loaded and not (self._closed and self.trainer.max_steps == -1)

    def delivered(self, position: Position) -> None:
        if not self._fitting:
            super().delivered(position)

    def epoch_announced(self, epoch: int) -> None:
        if not self._fitting:
            super().epoch_announced(epoch)
            return
        loop = self.trainer.fit_loop
        batches, restarting = loop.epoch_loop.batch_progress, loop.epoch_loop.restarting
        if self._anchor is None and not self.resumed and not self.position.begun:
            self.position = Position(max(self.position.epoch, self.trainer.current_epoch))
        self._settle()
        if restarting and batches.is_last_batch:
            self._count_as_finished(loop.epoch_loop)
        elif restarting:
            self._count_as(loop.epoch_loop, self.position.step)
        elif self.position.begun:
            self.position, self.loaded = self.position.next_epoch(), False
        self._closed = False
        self._anchor = _Anchor(loop, batches.total.processed, loop.epoch_progress.total.processed)

    def _count_as(self, epoch_loop: Any, step: int) -> None:
        """Set the restored batch counter, which Lightning does not rescale for another `len`.

        Left alone, it would cut the epoch short, or outlast it and skip its validation.
        """
        if step >= self.trainer.num_training_batches:  # Past a `limit_train_batches`.
            step = self.trainer.num_training_batches - (not epoch_loop.batch_progress.is_last_batch)
        current = epoch_loop.batch_progress.current
        current.ready = current.started = current.processed = step
        current.completed = step - epoch_loop.restarted_on_train_batch_end

    def _count_as_finished(self, epoch_loop: Any) -> None:
        if math.isfinite(self.trainer.num_training_batches):
            self._count_as(epoch_loop, self.trainer.num_training_batches)
        elif epoch_loop.restarted_on_train_batch_end:  # Or Lightning would skip a whole epoch.
            epoch_loop.batch_progress.is_last_batch = False
            self._count_as(epoch_loop, 0)

    def state_dict(self) -> dict[str, Any]:
        closed = self._closed
        if self._anchor is not None:
            closed = self._anchor.loop.epoch_progress.total.processed > self._anchor.epochs
        return super().state_dict() | {"closed": closed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._anchor, self._closed = None, state.get("closed", False)
        if self._fitting and self.position.begun and not self._goes_on():
            self.position = self.position.next_epoch()

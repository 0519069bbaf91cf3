"""A loader's position while Lightning trains on it.

There is one rule: the position is the one after the last batch that the optimiser has stepped on.
A checkpoint holds it together with the trainer's count at that point, and a resume sets the
trainer's counters to that count.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ocl_data.datasets.trainers.lightning import fit_loop
from ocl_data.datasets.trainers.lightning.fit_loop import Count, FitEpoch
from ocl_data.errors import ConfigError
from ocl_data.plan.progress import Progress, StepsLeft
from ocl_data.plan.state import Layout, Position


@dataclass
class FitPass:
    """Once through a loader. A trainer that cycles it makes several in one epoch."""

    start: Position
    fetched: int = 0
    ended: bool = False


class TrainerProgress(Progress):
    """Follows a trainer from the first epoch that it announces, and else counts as a plain loop."""

    epoch: FitEpoch | None = None  # The trainer's epoch that began at `position`.
    trainer: Any = None  # The one whose fit loop last iterated the loader.
    attached: Any = None  # The one that last trained with the DataModule or a wrapped loader.
    wrapped = False  # It has the loader only inside another iterable, which may read ahead.
    _wrapped_in: Any = None  # The trainer for which a wrapped loader has found its epoch.
    _passes: Sequence[FitPass] = ()
    _passes_are_early = False  # They began before Lightning announced their epoch.
    _saved_extras: Mapping[str, Any] = {}  # What a loaded state says of the trainer.

    def __getstate__(self) -> dict[str, Any]:
        trainers = dict.fromkeys(("epoch", "trainer", "attached", "_wrapped_in"))
        return vars(self) | trainers | {"position": self.now(), "_passes": ()}

    @property
    def saved_by_trainer(self) -> bool:
        """Whether the loaded state has a trainer's count, and nothing has gone on from it."""
        return bool(self.saved and "trainer" in self._saved_extras)

    @property
    def is_following(self) -> bool:
        return self.epoch is not None and fit_loop.is_fitting(self.epoch.trainer)

    def _count(self) -> Count | None:
        return self.epoch.trained() if self.epoch and self.epoch.is_current else None

    def now(self) -> Position:
        if not self.epoch:
            return self.position
        if not (count := self._count()):
            return Position(fit_loop.current_epoch(self.epoch.trainer))
        if count.epoch > self.epoch.start.epoch:
            return self.position.next_epoch()
        position, left = self.position, count.batches - self.epoch.start.batches
        for one in self._passes:
            position = one.start._replace(step=one.start.step + min(left, one.fetched))
            if (left := left - one.fetched) <= 0:
                break
        return position

    def _stop_following(self) -> None:
        self.position, self.epoch, self._passes = self.now(), None, ()

    def start(self) -> Position:
        self._stop_following()
        return super().start()

    def side_start(self) -> Position:
        """Where a pass beside the training begins: at the start of the epoch under way."""
        epoch = self.now().epoch
        if not (self.epoch or self.saved) and fit_loop.is_fitting(self.attached):
            epoch = fit_loop.current_epoch(self.attached)
        return Position(epoch)

    def set_epoch(self, epoch: int) -> None:
        if not self.is_following:
            self._stop_following()
            super().set_epoch(epoch)
        elif epoch != self.position.epoch:
            self.position = Position(epoch)

    def adapt(self, layout: Layout, steps_left: StepsLeft) -> None:
        if not (self.is_following and self.now().begun):  # Else it is a loader for looking.
            super().adapt(layout, steps_left)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self.epoch and (count := self._count()):
            exact = not ((self.epoch.uneven or self.wrapped) and count.batches)
            return state | {"trainer": count._asdict() | {"exact": exact}}
        if self.saved and self._saved_extras:  # Nothing has been trained on since.
            return self.saved.to_dict() | dict(self._saved_extras)
        return state | {"wrapped": True} if self.wrapped else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.epoch, self._passes = None, ()
        self._saved_extras = {name: state[name] for name in ("trainer", "closed") if name in state}

    def reopen_epoch(self, trainer: Any) -> None:
        """Call it after loading a checkpoint, before Lightning decides whether `fit` is done."""
        if self.saved_by_trainer:
            fit_loop.reopen(trainer, self._saved_extras["trainer"]["epoch"])

    def resume_wrapped(self, trainer: Any, may_rewind: bool) -> None:
        """A wrapper may have read ahead or regrouped batches, so only a new epoch is certain."""
        epoch, batches = fit_loop.resume_point(trainer)
        if batches and not (may_rewind and self._allow_data_change):
            raise ConfigError(
                f"The checkpoint is from the middle of epoch {epoch}, and Lightning had the loader "
                "only inside another iterable, which may read ahead or regroup batches. So it is "
                "not known which samples were trained on. Resume from the end of an epoch, or give "
                "the trainer the DataModule with allow_data_change=True to begin that epoch again. "
                "To resume at any step, return the loader itself from `train_dataloader`."
            )
        if batches:
            fit_loop.rewind(trainer, epoch)
        elif self.saved:  # The wrapper may have made several passes in an epoch.
            epoch = max(epoch, self.position.epoch)
        self.delivered(Position(epoch))
        self._wrapped_in = trainer

    def begin_wrapped_pass(self, trainer: Any) -> None:
        """The fit loop takes a first batch through another iterable."""
        if (self.saved or self._wrapped_in is not trainer) and fit_loop.is_restored(trainer):
            self.resume_wrapped(trainer, may_rewind=False)
        self.attached = self._wrapped_in = trainer

    def fit_begins(self, trainer: Any) -> None:
        """Another trainer begins at its own epoch, whatever was taken from this loader before."""
        self.attached = trainer
        if not (self.saved or (self.epoch and self.epoch.trainer is trainer)):
            self.position, self.epoch = Position(fit_loop.current_epoch(trainer)), None

    def note_fetch(self) -> None:
        """A `Tuner` that runs in a hook restores the trainer, which then announces no epoch."""
        if not self._count() and fit_loop.is_in_epoch(self.trainer):
            self._follow(FitEpoch(self.trainer), self.now())
        if self.epoch:
            self.epoch.note_fetch()

    def begin_pass(self) -> FitPass:
        """The trainer takes the first batch from a new iterator."""
        count = self._count()
        early = not (self.epoch and count and count.epoch == self.epoch.start.epoch)
        if self._passes and self._passes[-1].ended and early == self._passes_are_early:
            before = self._passes[-1].start
            start = Position(before.epoch, cycle=before.cycle + 1)
        else:
            start, self._passes = self.now() if early else self.position, ()
        self._passes, self._passes_are_early = (*self._passes, FitPass(start)), early
        return self._passes[-1]

    def _next_position(self, epoch: FitEpoch) -> Position:
        """Where an epoch begins that does not go on from a saved state."""
        if not self.epoch or self.epoch.trainer is not epoch.trainer or not self.epoch.is_current:
            return Position(epoch.start.epoch)
        position = self.now()
        return position.next_epoch() if position.begun else position

    def _resume_point(self, epoch: FitEpoch) -> tuple[Position, Count]:
        """The position to go on from, and the trainer's count there."""
        position, own, restored = self.position, epoch.start, fit_loop.is_restored(epoch.trainer)
        if not self.saved:
            mid_epoch = epoch.was_mid_epoch and not epoch.was_past_last_batch and epoch.has_batches
            if mid_epoch and not self._allow_data_change:
                raise ConfigError(
                    f"The checkpoint is from the middle of epoch {own.epoch} and holds no position "
                    "of this loader. Resume from the end of an epoch, or pass "
                    "allow_data_change=True to begin that epoch again."
                )
            ended = epoch.was_mid_epoch and epoch.was_past_last_batch
            return Position(own.epoch + ended), own._replace(epoch=own.epoch + ended)
        if not (recorded := self._saved_extras.get("trainer")):
            return self._resume_point_without_count(epoch)
        if not (recorded["exact"] or self._allow_data_change):
            raise ConfigError(
                f"The checkpoint is from the middle of epoch {recorded['epoch']}, and its steps "
                "need not have taken one batch each: `training_step` fetched from "
                "`dataloader_iter`, or the loader was wrapped in another iterable. Resume from the "
                "end of an epoch, or pass allow_data_change=True to begin that epoch again."
            )
        count = Count(recorded["epoch"], recorded["batches"], recorded["total"])
        if not restored or abs(count.epoch - own.epoch) > 1:  # The trainer counts anew.
            count = own._replace(batches=count.batches)
        if not (position.begun and recorded["exact"]):
            return Position(position.epoch), count._replace(batches=0)
        rescaled = count.batches + position.step - self.saved.position.step
        return position, count._replace(batches=max(rescaled, 0))

    def _resume_point_without_count(self, epoch: FitEpoch) -> tuple[Position, Count]:
        """For a state from a plain loop or of version 1, Lightning's own counters have to do."""
        position, own = self.position, epoch.start
        restored = fit_loop.is_restored(epoch.trainer)
        closed = restored and (self._saved_extras.get("closed") or epoch.was_closed)
        ended = restored and epoch.was_past_last_batch
        if position.begun and not (ended or (closed and epoch.trainer.max_steps == -1)):
            return position, Count(own.epoch - bool(closed), position.step, own.total)
        position = position.next_epoch() if position.begun else position
        return position, own._replace(epoch=own.epoch + (ended and epoch.was_mid_epoch))

    def _follow(self, epoch: FitEpoch, position: Position) -> bool:
        """Returns whether Lightning has already fetched from another position."""
        early = self._passes if self._passes_are_early else ()
        wrong = bool(early) and early[0].start != position
        self._passes, self._passes_are_early = () if wrong else early, False
        self.epoch, self.position, self.saved = epoch, position, None
        return wrong


def begin_epoch(trainer: Any, progresses: Sequence[TrainerProgress | None]) -> None:
    """Lightning announces an epoch. `progresses` has an entry per loader; None if not ours."""
    epoch, ours = FitEpoch(trainer), [progress for progress in progresses if progress]
    if fit_loop.is_restored(trainer) or any(progress.saved for progress in ours):
        positions, counts = zip(*(progress._resume_point(epoch) for progress in ours), strict=True)
        count = max(counts)
        if not all(position.begun for position in positions):  # Then all begin the epoch again.
            positions = tuple(Position(position.epoch) for position in positions)
            count = count._replace(batches=0)
        elif count.batches >= trainer.num_training_batches:  # Less than a batch is left.
            positions = tuple(Position(position.epoch + 1) for position in positions)
            count = Count(count.epoch + 1, 0, count.total)
        epoch.go_on_from(count)
    else:
        positions = tuple(progress._next_position(epoch) for progress in ours)
    wrong = [p._follow(epoch, position) for p, position in zip(ours, positions, strict=True)]
    epoch.prepare_fetcher(any(wrong), [bool(p and p.position.cycle) for p in progresses])

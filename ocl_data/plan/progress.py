"""How far training has come, which is the same on every rank."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ocl_data.errors import ConfigError
from ocl_data.plan.dealing import EpochSegment
from ocl_data.plan.replay import Replays
from ocl_data.plan.state import Layout, Position, State

# The steps that an epoch has left after the given parts of it. None if it has no end.
StepsLeft = Callable[[tuple[EpochSegment, ...]], int | None]


class Progress:
    """Counts the batches that a plain loop takes. Each pass that takes any is an epoch."""

    saved: State | None = None  # A loaded state, until training has gone on from it.
    ranks_agree = False  # On the seed and the data.
    empty_pass = False  # The next pass is the rest of an epoch that has no batch left.
    # In states before version 3, a streamed rank that runs out repeats samples. That epoch ends so.
    repeating_epoch: int | None = None
    _in_last_step = False  # The loop has an epoch's last batch, and has not asked for more.
    _loop_counts_anew = False

    def __init__(self, seed: int, allow_data_change: bool = False) -> None:
        self.seed = seed
        self.position = Position()
        self.layout: Layout | None = None
        self.resumed = False  # A state has been loaded, now or earlier.
        self.replays = Replays(allow_data_change)
        self._allow_data_change = allow_data_change

    def now(self) -> Position:
        return self.position

    def start(self) -> Position:
        """Where a new pass begins."""
        saved = self.saved
        goes_on = saved and not (saved.layout and saved.position.step == saved.layout.length)
        if self.position.begun and not goes_on:
            self.position = self.position.next_epoch()
        return self.position

    def delivered(self, position: Position, last: bool = False) -> None:
        self.position, self.saved, self._in_last_step = position, None, last

    def set_epoch(self, epoch: int) -> None:
        """After a state from an epoch's last step, a loop that enters that epoch finds it empty."""
        in_last_step = bool(self.saved and self._in_last_step)
        self.empty_pass = in_last_step and epoch + 1 == self.position.epoch
        if not (self.empty_pass or (self.saved and epoch == self.position.epoch)):
            self.delivered(Position(epoch))

    def follow_epoch(self, epoch: int) -> None:
        """As `set_epoch`, but a loop that counts from 0 again after a resume is ignored."""
        if self.saved:
            self._loop_counts_anew = epoch < self.position.epoch - self._in_last_step
        if not self._loop_counts_anew:
            self.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        here = State(self.seed, self.now(), self.layout)
        state = here._replace(keys=self.replays.keys_at(here)).to_dict()
        if here.position.epoch == self.repeating_epoch:
            state["repeating"] = True
        return state | {"in_last_step": True} if self._in_last_step else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.saved = State.from_dict(state)
        self.seed, self.position, self.layout, _ = self.saved
        self.replays.expect(self.saved)
        self.repeating_epoch = None
        if (layout := self.layout) and self.position.begun and layout.world > 1:
            is_old = layout.selection is None or state.get("repeating")
            if is_old and layout.length is None and not layout.order.planned:
                self.repeating_epoch = self.position.epoch
        self.resumed, self._in_last_step = True, state.get("in_last_step", False)

    def adapt(self, layout: Layout, steps_left: StepsLeft) -> None:
        """Carry a loaded position over to the data, ranks and workers of this run."""
        if (saved := self.saved) and saved.layout and layout != self.layout:
            position = saved.position
            if position.begun and saved.layout.completed_by(layout) != layout:
                position = self._carried(position, saved.layout, layout, steps_left)
            self.position = position
            self.replays.expect(saved._replace(layout=layout))
        self.layout = layout

    def _carried(
        self, position: Position, saved: Layout, new: Layout, steps_left: StepsLeft
    ) -> Position:
        epoch, step, first_step, earlier, cycle = position
        at, old = f"The checkpoint is from step {step} of epoch {epoch}", saved.completed_by(new)
        if obstacle := _obstacle(old, new, step):
            change, remedy = obstacle
            if not self._allow_data_change:
                raise ConfigError(
                    f"{at}{change}. {remedy}, or pass allow_data_change=True to begin that epoch "
                    "again."
                )
            warnings.warn(f"{at}{change}. The epoch begins again.", stacklevel=2)
            return Position(epoch)
        if new.length is not None and step == old.length:  # It ended before a longer loader.
            return Position(epoch, new.length, cycle=cycle)
        if not new.order.planned:  # Only `train_size` differs, which ends the same stream.
            return position
        if step > first_step:
            earlier = (*earlier, EpochSegment(old.world, old.batch, step - first_step))
        left = steps_left(earlier)
        if left == 0 and saved.selection is None:
            left = 1  # A state before version 3 has its last samples filled up to a batch.
        new_step = step if left is None or new.length is None else new.length - left
        if old.world * old.batch != new.world * new.batch:
            warnings.warn(
                f"{at}, with a global batch size of {old.world * old.batch} and {old.length} "
                f"steps an epoch; this run has {new.world * new.batch} and {new.length}. The rest "
                f"of the epoch goes on as its step {new_step}, but global step counts, and "
                "schedules that use them, no longer match the samples seen.",
                stacklevel=2,
            )
        if left == 0:  # As in any epoch, less than one global batch is left out.
            return Position(epoch, new_step, cycle=cycle)
        return Position(epoch, new_step, new_step, earlier, cycle)


def _obstacle(old: Layout, new: Layout, step: int) -> tuple[str, str] | None:
    """Why an epoch cannot go on at `step` in another layout, and what would let it."""
    unbucketed = (layout.order._replace(bucketed_batches=None) for layout in (old, new))
    if old.fingerprint != new.fingerprint or len(set(unbucketed)) > 1:
        return (
            f" on the data {old.fingerprint} ({old.order}), and this run has {new.fingerprint} "
            f"({new.order})",
            "Use the same data, columns and steps",
        )
    if old.order != new.order:
        return (
            f" ({old.order}), and this run has other buckets ({new.order})",
            "Keep the batch size of each rank, or give `Bucket` a `batch_size` of its own",
        )
    ended = step == old.length and new.length is not None
    streamed = not (new.order.planned or ended)
    if streamed and (old.world, old.workers, old.batch) != (new.world, new.workers, new.batch):
        return (
            f", with {old.world} rank(s), {old.workers} worker(s) and batches of {old.batch}; this "
            f"run has {new.world}, {new.workers} and {new.batch}. A streamed epoch can only be "
            "replayed as it was",
            "Resume with the earlier ranks, `num_workers` and `batch_size`",
        )
    if streamed and new.length is not None and step > new.length:
        return f", and this run's epochs have only {new.length} steps", "Raise `train_size`"
    if old.selection != new.selection:
        return (
            ", and this run's steps choose or arrange other samples of the same data",
            "Use the same filters, counts, weights and buckets",
        )
    return None

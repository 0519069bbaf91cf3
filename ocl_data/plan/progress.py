"""How far training has come, which is the same on every rank."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ocl_data.errors import ConfigError
from ocl_data.plan.dealing import EpochSegment
from ocl_data.plan.state import Layout, Position, State

# The steps that an epoch has left after the given parts of it. None if it has no end.
StepsLeft = Callable[[tuple[EpochSegment, ...]], int | None]


class Progress:
    """Counts the batches that a plain loop takes. Each pass that takes any is an epoch."""

    saved: State | None = None  # A loaded state, until training has gone on from it.
    ranks_agree = False  # On the seed and the data.
    empty_pass = False  # The next pass is the rest of an epoch that has no batch left.
    _in_last_step = False  # The loop has an epoch's last batch, and has not asked for more.
    _loop_counts_anew = False
    on_device = False  # Device steps have run on a training batch.

    def __init__(self, seed: int, allow_data_change: bool = False) -> None:
        self.seed = seed
        self.position = Position()
        self.layout: Layout | None = None
        self.resumed = False  # A state has been loaded, now or earlier.
        self.running = 0  # The epoch of the latest pass, also once its last batch is taken.
        self._allow_data_change = allow_data_change

    def now(self) -> Position:
        return self.position

    def start(self) -> Position:
        """Where a new pass begins."""
        used_up = self.layout is not None and self.position.step == self.layout.length
        if self.position.begun and (used_up or not self.saved):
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
        state = State(self.seed, self.now(), self.layout).to_dict()
        return state | {"in_last_step": True} if self._in_last_step else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.saved = State.from_dict(state)
        self.seed, self.position, self.layout = self.saved
        self.resumed, self._in_last_step = True, state.get("in_last_step", False)

    def adapt(self, layout: Layout, steps_left: StepsLeft) -> None:
        """Carry a loaded position over to the data, ranks and workers of this run."""
        if self.saved and self.saved.layout and layout != self.layout:
            _, position, old = self.saved
            if position.begun and old and old != layout:
                position = self._carried(position, old, layout, steps_left)
            self.position = position
        self.layout = layout

    def _carried(
        self, position: Position, old: Layout, new: Layout, steps_left: StepsLeft
    ) -> Position:
        epoch, step, first_step, earlier, cycle = position
        at = f"The checkpoint is from step {step} of epoch {epoch}"
        same_samples = old.order._replace(bucketed_batches=new.order.bucketed_batches) == new.order
        if old.fingerprint == new.fingerprint and same_samples and old.order != new.order:
            warnings.warn(
                f"{at} ({old.order}), and this run has other buckets ({new.order}), so that epoch "
                "begins again. Give `Bucket` a `batch_size` of its own to resume on other ranks.",
                stacklevel=2,
            )
            return Position(epoch)
        if (old.fingerprint, old.order) != (new.fingerprint, new.order):
            change = (
                f"{at} on the data {old.fingerprint} ({old.order}), and this run has "
                f"{new.fingerprint} ({new.order})."
            )
            if not self._allow_data_change:
                raise ConfigError(
                    f"{change} Use the same data, or pass allow_data_change=True to begin that "
                    "epoch again."
                )
            warnings.warn(f"{change} The epoch begins again.", stacklevel=2)
            return Position(epoch)
        if new.workers is not None:
            warnings.warn(
                f"{at}, with {old.world} rank(s), {old.workers} worker(s) and batches of "
                f"{old.batch}; this run has {new.world}, {new.workers} and {new.batch}. A streamed "
                "epoch can only be replayed as it was, so it begins again.",
                stacklevel=2,
            )
            return Position(epoch)
        if new.length is not None and step == old.length:  # It ended before a longer loader.
            return Position(epoch, new.length, cycle=cycle)
        if step > first_step:
            earlier = (*earlier, EpochSegment(old.world, old.batch, step - first_step))
        left = steps_left(earlier)
        new_step = step if left is None or new.length is None else new.length - left
        if old.world * old.batch != new.world * new.batch:
            warnings.warn(
                f"{at}, with a global batch size of {old.world * old.batch} and {old.length} "
                f"steps an epoch; this run has {new.world * new.batch} and {new.length}. The rest "
                f"of the epoch goes on as its step {new_step}, but global step counts, and "
                "schedules that use them, no longer match the samples seen.",
                stacklevel=2,
            )
        return Position(epoch, new_step, new_step, earlier, cycle)

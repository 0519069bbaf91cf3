"""How far training has come, as a few plain values that are the same on every rank."""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ocl_data.errors import ConfigError
from ocl_data.loading.plan import Leg

STATE_VERSION = 1


class Layout(NamedTuple):
    """What a position in an epoch is relative to."""

    fingerprint: str
    order: str  # All else that decides which samples come when.
    world: int
    batch: int
    workers: int | None  # None for a planned epoch, which does not depend on them.
    length: int | None


class Position(NamedTuple):
    epoch: int = 0
    step: int = 0
    first_step: int = 0  # The step at which the current ranks and batch size took over.
    earlier: tuple[Leg, ...] = ()

    @property
    def begun(self) -> bool:
        return bool(self.step or self.earlier)

    def next_epoch(self) -> "Position":
        return Position(self.epoch + 1)


class Progress:
    """Counts what a plain loop takes. Each pass that takes anything is an epoch of its own."""

    def __init__(self, seed: int, allow_data_change: bool = False) -> None:
        self.seed = seed
        self.position = Position()
        self.layout: Layout | None = None
        self.loaded = False  # The position is one to go on from, not one that a pass left behind.
        self.resumed = False
        self.running = 0  # The epoch of the latest pass, also once its last batch is taken.
        self._allow_data_change = allow_data_change

    def now(self) -> Position:
        return self.position

    def start(self) -> Position:
        """Where a new pass begins."""
        if self.position.begun and not self.loaded:
            self.position = self.position.next_epoch()
        return self.position

    def delivered(self, position: Position) -> None:
        self.position, self.loaded = position, False

    def set_epoch(self, epoch: int) -> None:
        if not (self.loaded and epoch == self.position.epoch):
            self.position, self.loaded = Position(epoch), False

    def epoch_announced(self, epoch: int) -> None:
        """Lightning's `set_epoch`. After a resume it can run one ahead, so our count wins."""
        if not self.resumed:
            self.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        position = self.now()
        return {
            "version": STATE_VERSION,
            "seed": self.seed,
            **position._asdict(),
            "earlier": [list(leg) for leg in position.earlier],
            **(self.layout._asdict() if self.layout else {}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise ConfigError(
                f"The loader state has version {state.get('version')}, and this release of "
                f"ocl_data reads version {STATE_VERSION}. Upgrade ocl_data."
            )
        earlier = tuple(Leg(*leg) for leg in state["earlier"])
        self.position = Position(state["epoch"], state["step"], state["first_step"], earlier)
        self.layout = Layout(*map(state.get, Layout._fields)) if "fingerprint" in state else None  # type: ignore[arg-type]
        self.seed, self.loaded, self.resumed = state["seed"], True, True

    def adapt(self, layout: Layout, steps_left: Callable[[tuple[Leg, ...]], int | None]) -> None:
        """Carry a loaded position over to the data, ranks and workers of this run."""
        old, position = self.layout, self.position
        if old is not None and old != layout and position.begun and self.loaded:
            self.position = self._carried(old, layout, steps_left)
        self.layout = layout

    def _carried(
        self, old: Layout, new: Layout, steps_left: Callable[[tuple[Leg, ...]], int | None]
    ) -> Position:
        epoch, step, first_step, earlier = self.position
        at = f"The checkpoint is from step {step} of epoch {epoch}"
        bucketed = re.compile(r" in \d+ bucketed")
        same_samples = bucketed.sub("", old.order) == bucketed.sub("", new.order)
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
        if step > first_step:
            earlier = (*earlier, Leg(old.world, old.batch, step - first_step))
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
        return Position(epoch, new_step, new_step, earlier)

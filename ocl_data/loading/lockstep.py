"""Keeps the ranks of a streamed epoch together, however unequal their shares turn out."""

import contextlib
import itertools
import logging
from collections.abc import Callable
from typing import Any

from ocl_data.errors import ConfigError
from ocl_data.loading import ranks
from ocl_data.loading.plan import Seat
from ocl_data.loading.planned import Task
from ocl_data.loading.supply import Batches

log = logging.getLogger(__name__)
Turn = Callable[[Task], Batches]  # Once through a rank's share.
_NONE: Any = object()


def batches(turn: Turn, task: Task, name: str, length: int | None) -> Batches:
    """A resumed epoch is replayed up to its position."""
    training = task.draw.training
    steps = _trained(turn, task, name, length) if training else _evaluated(turn, task, name)
    with contextlib.closing(steps):
        yield from itertools.islice(steps, task.start, None)


def _evaluated(turn: Turn, task: Task, name: str) -> Batches:
    with contextlib.closing(turn(task)) as own:
        first = next(own, _NONE)
        found = first is not _NONE
        everywhere = ranks.gather(found) if task.seat.world > 1 else [found]
        if not all(everywhere):
            raise ConfigError(
                f"The {name} split yields no sample on rank {everywhere.index(False)} of "
                f"{task.seat.world}. Evaluate on fewer devices, or check its filters."
            )
        yield first
        yield from own


def _trained(turn: Turn, task: Task, name: str, length: int | None) -> Batches:
    """As many batches as the length says or, without one, as the longest rank has."""
    seat, wrapped = task.seat, False
    with (
        contextlib.closing(turn(task)) as own,
        contextlib.closing(_wrapped(turn, task, name)) as more,
    ):
        for step in itertools.islice(itertools.count(), length):
            batch = next(own, _NONE)
            going = batch is not _NONE
            if length is None and seat.world > 1:
                going = ranks.on_any(going)
            if length is None and not going:
                if not step:
                    raise _no_batch(name, seat)
                return
            if batch is _NONE:
                if not wrapped:
                    log.warning(
                        "Rank %d ran out of %s data after %d batches, and repeats samples to "
                        "keep in step until the epoch ends.",
                        *(seat.rank, name, step),
                    )
                batch, wrapped = next(more), True
            if step + 1 == length and next(own, _NONE) is not _NONE:
                log.warning(
                    "Rank %d stops after the %d batches that %s_size allows, with data left.",
                    *(seat.rank, length, name),
                )
            yield batch


def _wrapped(turn: Turn, task: Task, name: str) -> Batches:
    """More batches for a rank that has run out before the others."""
    empty = 0
    for number in itertools.count(1):
        empty += 1
        with contextlib.closing(turn(task._replace(turn=number))) as again:
            for batch in again:
                empty = 0
                yield batch
        if empty == task.seat.world:
            raise _no_batch(name, task.seat)


def _no_batch(name: str, seat: Seat) -> ConfigError:
    return ConfigError(
        f"The {name} split yields no full batch of {seat.batch} on any of {seat.world} rank(s). "
        "Lower `batch_size`, or check its filters."
    )

"""The iterable that the DataModule hands out: one rank's batches, epoch after epoch."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ocl_data.errors import ConfigError
from ocl_data.loading import lockstep, ranks
from ocl_data.loading.chain import Trace
from ocl_data.loading.pinning import pinned
from ocl_data.loading.plan import Seat
from ocl_data.loading.planned import Task
from ocl_data.loading.progress import Layout, Progress
from ocl_data.loading.spaces import Draw
from ocl_data.loading.split import Split
from ocl_data.loading.supply import Batches, Running, Supply, Work


class _Sampler:
    """Lightning announces epochs only to `loader.sampler`."""

    def __init__(self, progress: Progress) -> None:
        self.set_epoch = progress.epoch_announced


class Loader:
    """One rank's batches. Each pass over a training loader is the next epoch.

    `iter()` has no effect: workers start with the first batch, and stop with the last.

    Attributes:
        planned: Whether epochs are planned, or else streamed.
    """

    batch_sampler = None

    def __init__(
        self, work: Work, seat: Seat, running: Running, progress: Progress, length: int | None
    ) -> None:
        split = self._split = work.split
        self._work, self._seat, self._running, self._progress = work, seat, running, progress
        self._length = length
        self._check_first: Callable[[Any], None] | None = None
        self._supply = Supply(work, running)
        self._passes: list[Any] = []
        self.planned = split.cause is None
        self.batch_size, self.num_workers = seat.batch, running.num_workers
        self.sampler = _Sampler(progress) if split.options.training else None
        self._adapt()

    def _adapt(self) -> None:
        split, plan, options = self._split, self._work.plan, self._split.options
        shuffle = "stored" if not options.shuffle else "global"
        if split.window:
            shuffle = f"window {split.window.shards}"
        order = f"{plan.describe()}, {shuffle} order, {'planned' if self.planned else 'streamed'}"
        workers = None if self.planned else max(self.num_workers, 1)
        layout = Layout(
            split.fingerprint, order, self._seat.world, self._seat.batch, workers, self._length
        )
        self._progress.adapt(layout, lambda legs: plan.steps(self._seat._replace(earlier=legs)))

    @property
    def skipped(self) -> int:
        """The number of bad samples that `on_error="skip"` left out of the latest pass."""
        return self._supply.skipped

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches taken so far: small, plain, and alike on all ranks."""
        return self._progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, on any number of ranks and workers."""
        self._progress.load_state_dict(state)
        self._adapt()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A position just loaded within that epoch is kept."""
        self._progress.set_epoch(epoch)

    def close(self) -> None:
        """Stop all workers now, persistent ones and those of unfinished passes too."""
        for running in filter(None, (reference() for reference in self._passes)):
            running.close()
        self._supply.close()

    def __iter__(self) -> Iterator[Any]:
        running = self._pass()
        self._passes = [*(ref for ref in self._passes if ref()), weakref.ref(running)]
        return running

    def _pass(self) -> Batches:
        options, position = self._split.options, self._progress.start()
        epoch = self._progress.running = position.epoch if options.training else 0
        draw = Draw(self._progress.seed, epoch, options.training, options.shuffle)
        seat = self._seat._replace(earlier=position.earlier)
        task = Task(draw, seat, position.step - position.first_step, position.first_step)
        self._supply.begin_pass()
        if self.planned:
            batches = self._supply.planned(task)
        else:
            batches = lockstep.batches(self._supply.turn, task, options.name, self._length)
        with contextlib.closing(batches):
            for batch in pinned(batches) if self._running.pin_memory else batches:
                if self._check_first is not None:
                    self._check_first(batch)
                    self._check_first = None
                position = position._replace(step=position.step + 1)
                if position.step == self._length:
                    self._progress.delivered(position.next_epoch())
                    batches.close()  # Lightning stops by count and never asks again.
                    yield batch
                    return
                self._progress.delivered(position)
                yield batch
        self._progress.delivered(position.next_epoch())


class SizedLoader(Loader):
    """A loader whose number of batches is known."""

    def __len__(self) -> int:
        assert self._length is not None
        return self._length


def make_loader(
    split: Split,
    seat: Seat,
    running: Running,
    progress: Progress,
    size: int | None,
    trace: Trace | None = None,
) -> Loader:
    """`size` is the user's count of samples, which only a streamed training split goes by."""
    options, plan = split.options, split.plan(seat)
    if split.cause is None:
        plan.check(seat, options.name)
        length = plan.steps(seat)
    elif options.training and size is not None and (batch := split.batch_size(seat.batch)):
        length = size // (seat.world * batch)
        if not length:
            raise ConfigError(
                f"train_size is {size}, fewer than one batch of {batch} on each of "
                f"{seat.world} rank(s). Lower `batch_size`."
            )
    else:
        length = None
        if not options.training and split.endless:
            raise ConfigError(
                f"The {options.name} split repeats for ever. Give `Repeat` its `times`."
            )
        if options.training and seat.world > 1 and not ranks.connected():
            raise ConfigError(
                "Ranks of a streamed split agree on its end through torch.distributed, which is "
                "not initialised. Initialise it, or give `train_size` and a fixed batch size."
            )
    kind = Loader if length is None else SizedLoader
    return kind(Work(split, plan, trace), seat, running, progress, length)

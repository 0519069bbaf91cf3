"""One rank's batches, epoch after epoch."""

import contextlib
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ocl_data.errors import ConfigError
from ocl_data.loading import lockstep, ranks
from ocl_data.loading.chain import Trace
from ocl_data.loading.collate import CollateFn
from ocl_data.loading.pinning import pinned
from ocl_data.loading.plan import BucketPlan, Plan, Seat
from ocl_data.loading.planned import Task
from ocl_data.loading.progress import Progress
from ocl_data.loading.spaces import Draw
from ocl_data.loading.split import Split
from ocl_data.loading.state import Layout, Order, Position
from ocl_data.loading.supply import Batches, Running, Supply, Work
from ocl_data.transforms.context import derive_seed


@dataclass
class LoaderOptions:
    split: Split
    batch_size: int
    running: Running
    progress: Progress
    collate_fn: CollateFn
    size: int | None = None  # The user's count of samples, for a streamed training split.
    place: tuple[int, int] | None = None  # Rank and world size, if not the process group's.
    check_first: Callable[[Any], None] | None = None  # Is given the first batch.
    trace: Trace | None = None  # Only for profiling.

    @property
    def has_length(self) -> bool:
        if self.split.cause is None:
            return not self.split.space.endless
        fixed_batches = self.split.batch_size(self.batch_size) is not None
        return self.split.options.training and self.size is not None and fixed_batches


class Loader:
    """One rank's batches. Each pass over a training loader is the next epoch.

    `iter()` has no effect: workers start with the first batch, and stop with the last. What the
    DataModule hands out is also a `torch.utils.data.DataLoader`.

    Attributes:
        planned: Whether epochs are planned, or else streamed.
    """

    def __init__(self, options: LoaderOptions) -> None:
        self._options, self._progress = options, options.progress
        self.planned = options.split.cause is None
        self._passes: list[Any] = []
        self._supply: Supply | None = None
        self._divide(self._place())
        self._agree()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passes": [], "_supply": None}

    def _place(self) -> tuple[int, int]:
        return self._options.place or ranks.rank_and_world()

    def _divide(self, place: tuple[int, int]) -> None:
        """Work out this rank's part of an epoch."""
        self._drop_workers()
        self._seat = Seat(*place, self._options.batch_size)
        self._plan = self._options.split.plan(self._seat)
        self._length = _length(self._options, self._plan, self._seat)
        self._adapt()

    def _drop_workers(self) -> None:
        """Persistent workers keep the options that they began with."""
        if self._supply:
            self._supply.close()
        self._supply = None

    def _join_ranks(self) -> None:
        """The process group may have started since this loader was made."""
        if ranks.connected() and (place := self._place()) != self._seat[:2]:
            self._divide(place)

    def _agree(self) -> None:
        """Once there are several ranks, all take rank 0's seed and compare their training data."""
        split, progress = self._options.split, self._progress
        if progress.ranks_agree or not (split.options.training and ranks.connected()):
            return
        seeds, found = zip(*ranks.gather((progress.seed, split.fingerprint)), strict=True)
        progress.seed, progress.ranks_agree = seeds[0], True
        if len(set(found)) > 1 and self._options.place is None:
            raise ConfigError(
                f"The ranks see different training data, with the fingerprints {list(found)}. "
                "Give every machine the same shards."
            )

    def _adapt(self) -> None:
        split, plan, seat = self._options.split, self._plan, self._seat
        order = Order(
            plan.space.size,
            plan.batch_count if isinstance(plan, BucketPlan) else None,
            "window" if split.window else "global" if split.options.shuffle else "stored",
            split.window.shards if split.window else None,
            self.planned,
        )
        workers = None if self.planned else max(self._options.running.num_workers, 1)
        layout = Layout(split.fingerprint, order, seat.world, seat.batch, workers, self._length)
        self._progress.adapt(layout, lambda legs: plan.steps(seat._replace(earlier=legs)))

    @property
    def skipped(self) -> int:
        """The number of bad samples that `on_error="skip"` left out of the latest pass."""
        return self._supply.skipped if self._supply else 0

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches taken so far: small, plain, and alike on all ranks."""
        return self._progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, on any number of ranks and workers."""
        self._join_ranks()
        self._progress.load_state_dict(state)
        self._adapt()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A position just loaded within that epoch is kept."""
        self._progress.set_epoch(epoch)

    def close(self) -> None:
        """Stop all workers now, persistent ones and those of unfinished passes too."""
        for running in filter(None, (reference() for reference in self._passes)):
            running.close()
        if self._supply:
            self._supply.close()

    def __len__(self) -> int:
        self._join_ranks()
        if self._length is None:
            raise TypeError(
                f"The {self._options.split.options.name} loader has no length, because it is "
                "endless or streamed. `train_size` gives a streamed training split one."
            )
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._closable(self._pass())

    def _closable(self, running: Batches) -> Batches:
        self._passes = [*(ref for ref in self._passes if ref()), weakref.ref(running)]
        return running

    def _prepare(self) -> None:
        """What must be settled before a pass chooses its position."""
        self._join_ranks()
        self._agree()

    def _pass(self) -> Batches:
        self._prepare()
        if self._progress.empty_pass:
            self._progress.empty_pass = False
            return
        position = self._progress.start()
        with contextlib.closing(self._numbered(position)) as batches:
            for step, last, batch in batches:
                after = position.next_epoch() if last else position._replace(step=step)
                self._progress.delivered(after, last)
                yield batch
        self._progress.delivered(position.next_epoch())

    def _numbered(self, position: Position) -> Generator[tuple[int, bool, Any], None, None]:
        """From a position on: the step count with each batch, and whether it is the last."""
        if position.step == self._length:
            return
        with contextlib.closing(self._batches(position)) as batches:
            pin = self._options.running.pin_memory
            for step, batch in enumerate(pinned(batches) if pin else batches, position.step + 1):
                if check := self._options.check_first:
                    check(batch)
                    self._options.check_first = None
                if step == self._length:
                    batches.close()  # A trainer that counts batches never asks for another.
                    yield step, True, batch
                    return
                yield step, False, batch

    def _batches(self, position: Position) -> Batches:
        options, split, seed = self._options, self._options.split, self._progress.seed
        training = split.options.training
        epoch = self._progress.running = position.epoch if training else 0
        seed = derive_seed(seed, "cycle", position.cycle) if position.cycle else seed
        draw = Draw(seed, epoch, training, split.options.shuffle)
        seat = self._seat._replace(earlier=position.earlier)
        task = Task(draw, seat, position.step - position.first_step, position.first_step)
        if self._supply is None:
            work = Work(split, self._plan, options.trace, options.collate_fn)
            self._supply = Supply(work, options.running)
        self._supply.begin_pass()
        if self.planned:
            return self._supply.planned(task)
        return lockstep.batches(self._supply.turn, task, split.options.name, self._length)


def _length(options: LoaderOptions, plan: Plan, seat: Seat) -> int | None:
    """A rank's batches in an epoch, if that is known. Refuses what cannot be run."""
    split, name = options.split, options.split.options.name
    if split.cause is None:
        plan.check(seat, name)
        return plan.steps(seat)
    if options.has_length:
        size, batch = options.size or 0, split.batch_size(seat.batch) or 1
        if size < seat.world * batch:
            raise ConfigError(
                f"train_size is {size}, fewer than one batch of {batch} on each of "
                f"{seat.world} rank(s). Lower `batch_size`."
            )
        return size // (seat.world * batch)
    if not split.options.training and split.endless:
        raise ConfigError(f"The {name} split repeats for ever. Give `Repeat` its `times`.")
    if split.options.training and seat.world > 1 and not ranks.connected():
        raise ConfigError(
            "Ranks of a streamed split agree on its end through torch.distributed, which is "
            "not initialised. Initialise it, or give `train_size` and a fixed batch size."
        )
    return None

"""One rank's batches, epoch after epoch."""

import contextlib
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ocl_data.errors import ConfigError
from ocl_data.loading import ranks
from ocl_data.loading.collate import CollateFn, Collation
from ocl_data.loading.epochs.base import Epoch, Task
from ocl_data.loading.epochs.planned import PlannedEpoch
from ocl_data.loading.epochs.streamed import StreamedEpoch
from ocl_data.loading.layout import layout_of
from ocl_data.loading.monitor import Timings
from ocl_data.loading.pipeline import Pipeline
from ocl_data.loading.workers.pinning import pinned
from ocl_data.loading.workers.pool import Batches, WorkerOptions
from ocl_data.loading.workers.producer import BatchProducer
from ocl_data.plan.dealing import RankShare
from ocl_data.plan.progress import Progress
from ocl_data.plan.seeds import EpochSeed, derive_seed
from ocl_data.plan.state import Position, State
from ocl_data.steps.fields import FieldInfo


@dataclass
class LoaderOptions:
    pipeline: Pipeline
    batch_size: int
    workers: WorkerOptions
    progress: Progress
    collate_fn: CollateFn
    size: int | None = None  # The user's count of the samples of a training split.
    place: tuple[int, int] | None = None  # Rank and world size, if not the process group's.
    check_first: Callable[[Any], None] | None = None  # Is given the first batch.
    timings: Timings = field(default_factory=Timings)

    @property
    def has_length(self) -> bool:
        if self.pipeline.planned:
            return not self.pipeline.endless
        return None not in (self.size, self.pipeline.samples_per_batch(self.batch_size))


class Loader:
    """One rank's batches. Each pass over a training loader is the next epoch.

    Workers start with the first batch, not with `iter()`, and stop with the last. What the
    DataModule hands out is also a `torch.utils.data.DataLoader`.

    Attributes:
        planned: Whether epochs are planned, or else streamed.
    """

    _epoch: Epoch
    _producer: BatchProducer

    def __init__(self, options: LoaderOptions) -> None:
        self._options, self._progress = options, options.progress
        self._split, self.planned = options.pipeline.options, options.pipeline.planned
        self._passes: list[Any] = []
        self._redivided: Position | None = None  # In an epoch resumed with another global batch.
        self._divide(self._place())
        self._agree()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passes": []}

    def _place(self) -> tuple[int, int]:
        return self._options.place or ranks.rank_and_world()

    def _divide(self, place: tuple[int, int]) -> None:
        """Work out this rank's share of an epoch."""
        options, kind = self._options, PlannedEpoch if self.planned else StreamedEpoch
        share = RankShare(*place, options.batch_size)
        collation = Collation.of(options.collate_fn, options.pipeline.sample_fields)
        self._epoch = kind(options.pipeline, share, collation, options.size, options.timings)
        if hasattr(self, "_producer"):  # Its persistent workers would go on with the old share.
            self._producer.close()
        self._producer = BatchProducer(self._epoch, options.workers, self._split.name)
        self._layout = layout_of(self._epoch, options.workers.num_workers)
        self._adapt()

    def _join_ranks(self) -> None:
        """The process group may have started since this loader was made."""
        if ranks.connected() and (place := self._place()) != self._epoch.share[:2]:
            self._divide(place)

    def _agree(self) -> None:
        """Once there are several ranks, all take rank 0's seed and compare their training data."""
        progress, data = self._progress, f"{self._layout.fingerprint}/{self._layout.selection}"
        if progress.ranks_agree or not (self._split.training and ranks.connected()):
            return
        seeds, found = zip(*ranks.gather((progress.seed, data)), strict=True)
        progress.seed, progress.ranks_agree = seeds[0], True
        if len(set(found)) > 1 and self._options.place is None:
            raise ConfigError(
                f"The ranks see different training data: {list(found)}, each a fingerprint and a "
                "selection. Give every rank the same shards or list of samples, and steps that "
                "choose the same ones."
            )

    def _adapt(self) -> None:
        """Tell the position how epochs are laid out now. It may have been saved for another way."""
        plan, share = self._epoch.plan, self._epoch.share
        self._progress.adapt(
            self._layout,
            lambda earlier: plan.steps_without_repeats(share._replace(earlier=earlier)),
        )

    @property
    def batch_fields(self) -> dict[str, FieldInfo]:
        """What is known of each field that the model gets, such as its kind and its void value."""
        return self._epoch.collation.marked(self._options.pipeline.batch_fields)

    @property
    def skipped(self) -> int:
        """The number of bad samples that `on_error="skip"` left out of the latest pass."""
        return self._epoch.skipped

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches so far: small and plain. Any rank's serves all ranks."""
        return self._progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, on any number of ranks and workers."""
        self._join_ranks()
        self._progress.load_state_dict(state)
        self._adapt()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A position just loaded within that epoch is kept."""
        self._progress.set_epoch(epoch)

    def batch_at(self, epoch: int, step: int) -> Any:
        """This rank's batch at a step of an epoch, both counted from 0, with its augmentation.

        It is made in this process, and the position stays where it is. The split must be planned.
        """
        self._join_ranks()
        position, length = self._position_of(epoch, step), self._epoch.length
        if not self.planned:
            raise ConfigError(
                f"The {self._split.name} split is streamed, because "
                f"{self._options.pipeline.streamed_because}. So a batch is only known once all "
                "before it are read. Call `set_epoch`, and iterate up to that step."
            )
        if epoch < 0 or step < 0 or (length is not None and step >= length):
            steps = "from 0" if length is None else f"0 to {length - 1}"
            raise ConfigError(
                f"There is no step {step} in epoch {epoch}. Epochs count from 0, and the steps of "
                f"each are {steps}."
            )
        if step < position.first_step:
            raise ConfigError(
                f"Epoch {epoch} ran with other ranks or another batch size before its step "
                f"{position.first_step}. Ask a loader that has those."
            )
        return self._epoch.single_batch(self._task(position))

    def _position_of(self, epoch: int, step: int) -> Position:
        for known in (self._progress.position, self._redivided):
            if known and known.earlier and known.epoch == epoch:
                return known._replace(step=step)
        return Position(epoch, step)

    def close(self) -> None:
        """Stop all workers now, persistent ones and those of unfinished passes too."""
        for running in filter(None, (reference() for reference in self._passes)):
            running.close()
        self._producer.close()

    def __len__(self) -> int:
        self._join_ranks()
        if self._epoch.length is None:
            raise TypeError(
                f"The {self._split.name} loader has no length, because it is endless or streamed. "
                "`train_size` gives a streamed training split one."
            )
        return self._epoch.length

    def __iter__(self) -> Iterator[Any]:
        return self._closable(self._pass())

    def _closable(self, running: Batches) -> Batches:
        self._passes = [*(ref for ref in self._passes if ref()), weakref.ref(running)]
        return running

    def _pass(self) -> Batches:
        self._join_ranks()
        self._agree()
        self._adapt()  # A state that was refused stays refused.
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
        length, pin = self._epoch.length, self._options.workers.pin_memory
        if pin is None:  # Pinning would start CUDA, after which no forked process can use it.
            pin = torch.cuda.is_initialized()
        if position.step == length:
            return
        with contextlib.closing(self._batches(position)) as batches:
            for step, batch in enumerate(pinned(batches) if pin else batches, position.step + 1):
                if check := self._options.check_first:
                    check(batch)
                    self._options.check_first = None
                if step == length:
                    batches.close()  # A trainer that counts batches never asks for another.
                    yield step, True, batch
                    return
                yield step, False, batch

    def _task(self, position: Position) -> Task:
        training, base = self._split.training, self._progress.seed
        epoch = position.epoch if training else 0
        base = derive_seed(base, "cycle", position.cycle) if position.cycle else base
        seed = EpochSeed(base, epoch, training, self._split.shuffle)
        share = self._epoch.share._replace(earlier=position.earlier)
        if self.planned:
            return Task(seed, share, position.step - position.first_step, position.first_step)
        return Task(seed, share, repeating=epoch == self._progress.repeating_epoch)

    def _batches(self, position: Position) -> Batches:
        if position.earlier:
            self._redivided = position
        if self.planned:
            return self._epoch.batches(self._task(position), self._producer)
        return self._replayed(self._task(position), position)

    def _replayed(self, task: Task, position: Position) -> Batches:
        """A streamed epoch is run from its start, whatever the position."""
        start = State(self._progress.seed, position, self._layout)
        with contextlib.closing(self._epoch.batches(task, self._producer)) as batches:
            yield from self._progress.replays.after(start, task.share.rank, batches)

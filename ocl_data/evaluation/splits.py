"""The split that a protocol is scored on: each rank's batches, and any of them once more."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Generator, Sequence
from typing import NamedTuple

import torch

from ocl_data.errors import ConfigError, NotFoundError, OclDataError, require_choice
from ocl_data.evaluation.entries import ProtocolEntry, chosen
from ocl_data.inspect.info import find_splits
from ocl_data.loading import ranks
from ocl_data.loading.loader import Loader, LoaderOptions
from ocl_data.plan.progress import Progress
from ocl_data.plan.state import Position
from ocl_data.storage import urls
from ocl_data.types import Sample


class BatchNumber(NamedTuple):
    """The batch `step` of the share that the loader deals to one rank."""

    rank: int
    world: int
    step: int


class ScoredSplit:
    """Opens an entry's split, and so fails if that is missing or does not fit the recipe."""

    def __init__(self, entry: ProtocolEntry) -> None:
        require_choice("split", entry.split.partition("/")[0], ("val", "test"))
        self.entry = entry
        self.module, sets = find_splits(entry.overrides, entry.split)
        if len(sets) > 1:
            raise ConfigError(f"There are several sets: {sets}. Name one as the split.")
        self.name = sets[0]
        self.pipeline = self.module._open(self.name)
        if self.pipeline.endless or self.pipeline.size == 0:
            problem = "no end" if self.pipeline.endless else "no samples"
            raise ConfigError(f"The split for {entry.name} has {problem}. Check its steps.")

    @property
    def dataset(self) -> str:
        """For the table: the config's name, or the folder if other shards were put in its place."""
        name, overrides = str(chosen("dataset", self.entry.overrides)), self.entry.overrides
        settings = rf"\+*dataset\.(path|{self.name.partition('/')[0]}_shards)[.=]"
        if not any(re.match(settings, one) for one in overrides):
            return name if self.name == "val" else f"{name}/{self.name}"
        shards = self.module._set(self.name).shards
        if not isinstance(shards, str | os.PathLike):
            return "other shards"
        return "/".join(urls.redact(str(shards)).rstrip("/").split("/")[-2:])

    def _loader(self, rank: int, world: int, workers: int, device: torch.device) -> Loader:
        """Not the DataModule's own, which would look for a trainer that is calling us."""
        module, name = self.module, self.name
        pin = device.type == "cuda" and module._pin_memory is not False
        running = dataclasses.replace(module._running, num_workers=workers, pin_memory=pin)
        parts = (
            module._batch_size(name),
            running,
            Progress(module.seed),
            module._collate_fn_of(name),
        )
        return Loader(LoaderOptions(self.pipeline, *parts, place=(rank, world)))

    def _on(self, device: torch.device, batch: Sample) -> Sample:
        finished: Sample = self.module.apply_device_transforms(batch, training=False, device=device)
        return finished

    def _share(self) -> tuple[int, int]:
        """This rank, and how many get samples."""
        rank, world = ranks.rank_and_world()
        return rank, min(world, self.pipeline.size or world)

    def size_of_share(self) -> int | None:
        (rank, world), size = self._share(), self.pipeline.size
        return size and (rank + 1) * size // world - rank * size // world

    def batches(self, device: torch.device) -> Generator[tuple[BatchNumber, Sample], None, None]:
        """This rank's, after the device steps. No rank waits for another here, so any may fail.

        For that, every rank reads the whole of a streamed split, and takes every n-th batch.
        """
        (rank, world), planned = self._share(), self.pipeline.planned
        if rank >= world:
            return
        place = (rank, world) if planned else (0, 1)
        with contextlib.closing(self._loader(*place, self.module.num_workers, device)) as loader:
            for step, batch in enumerate(loader):
                if planned or step % world == rank:
                    yield BatchNumber(*place, step), self._on(device, batch)

    def batch(self, number: BatchNumber, device: torch.device) -> Sample:
        """One of the `batches` of any rank."""
        planned = self.pipeline.planned
        workers = 0 if planned else self.module.num_workers  # They decide a stream's order.
        with contextlib.closing(self._loader(number.rank, number.world, workers, device)) as loader:
            if planned:
                _, _, batch = next(loader._numbered(Position(step=number.step)))
            else:
                batch = next(itertools.islice(loader, number.step, None))
        return self._on(device, batch)


def open_all(entries: Sequence[ProtocolEntry]) -> list[ScoredSplit]:
    """Fails on all ranks if it fails on one, and then names every dataset that is missing."""
    splits, missing, others = [], dict[str, list[str]](), list[OclDataError]()
    for entry in entries:
        try:
            splits.append(ScoredSplit(entry))
        except NotFoundError as error:
            missing.setdefault(str(error), []).append(entry.name)
        except OclDataError as error:
            others.append(error)
    of_ranks = ranks.gather((missing, [str(error) for error in others]))
    if missing := {problem: names for found, _ in of_ranks for problem, names in found.items()}:
        lines = (f"\n  {', '.join(names)}: {problem}" for problem, names in missing.items())
        raise NotFoundError(f"Nothing was evaluated, because data is missing.{''.join(lines)}")
    if others:
        raise others[0]
    for rank, (_, problems) in enumerate(of_ranks):
        if problems:
            raise ConfigError(f"On rank {rank}: {problems[0]}")
    for split in splits:
        split.module._agree()
    return splits

"""`loader.dataset`: a split's samples after the sample steps, as a torch `Dataset`."""

import operator
import random
from collections.abc import Iterator

import numpy as np
from torch.utils.data import Dataset

from ocl_data.errors import ConfigError
from ocl_data.loading import streamed
from ocl_data.loading.chain import Trace, stream_steps
from ocl_data.loading.loader import LoaderOptions
from ocl_data.loading.planned import Fetched
from ocl_data.loading.randomness import isolated
from ocl_data.loading.spaces import Draw
from ocl_data.loading.split import Split
from ocl_data.transforms.pipe import Pipe
from ocl_data.types import Sample


def all_samples(split: Split, seed: int, epoch: int) -> Pipe:
    """The samples of all ranks, in the epoch's order."""
    options = split.options
    draw = Draw(seed, epoch if options.training else 0, options.training, options.shuffle)

    def samples() -> Pipe:
        trace = Trace(options.reading.skip_bad, log_bad=True)
        before = streamed.samples_of(split, draw, streamed.Share(), trace)
        return stream_steps(split.after_bucket, before, trace)

    return Pipe(lambda: isolated(draw.context("samples"), samples))


class SplitDataset(Dataset[Sample]):
    """The samples of all ranks. It is no `IterableDataset`, of whose length Lightning warns."""

    place: tuple[int, int] | None = None  # The rank and world size that a trainer gave.

    def __init__(self, options: LoaderOptions) -> None:
        self.options = options

    def __iter__(self) -> Iterator[Sample]:
        progress = self.options.progress
        return iter(all_samples(self.options.split, progress.seed, progress.now().epoch))

    def __getitem__(self, index: int) -> Sample:
        raise ConfigError(
            f"The {self.options.split.options.name} split is endless or streamed, so its samples "
            "have no positions. Iterate over the dataset, or index `ocl_data.open_shards(...)`."
        )


class SizedDataset(SplitDataset):
    """Of a streamed split with a `train_size`."""

    def __len__(self) -> int:
        return self.options.size or 0


class IndexedDataset(SizedDataset):
    """Of a planned split, in stored order. Training samples are augmented anew at each access."""

    def __len__(self) -> int:
        return self.options.split.space.size

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Sample:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no sample {index} among {len(self)}.")
        split, progress = self.options.split, self.options.progress
        training = split.options.training
        draw = Draw(progress.seed, progress.now().epoch if training else 0, training)
        items = split.space.take(np.array([index % len(self)]), draw)
        if training:  # As in any torch dataset, from the process's own generator.
            draw = draw._replace(seed=random.getrandbits(63))
        steps = [*split.steps, *split.after_bucket]
        [sample] = isolated(
            draw.context("sample"),
            lambda: Fetched(split.parts, items, draw).samples(steps, Trace(), True),
        )
        return sample


def dataset_of(options: LoaderOptions) -> SplitDataset:
    if not options.has_length:
        return SplitDataset(options)
    return IndexedDataset(options) if options.split.cause is None else SizedDataset(options)

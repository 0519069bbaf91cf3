"""`loader.dataset`: a split's samples after the sample steps, as a torch `Dataset`."""

import operator
import random
from collections.abc import Iterator

import numpy as np
from torch.utils.data import Dataset

from ocl_data.datasets.device import DeviceSteps
from ocl_data.errors import ConfigError
from ocl_data.loading.chain import stream_steps
from ocl_data.loading.epochs.readers import Streams, WorkerPlace
from ocl_data.loading.fetching import Fetched
from ocl_data.loading.loader import LoaderOptions
from ocl_data.loading.monitor import BadSamples, Monitor
from ocl_data.loading.pipeline import Pipeline
from ocl_data.loading.precomputed import without_precomputed
from ocl_data.loading.randomness import isolated
from ocl_data.plan.seeds import EpochSeed
from ocl_data.steps.context import Context
from ocl_data.steps.pipe import Pipe
from ocl_data.types import Sample


def all_samples(pipeline: Pipeline, base_seed: int, epoch: int) -> Pipe:
    """The samples of all ranks, in the epoch's order."""
    options = pipeline.options
    if pipeline.planned and pipeline.steps_in_batch:  # Here those run apart from the reading.
        pipeline = without_precomputed(pipeline)
    seed = EpochSeed(base_seed, epoch if options.training else 0, options.training, options.shuffle)

    def samples() -> Pipe:
        monitor = Monitor(BadSamples(options.reading.skip_bad, log=True))
        before = Streams(pipeline, seed, monitor).samples(WorkerPlace())
        return stream_steps(pipeline.steps_in_batch, before, monitor)

    return Pipe(lambda: isolated(Context.of(seed, "samples"), samples))


class SplitDataset(Dataset[Sample]):
    """The samples of all ranks. It is no `IterableDataset`, of whose length Lightning warns."""

    place: tuple[int, int] | None = None  # The rank and world size that a trainer gave.
    device_steps: DeviceSteps | None = None  # Those that must run on the loader's batches.

    def __init__(self, options: LoaderOptions) -> None:
        self.options = options

    def __iter__(self) -> Iterator[Sample]:
        progress = self.options.progress
        return iter(all_samples(self.options.pipeline, progress.seed, progress.now().epoch))

    def __getitem__(self, index: int) -> Sample:
        raise ConfigError(
            f"The {self.options.pipeline.options.name} split is endless or streamed, so its "
            "samples have no positions. Iterate over the dataset, or index "
            "`ocl_data.open_shards(...)`."
        )


class SizedDataset(SplitDataset):
    """Of a streamed split with a `train_size`."""

    def __len__(self) -> int:
        return self.options.size or 0


class IndexedDataset(SizedDataset):
    """Of a planned split, in stored order. Training samples are augmented anew at each access."""

    def __len__(self) -> int:
        return self.options.pipeline.items.size

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Sample:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no sample {index} among {len(self)}.")
        pipeline, progress, monitor = self.options.pipeline, self.options.progress, Monitor()
        training = pipeline.options.training
        seed = EpochSeed(progress.seed, progress.now().epoch if training else 0, training)
        items = pipeline.items.take(np.array([index % len(self)]), seed)
        if training:  # As in any torch dataset, from the process's own generator.
            seed = seed._replace(seed=random.getrandbits(63))
        steps = [*pipeline.item_steps, *pipeline.steps_in_batch]
        [sample] = isolated(
            Context.of(seed, "sample"),
            lambda: Fetched(pipeline.inputs, items, seed, monitor).samples(steps, monitor, True),
        )
        return sample


def dataset_of(options: LoaderOptions) -> SplitDataset:
    if not options.has_length:
        return SplitDataset(options)
    return IndexedDataset(options) if options.pipeline.planned else SizedDataset(options)

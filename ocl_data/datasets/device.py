"""The batch chain that runs after the transfer to the accelerator, and the check that it does."""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ocl_data.errors import ConfigError
from ocl_data.loading.chain import Step, Steps, apply_steps, may_draw, named_steps
from ocl_data.loading.collate import map_leaves
from ocl_data.loading.monitor import Monitor
from ocl_data.loading.randomness import Generators, isolated
from ocl_data.plan.seeds import EpochSeed
from ocl_data.steps.context import Context

READ_AHEAD = 8  # Batches that a loop may take before it runs the steps on the first.


class BatchPlace(NamedTuple):
    """Where a batch stands in a run. No two batches of an epoch have the same place."""

    epoch: int = 0
    split: str = ""
    rank: int = 0
    cycle: int = 0
    step: int = 0
    extra: int = 0  # Counts the runs beyond the batches that the loader has handed out.
    keys_recur: bool = False  # Another batch of the epoch may have the same keys.


def _keys_of(batch: Any) -> int | None:
    keys = batch.get("__key__") if isinstance(batch, Mapping) else None
    return hash(tuple(map(str, keys))) if isinstance(keys, list) else None


class DeviceSteps(list[Step]):
    """The steps, with what they need to remember between batches.

    Attributes:
        runs: The number of batches that they have finished.
        latest: For training and for evaluation, the pass that last handed out a batch.
    """

    def __init__(self, steps: list[Step]) -> None:
        super().__init__(steps)
        self.runs = 0
        self.latest = {training: PendingBatches(self) for training in (True, False)}
        self._generators: tuple[EpochSeed, Generators] | None = None
        # Evaluation gives the same batches in every pass, and training ever new ones.
        self._evaluation_keys, self._training_keys = set[int | None](), deque[int | None](maxlen=64)

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceSteps, (list(self),)

    def note(self, batch: Any, training: bool, pending: "PendingBatches") -> None:
        """A pass hands out this batch."""
        self.latest[training] = pending
        if training:
            self._training_keys.append(_keys_of(batch))
        else:
            self._evaluation_keys.add(_keys_of(batch))

    def _is_training(self, batch: Any) -> bool:
        """By the loaders that gave a batch with its keys, and then by the one whose batch waits."""
        given = {True: self._training_keys, False: self._evaluation_keys}
        keys = _keys_of(batch)
        fits = [mode for mode in given if keys is not None and keys in given[mode]]
        fits = fits or [mode for mode in given if given[mode]]
        fits = [mode for mode in fits if self.latest[mode].waiting] or fits
        if len(fits) > 1 and may_draw(self):
            raise ConfigError(
                "Both a training and an evaluation loader may have given this batch. Call "
                "`apply_device_transforms` with training=True or training=False."
            )
        return fits != [False]

    def finish(
        self, batch: Any, seed: int, training: bool | None, pending: "PendingBatches | None" = None
    ) -> Any:
        """Run on the next batch of a pass, by default of the latest one."""
        if training is None:
            training = self._is_training(batch)
        self.runs += 1
        return self.run(batch, seed, training, (pending or self.latest[training]).take())

    def run(self, batch: Any, base_seed: int, training: bool, place: BatchPlace) -> Any:
        """Draws follow from the batch's keys if those identify it, and else from its place."""
        if not self:
            return batch
        seed = EpochSeed(base_seed, place.epoch if training else 0, training)
        keyed = isinstance(batch, dict) and "__key__" in batch and not place.keys_recur
        coordinates = batch["__key__"] if keyed else place[1:]
        context, gpus = Context.of(seed, "device", *coordinates), set[int]()

        def note_gpu(leaf: Any) -> None:
            if getattr(leaf, "is_cuda", False):
                gpus.add(leaf.device.index)

        # Searching the steps for their own generators is slow, so it is done once in each epoch.
        if self._generators is None or self._generators[0] != seed:
            self._generators = seed, Generators(may_draw(self))
        generators = self._generators[1]
        if generators.use_global:
            map_leaves(batch, note_gpu)
        with torch.random.fork_rng(list(gpus), enabled=bool(gpus)):
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(context.seed)
            [batch] = isolated(context, lambda: [apply_steps(self, batch, Monitor())], generators)
        return batch


def device_steps(steps: Steps) -> DeviceSteps:
    named = DeviceSteps(named_steps(steps))
    for step in named:
        if not (step.transform.one_to_one and step.transform.is_batch_transform):
            raise ConfigError(
                f"The {step} in `device_transforms` must take one batch to one batch. Use "
                "`SimpleTransform` or `Map` with batch_transform=True."
            )
    return named


class PendingBatches:
    """The places of the batches that a pass has handed out, until the steps run on them.

    Attributes:
        checked_by_trainer: The trainer calls `check` after each step, so the loader need not.
        may_end_unused: The pass may end before the steps have run on its first batch.
    """

    def __init__(self, steps: DeviceSteps | None) -> None:
        self._steps, self._runs_before = steps, 0 if steps is None else steps.runs
        self._places, self._last = deque[BatchPlace](), BatchPlace()
        self.ended = self.checked_by_trainer = self.may_end_unused = False

    def follow(self, earlier: "PendingBatches") -> None:
        """A trainer that cycles a loader may begin a pass before it uses the last one's end."""
        if earlier.ended:
            self._places = earlier._places

    @property
    def waiting(self) -> bool:
        return bool(self._places)

    def add(self, batch: Any, place: BatchPlace, training: bool) -> None:
        if self._steps:
            self._places.append(place)
            self._steps.note(batch, training, self)

    def take(self) -> BatchPlace:
        if self._places:
            self._last = self._places.popleft()
        else:
            self._last = self._last._replace(extra=self._last.extra + 1)
        return self._last

    def check(self, allowed: int = 0) -> None:
        """Fail if more than `allowed` batches are out, and the steps have run on none."""
        if self._steps and len(self._places) > allowed and self._steps.runs == self._runs_before:
            names = [step.name for step in self._steps]
            raise ConfigError(
                f"The `device_transforms` {names} have not run on the {self._places[0].split} "
                "batches. They run by themselves only if Lightning has the DataModule, as in "
                "`datamodule=data`, and moves the batches. Elsewhere, call `batch = "
                "data.apply_device_transforms(batch)`. To take batches without them, or to apply "
                "them later, set `loader.check_device_transforms = False`."
            )

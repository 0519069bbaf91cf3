"""The batch chain that runs after the transfer to the accelerator."""

from typing import Any

import torch

from ocl_data.errors import ConfigError
from ocl_data.loading.chain import Step, Steps, apply_steps, may_draw, named_steps
from ocl_data.loading.collate import map_leaves
from ocl_data.loading.monitor import Monitor
from ocl_data.loading.randomness import Generators, isolated
from ocl_data.plan.seeds import EpochSeed
from ocl_data.steps.context import Context


class DeviceSteps(list[Step]):
    """Searching steps for their own generators is slow, so it is done once in each epoch."""

    _kept: tuple[EpochSeed, Generators] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceSteps, (list(self),)

    def generators(self, seed: EpochSeed) -> Generators:
        if self._kept is None or self._kept[0] != seed:
            self._kept = seed, Generators(may_draw(self))
        return self._kept[1]


def device_steps(steps: Steps) -> DeviceSteps:
    named = DeviceSteps(named_steps(steps))
    for step in named:
        if not (step.transform.one_to_one and step.transform.is_batch_transform):
            raise ConfigError(
                f"The {step} in `device_transforms` must take one batch to one batch. Use "
                "`SimpleTransform` or `Map` with batch_transform=True."
            )
    return named


def run_on_device(steps: DeviceSteps, batch: Any, seed: EpochSeed, step: int) -> Any:
    """Randomness follows from the seed and the batch's keys, on the CPU and on a GPU."""
    keys = batch.get("__key__", [step]) if isinstance(batch, dict) else [step]
    context, gpus = Context.of(seed, "device", *keys), set[int]()

    def note_gpu(leaf: Any) -> None:
        if getattr(leaf, "is_cuda", False):
            gpus.add(leaf.device.index)

    generators = steps.generators(seed)
    if generators.use_global:
        map_leaves(batch, note_gpu)
    with torch.random.fork_rng(list(gpus), enabled=bool(gpus)):
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(context.seed)
        [batch] = isolated(context, lambda: [apply_steps(steps, batch, Monitor())], generators)
    return batch

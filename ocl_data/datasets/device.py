"""The batch chain that runs after the transfer to the accelerator."""

from collections.abc import Sequence
from typing import Any

import torch

from ocl_data.errors import ConfigError
from ocl_data.loading.chain import Step, Steps, Trace, apply_steps, named_steps
from ocl_data.loading.collate import map_leaves
from ocl_data.loading.randomness import isolated
from ocl_data.loading.spaces import Draw


def device_steps(steps: Steps) -> list[Step]:
    named = named_steps(steps)
    for step in named:
        if not (step.transform.one_to_one and step.transform.is_batch_transform):
            raise ConfigError(
                f"The {step} in `device_transforms` must take one batch to one batch. Use "
                "`SimpleTransform` or `Map` with batch_transform=True."
            )
    return named


def run_on_device(steps: Sequence[Step], batch: Any, draw: Draw, step: int) -> Any:
    """Randomness follows from the draw and the batch's keys, on the CPU and on a GPU."""
    keys = batch.get("__key__", [step]) if isinstance(batch, dict) else [step]
    context, gpus = draw.context("device", *keys), set()
    map_leaves(batch, lambda leaf: getattr(leaf, "is_cuda", False) and gpus.add(leaf.device.index))  # type: ignore[func-returns-value]
    with torch.random.fork_rng(list(gpus), enabled=bool(gpus)):
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(context.seed)
        [batch] = isolated(context, lambda: [apply_steps(steps, batch, Trace())])
    return batch

"""Runs the transform that a column is derived with."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ocl_data.errors import ConfigError, require_positive
from ocl_data.loading.chain import apply_steps, by_kind, may_draw, named_steps
from ocl_data.loading.collate import collate, map_leaves
from ocl_data.loading.monitor import Monitor
from ocl_data.loading.randomness import Generators, isolated, reseed
from ocl_data.steps.base import Transform
from ocl_data.steps.context import Context, seed_of_key
from ocl_data.steps.streams import batched
from ocl_data.transforms.functions import Map
from ocl_data.types import Sample


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(v, torch.Tensor) and v.ndim for v in value)


class Compute:
    """Runs a function or a chain as evaluation would, and gives the fields that it added."""

    def __init__(self, name: str, given: Any, batch_size: int | None, device: str | None) -> None:
        require_positive(batch_size=batch_size)
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError) as error:
            cause = str(error).splitlines()[0]
            raise ConfigError(f"Cannot use the device {device!r} ({cause}). Try 'cpu'.") from None
        chain = [given] if isinstance(given, Transform) else given
        self.batch_size, self.device, self.is_chain = batch_size, device, not callable(chain)
        chain = chain if self.is_chain else {name: Map(given, [], bool(batch_size))}
        self.steps = named_steps(chain)
        for step in self.steps:
            if not step.transform.one_to_one:
                raise ConfigError(
                    f"The {step} is not one-to-one, and a column has one row per sample."
                )

    def _added(self, before: Sample, after: Sample) -> Sample:
        """The new fields, and inputs that a function replaced, which the writer then refuses."""
        same = {k for k in after.keys() & before.keys() if self.is_chain or after[k] is before[k]}
        return {name: value for name, value in after.items() if name not in same}

    def _group(self, samples: list[Sample], monitor: Monitor) -> list[Sample]:
        (sample_steps, steps), made = by_kind(self.steps), []
        for sample in samples:
            reseed(seed_of_key(sample["__key__"]))
            made.append(apply_steps(sample_steps, sample, monitor))
        results = list(map(self._added, samples, made))
        if not steps:
            return results
        batch = collate(made, pad=False)
        batch = map_leaves(batch, lambda v: v.to(self.device) if isinstance(v, torch.Tensor) else v)
        with torch.no_grad():
            added = self._added(batch, apply_steps(steps, batch, monitor))
        transposed = any(map(_is_tensor_list, batch.values()))
        for name, values in added.items():
            if transposed and _is_tensor_list(values) and set(map(len, values)) == {len(samples)}:
                raise ConfigError(
                    f"The list {name!r} may hold a tensor per sample or, as the batch's own lists "
                    "do, per position. Stack it into one tensor with the samples first."
                )
            if not hasattr(values, "__len__") or len(values) != len(samples):
                raise ConfigError(
                    f"{name!r} must have one entry for each of the batch's {len(samples)} samples."
                )
        return [result | {k: v[n] for k, v in added.items()} for n, result in enumerate(results)]

    def __call__(self, samples: Iterable[Sample], shard: str) -> Iterator[Sample]:
        monitor = Monitor()
        monitor.origins.note_reading("", shard)
        groups = (self._group(group, monitor) for group in batched(samples, self.batch_size or 1))
        context = Context(0, 0, training=False, shuffle=False)
        generators = Generators(may_draw(self.steps))
        for group in isolated(context, lambda: groups, generators):
            yield from group

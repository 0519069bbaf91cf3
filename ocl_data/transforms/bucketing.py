"""Batches of samples that are alike in length or aspect ratio."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from ocl_data.errors import ConfigError, require_positive
from ocl_data.plan.buckets import Buckets
from ocl_data.plan.items import Items
from ocl_data.steps.base import Batcher, get_field
from ocl_data.steps.effect import CHOOSES, Effect
from ocl_data.steps.pipe import Pipe
from ocl_data.steps.stored_fields import StoredFields
from ocl_data.types import Sample


class Bucket(Batcher):
    """Forms the batches from samples of similar size, so that little padding is needed.

    Only one-to-one steps may follow it. If `field` is stored and no earlier step changes it, the
    epoch is planned from the shapes in the index. Called on a stream, it gives lists of samples.

    Args:
        field: The array or list whose shape decides.
        by: "length" along `dim`, or "aspect": width over height, which are the axes `dim + 1`
            and `dim`.
        dim: See `by`.
        budget: Fill each batch until its count times its greatest length would pass this.
        batch_size: Samples per batch, by default the DataModule's. With a budget, an upper bound.
        n_buckets: When planned: the size classes, within each of which samples are shuffled.
        buffer_size: When streamed: the samples that are sorted at a time.
    """

    def __init__(
        self,
        field: str,
        by: Literal["length", "aspect"] = "length",
        dim: int = 0,
        budget: int | None = None,
        batch_size: int | None = None,
        n_buckets: int = 32,
        buffer_size: int = 1000,
    ) -> None:
        require_positive(budget=budget, batch_size=batch_size)
        require_positive(n_buckets=n_buckets, buffer_size=buffer_size)
        if by not in ("length", "aspect") or (by == "aspect" and budget):
            raise ConfigError("Bucket takes by='length', or by='aspect' without a budget.")
        self.fields = (field,)
        self.by, self.dim, self.budget, self.batch_size = by, dim, budget, batch_size
        self.n_buckets, self.buffer_size = n_buckets, buffer_size

    def measure(self, shape: Sequence[int]) -> float:
        try:
            return shape[self.dim] if self.by == "length" else shape[self.dim + 1] / shape[self.dim]
        except IndexError:
            raise ConfigError(
                f"{self.fields[0]!r} has the shape {tuple(shape)}, too few axes for Bucket's "
                f"by={self.by!r} and dim={self.dim}. Choose another field or `dim`."
            ) from None

    def check(self, size: float, key: object) -> float:
        if self.budget is not None and size > self.budget:
            raise ConfigError(
                f"Sample {key!r} has {size:.0f} entries in {self.fields[0]!r}, more than the "
                f"budget of {self.budget} for a whole batch. Raise it, or filter such samples out."
            )
        return size

    def cuts(self, sizes: Sequence[float], batch_size: int | None) -> list[int]:
        """Where each batch of these ascending sizes begins, and where the last one ends."""
        most = self.batch_size or (len(sizes) if self.budget else batch_size)
        if not most:
            raise ConfigError("Outside the DataModule, Bucket needs a `batch_size` or a `budget`.")
        if self.budget is None:
            return [*range(0, len(sizes), most), len(sizes)]
        cuts = [0]
        for position, size in enumerate(sizes):
            count = position + 1 - cuts[-1]
            if count > most or count * size > self.budget:
                cuts.append(position)
        return [*cuts, len(sizes)]

    def _size(self, sample: Sample) -> float:
        value = get_field(sample, self.fields[0])
        flat = isinstance(value, str | bytes) or (isinstance(value, list) and self.dim == 0)
        shape = (len(value),) if flat and self.by == "length" else np.shape(value)
        return self.check(self.measure(shape), sample.get("__key__"))

    def batches(self, samples: Iterable[Sample], batch_size: int | None) -> Iterator[list[Sample]]:
        held: list[tuple[float, Sample]] = []
        sized = ((self._size(sample), sample) for sample in samples)
        for run in Pipe(sized).batch(self.buffer_size):
            held = sorted(held + run, key=lambda entry: entry[0])
            cuts = self.cuts([size for size, _ in held], batch_size)
            full = [held[start:stop] for start, stop in itertools.pairwise(cuts[:-1])]
            held = held[cuts[-2] :]  # The last batch may be short, so it waits for more.
            yield from Pipe([[sample for _, sample in b] for b in full]).shuffle(len(cuts))
        if held:
            yield [sample for _, sample in held]

    def samples_per_batch(self, usual: int) -> int | None:
        return None if self.budget else self.batch_size or usual

    def effect(self) -> Effect:
        return replace(CHOOSES, screen=True)

    def plan(self, items: Items, stored: StoredFields) -> Buckets | None:
        if (sizes := stored.measure(self.fields[0], self.measure)) is None:
            return None
        if len(sizes):
            self.check(sizes.max(), stored.key(int(sizes.argmax())))
        return Buckets(sizes, self.n_buckets, self.cuts)

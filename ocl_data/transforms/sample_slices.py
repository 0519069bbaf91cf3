"""A step that makes samples of single frames."""

import functools
import math
import os
import random
from collections.abc import Sequence

import numpy as np

from ocl_data.errors import ConfigError, require_positive
from ocl_data.steps.context import current, seed_of_key
from ocl_data.transforms.slicer import Slicer


@functools.lru_cache(maxsize=1 << 14)  # All of a MOVi split, whose frames come in any order.
def _choice(seed: int, length: int, count: int, epoch: int | None) -> list[int]:
    if epoch is None:
        return random.Random(seed).sample(range(length), count)
    cycle, position = divmod(epoch, math.ceil(length / count))
    order = np.random.RandomState((seed + cycle) % 2**32).permutation(length)
    return [int(order[(position * count + number) % length]) for number in range(count)]


class SampleSlices(Slicer):
    """One sample for each of `n_slices_per_input` indices along `dim`, with that axis removed.

    The indices follow from `seed` and the key, as in OCLF, and are the same in every epoch. With
    `per_epoch`, successive epochs go through all of them. -1 takes all, in a permuted order.
    """

    keeps_axis = False
    effect = Slicer.effect

    def __init__(
        self,
        n_slices_per_input: int,
        fields: Sequence[str],
        dim: int = 0,
        seed: int = 39480234,
        per_epoch: bool = False,
        shuffle_buffer_size: int = 1000,
    ) -> None:
        super().__init__(fields, dim, shuffle_buffer_size)
        if n_slices_per_input != -1:
            require_positive(n_slices_per_input=n_slices_per_input)
        self.n_slices_per_input, self.seed, self.per_epoch = n_slices_per_input, seed, per_epoch

    def count(self, length: int) -> int:
        if self.n_slices_per_input > length:
            raise ConfigError(
                f"Cannot take {self.n_slices_per_input} slices of {self.fields[0]!r}, which has "
                f"{length}. Lower `n_slices_per_input`, or set it to -1."
            )
        return length if self.n_slices_per_input == -1 else self.n_slices_per_input

    def _epoch(self) -> int | None:
        if not self.per_epoch or self.n_slices_per_input == -1:
            return None
        if (epoch := current().epoch) is not None:
            return epoch
        if "EPOCH" not in os.environ:
            raise RuntimeError(
                "Outside a loader, `per_epoch` needs the environment variable EPOCH."
            )
        return int(os.environ["EPOCH"])

    def piece(self, key: str, length: int, slot: int, seed: int) -> tuple[int, range]:
        try:
            number = int(key)
        except ValueError:
            number = seed_of_key(key)
        frame = _choice(self.seed + number, length, self.count(length), self._epoch())[slot]
        return frame, range(frame, frame + 1)

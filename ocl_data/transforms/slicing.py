"""Steps that cut a video into frames or clips. On our shards they read only those frames."""

import functools
import math
import os
import random
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ocl_data.errors import ConfigError, require_positive
from ocl_data.transforms.base import Transform, get_field
from ocl_data.transforms.context import current, derive_seed
from ocl_data.transforms.pipe import Pipe
from ocl_data.types import Sample, names


def _take(value: Any, frames: range, dim: int, keeps_axis: bool) -> Any:
    """A copy of some entries along an axis."""
    chosen: int | slice | list[int]
    if not keeps_axis:
        chosen = frames.start
    elif frames and frames.start >= 0 and frames.step > 0:
        chosen = slice(frames.start, frames.stop, frames.step)
    else:  # A slice cannot cross from negative indices to others, nor reverse a tensor.
        chosen = list(frames)
    part = value[(slice(None),) * (dim % value.ndim) + (chosen,)]
    return part.clone() if isinstance(part, torch.Tensor) else part.copy()


def _mirrored(image: Any) -> Any:
    return image.flip(-2) if isinstance(image, torch.Tensor) else np.flip(image, -2).copy()


class Slicing(Transform):
    """Makes `count` samples of each input, keyed `{key}_{label}`.

    A subclass may override `count`, `piece` and `cut`. An overridden `cut` is always given the
    whole video, so the whole of it is read for each sample.
    """

    keeps_axis = True

    def __init__(self, fields: Sequence[str], dim: int, shuffle_buffer_size: int) -> None:
        self.fields, self.dim = names(fields), dim
        self.shuffle_buffer_size = shuffle_buffer_size
        if not self.fields:
            raise ConfigError(f"{type(self).__name__} needs at least one field to cut.")

    @abstractmethod
    def count(self, length: int) -> int:
        """How many samples a video of this length gives. It depends on nothing else."""

    @abstractmethod
    def piece(self, key: str, length: int, slot: int, seed: int) -> tuple[int, range]:
        """The label and the frames of a video's sample number `slot`.

        The range may have any step, and negative indices count from the end. Take all randomness
        from `seed`.
        """

    def cut(self, sample: Sample, label: int, frames: range) -> Sample:
        """A sample of those frames, which owns its bytes and so keeps no video alive."""
        chosen = frames if self.keeps_axis else [frames.start]
        needed = max((max(frame + 1, -frame) for frame in chosen), default=0)
        made: dict[str, Any] = {"__key__": f"{sample['__key__']}_{label}"}
        for field in self.fields:
            value = get_field(sample, field)
            if value.shape[self.dim] < needed:
                raise ConfigError(
                    f"{field!r} has {value.shape[self.dim]} entries along axis {self.dim}, too few "
                    f"for the frames {frames}. Slice only fields of one length, and within it."
                )
            made[field] = _take(value, frames, self.dim, self.keeps_axis)
        return sample | made

    def _pieces(self, sample: Sample) -> Iterator[Sample]:
        length, seed = get_field(sample, self.fields[0]).shape[self.dim], current().next_seed()
        for slot in range(self.count(length)):
            yield self.cut(sample, *self.piece(str(sample["__key__"]), length, slot, seed))

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).flatmap(self._pieces).shuffle(max(self.shuffle_buffer_size, 1))


@functools.lru_cache(maxsize=1 << 14)  # All of a MOVi split, whose frames come in any order.
def _choice(seed: int, length: int, count: int, epoch: int | None) -> list[int]:
    if epoch is None:
        return random.Random(seed).sample(range(length), count)
    cycle, position = divmod(epoch, math.ceil(length / count))
    order = np.random.RandomState((seed + cycle) % 2**32).permutation(length)
    return [int(order[(position * count + number) % length]) for number in range(count)]


class SampleSlices(Slicing):
    """One sample for each of `n_slices_per_input` indices along `dim`, with that axis removed.

    The indices follow from `seed` and the key, as in OCLF, and are the same in every epoch. With
    `per_epoch`, successive epochs go through all of them. -1 takes all, in a permuted order.
    """

    keeps_axis = False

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
        require_positive(
            n_slices_per_input=None if n_slices_per_input == -1 else n_slices_per_input
        )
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
            number = derive_seed(key)
        frame = _choice(self.seed + number, length, self.count(length), self._epoch())[slot]
        return frame, range(frame, frame + 1)


class SplitConsecutive(Slicing):
    """Cuts `dim` into clips of `n_consecutive`. `drop_last` drops a shorter one at the end."""

    def __init__(
        self,
        n_consecutive: int,
        fields: Sequence[str],
        dim: int = 0,
        shuffle_buffer_size: int = 1000,
        drop_last: bool = True,
    ) -> None:
        super().__init__(fields, dim, shuffle_buffer_size)
        require_positive(n_consecutive=n_consecutive)
        self.n_consecutive, self.drop_last = n_consecutive, drop_last

    def count(self, length: int) -> int:
        return length // self.n_consecutive if self.drop_last else -(-length // self.n_consecutive)

    def piece(self, key: str, length: int, slot: int, seed: int) -> tuple[int, range]:
        return slot, range(length)[slot * self.n_consecutive : (slot + 1) * self.n_consecutive]


class SampleConsecutive(SplitConsecutive):
    """One of the full clips of `SplitConsecutive`, each as likely as any other."""

    def __init__(self, n_consecutive: int, fields: Sequence[str], dim: int = 0) -> None:
        super().__init__(n_consecutive, fields, dim, shuffle_buffer_size=1)

    def count(self, length: int) -> int:
        if length < self.n_consecutive:
            raise ConfigError(
                f"{self.fields[0]!r} has {length} frames, too few for a clip of "
                f"{self.n_consecutive}. Lower `n_consecutive`, or filter such videos out."
            )
        return 1

    def piece(self, key: str, length: int, slot: int, seed: int) -> tuple[int, range]:
        chosen = derive_seed(seed, "clip") % (length // self.n_consecutive)
        return super().piece(key, length, chosen, seed)


class PickOrientation(Slicing):
    """A random flip for features that are stored both ways, on a first axis of size 2.

    It keeps entry 0 of `fields` or, for half of the training samples, keeps entry 1 and mirrors
    the arrays or tensors ...,H,W,C in `mirror`. The key ends in `_0` or `_1`.
    """

    keeps_axis = False

    def __init__(self, fields: Sequence[str], mirror: Sequence[str] = ()) -> None:
        super().__init__(fields, 0, shuffle_buffer_size=1)
        self.mirror = names(mirror)

    def count(self, length: int) -> int:
        if length != 2:
            raise ConfigError(f"{self.fields[0]!r} has {length} entries, not two orientations.")
        return 1

    def piece(self, key: str, length: int, slot: int, seed: int) -> tuple[int, range]:
        side = derive_seed(seed, "side") % 2 if current().training else 0
        return side, range(side, side + 1)

    def cut(self, sample: Sample, label: int, frames: range) -> Sample:
        images = {name: get_field(sample, name) for name in self.mirror}
        mirrored = {name: _mirrored(image) for name, image in images.items() if label}
        return super().cut(sample, label, frames) | mirrored


def has_builtin_cut(step: Slicing) -> bool:
    """Whether `cut` is known to use only the frames that it is told, and not their numbers."""
    return getattr(step.cut, "__func__", None) in (Slicing.cut, PickOrientation.cut)

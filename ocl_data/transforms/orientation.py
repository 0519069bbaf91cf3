"""A step that flips an image together with its stored features."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ocl_data.errors import ConfigError
from ocl_data.plan.seeds import derive_seed
from ocl_data.preprocessing.geometry import lacks_channels
from ocl_data.steps.base import get_field
from ocl_data.steps.context import current
from ocl_data.steps.effect import Effect
from ocl_data.transforms.slicer import Slicer, length_of
from ocl_data.types import Sample, names


def _flipped(value: Any, axis: int) -> Any:
    return value.flip(axis) if isinstance(value, torch.Tensor) else np.flip(value, axis).copy()


class PickOrientation(Slicer):
    """A random flip for features that are stored both ways, on an axis of size 2.

    It keeps entry 0 of `fields` or, for half of the training samples, keeps entry 1 and mirrors
    the pictures. The key ends in `_0` or `_1`.

    Args:
        fields: The features.
        mirror: Arrays or tensors ...,H,W,C.
        dim: The axis of the two orientations. It is 1 for a clip's features T,2,N,D, and the epoch
            then stays planned behind `SampleClips` and `SplitClips`.
        masks: Arrays or tensors ...,H,W or ...,H,W,1 to mirror too.
    """

    keeps_axis = False

    def __init__(
        self,
        fields: Sequence[str],
        mirror: Sequence[str] = (),
        dim: int = 0,
        masks: Sequence[str] = (),
    ) -> None:
        super().__init__(fields, dim, shuffle_buffer_size=1)
        self.mirror, self.masks = names(mirror), names(masks)
        # On the first axis it is planned as a slicer, or else streamed: saved positions rely on it.
        self.one_to_one = dim != 0

    def count(self, length: int) -> int:
        if length != 2:
            raise ConfigError(
                f"{self.fields[0]!r} has {length} entries along axis {self.dim}, not two "
                "orientations. For a clip's features T,2,N,D, set `dim` to 1."
            )
        return 1

    def piece(self, key: str, length: int, slot: int, seed: int) -> tuple[int, range]:
        side = derive_seed(seed, "side") % 2 if current().training else 0
        return side, range(side, side + 1)

    def _pieces(self, sample: Sample) -> Iterator[Sample]:
        if not self.one_to_one:
            yield from super()._pieces(sample)
            return
        self.count(length := length_of(get_field(sample, self.fields[0]), self.dim))
        # The loader seeds Python's generator for each sample, whichever worker it falls to.
        yield self.cut(sample, *self.piece(sample["__key__"], length, 0, random.getrandbits(64)))

    def _finished(self, clip: Sample, label: int) -> Sample:
        images = {name: get_field(clip, name) for name in self.mirror}
        masks = {name: get_field(clip, name) for name in self.masks}
        shapes = {name: tuple(np.shape(image)) for name, image in images.items()}
        clips = [shape for shape in shapes.values() if len(shape) == 4 and shape[-1] in (1, 3)]
        for name, shape in shapes.items():
            if any(lacks_channels(shape, c[1:3]) and shape[-3:-1] != c[1:3] for c in clips):
                raise ConfigError(
                    f"{name!r} has the shape {shape}, without an axis of channels. Move it from "
                    "`mirror` to `masks`."
                )
        if not label:
            return clip
        made = {name: _flipped(image, -2) for name, image in images.items()}
        return clip | made | {n: _flipped(m, -1 - (m.shape[-1] == 1)) for n, m in masks.items()}

    def effect(self) -> Effect:
        fields = (*self.fields, *self.mirror, *self.masks)
        writes = ("__key__", *fields)
        own = replace(super().effect(), reads=fields, writes=writes)
        return replace(own, draws=self.one_to_one, per_frame=None, only_cuts=False)

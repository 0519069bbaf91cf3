"""A step that flips an image together with its stored features."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ocl_data.effect import Effect
from ocl_data.errors import ConfigError
from ocl_data.plan.seeds import derive_seed
from ocl_data.transforms.base import get_field
from ocl_data.transforms.context import current
from ocl_data.transforms.slicer import Slicer
from ocl_data.types import Sample, names


class PickOrientation(Slicer):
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

    def _finished(self, clip: Sample, label: int) -> Sample:
        images = {name: get_field(clip, name) for name in self.mirror}
        return clip | {
            name: image.flip(-2) if isinstance(image, torch.Tensor) else np.flip(image, -2).copy()
            for name, image in images.items()
            if label
        }

    def effect(self) -> Effect:
        fields = (*self.fields, *self.mirror)
        return replace(super().effect(), reads=fields, writes=("__key__", *fields))

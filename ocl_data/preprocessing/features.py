"""The stored features of a picture, on the side to which its `PrepareImage` flips it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch

from ocl_data.errors import ConfigError, DataError
from ocl_data.preprocessing.encoders import Encoder
from ocl_data.preprocessing.images import PrepareImage
from ocl_data.steps.effect import Effect
from ocl_data.steps.halves import Drawn, Halves, halves_of, key_of
from ocl_data.types import Array, Kind


@dataclass(frozen=True)
class _Sides:
    """Gives (T,)S,H,W,C: the picture and, if it may be flipped, the mirrored one."""

    pixels: Callable[[Any], Array]
    flip: bool
    flip_first: bool  # Then `pixels` gives both.

    def __call__(self, picture: Any) -> Array:
        pixels = self.pixels(picture)
        if not self.flip:
            return pixels[..., None, :, :, :]
        return pixels if self.flip_first else np.stack([pixels, pixels[..., ::-1, :]], -4)


@dataclass(frozen=True)
class DrawnSide:
    """From features (T,)S,N,D to those of one side, by the draw that `PrepareImage` makes."""

    flip: bool
    leaves_draw: bool  # The next function is to draw the same number.

    def _side(self) -> int:
        if not self.flip:
            return 0
        state = torch.default_generator.get_state() if self.leaves_draw else None
        if not (drawn := torch.rand(1)).is_cpu:
            raise ConfigError(
                "Features follow a flip only while torch's default device is the CPU."
            )
        if state is not None:
            torch.default_generator.set_state(state)
        return int(drawn.item() < 0.5)

    def __call__(self, sides: Array) -> torch.Tensor:
        return torch.from_numpy(sides[..., self._side(), :, :])

    def draw(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Drawn:
        return Drawn((*shape[:-3], *shape[-2:]), dtype, side=(-3, self._side()))


@dataclass(frozen=True)
class PictureFeatures:
    """A function that is only ever replaced by its precomputed results.

    Attributes:
        tensor: Which of the encoder's.
        prepare: What the recipe does to the picture. It must draw nothing but a flip.
        picture: The picture's field, if samples keep it.
        stands_in: It takes the place of `prepare`. Otherwise that, or a function that stands in
            for it, must be the next to use up a random number.
    """

    encoder: Encoder
    tensor: str
    prepare: PrepareImage
    picture: str | None
    stands_in: bool

    def effect(self) -> Effect:
        moves = self.stands_in and not self.prepare.keeps_geometry
        kind = Kind("features", of=self.picture)
        return replace(self.prepare.effect(), moves_pixels=moves, kinds=kind)

    def halves(self) -> Halves | None:
        if (pixels := halves_of(self.prepare)) is None:
            return None
        flip = bool(self.prepare.flip)
        side = DrawnSide(flip, leaves_draw=not self.stands_in)
        return Halves(
            key_of(pixels=pixels.key, mirrored=flip, encoder=self.encoder.key(self.tensor)),
            _Sides(pixels.first, flip, self.prepare.flip_first),
            side,
            framewise=True,
            model=functools.partial(self.encoder.load, self.tensor),
            model_may_change=self.encoder.version is not None,
            draw=side.draw,
        )

    def __call__(self, picture: Any) -> NoReturn:
        raise DataError(
            "No features are stored for this picture. `ocl-data precompute` stores them for uint8 "
            "pictures, and names the first sample that it could not read."
        )

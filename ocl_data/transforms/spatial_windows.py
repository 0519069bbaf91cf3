"""Cuts images into a grid of windows."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ocl_data.errors import ConfigError
from ocl_data.steps.base import Transform, get_field
from ocl_data.steps.effect import Deterministic, Effect
from ocl_data.steps.pipe import Pipe
from ocl_data.types import Array, Sample, names


def _origins(extent: int, size: int, stride: int) -> range:
    origins = range(0, extent - size + 1 if stride < size else extent, stride)
    if not origins or origins[-1] + size > extent:
        raise ConfigError(
            f"Windows of {size} at a stride of {stride} overhang the padded size {extent}. Change "
            "`padding` so that the last one fits."
        )
    return origins


class SpatialSlidingWindow(Deterministic, Transform):
    """One sample per window of the fields ...,H,W,C, row by row, keyed `{key}_{x}_{y}`.

    Args:
        window_size: Width and height.
        stride: Along x and along y.
        padding: Zeros added left, top, right and bottom. Keys count from the unpadded corner.
        fields: Of one size. A field whose last axis is not 1 or 3 gets a channel axis.
        expected_n_windows: Refuse any other count.
    """

    def __init__(
        self,
        window_size: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        fields: Sequence[str],
        expected_n_windows: int | None = None,
    ) -> None:
        self.window_size, self.stride, self.padding = window_size, stride, padding
        self.fields, self.expected_n_windows = names(fields), expected_n_windows

    def effect(self) -> Effect:
        return replace(super().effect(), screen=True)

    def _padded(self, value: Array) -> Array:
        left, top, right, bottom = self.padding
        value = value if value.shape[-1] in (1, 3) else value[..., None]
        return np.pad(value, [(0, 0)] * (value.ndim - 3) + [(top, bottom), (left, right), (0, 0)])

    def _windows(self, sample: Sample) -> Iterator[Sample]:
        padded = {f: self._padded(np.asarray(get_field(sample, f))) for f in self.fields}
        sizes = {field: value.shape[-3:-1] for field, value in padded.items()}
        if len(set(sizes.values())) > 1:
            raise ConfigError(f"The fields must be of one size, but with padding they are {sizes}.")
        (height, width), (columns, rows) = sizes[self.fields[0]], self.window_size
        ys, xs = _origins(height, rows, self.stride[1]), _origins(width, columns, self.stride[0])
        if self.expected_n_windows not in (None, len(ys) * len(xs)):
            raise ConfigError(
                f"There are {len(ys) * len(xs)} windows, not {self.expected_n_windows}."
            )
        for y, x in itertools.product(ys, xs):
            key = f"{sample['__key__']}_{x - self.padding[0]}_{y - self.padding[1]}"
            cut = {f: v[..., y : y + rows, x : x + columns, :].copy() for f, v in padded.items()}
            yield sample | cut | {"__key__": key}

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).flatmap(self._windows)

"""The names, dtypes and shapes of what a batch holds."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ocl_data.errors import ConfigError, suggest
from ocl_data.loading.mask_notes import KINDS, SHAPES
from ocl_data.shards.write.writer import common_shape
from ocl_data.types import Sample


class Spec(NamedTuple):
    """`dtype` is torch's name for it, or a Python type's. An axis that varies is None."""

    dtype: str
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Spec]]:
    if isinstance(value, torch.Tensor):
        yield path, Spec(str(value.dtype).removeprefix("torch."), tuple(value.shape))
    elif isinstance(value, Mapping):
        for name, item in value.items():
            if name not in (KINDS, SHAPES):
                yield from _leaves(item, f"{path}.{name}" if path else str(name))
    elif isinstance(value, list) and value:
        inner = merge(dict(_leaves(item, path)) for item in value)
        yield from ((n, Spec(s.dtype, (len(value), *s.shape))) for n, s in inner.items())
    elif not isinstance(value, list):
        yield path, Spec(type(value).__name__, ())


def spec_of(batch: Sample) -> dict[str, Spec]:
    """Nested names are joined by dots, and a list counts as an axis."""
    return dict(_leaves(batch, ""))


def merge(specs: Iterable[Mapping[str, Spec]]) -> dict[str, Spec]:
    found: dict[str, list[Spec]] = {}
    for spec in specs:
        for name, entry in spec.items():
            found.setdefault(name, []).append(entry)
    merged = {}
    for name, entries in found.items():
        dtype = "|".join(sorted({kind for entry in entries for kind in entry.dtype.split("|")}))
        merged[name] = Spec(dtype, tuple(common_shape([entry.shape for entry in entries]) or ()))
    return merged


def with_free_axes(
    specs: Mapping[str, Spec], probed: Mapping[str, Spec], free_batch: bool
) -> dict[str, Spec]:
    """Free the axes that are free in `probed` too, and the first one if batch sizes vary."""
    freed = {}
    for name, (dtype, shape) in specs.items():
        other = probed[name].shape if name in probed else shape
        sizes = list(shape)
        if len(other) == len(shape):
            sizes = [None if probe is None else n for n, probe in zip(shape, other, strict=True)]
        freed[name] = Spec(dtype, (None, *sizes[1:]) if sizes and free_batch else tuple(sizes))
    return freed


def parse(declared: Mapping[str, Any]) -> dict[str, Spec]:
    """From `{"image": {"dtype": "float32", "shape": [None, 3, 224, 224]}}`, or from Specs."""
    specs = {}
    for name, entry in declared.items():
        try:
            dtype, shape = (entry["dtype"], entry["shape"]) if isinstance(entry, Mapping) else entry
            sizes = tuple(None if size in (None, -1) else int(size) for size in shape)
        except (KeyError, TypeError, ValueError):
            raise ConfigError(
                f"The spec of {name!r} must look like {{dtype: float32, shape: [null, 3]}}."
            ) from None
        specs[name] = Spec(str(dtype).removeprefix("torch."), sizes)
    return specs


def check(batch: Sample, declared: Mapping[str, Spec], split: str) -> None:
    found = spec_of(batch)
    for name, wanted in declared.items():
        if name not in found:
            raise ConfigError(
                f"The spec names the field {name!r}, but {split} batches hold {sorted(found)}."
                + suggest(name, found)
            )
        dtype, shape = found[name]
        sizes = zip(wanted.shape, shape, strict=False)
        fits = len(shape) == len(wanted.shape) and all(a in (None, b) for a, b in sizes)
        if not fits or dtype not in wanted.dtype.split("|"):
            raise ConfigError(
                f"The field {name!r} of {split} batches is {found[name]}, but the spec says "
                f"{wanted}. Correct the transforms or the spec."
            )

"""Samples into batches, written straight into memory that the loader supplies."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ocl_data.errors import OclDataError
from ocl_data.loading import absent
from ocl_data.loading.pending import PendingArray
from ocl_data.steps.fields import FieldInfo
from ocl_data.types import Array, Sample

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]
CollateFn = Callable[[list[Sample]], Any]
_EARLY_BYTES = 1 << 15
_ABSENT: Any = object()
_JSON_KINDS = {
    bool: "number",
    int: "number",
    float: "number",
    str: "text",
    list: "list",
    dict: "dict",
}


def private(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype.newbyteorder("="))).dtype


def _as_array(value: Any) -> Array | None:
    """A numeric array or CPU tensor as NumPy, which copies with far less overhead than torch."""
    if type(value) is torch.Tensor:
        try:
            return value.numpy()
        except (TypeError, RuntimeError):  # bfloat16, a gradient, another device.
            return None
    return value if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" else None


def _is_row(value: Any, whole: torch.Tensor, row: int) -> bool:
    return (
        type(value) is torch.Tensor
        and (value.shape, value.dtype) == (whole.shape[1:], whole.dtype)
        and value.data_ptr() == whole.data_ptr() + row * value.nbytes
        and value.is_contiguous()
    )


def _copied(value: Any, row: Array) -> bool:
    array = _as_array(value)
    if array is None or (array.shape, array.dtype) != (row.shape, row.dtype):
        return False
    row[...] = array
    return True


def _are_mixed(kinds: set[type]) -> bool:
    """Whether values are of different JSON types, such as a number here and a text there."""
    return len(kinds) > 1 and len({_JSON_KINDS.get(kind) for kind in kinds} - {None}) > 1


class Collator:
    """Takes up to `capacity` samples, copying large arrays while they are in the CPU's cache.

    `uneven` names the fields whose shapes have differed before. Share it between batches.
    """

    def __init__(
        self,
        capacity: int,
        pad: bool,
        allocate: Allocate = private,
        uneven: set[str] | None = None,
        fields: Mapping[str, FieldInfo] | None = None,
    ) -> None:
        self._padding = absent.Padding(pad, fields)
        self._capacity, self._pad, self._allocate = capacity, pad, allocate
        self._uneven = set() if uneven is None else uneven
        self.samples: list[Sample] = []
        self._early: dict[str, tuple[torch.Tensor, Array]] = {}
        self._lent: set[str] = set()

    def offer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array | None:
        """The next sample's row of the one field that has this layout, for a step to fill."""
        layouts = {name: (rows.shape[1:], rows.dtype) for name, (_, rows) in self._early.items()}
        fitting = [name for name, layout in layouts.items() if layout == (shape, dtype)]
        if len(fitting) != 1 or fitting[0] in self._lent:
            return None
        self._lent.add(fitting[0])
        row: Array = self._early[fitting[0]][1][len(self.samples)]
        return row

    def add(self, sample: Sample) -> None:
        row = len(self.samples)
        if not row:
            for name, value in sample.items():
                array = None if name in self._uneven else _as_array(value)
                if array is not None and array.nbytes >= _EARLY_BYTES:
                    shape = (self._capacity, *array.shape)
                    whole = self._allocate(shape, _torch_dtype(array.dtype))
                    self._early[name] = whole, whole.numpy()
        if self._early:
            sample = dict(sample)
            for name, (whole, target) in list(self._early.items()):
                value, place = sample.get(name), target[row]
                # A lent row is never written over: some other value may be a view of it.
                if _is_row(value, whole, row) if name in self._lent else _copied(value, place):
                    sample[name] = place
                else:
                    del self._early[name]
                    self._uneven.add(name)
            self._lent.clear()
        self.samples.append(sample)

    def read_pending(self, on_error: Callable[[OclDataError], None]) -> None:
        """Replace each `PendingArray`, by its row of the batch if all samples have one alike.

        A sample is taken out if `on_error` returns.
        """
        samples, bad = self.samples, set[int]()
        pending = (n for one in samples for n, value in one.items() if type(value) is PendingArray)
        for name in dict.fromkeys(pending):
            column: list[Any] = [sample.get(name) for sample in samples]
            layouts = {type(one) is PendingArray and (one.shape, one.dtype) for one in column}
            rows = None
            if len(layouts) == 1:
                shape, dtype = (len(column), *column[0].shape), _torch_dtype(column[0].dtype)
                rows = (whole := self._allocate(shape, dtype)).numpy()
                self._early[name] = whole, rows
            for number, value in enumerate(column):
                if type(value) is PendingArray and number not in bad:
                    row = np.empty(value.shape, value.dtype) if rows is None else rows[number]
                    try:
                        value.into(row)
                    except OclDataError as error:
                        on_error(error)
                        bad.add(number)
                    samples[number][name] = row
        if bad:
            self.samples = [sample for number, sample in enumerate(samples) if number not in bad]
            self._early.clear()

    def remove_lacking(self, promised: Collection[str]) -> list[tuple[Sample, str]]:
        """Take out the samples that lack a field which others have, or one that was `promised`."""
        samples, found = dict(enumerate(self.samples)), dict[int, str]()
        for row, field in self._padding.lacking(samples, promised) if samples else ():
            found.setdefault(row, field)
        if found:
            self.samples = [sample for row, sample in samples.items() if row not in found]
            self._early.clear()  # Its rows no longer match. `finish` copies those that are left.
        return [(samples[row], found[row]) for row in sorted(found)]

    def finish(self) -> Sample:
        if not self.samples:
            raise ValueError("Cannot collate an empty batch.")
        done = {name: whole[: len(self.samples)] for name, (whole, _) in self._early.items()}
        batch = self._mapping(self.samples, "", done) | {"batch_size": len(self.samples)}
        # Lightning takes the batch size from the first tensor, and warns of what follows it.
        return dict(sorted(batch.items(), key=lambda entry: _tensor_rank(entry[1])))

    def _mapping(self, values: Sequence[Any], path: str, done: Sample) -> Sample:
        batch = {}
        for name in dict.fromkeys(itertools.chain.from_iterable(values)):
            if name in done:
                batch[name] = done[name]
                continue
            column = [value.get(name, _ABSENT) for value in values]
            if any(value is _ABSENT for value in column):
                column = self._fill(column, f"{path}{name}", nested=bool(path))
            batch[name] = self._collate(column, f"{path}{name}")
        return batch

    def _collate(self, values: list[Any], path: str) -> Any:
        first, kinds = values[0], set(map(type, values))
        if type(None) in kinds:
            if not any(issubclass(kind, np.ndarray | torch.Tensor) for kind in kinds):
                return values
            first = None
        if isinstance(first, str | bytes) or _are_mixed(kinds):
            return values
        if isinstance(first, np.ndarray) and first.dtype.kind in "US":
            return [value.tolist() for value in values]
        if isinstance(first, np.ndarray | torch.Tensor):
            return self._stack(values, path)
        if isinstance(first, np.generic):
            return torch.from_numpy(np.array(values))
        if isinstance(first, bool | int | float):
            floats = any(issubclass(kind, float) for kind in kinds)
            low, high = (-(2**53), 2**53) if floats else (-(2**63), 2**63 - 1)
            if int in kinds and any(type(v) is int and not low <= v <= high for v in values):
                return values  # A tensor cannot hold them exactly.
            return torch.tensor(values, dtype=torch.float64 if floats else None)
        if isinstance(first, Mapping):
            size = {"batch_size": len(values)} if self._pad else {}
            return self._mapping(values, f"{path}.", {}) | size
        if isinstance(first, list | tuple):
            if all(isinstance(v, str | None) for value in values for v in value) and any(values):
                return [list(value) for value in values]
            if len(lengths := set(map(len, values))) > 1:
                raise RuntimeError(
                    f"The lists in {path!r} have unequal lengths {sorted(lengths)}. Make them "
                    "arrays and set use_autopadding, or leave the field out of `fields`."
                )
            return [self._collate(list(column), path) for column in zip(*values, strict=True)]
        raise TypeError(
            f"Cannot collate the {type(first).__name__} in {path!r}. Convert or drop it."
        )

    def _fill(self, values: list[Any], path: str, nested: bool) -> list[Any]:
        present = [value for value in values if value is not _ABSENT]
        if (empty := self._padding.stand_in(path, present, nested)) is absent.REFUSED:
            row = [value is _ABSENT for value in values].index(True)
            raise KeyError(absent.lacks(f"Sample {self.samples[row].get('__key__', row)!r}", path))
        return [empty if value is _ABSENT else value for value in values]

    def _stack(self, values: list[Any], path: str) -> torch.Tensor:
        shapes = {tuple(value.shape) for value in values}
        if len(shapes) > 1 and not self._pad:
            raise RuntimeError(
                f"The arrays in {path!r} have unequal shapes {sorted(shapes)[:4]}. Resize them, or "
                "set use_autopadding."
            )
        if len(set(map(len, shapes))) > 1:
            raise ValueError(f"Cannot pad {path!r}: {sorted(shapes)[:4]} differ in their axes.")
        kinds = {value.dtype for value in values}
        dtypes = (kind if isinstance(kind, torch.dtype) else _torch_dtype(kind) for kind in kinds)
        shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
        whole = self._allocate((len(values), *shape), functools.reduce(torch.promote_types, dtypes))
        target: Any = _as_array(whole)
        if len(shapes) == 1 and shape and set(map(type, values)) == {np.ndarray}:
            np.concatenate(
                values, out=target.reshape(len(values) * shape[0], *shape[1:]), casting="unsafe"
            )
            return whole
        sources: list[Any] = [_as_array(value) for value in values]
        if target is None or any(source is None for source in sources):
            target, sources = whole, [torch.as_tensor(value) for value in values]
        if len(shapes) == 1:
            for row, source in enumerate(sources):
                target[row] = source
            return whole
        for row, source in enumerate(sources):
            inside = (row, *map(slice, source.shape))
            target[inside] = source
            for axis, size in enumerate(source.shape, 1):  # Only the padding is zeroed.
                target[(*inside[:axis], slice(size, None))] = 0
        return whole


def _tensor_rank(value: Any) -> int:
    """0 without a tensor inside, 1 for a tensor, 2 for a container that holds one."""
    if isinstance(value, torch.Tensor):
        return 1
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 2 if any(map(_tensor_rank, list(inner)[:8])) else 0


def collate(samples: Sequence[Sample], pad: bool, allocate: Allocate = private) -> Sample:
    collator = Collator(len(samples), pad, allocate)
    for sample in samples:
        collator.add(sample)
    return collator.finish()


def collate_with_batch_size(batch: Sequence[Sample]) -> Sample:
    """Stack arrays of equal shapes into tensors, and add `batch_size`."""
    return collate(batch, pad=False)


def collate_with_autopadding(batch: Sequence[Sample]) -> Sample:
    """Also pad the end of each axis with zeros. An absent list of things counts as empty."""
    return collate(batch, pad=True)


class _UsersCollator(Collator):
    """Keeps the samples as they are, for a user's `collate_fn`."""

    def __init__(self, function: CollateFn) -> None:
        super().__init__(0, pad=False)
        self._function = function

    def add(self, sample: Sample) -> None:
        self.samples.append(sample)

    def remove_lacking(self, promised: Collection[str]) -> list[tuple[Sample, str]]:
        return []

    def finish(self) -> Any:
        return self._function([dict(sample) for sample in self.samples])


class Collation(NamedTuple):
    """How a loader makes its batches: by a user's function if there is one, else by `Collator`."""

    pad: bool
    function: CollateFn | None = None
    fields: Mapping[str, FieldInfo] | None = None  # Of the samples.

    @classmethod
    def of(
        cls, collate_fn: CollateFn | None, fields: Mapping[str, FieldInfo] | None = None
    ) -> "Collation":
        ours = collate_fn in (collate_with_batch_size, collate_with_autopadding)
        return cls(collate_fn is collate_with_autopadding, None if ours else collate_fn, fields)

    def marked(self, fields: Mapping[str, FieldInfo]) -> dict[str, FieldInfo]:
        """Those of the fields that reach a batch, with what collation may have done to them."""
        unknown = self.function is not None
        return {
            name: replace(info, padded=self.pad or unknown, assumed=info.assumed or unknown)
            for name, info in fields.items()
            if info.read
        }

    def collator(self, capacity: int, allocate: Allocate, uneven: set[str]) -> Collator:
        if self.function is None:
            return Collator(capacity, self.pad, allocate, uneven, self.fields)
        return _UsersCollator(self.function)

    def to_tensors(self, batch: Any) -> Any:
        """A user's function chooses the batch's containers, so its tuples stay tuples."""
        return to_tensors(batch, keep_tuples=self.function is not None)


def map_leaves(value: Any, function: Callable[[Any], Any], keep_tuples: bool = True) -> Any:
    """Apply a function to all that plain dicts, lists and tuples hold.

    With `keep_tuples`, named tuples are entered too. Without it, plain tuples become lists.
    """
    if type(value) is dict:
        return {name: map_leaves(item, function, keep_tuples) for name, item in value.items()}
    named = keep_tuples and isinstance(value, tuple) and hasattr(value, "_make")
    if not (named or type(value) in (list, tuple)):
        return function(value)
    items = [v if type(v) is str else map_leaves(v, function, keep_tuples) for v in value]
    if named:
        return value._make(items)
    return type(value)(items) if keep_tuples else items


def to_tensors(batch: Any, keep_tuples: bool = False) -> Any:
    """Make tensors of the numeric arrays that batch steps leave, as torch's DataLoader does."""

    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return torch.from_numpy(np.require(value, requirements=("C", "W")))
        return value

    return map_leaves(batch, convert, keep_tuples)

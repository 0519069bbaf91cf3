"""Which samples of a batch lack a field, and what may stand in for a value that is absent."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ocl_data.steps.fields import FieldInfo

REFUSED: Any = object()
_LISTS = ("planes", "boxes", "label", "text", "array")  # Kinds of which a sample can have none.
_COORDINATES = 4  # Of a box, and at most of a point.


def _is_list_layout(array: Any) -> bool:
    """Whether it is laid out as the manual's lists of numbers, of boxes or of planes."""
    if array.ndim <= 2:
        return bool(array.ndim == 1 or array.shape[1] <= _COORDINATES)
    has_planes = array.shape[3:] == (1,) or (array.ndim == 3 and array.shape[2] > _COORDINATES)
    return has_planes and not ((array != 0) & (array != 1)).any()


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_arrays, value.values()))
    return isinstance(value, np.ndarray | np.generic | torch.Tensor)


class Padding(NamedTuple):
    """Whether batches are padded, and what is known of their samples' fields.

    `fields` is None outside a loader, where nothing can be declared.
    """

    on: bool
    fields: Mapping[str, FieldInfo] | None = None

    def _may_be_empty(self, path: str, arrays: Sequence[Any]) -> bool:
        """Zeros stand for an empty list of things, and never for a picture or a result."""
        known = self.fields or {}
        info = known.get(path) or known.get(path.partition(".")[0], FieldInfo())
        if not self.on or info.in_column:
            return False
        if info.kind is not None:
            return info.holds(*_LISTS)
        if self.fields is None and all(array.ndim == 2 for array in arrays):
            return True
        return not (info.per_frame or info.in_picture_files) and all(map(_is_list_layout, arrays))

    def stand_in(self, path: str, present: Sequence[Any], nested: bool) -> Any:
        """What a sample without this entry gets, given the values of others. May be REFUSED."""
        first = present[0]
        if all(isinstance(v, np.ndarray | torch.Tensor) and v.ndim for v in present):
            return first[(slice(0),) * first.ndim] if self._may_be_empty(path, present) else REFUSED
        are_texts = all(isinstance(v, list) and all(isinstance(x, str) for x in v) for v in present)
        if are_texts and self._may_be_empty(path, ()):
            return []
        # A key of some JSON, or a member that is always read.
        optional = nested or path.startswith("_")
        return None if optional and not any(map(_holds_arrays, present)) else REFUSED

    def lacking(
        self, samples: Mapping[int, Mapping[str, Any]], promised: Collection[str], path: str = ""
    ) -> Iterator[tuple[int, str]]:
        """The number of each sample that cannot be collated with the others, and what it lacks."""
        first = next(iter(samples.values()))
        keys = first.keys()
        if all(sample.keys() == keys for sample in samples.values()):
            names = [name for name, value in first.items() if isinstance(value, dict)]
        else:
            names = list(dict.fromkeys(name for sample in samples.values() for name in sample))
        for name in dict.fromkeys([*names, *(name for name in promised if name not in keys)]):
            present = {number: sample[name] for number, sample in samples.items() if name in sample}
            values, inner = list(present.values()), f"{path}{name}"
            if not values:
                refused = not self._may_be_empty(name, ())
            else:
                some_lack = len(values) < len(samples)
                refused = some_lack and self.stand_in(inner, values, bool(path)) is REFUSED
            if refused:
                yield from ((number, inner) for number in samples if number not in present)
            if values and all(isinstance(value, dict) for value in values):
                yield from self.lacking(present, (), f"{inner}.")


def lacks(where: str, field: str) -> str:
    return (
        f"{where} lacks the field {field!r}, which its batch needs. Add it with a step, leave it "
        "out of `fields`, or pass on_error='skip' to go without such samples. If it is a list of "
        f"things that may be empty, set use_autopadding and kinds={{{field!r}: 'array'}}. A "
        "picture, a map of ids and a column's row are never padded."
    )

"""Which samples of a batch lack a field, and what may stand in for a value that is absent."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ocl_data.shards.codecs.image import EXTENSIONS

_PICTURE_WORDS = {"image", "img", "photo", "picture", "rgb", "video", "frame", "clip", *EXTENSIONS}
_ANNOTATION = re.compile(r"mask|seg|box", re.IGNORECASE)
REFUSED: Any = object()


def is_picture_name(path: str) -> bool:
    """By its last word, so `left_image` is one and `image_mask` is not."""
    word = "".join(re.findall(r"[a-z]+", path.lower())[-1:])
    return not _ANNOTATION.search(path) and bool({word, word.removesuffix("s")} & _PICTURE_WORDS)


def _has_colours(array: Any) -> bool:
    """Whether it is (..., H, W, 3) or (..., 3, H, W), and neither three masks nor some points."""
    if array.ndim < 3:
        return False
    *_, a, b, c = array.shape
    if c == 3 and (str(array.dtype).endswith(("uint8", "uint16")) or min(a, b) >= 32):
        return True
    return bool(a == 3 and min(b, c) >= 8 and ((array != 0) & (array != 1)).any())


def _is_picture(path: str, arrays: Sequence[Any]) -> bool:
    if arrays[0].ndim < 2 or _ANNOTATION.search(path):
        return False
    return is_picture_name(path) or all(map(_has_colours, arrays))


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_arrays, value.values()))
    return isinstance(value, np.ndarray | np.generic | torch.Tensor)


def stand_in(path: str, present: Sequence[Any], pad: bool, nested: bool) -> Any:
    """What a sample without this entry gets, given the values that others have. May be REFUSED."""
    first = present[0]
    if pad and all(isinstance(v, np.ndarray | torch.Tensor) and v.ndim for v in present):
        return REFUSED if _is_picture(path, present) else first[(slice(0),) * first.ndim]
    if pad and all(isinstance(v, list) and all(isinstance(x, str) for x in v) for v in present):
        return []
    optional = nested or path.startswith(
        "_"
    )  # A key of some JSON, or a member that is always read.
    return None if optional and not any(map(_holds_arrays, present)) else REFUSED


def lacking(
    samples: Mapping[int, Mapping[str, Any]], pad: bool, promised: Collection[str], path: str = ""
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
            refused = not pad or is_picture_name(name)
        else:
            refused = (
                len(values) < len(samples) and stand_in(inner, values, pad, bool(path)) is REFUSED
            )
        if refused:
            yield from ((number, inner) for number in samples if number not in present)
        if values and all(isinstance(value, dict) for value in values):
            yield from lacking(present, pad, (), f"{inner}.")


def lacks(where: str, field: str) -> str:
    return (
        f"{where} lacks the field {field!r}, which its batch needs. Add it with a step, leave it "
        "out of `fields`, or pass on_error='skip' to go without such samples. With "
        "use_autopadding, an absent array counts as empty unless it is a picture or a video."
    )

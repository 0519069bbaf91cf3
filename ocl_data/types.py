"""The types that every part shares."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = bytes | bytearray | memoryview
Sample = dict[str, Any]
Url = str | os.PathLike[str]
Location = Url | Sequence[Url]


def names(fields: str | Iterable[str]) -> tuple[str, ...]:
    """Field names as a tuple. A single string is one name."""
    return (fields,) if isinstance(fields, str) else tuple(fields)

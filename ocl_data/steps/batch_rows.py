"""Lets a step write its result straight into the batch that it is bound for."""

import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np

from ocl_data.types import Array

Offer = Callable[[tuple[int, ...], np.dtype[Any]], Array | None]
offered: contextvars.ContextVar[Offer | None] = contextvars.ContextVar("offered", default=None)


def empty(shape: tuple[int, ...], dtype: type) -> Array:
    """Like `np.empty`, but the next row of a batch if the loader offers one of this layout."""
    offer = offered.get()
    row = offer(shape, np.dtype(dtype)) if offer else None
    return np.empty(shape, dtype) if row is None else row

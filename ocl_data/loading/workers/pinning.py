"""Batches in page-locked memory, from which a GPU copies without blocking."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ocl_data.loading.collate import map_leaves


def _pin(value: Any) -> Any:
    """A tensor, or a user's own kind of batch with a `pin_memory` method, as in torch."""
    return value.pin_memory() if hasattr(value, "pin_memory") else value


def pinned(batches: Iterator[Any]) -> Iterator[Any]:
    """Copy into torch's pinned memory, which torch reuses only after pending transfers end."""
    device = torch.cuda.current_device() if torch.cuda.is_available() else -1
    thread = ThreadPoolExecutor(1, "ocl_data-pin", torch.cuda.set_device, (device,))
    try:
        waiting = []
        for batch in batches:
            waiting.append(thread.submit(map_leaves, batch, _pin))
            if len(waiting) > 1:
                yield waiting.pop(0).result()
        yield from (future.result() for future in waiting)
    finally:
        thread.shutdown(wait=False)  # Waiting could deadlock if the garbage collector runs this.

"""From ids to contingency tables, whose size grows with neither the frames nor the ids."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ocl_data.errors import ConfigError
from ocl_data.metrics.masks import chunks
from ocl_data.types import Array

_DENSE_IDS = 1 << 10  # Below it, a table has a row for every id. Else only for those that occur.
_PIXELS_FOR_RUNS = 1 << 15  # Smaller frames are quicker to count together, pixel by pixel.


class Counts(NamedTuple):
    """The pixels that each true segment shares with each slot, in a frame or in several."""

    table: Array  # 2,rows,columns: of the pixels that count, then of the ignored ones.
    ids: Array  # The true id of each row, rising from 0.
    slots: Array  # Likewise, the slot of each column.

    @property
    def has_objects(self) -> bool:
        return bool(self.table[:, 1:].any())

    def plus(self, other: "Counts") -> "Counts":
        if np.array_equal(self.ids, other.ids) and np.array_equal(self.slots, other.slots):
            return Counts(self.table + other.table, self.ids, self.slots)
        ids, slots = np.union1d(self.ids, other.ids), np.union1d(self.slots, other.slots)
        table = np.zeros((2, len(ids), len(slots)), np.int64)
        for part in (self, other):
            rows, columns = ids.searchsorted(part.ids), slots.searchsorted(part.slots)
            table[:, rows[:, None], columns] += part.table
        return Counts(table, ids, slots)


def integer_ids(ids: Tensor, name: str) -> Tensor:
    """As uint8 or int64."""
    if ids.is_floating_point():
        raise ConfigError(
            f"{name} is {ids.dtype}, and must hold integer ids. `slots_to_ids` makes them of soft "
            "masks, and `planes_to_ids` of planes."
        )
    return ids if ids.dtype == torch.uint8 else ids.long()


def _highest(ids: Tensor) -> int:
    lowest, highest = map(int, ids.aminmax()) if ids.numel() else (0, 0)
    if lowest < 0:
        raise ConfigError(f"A mask holds the id {lowest}. Mark pixels without a label as ignored.")
    return highest


def _numbered(ids: Tensor, highest: int, is_dense: bool) -> tuple[Tensor, Array]:
    """Each pixel's row or column of the table, and the id that each of those stands for."""
    if is_dense:
        return ids, np.arange(highest + 1)
    found, places = ids.unique(return_inverse=True)
    values = np.union1d(found.cpu().numpy(), [0])
    return places + (len(values) - len(found)), values


def _table_of_runs(masks: list[Array], rows: int, columns: int) -> Array:
    """Of a frame's truth, its slots and perhaps what is ignored, which change seldom in a row."""
    is_last = np.zeros(masks[0].size, bool)
    for mask in masks:
        is_last[:-1] |= mask[:-1] != mask[1:]
    is_last[-1] = True
    ends = np.flatnonzero(is_last)
    steps = zip(masks, (columns, 1, rows * columns), strict=False)
    index = np.sum([mask.take(ends).astype(np.intp) * step for mask, step in steps], 0)
    table = np.bincount(index, np.diff(ends, prepend=-1), 2 * rows * columns)
    return table.astype(np.int64).reshape(2, rows, columns)


def _tables(
    truth: Tensor, ids: Array, predicted: Tensor, slots: Array, ignore: Tensor | None
) -> Iterator[Counts]:
    rows, columns = len(ids), len(slots)
    if truth.is_cpu and truth.shape[1:].numel() >= _PIXELS_FOR_RUNS:
        masks = [mask.numpy() for mask in (truth, predicted, ignore) if mask is not None]
        for frame in zip(*masks, strict=True):
            yield Counts(
                _table_of_runs([mask.ravel() for mask in frame], rows, columns), ids, slots
            )
        return
    cells = 2 * rows * columns
    for some in chunks(truth, cells):
        index = truth[some].flatten(1).to(torch.int32, copy=True)
        if ignore is not None:
            index.add_(ignore[some].flatten(1).view(torch.uint8), alpha=rows)
        index.mul_(columns).add_(predicted[some].flatten(1))
        index += torch.arange(len(index), dtype=torch.int32, device=index.device)[:, None] * cells
        tables = index.reshape(-1).bincount(minlength=len(index) * cells).cpu().numpy()
        for table in tables.reshape(-1, 2, rows, columns):
            yield Counts(table, ids, slots)


def count_frames(
    truth: Tensor, predicted: Tensor, ignore: Tensor | None, slots: int | None = None
) -> Iterator[Counts]:
    """The counts of each frame of N,H,W. With a number of `slots`, each has a column."""
    last_id, last_slot = _highest(truth), _highest(predicted) if slots is None else slots - 1
    dense_ids, dense_slots = last_id < _DENSE_IDS, slots is not None or last_slot < _DENSE_IDS
    # Numbered together, frames with large ids could each have a row for the ids of all others.
    singly = [slice(n, n + 1) for n in range(len(truth))]
    for some in [slice(None)] if dense_ids and dense_slots else singly:
        yield from _tables(
            *_numbered(truth[some], last_id, dense_ids),
            *_numbered(predicted[some], last_slot, dense_slots),
            None if ignore is None else ignore[some],
        )

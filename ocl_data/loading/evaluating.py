"""Evaluates a function on the stored fields of many items, a piece at a time."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from ocl_data.errors import OclDataError
from ocl_data.loading.chain import Step
from ocl_data.loading.monitor import Monitor
from ocl_data.loading.selections import Arrays
from ocl_data.loading.sources.base import IndexedSource
from ocl_data.plan.items import Items
from ocl_data.types import Array, Sample

T = TypeVar("T")
Pieces = Iterable[tuple[list[T | None], Array]]  # Results, and which of them each item has.
_METADATA_ROWS = 256


class Evaluation(Generic[T]):
    """`stored` maps each field of the step to its stored name."""

    def __init__(
        self,
        function: Callable[[Sample], T],
        step: Step,
        source: IndexedSource,
        stored: Mapping[str, str],
        monitor: Monitor,
    ) -> None:
        self._function, self._step, self._source = function, step, source
        self._stored, self._monitor = stored, monitor
        self._fetch = source.fetch_metadata(list(stored.values()))
        self.bad_rows: set[int] = set()

    def of_rows(self, rows: Array) -> list[T | None]:
        """None for a skipped bad sample, which is reported only once."""
        values: list[T | None] = [None] * len(rows)
        step, monitor, stored = self._step, self._monitor, self._stored
        for start in range(0, len(rows), _METADATA_ROWS):
            load = self._fetch(some := rows[start : start + _METADATA_ROWS])
            for number, row in enumerate(some.tolist()):
                if row in self.bad_rows:
                    continue
                try:
                    found = load(number, monitor)
                    renamed = {new: found[old] for new, old in stored.items() if old in found}
                    values[start + number] = step.run(self._function, found | renamed, monitor)
                except OclDataError as error:
                    monitor.bad.skip_or_raise(error)
                    self.bad_rows.add(row)
        return values

    def of_items(self, items: Items) -> list[T | None]:
        """Each row is evaluated once, in stored order."""
        rows, row_of_item = np.unique(items.rows(), return_inverse=True)
        values = self.of_rows(rows)
        return [values[number] for number in row_of_item.tolist()]

    def by_value(self, items: Items) -> Pieces[T]:
        """For a function of the stored values alone, a piece of the items at a time.

        Of the rows of a piece that store the same, only the first is evaluated. The results are in
        the order of their first items.
        """
        for rows in items.row_pieces():
            marks = self._source.value_marks(rows, list(self._stored.values()))
            firsts, which = _distinct(marks)
            values = self.of_rows(rows[firsts])
            if self.bad_rows and (bad := np.isin(rows[firsts], list(self.bad_rows))).any():
                alone = np.flatnonzero(bad[which])  # Each bad sample is named and counted.
                which[alone] = len(values) + np.arange(len(alone))
                values += self.of_rows(rows[alone])
            yield values, which


def _distinct(marks: Array) -> tuple[Array, Array]:
    """Where each distinct mark comes first, in ascending order, and which of them each mark is."""
    distinct, which = np.unique(marks, return_inverse=True)
    firsts = np.full(len(distinct), len(marks))
    np.minimum.at(firsts, which, np.arange(len(marks)))
    order = firsts.argsort()
    return firsts[order], order.argsort()[which]


def flags(pieces: Pieces[bool], size: int) -> Arrays:
    """A bit for each of `size` items."""
    found = (np.array(values, bool)[which] for values, which in pieces)
    return [np.packbits(np.concatenate([np.zeros(0, bool), *found]))]


def classes(pieces: Pieces[Sequence[Hashable]], size: int) -> Arrays:
    """The classes as UTF-8 text in the order of their first items, then each one's positions.

    Labels that are equal, as 1 and 1.0, or read alike, as 1 and "1" or two NaNs, are one class.
    """
    members: dict[str, list[Array]] = {}
    texts: dict[Hashable, str] = {}
    start, dtype = 0, np.min_scalar_type(size)
    for values, which in pieces:
        ordered = (which.argsort(kind="stable") + start).astype(dtype)
        ends = np.bincount(which, minlength=len(values)).cumsum()
        found: dict[str, list[Array]] = {}
        for labels, positions in zip(values, np.split(ordered, ends)[:-1], strict=True):
            for text in dict.fromkeys(texts.setdefault(one, str(one)) for one in labels or ()):
                found.setdefault(text, []).append(positions)
        for text, parts in found.items():
            members.setdefault(text, []).append(np.sort(np.concatenate(parts), kind="stable"))
        start += len(which)
    encoded = (np.frombuffer(text.encode(errors="surrogatepass"), np.uint8) for text in members)
    return [*encoded, *map(np.concatenate, members.values())]

"""The algorithms behind `Pipe`, each a function from iterables to an iterator."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ocl_data.errors import DataError
from ocl_data.plan.seeds import derive_seed
from ocl_data.steps import endless
from ocl_data.steps.context import Context, current

T = TypeVar("T")
_END: Any = object()


@dataclass(eq=False)
class ShuffleOrder:
    """One shuffle's seed, which stays the same however often a pass comes by."""

    given: int | None
    depth: int  # Of the shuffle in its Pipe.

    def seed(self, context: Context) -> int:
        seed = self.given
        if seed is None or context.epoch is not None:  # In a loader, it only adds to the split's.
            if self not in context.orders:
                context.orders[self] = context.next_seed(self.depth)
            seed = derive_seed(str(seed), context.orders[self])
        return derive_seed(seed, context.round)


def shuffled(items: Iterable[T], buffer_size: int, order: ShuffleOrder) -> Iterator[T]:
    context = current()
    if not context.shuffle or buffer_size == 1:
        yield from items
        return
    rng, buffer = random.Random(order.seed(context)), list[T]()
    for item in items:
        if len(buffer) < buffer_size:
            buffer.append(item)
            continue
        slot = rng.randrange(buffer_size)
        item, buffer[slot] = buffer[slot], item
        yield item
    rng.shuffle(buffer)
    while buffer:
        yield buffer.pop()


def batched(items: Iterable[T], size: int, drop_last: bool = False) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        if len(batch) == size or not drop_last:
            yield batch


def _in_round(items: Iterable[T], depth: int, number: int) -> Iterator[T]:
    context, iterator = current(), itertools.chain(items)  # Which starts `items` only when asked.
    while True:
        outer, context.round = context.round, derive_seed(context.round, depth, number)
        try:
            item = next(iterator, _END)
        finally:
            context.round = outer
        if item is _END:
            return
        yield item


def repeated(items: Iterable[T], times: int | None, depth: int) -> Iterator[T]:
    for number in itertools.count() if times is None else range(times):
        empty = True
        for item in _in_round(items, depth, number) if number else items:
            empty = False
            yield item
        if empty:
            return
        if times is None:
            endless.round_ended()


def zipped(sources: Sequence[Iterable[Any]], mode: str, fill: Any) -> Iterator[tuple[Any, ...]]:
    if mode == "shortest":
        yield from zip(*endless.ending_together(sources), strict=False)
        return
    for count, items in enumerate(itertools.zip_longest(*sources, fillvalue=_END)):
        ended = [number for number, item in enumerate(items) if item is _END]
        if ended and mode == "strict":
            raise DataError(
                f"Cannot zip streams of unequal lengths: stream {ended[0]} ended after {count} "
                "items and another goes on. Even them out, or pass mode='shortest' or 'padded'."
            )
        yield tuple(fill if item is _END else item for item in items)


def interleaved(sources: Sequence[Iterable[T]], weights: Sequence[float]) -> Iterator[T]:
    """Always from the source that is furthest behind its share, until all have ended."""
    live = {number: iter(source) for number, source in enumerate(sources)}
    taken = [0] * len(sources)
    while live:
        number = min(live, key=lambda n: (taken[n] + 0.5) / weights[n])
        item = next(live[number], _END)
        taken[number] += 1
        if item is _END:
            del live[number]
        else:
            yield item


def once(iterator: Iterator[T], what: str) -> Callable[[], Iterator[T]]:
    """Guards an iterator against a second pass, which would silently be empty."""
    unused = [iterator]

    def make() -> Iterator[T]:
        if not unused:
            raise DataError(
                f"{what} can be read only once, so this Pipe cannot be iterated or repeated "
                "again. Give it a list, a file, or a function that makes the iterator."
            )
        return unused.pop()

    return make

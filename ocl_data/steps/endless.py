"""Ends the wait for a step that drops everything behind an endless repeat, with an error."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from ocl_data.errors import ConfigError

T = TypeVar("T")
_END: Any = object()
# A step may fill a buffer, or keep only a rare draw. So it is given this many items, and then
# both a whole round and this many seconds.
PATIENCE_ITEMS, PATIENCE_SECONDS = 20_000, 5.0


class _Rounds(threading.local):
    """While a step waits for its input, this moves only for endless repeats that feed the step."""

    ended = 0


_rounds = _Rounds()


def round_ended() -> None:
    """An endless source calls this each time that it has been through all of its items."""
    _rounds.ended += 1


def ending_together(sources: Sequence[Iterable[Any]]) -> list[Iterator[Any]]:
    """For streams of which the shortest ends all. A round counts once each has ended one."""
    ended = [0] * len(sources)

    def counted(number: int, items: Iterator[Any]) -> Iterator[Any]:
        while True:
            before, item = _rounds.ended, next(items, _END)
            if _rounds.ended != before:
                least = min(ended)
                ended[number] += _rounds.ended - before
                _rounds.ended = before + min(ended) - least
            if item is _END:
                return
            yield item

    return [counted(number, iter(source)) for number, source in enumerate(sources)]


def finite(items: Iterable[T]) -> Iterator[T]:
    """For a stream of which only so many items will be taken. Its rounds do not count."""
    return ending_together([items, ()])[0]


class Guard:
    """Counts what one step takes in while it gives nothing out."""

    def __init__(self, what: str) -> None:
        self._what, self._idle = what, 0
        self._since: tuple[int, float] | None = None

    def inputs(self, items: Iterable[T]) -> Iterator[T]:
        self._idle, self._since = 0, None
        return (item for item in items if self.took(1))

    def outputs(self, items: Iterable[T]) -> Iterator[T]:
        return (item for item in items if self._gave())

    def _gave(self) -> bool:
        self._idle, self._since = 0, None
        return True

    def took(self, count: int) -> bool:
        self._idle += count
        if self._idle > PATIENCE_ITEMS:
            rounds, start = self._since = self._since or (_rounds.ended, time.monotonic())
            if _rounds.ended >= rounds + 2 and time.monotonic() >= start + PATIENCE_SECONDS:
                raise ConfigError(
                    f"{self._what} has passed on none of the last {self._idle} items, a whole "
                    "round of the endless repeat before it and more, so it would run for ever. "
                    "Check what it drops, or move it before the repeat."
                )
        return True

"""Reports a loader that keeps its consumer waiting, and fails it after `timeout`."""

import logging
import sys
import threading
from collections.abc import Generator, Iterator
from typing import TypeVar

from ocl_data.errors import OclDataError
from ocl_data.loading.workers.activity import Activity

log = logging.getLogger(__name__)
T = TypeVar("T")
TICK = 0.1  # Seconds. Waits are counted in ticks, so a job that is suspended is not taken as stuck.
FIRST_REPORT = 60.0  # Seconds. The wait doubles from each report to the next.


class LoaderTimeoutError(OclDataError, TimeoutError):
    """No batch came within `timeout`."""


class Wait:
    """One wait for one batch."""

    def __init__(
        self, who: str, activity: Activity, timeout: float | None, advice: str | None = None
    ) -> None:
        self._who, self._activity, self._timeout = who, activity, timeout
        self._advice = advice or "It is still awaited. Set `timeout` to limit such waits."
        self.next_report = FIRST_REPORT
        self._ticks = self._changed_at = 0
        self._last: str | None = None

    def tick(self) -> None:
        """Call it after each `TICK` of waiting."""
        now = self._activity.read()
        self._ticks += 1
        if self._last not in (None, now):
            self._changed_at = self._ticks
        self._last, waited = now, self._ticks * TICK
        if self._timeout is not None and waited >= self._timeout:
            raise LoaderTimeoutError(
                f"{self._describe()} If that is only slow, raise `timeout` from {self._timeout:g}."
            )
        if waited >= self.next_report:
            self.next_report *= 2
            log.warning("%s %s", self._describe(), self._advice)

    def _describe(self) -> str:
        waited, unchanged = self._ticks * TICK, (self._ticks - self._changed_at) * TICK
        state = f"For {unchanged:g} s it has been" if unchanged else "It is busy, and now"
        return f"{self._who} has given no batch for {waited:g} s. {state} {self._last}."


def watched(
    results: Iterator[T], who: str, activity: Activity, timeout: float | None
) -> Generator[T, None, None]:
    """Report from a thread while this process makes a batch. Nothing can interrupt that work."""
    advice = "It is still awaited: `timeout` can end a wait only if `num_workers` is 1 or more."
    wait: Wait | None = None
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(TICK):
            if (current := wait) is not None:
                current.tick()

    thread = threading.Thread(target=watch, name="ocl_data-watch", daemon=True)
    thread.start()
    try:
        while True:
            wait = Wait(who, activity, None, advice)
            wait.next_report = min(FIRST_REPORT, timeout or FIRST_REPORT)
            try:
                found = [next(results)]
            except StopIteration:
                return
            wait = None
            yield found.pop()  # No local keeps the batch, so its memory can be reused.
    finally:
        ended.set()
        # The garbage collector may run this on any thread, at exit, or while it holds a lock that
        # the thread needs in order to end.
        if not (sys.is_finalizing() or thread is threading.current_thread()):
            thread.join(1)

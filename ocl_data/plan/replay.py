"""Checks that a streamed epoch, when it is replayed, gives the samples that it gave before.

Users' generators decide a stream's order, and nothing is known of them but what they yield.
"""

import warnings
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ocl_data.errors import ConfigError
from ocl_data.plan.seeds import derive_seed
from ocl_data.plan.state import KeysTaken, Layout, Position, State

_Pass = tuple[int, Layout | None, int, int]  # The seed, the layout, the epoch and the cycle.


def _pass_of(state: State) -> _Pass:
    return state.seed, state.layout, state.position.epoch, state.position.cycle


class Replays:
    """Notes a digest of the keys up to each step, since a trainer may save a step behind."""

    def __init__(self, allow_data_change: bool) -> None:
        self._allow_data_change = allow_data_change
        self._digests: dict[_Pass, tuple[int, array[int]]] = {}  # With the rank that took them.
        self._awaited: State | None = None

    def expect(self, state: State | None) -> None:
        """Check the next replay that reaches this state's position."""
        self._awaited = state

    def _expected(self, at: State) -> KeysTaken | None:
        awaited = self._awaited
        return awaited.keys if awaited and awaited[:3] == at[:3] else None

    def keys_at(self, state: State) -> KeysTaken | None:
        rank, digests = self._digests.get(_pass_of(state), (0, ()))
        if 0 < state.position.step <= len(digests):
            return KeysTaken(rank, f"{digests[state.position.step - 1]:016x}")
        return self._expected(state)

    def after(self, start: State, rank: int, batches: Iterable[Any]) -> Iterator[Any]:
        """Of all the batches of a pass, those from the position of `start` on."""
        position, expected = start.position, self._expected(start)
        self._digests = {p: d for p, d in self._digests.items() if p[2] >= position.epoch - 1}
        _, digests = self._digests.setdefault(_pass_of(start), (rank, array("Q")))
        digest = step = 0
        for step, batch in enumerate(batches, 1):
            keys = batch.get("__key__") if isinstance(batch, Mapping) else None
            digest = derive_seed(digest, ascii(keys if isinstance(keys, list) else None))
            checked = step == position.step and expected and expected.rank == rank
            if checked and expected != (rank, f"{digest:016x}"):
                self._differs(position)
            digests[step - 1 : step] = array("Q", [digest])
            if step > position.step:
                yield batch
        if step < position.step and expected:
            self._differs(position)

    def _differs(self, position: Position) -> None:
        problem = (
            f"The checkpoint is from step {position.step} of epoch {position.epoch}, and the "
            "stream does not give the samples that it gave up to there. Its data, its steps or "
            "`shuffle_buffer_size` have changed, or a step draws from a generator that is not "
            "seeded."
        )
        if not self._allow_data_change:
            self._digests.clear()
            raise ConfigError(
                f"{problem} Undo that, resume from the end of an epoch, or pass "
                "allow_data_change=True to go on with samples that may have come already."
            )
        warnings.warn(f"{problem} The rest of the epoch may repeat or miss samples.", stacklevel=2)

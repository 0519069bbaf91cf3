"""Refuses a file or a folder that is taken for one episode, but says that it holds several."""

from collections.abc import Callable, Mapping

import numpy as np

from ocl_data.convert.episodes.values import ArrayRows, FieldValue
from ocl_data.errors import DataError

_ENDS = ("terminals", "timeouts", "done", "dones", "terminated", "truncated", "is_last")
_STARTS = ("is_first", "episode_starts")
_NUMBERS = ("episode_index", "episode_idx", "ep_idx", "episode_id")
_LISTS = ("ep_len", "episode_ends", "episode_lengths")  # They have an entry for each episode.


def _sign_of_several(name: str, value: FieldValue) -> str:
    if not isinstance(value, ArrayRows) or not value.shape or value.shape[1:] not in ((), (1,)):
        return ""
    column = value.read().reshape(-1)
    if name in _LISTS:
        return f"lists {len(column)} episodes" if len(column) > 1 else ""
    if name in _NUMBERS:
        begins = column[1:] != column[:-1]
    else:  # A flag may stay true for several steps, as `done` does after a success.
        flags = column.astype(bool)
        begins = flags[:-1] & ~flags[1:] if name in _ENDS else ~flags[:-1] & flags[1:]
    return f"begins another episode at step {np.argmax(begins) + 1}" if begins.any() else ""


def require_one_episode(values: Mapping[str, Callable[[], FieldValue]]) -> None:
    """Replay buffers, such as D4RL's and OGBench's, join their episodes end to end."""
    for path, value in values.items():
        name = path.rpartition("/")[2]
        is_marker = name in (*_ENDS, *_STARTS, *_NUMBERS, *_LISTS)
        if is_marker and (sign := _sign_of_several(name, value())):
            raise DataError(
                f"its `{path}` {sign}, so windows would cross from one into the next. Save the "
                "columns as HDF5, with each episode's number of steps in `ep_len`. If it is one "
                "episode all the same, pass --one-episode."
            )

"""How a function tells which part of its work can be done once, and stored."""

import json
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ocl_data.types import Array

# Is given a function and the field that it is applied to, or None for a function of samples.
ChangeFunction = Callable[[Any, str | None], Any]


class Drawn(NamedTuple):
    """What `rest` does to one stored array, with its random numbers drawn.

    Attributes:
        shape: That of the result.
        write: Writes the result of a read-only array into a contiguous one. It may be given each
            frame of a video alone.
        side: An axis, counted from the end, and the one entry of it that `write` is given.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    write: Callable[[Array, Array], None] = lambda stored, row: np.copyto(row, stored)
    side: tuple[int, int] | None = None


@dataclass(frozen=True)
class Halves:
    """A function as two: `function(x)` equals `rest(first(x))`, bit for bit.

    Return it from a method `halves()`, or None if nothing can be stored. The method is not
    inherited. `precompute` stores what `first` gives, and a loader then runs only `rest`.

    Attributes:
        key: Any text that changes whenever the results of `first` do.
        first: It draws nothing, and gives an array or, from a sample, a dict with those of
            `makes`. Where it raises, the loader runs the whole function on that sample.
        rest: It is given the stored arrays as NumPy's, and draws what the function would. Without
            one, the next function's first half can follow at once.
        framewise: `first` gives each frame of a video what it would give that frame alone.
        compress: The results are mostly flat, as masks are, so they are stored with gzip.
        saves_work: False if the result is no cheaper to read than to make, and is stored only
            through later functions.
        model: For a function of one value that cannot run without its column. Given a device, it
            loads a function that finishes what `first` gives, for many samples or frames along a
            first axis. Its errors stop `precompute`.
        model_may_change: The key cannot vouch for the model, so `precompute` checks a stored row.
        draw: For a function of one value, a faster form of `rest`, which lets the loader read a
            whole batch's arrays in one go. From an array's shape and dtype it draws as `rest`
            would, or gives None and draws nothing.
        uses: Of a function of samples: the fields whose values `first` takes. Any may be absent.
        shapes: Those of which it takes only the `shape`.
        makes: Those that it adds or replaces, in that order.
        drops: Those that it removes. `rest` is given the sample without them, and with `makes`.
    """

    key: str
    first: Callable[[Any], Any]
    rest: Callable[[Any], Any] | None = None
    _: KW_ONLY
    framewise: bool = False
    compress: bool = False
    saves_work: bool = True
    model: Callable[[str | None], Callable[[Any], Any]] | None = None
    model_may_change: bool = False
    draw: Callable[[tuple[int, ...], np.dtype[Any]], Drawn | None] | None = None
    uses: tuple[str, ...] = ()
    shapes: tuple[str, ...] = ()
    makes: tuple[str, ...] = ()
    drops: tuple[str, ...] = ()


def key_of(**settings: Any) -> str:
    """A key for settings that are numbers, texts and lists."""
    return json.dumps(settings, sort_keys=True, default=_plain)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value)


def halves_of(function: Any) -> Halves | None:
    """With the name of its class in the key. A subclass may do more than the key covers."""
    kind = type(function)
    method = vars(kind).get("halves")
    if not (callable(method) and isinstance(found := method(function), Halves)):
        return None
    package = kind.__module__.partition(".")[0]  # A class may move within its package.
    return replace(found, key=f"{package} {kind.__qualname__} {found.key}")

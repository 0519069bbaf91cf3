"""Finds out whether numbered pictures are the frames of videos, which a split must not divide."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ocl_data.convert.files import Files
from ocl_data.convert.formats import pictures
from ocl_data.errors import DataError, NotFoundError
from ocl_data.types import Array

_NUMBERED = re.compile(r"(.*?)(\d+)([^\d/]*)", re.DOTALL)
_NAMED_SO = re.compile(
    r"(^|[/_ -])(video|vid|clip|seq|sequence|episode|shot)[_ -]?\d+\D.*\d"
    r"|(?<![a-z])frame[_ -]?\d+\D*$",
    re.IGNORECASE,
)
_PAIRS = 12  # Of pictures that are compared.


def sequence_of(key: str) -> str:
    """What keys share if they differ only in the last number of their names."""
    return f"{match[1]}#{match[3]}" if (match := _NUMBERED.fullmatch(key)) else key


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted with numbers by their value, so that 2 comes before 10."""

    def parts(name: str) -> list[int | str]:
        return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]

    return sorted(sorted(names), key=parts)


def _thumbnail(files: Files, path: str) -> Array:
    """Grey levels with a mean of 0 and a length of 1. Zeros for a plain or unreadable picture."""
    with (
        contextlib.suppress(DataError, NotFoundError),
        pictures.opened(files.read(path), path) as image,
    ):
        image.draft("L", (64, 64))
        levels = np.array(image.convert("F").resize((16, 16))).ravel()
        if levels.std() > 1:
            return np.asarray((levels - levels.mean()) / levels.std() / 16)
    return np.zeros(256)


def _distance(files: Files, pairs: Sequence[tuple[str, str]]) -> float:
    """From 0 for equal pictures to about 1 for unrelated ones."""
    some = pairs[:: -(-len(pairs) // _PAIRS)]
    return 1 - float(np.median([_thumbnail(files, a) @ _thumbnail(files, b) for a, b in some]))


def are_frames(files: Files, paths: Mapping[str, str]) -> bool:
    """Whether pictures, by key, are named as frames, or each is far more like the next."""
    sequences = defaultdict(list)
    for key in in_order(paths):
        sequences[sequence_of(key)].append(paths[key])
    runs = [run for run in sequences.values() if len(run) > 1]
    if 2 * sum(map(len, runs)) <= len(paths):
        return False
    if 2 * sum(bool(_NAMED_SO.search(key)) for key in paths) > len(paths):
        return True
    near = _distance(files, [pair for run in runs for pair in itertools.pairwise(run)])
    if near > 0.2:
        return False
    apart = list(itertools.pairwise(run[0] for run in runs))
    half = runs[0][len(runs[0]) // 2 :]
    return near + 0.01 < _distance(files, apart or list(zip(runs[0], half, strict=False))) / 4

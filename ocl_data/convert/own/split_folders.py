"""Finds the folders, such as train/ and val/, that divide a user's files into splits."""

import re
from collections import defaultdict
from collections.abc import Sequence

from ocl_data.convert.own import layouts
from ocl_data.convert.own.layouts import Reading

_WORD = r"train(?:ing|val)?|val(?:id(?:ation)?)?|test(?:ing)?|dev|eval"
_NAME = re.compile(rf"(?:{_WORD})(?:[_ -]?(?:\d+|set|data|dev))?", re.IGNORECASE)
_PART_OF_NAME = re.compile(rf"(?<![a-z])(?i:{_WORD})(?![a-z])")
READINGS = (
    Reading("--split-folders", "each subfolder is a split; leave others out with --ignore"),
    Reading("--no-split-folders", "they are classes or fields of one split"),
)


def is_split(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def _folders(paths: Sequence[str], depth: int) -> set[str]:
    return {parts[depth] for path in paths if len(parts := path.split("/")) > depth + 1}


def depth_of(paths: Sequence[str]) -> int | None:
    """0 for train/images/a.jpg, 1 for images/train/a.jpg, and None without split folders."""
    for depth in (0, 1):
        found = _folders(paths, depth)
        below = (path.count("/") > depth for path in paths if path.count("/") >= depth)
        if found and all(map(is_split, found)) and (not depth or all(below)):
            return depth
    return None


def are_in_doubt(paths: Sequence[str]) -> bool:
    """Whether the top folders may be splits, although not all are named as such."""
    top, parents = _folders(paths, 0), defaultdict(set)
    for parts in (path.split("/") for path in paths if path.count("/") > 1):
        parents[parts[1]].add(parts[0])
    if sum(bool(_PART_OF_NAME.search(name)) for name in top) > 1:
        words = {match[0].lower() for name in top if (match := _PART_OF_NAME.search(name))}
        if len(words) > 1:
            return True
    if any(
        map(layouts.field_word, top)
    ):  # The folders in images/ and masks/ are meant to be alike.
        return False
    return sum(len(found) > 1 for found in parents.values()) > 1


def are_mostly_named(paths: Sequence[str]) -> bool:
    """Whether most top folders are named after splits, as train/, test/ and extra/ are."""
    top = _folders(paths, 0)
    words = [match[0].lower() for name in top if (match := _PART_OF_NAME.search(name))]
    return len(set(words)) > 1 and 2 * len(words) > len(top)


def take_out(path: str, depth: int | None) -> tuple[str, str] | None:
    """The split of a file, and its path without that folder. None if it lies in no split."""
    if depth is None:
        return "", path
    parts = path.split("/")
    return (parts.pop(depth), "/".join(parts)) if len(parts) > depth + 1 else None

"""Finds the folders, such as train/ and val/, that divide a user's files into splits."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from ocl_data.convert.own import layouts
from ocl_data.convert.questions import Reading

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


def some_name_splits(paths: Sequence[str]) -> bool:
    """Whether top folders have several splits in their names, as seg_train and seg_test do."""
    found = filter(None, map(_PART_OF_NAME.search, _folders(paths, 0)))
    return len({match[0].lower() for match in found}) > 1


def hold_the_same_folders(paths: Sequence[str], declared: Collection[str]) -> bool:
    """As one/cat, one/dog, two/cat and two/dog do, of which either level may be the classes."""
    if any(layouts.is_field(name, declared) for name in _folders(paths, 0)):
        return False
    parents = defaultdict(set)
    for parts in (path.split("/") for path in paths if path.count("/") > 1):
        parents[parts[1]].add(parts[0])
    return sum(len(found) > 1 for found in parents.values()) > 1


def _split_and_field(
    name: str, names: Collection[str], declared: Collection[str]
) -> tuple[str, str] | None:
    if name.endswith("annot") and name[:-5] in names:
        return name[:-5], "annot"
    if is_split(name) or f"{name}annot" in names:
        return name, "image"
    for at in re.finditer(r"[_ -]", name):
        before, after = name[: at.start()], name[at.end() :]
        for split, field in ((before, after), (after, before)):
            if is_split(split) and layouts.is_field(field, declared):
                return split, field
    return None


def joined(paths: Sequence[str], declared: Collection[str]) -> dict[str, str]:
    """For top folders such as train, trainannot and val_labels: `split/field` for each.

    Empty unless all of them are named so, and some split has several.
    """
    names = _folders(paths, 0)
    found = {name: both for name in names if (both := _split_and_field(name, names, declared))}
    if len(found) < len(names) or len({split for split, _ in found.values()}) == len(found):
        return {}
    return {name: "/".join(both) for name, both in found.items()}


def take_out(path: str, depth: int | None) -> tuple[str, str] | None:
    """The split of a file, and its path without that folder. None if it lies in no split."""
    if depth is None:
        return "", path
    parts = path.split("/")
    return (parts.pop(depth), "/".join(parts)) if len(parts) > depth + 1 else None

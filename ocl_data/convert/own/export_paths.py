"""Finds the files that an export names. Tools write paths as they were on their own machine."""

import os
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

from ocl_data.convert.files import Files
from ocl_data.errors import DataError, NotFoundError


def _tail_in(files: Files, name: str) -> str | None:
    """The longest end of a path that is a file in `files`."""
    parts = name.split("/")
    tails = ("/".join(parts[start:]) for start in range(len(parts)) if parts[start])
    inside = (files.spelled(tail) for tail in tails if ".." not in tail.split("/"))
    return next(filter(files.exists, inside), None)


def _ends(path: str, shortest: int) -> list[str]:
    """From the whole path down to its last `shortest` parts."""
    parts = normalize("NFC", path).split("/")
    return ["/".join(parts[start:]) for start in range(max(len(parts) - shortest, 0) + 1)]


def _searched(files: Files, names: Sequence[str], where: str, shortest: int) -> list[str | None]:
    """For each name, the file at that path, or else the one that shares the longest end with it."""
    by_end: dict[str, list[str]] = {}
    for path in files.list():
        for end in _ends(path, shortest):
            by_end.setdefault(end, []).append(path)
    found: list[str | None] = []
    for name in names:
        paths = next(filter(None, map(by_end.get, _ends(name, shortest))), [])
        paths = [exact] if (exact := files.spelled(name)) in paths else paths
        if len(paths) > 1:
            raise DataError(
                f"{where} names {name!r}, which could be {paths[0]} or {paths[1]} in {files.root}. "
                "Give --images a folder that holds only the right one."
            )
        found.append(paths[0] if paths else None)
    return found


def locate(files: Files, given: Sequence[str], where: str, search: int = 0) -> list[str]:
    """The names relative to `files`. One that is not found stays, so reading it names it.

    With `search`, a file may lie in any subfolder, if that many last parts of its path agree.
    """
    names = [name.replace("\\", "/").removeprefix("./") for name in given]
    tails = (
        _searched(files, names, where, search) if search else [_tail_in(files, n) for n in names]
    )
    plain = [
        tail is not None and (search > 0 or tail.count("/") == name.count("/"))
        for tail, name in zip(tails, names, strict=True)
    ]
    found, owners, some_plain = list(given), dict[str, str](), any(plain)
    for number, (name, tail, is_plain) in enumerate(zip(names, tails, plain, strict=True)):
        is_absolute = name.startswith("/") or name[1:3] == ":/" or "://" in name
        if os.path.isabs(name) and Path(name).parent.resolve().is_relative_to(files.root):
            tail = (
                Path(name).parent.resolve().relative_to(files.root) / Path(name).name
            ).as_posix()
        elif tail is None and is_absolute:
            raise NotFoundError(
                f"{where} names the absolute path {given[number]!r}, and no end of it is a file "
                f"in {files.root}. Give --images the folder that holds it."
            )
        elif tail is None or (some_plain and not (is_plain or is_absolute)):
            continue
        if (other := owners.setdefault(tail, name)) != name:
            raise DataError(
                f"{where} names {other!r} and {name!r}, which both come down to {tail} in "
                f"{files.root}. Give --images a folder that holds both under their own folders."
            )
        found[number] = tail
    return found

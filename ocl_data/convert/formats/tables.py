"""Reads small tables: a truth for each name, and the names and colours of classes."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from ocl_data.convert.files import Files
from ocl_data.convert.formats.text import read_lines
from ocl_data.errors import DataError, NotFoundError

_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_VOID_NAMES = ("void", "ignored", "__ignore__")
_Row = tuple[str, Sequence[str]]  # A class's name, and its red, green and blue if it has any.


def _rows(lines: Sequence[str], columns: Collection[str], where: str) -> Iterator[dict[str, str]]:
    """Of a CSV file whose header has these columns and may follow a title. "" holds the place."""
    for delimiter in ",;\t|":
        reader = csv.reader(
            (f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True
        )
        rows = ([cell.strip() for cell in row] for row in reader)
        try:
            headers = ([cell.lower() for cell in row] for row in rows)
            header = next((row for row in headers if row[1:] and set(columns) <= set(row)), None)
            if not header:
                continue
            names = [name or str(number) for number, name in enumerate(header)]
            for row in filter(any, rows):
                cells = dict(zip(names, row + [""] * len(names), strict=False))
                yield cells | {"": f"{where}, line {reader.line_num},"}
            return
        except csv.Error as error:
            raise DataError(f"{where}, line {reader.line_num}: {error}. Correct it.") from None
    wanted = ", ".join(map(repr, columns))
    raise DataError(f"{where} has no column {wanted} beside one of names. Restore its header.")


def read_truths(files: Files, path: str, column: str, key: Callable[[str], str]) -> dict[str, bool]:
    """The values of `column`, by the `key` of each row's name."""
    where, found = files.where(path), dict[str, bool]()
    if not files.exists(path):
        raise NotFoundError(f"{where} is missing. Put the table of {column!r} there.")
    for row in _rows(files.parse(path, read_lines), [column], where):
        place, value = row.pop(""), row.pop(column)
        if (truth := _TRUTHS.get(value.lower())) is None:
            raise DataError(f"{place} has {value!r} as {column!r}. Write True or False.")
        name = next(filter(None, row.values()), "")
        if found.setdefault(key(name), truth) != truth:
            raise DataError(f"{place} contradicts an earlier row of {name!r}. Remove one.")
    return found


class ClassTable(NamedTuple):
    """The name of each id and, if the table has them all, the colours as 0xRRGGBB."""

    names: tuple[str, ...]
    colours: tuple[int, ...] = ()

    @property
    def void(self) -> int | None:
        return next((n for n, name in enumerate(self.names) if name.lower() in _VOID_NAMES), None)

    def background_first(self) -> "ClassTable":
        """For masks in colour, whose ids only the table gives."""
        order = sorted(
            range(len(self.colours)), key=lambda n: self.names[n].lower() != "background"
        )
        return ClassTable(
            tuple(self.names[n] for n in order), tuple(self.colours[n] for n in order)
        )


def _matched(lines: Sequence[str], pattern: str, form: str, where: str) -> Iterator[re.Match[str]]:
    for number, line in enumerate(lines, 1):
        if not line or line.startswith("#"):
            continue
        if not (match := re.fullmatch(pattern, line.replace('"', ""), re.IGNORECASE)):
            raise DataError(f"{where}, line {number}, is {line[:60]!r}. Write it as {form}.")
        yield match


def _labelmap(lines: Sequence[str], where: str) -> list[_Row]:
    pattern = r"([^:]*[^:\s])\s*(?::\s*(?:(\d+)\s*,\s*(\d+)\s*,\s*(\d+))?\s*(?::.*)?)?"
    found = _matched(lines, pattern, "`name:red,green,blue::`", where)
    return [(match[1], match.groups()[1:] if match[2] else ()) for match in found]


def _label_colours(lines: Sequence[str], where: str) -> list[_Row]:
    pattern = r"(\d+)\s+(\d+)\s+(\d+)\s+([^\t]+).*|(\D[^\t]*)"
    found = _matched(lines, pattern, "`red green blue name`", where)
    return [(match[4], match.groups()[:3]) if match[4] else (match[5], ()) for match in found]


def _class_dict(lines: Sequence[str], where: str) -> list[_Row]:
    rows = _rows(lines, ["name", "r", "g", "b"], where)
    return [(row["name"], [row[channel] for channel in "rgb"]) for row in rows]


def _names(lines: Sequence[str], where: str) -> list[_Row]:
    return [(name, ()) for line in lines if (name := line.strip("\"'"))]


def _codes(lines: Sequence[str], where: str) -> list[_Row]:
    """Those of fastai, which reads them as words."""
    return _names(re.split(r"[,\s]+", " ".join(lines)), where)


def _pixel_values(lines: Sequence[str], where: str) -> list[_Row]:
    """Roboflow's."""
    rows = list(_rows(lines, ["pixel value", "class"], where))
    names = {row["pixel value"].removesuffix(".0"): row["class"] for row in rows}
    if names.keys() != set(map(str, range(len(rows)))):
        raise DataError(
            f"{where} does not number its classes 0, 1, 2 and so on. Correct it, or leave it out "
            "with --ignore."
        )
    return [(names[str(number)], ()) for number in range(len(rows))]


def _object_info(lines: Sequence[str], where: str) -> list[_Row]:
    """ADE20K's. It does not score 0, which marks all other objects. Some copies add `Stuff`."""
    pattern = r"idx[\s,].*|(\d+)[\s,]+[^\s,]+(?:[\s,]+\d+){2,3}[\s,]+([^\t]+).*"
    found = _matched(lines, pattern, "`index ratio train val name`", where)
    names = {int(match[1]): match[2] for match in found if match[1]}
    if not names or sorted(names) != list(range(1, len(names) + 1)):
        raise DataError(f"{where} does not number its classes from 1 on. Restore it.")
    return [("void", ()), *((names[number], ()) for number in sorted(names))]


CLASS_TABLES = {  # By the file's name in lower case.
    "labelmap.txt": _labelmap,
    "label_colors.txt": _label_colours,
    "label_color.txt": _label_colours,
    "class_dict.csv": _class_dict,
    "class_names.txt": _names,
    "codes.txt": _codes,
    "_classes.csv": _pixel_values,
    "objectinfo150.txt": _object_info,
    "objectinfo150.csv": _object_info,
}


def _colour(row: _Row, where: str) -> int:
    name, channels = row
    with contextlib.suppress(ValueError):
        if all(float(text).is_integer() for text in channels):
            return int.from_bytes(bytes(int(float(text)) for text in channels), "big")
    raise DataError(
        f"{where} gives {name!r} the colour {', '.join(channels)}. Write red, green and blue as "
        "whole numbers from 0 to 255."
    )


def read_classes(files: Files, path: str) -> ClassTable:
    """One of `CLASS_TABLES`, or under any other name a list with a class on each line."""
    where, parse = files.where(path), CLASS_TABLES.get(path.rpartition("/")[2].lower(), _names)
    rows = parse(files.parse(path, read_lines), where)
    names = tuple(name for name, _ in rows)
    if not names:
        raise DataError(f"{where} lists no class. Restore it, or leave it out with --ignore.")
    twice = [name for name, count in Counter(names).items() if count > 1]
    if twice and parse not in (_object_info, _pixel_values):  # Those number their classes.
        raise DataError(f"{where} lists {twice[0]!r} twice. Remove one.")
    if not all(channels for _, channels in rows):
        return ClassTable(names)
    return ClassTable(names, tuple(_colour(row, where) for row in rows))

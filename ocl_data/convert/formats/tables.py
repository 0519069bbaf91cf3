"""Reads a CSV file that says, for each name, whether something is true."""

import csv
import io
from collections.abc import Callable

from ocl_data.convert.files import Files
from ocl_data.convert.formats.text import decode_text
from ocl_data.errors import DataError, NotFoundError

_TRUTHS = {"true": True, "false": False, "1": True, "0": False}


def read_truths(files: Files, path: str, column: str, key: Callable[[str], str]) -> dict[str, bool]:
    """The values of `column`, by the `key` of each row's name. A title may precede the header."""
    where = files.where(path)
    if not files.exists(path):
        raise NotFoundError(f"{where} is missing. Put the table of {column!r} there.")
    text = files.parse(path, decode_text).replace("\ufeff", "").replace("\x1a", "")
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader)
        try:
            headers = ([cell.lower() for cell in row] for row in rows)
            if not (header := next((row for row in headers if column in row and row[1:]), None)):
                continue
            at, found = header.index(column), dict[str, bool]()
            for row in filter(any, rows):
                place, value = f"{where}, line {reader.line_num},", "".join(row[at : at + 1])
                if (truth := _TRUTHS.get(value.lower())) is None:
                    raise DataError(f"{place} has {value!r} as {column!r}. Write True or False.")
                name = next(filter(None, row[:at] + row[at + 1 :]), "")
                if found.setdefault(key(name), truth) != truth:
                    raise DataError(f"{place} contradicts an earlier row of {name!r}. Remove one.")
            return found
        except csv.Error as error:
            raise DataError(f"{where}, line {reader.line_num}: {error}. Correct it.") from None
    raise DataError(f"{where} has no column {column!r} beside one of names. Restore its header.")

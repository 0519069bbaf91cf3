"""Rows of names and scores as text, CSV, Markdown or LaTeX, in which names stay text."""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ocl_data.errors import printable, require_choice, require_count

FORMATS = ("text", "csv", "markdown", "latex")
_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # Behind `\\` they would be its arguments.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
}
_RULES = ("toprule", "midrule", "bottomrule")


class Score(NamedTuple):
    """From 0 to 1. It has a deviation if it is the mean of several runs."""

    value: float
    deviation: float | None = None


Cell = str | int | Score | None  # None: the row's protocol has no such score.
Grid = Sequence[Sequence[Cell]]  # The first row holds the columns' names.


def _line(text: str) -> str:
    return " ".join(printable(text).replace("\t", " ").splitlines())


def _markdown_text(text: str) -> str:
    """An underscore inside a word is no markup, and a colon or `www.` would begin a link."""
    return re.sub(r"[\\`*\[\]<>|&~$:@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", r"\\\g<0>", text)


def _latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))


def _csv_text(text: str) -> str:
    """A spreadsheet takes a cell for text if it begins with an apostrophe."""
    text = printable(text)
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r\n]", text) else text


def _aligned(
    grid: Grid, digits: int, escape: Callable[[str], str] = str, latex: bool = False
) -> list[list[str]]:
    def text(cell: Cell) -> str:
        if cell is None:
            return "--" if latex else "-"
        if not isinstance(cell, Score):
            return escape(_line(str(cell)))
        if math.isnan(cell.value):
            return "nan"
        numbers = [f"{100 * number:.{digits}f}" for number in cell if number is not None]
        return "$" + r" \pm ".join(numbers) + "$" if latex else " ± ".join(numbers)

    cells = [[text(cell) for cell in row] for row in grid]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    return [list(map(str.ljust, row, widths)) for row in cells]


def _holds_numbers(grid: Grid) -> list[bool]:
    return [
        not any(isinstance(cell, str) for cell in column) for column in zip(*grid[1:], strict=True)
    ]


def _markdown(grid: Grid, digits: int) -> list[str]:
    header, *rows = _aligned(grid, digits, _markdown_text)
    columns = zip(header, _holds_numbers(grid), strict=True)
    rule = ["-" * (len(name) - 1) + (":" if numbers else "-") for name, numbers in columns]
    return [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]


def _latex(grid: Grid, digits: int) -> list[str]:
    """With the rules of booktabs if the document loads that package, and else with plain ones."""
    header, *rows = (" & ".join(row) + r" \\" for row in _aligned(grid, digits, _latex_text, True))
    columns = "".join("r" if numbers else "l" for numbers in _holds_numbers(grid))
    return [
        "".join(rf"\providecommand{{\{rule}}}{{\hline}}" for rule in _RULES) + "%",
        rf"\begin{{tabular}}{{{columns}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
    ]


def _csv(grid: Grid, digits: int | None) -> str:
    """Texts are quoted and numbers are not. A deviation has a column of its own."""

    def number(value: float | None) -> float | None:
        if value is None or math.isnan(value):
            return None
        return round(100 * value, 10 if digits is None else digits)

    columns: list[list[object]] = []
    for name, *cells in zip(*grid, strict=True):
        scores = [cell if isinstance(cell, Score) else Score(math.nan) for cell in cells]
        if not any(isinstance(cell, Score) for cell in cells):
            columns.append([name, *cells])
            continue
        columns.append([name, *(number(score.value) for score in scores)])
        if any(score.deviation is not None for score in scores):
            columns.append([f"{name}_std", *(number(score.deviation) for score in scores)])
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in zip(*columns, strict=True):
        writer.writerow([_csv_text(cell) if isinstance(cell, str) else cell for cell in row])
    return file.getvalue().removesuffix("\n")


def render(grid: Grid, format: str, digits: int | None) -> str:
    """Scores are given in per cent: by default with two decimals, and in CSV with all."""
    require_choice("format", format, FORMATS)
    require_count(digits=digits)
    if format == "csv":
        return _csv(grid, digits)
    digits = 2 if digits is None else digits
    if format == "text":
        return "\n".join("  ".join(row).rstrip() for row in _aligned(grid, digits))
    return "\n".join((_markdown if format == "markdown" else _latex)(grid, digits))

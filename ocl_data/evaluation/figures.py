"""Lays samples out as a paper's figure: a row each for the pictures, the truth and the slots."""

import io
import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ocl_data.errors import ConfigError, NotFoundError, printable
from ocl_data.evaluation.colours import painted_rows
from ocl_data.evaluation.panels import SamplePanels
from ocl_data.types import Array

_SUFFIXES = (".pdf", ".png", ".svg")
# In inches. Eight columns are as wide as the text of a paper with two columns.
_SIDE, _GAP, _MARGIN, _LINE = 0.81, 0.025, 0.16, 0.115
_POINTS, _LETTERS, _DPI = 6.5, 13, 400  # That many letters fit above a picture.
_STYLE = {"pdf.fonttype": 42, "text.parse_math": False, "svg.hashsalt": "ocl_data"}
_NAMES = {
    "fg_ari": "FG-ARI",
    "ari": "ARI",
    "mbo": "mBO",
    "mbo_class": "class mBO",
    "miou": "mIoU",
    "image_fg_ari": "image FG-ARI",
    "image_mbo": "image mBO",
    "j_and_f": "J&F",
    **{name: name.upper() for name in ("pq", "sq", "rq", "j", "f")},
}


class _FigureColumn(NamedTuple):
    heading: list[str]  # Its lines.
    pictures: list[Array]  # From top to bottom.
    captions: list[str]  # One below each run's slots.


class _Band(NamedTuple):
    """Some images side by side, or the frames of one video."""

    title: str
    labels: list[str]  # Of its rows.
    columns: list[_FigureColumn]


def check_path(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"A figure's file ends in one of {list(_SUFFIXES)}, unlike {path}.")
    if not path.parent.is_dir():
        raise NotFoundError(f"The folder of {path} does not exist. Make it, or name another.")


def _captions(sample: SamplePanels) -> list[str]:
    name = _NAMES.get(sample.score, sample.score)
    return [f"{name} {'n/a' if math.isnan(v) else f'{100 * v:.1f}'}" for v in sample.values]


def _bands(samples: Sequence[SamplePanels], width: int) -> Iterator[_Band]:
    several = len({sample.protocol for sample in samples}) > 1
    for protocol, group in itertools.groupby(samples, lambda sample: sample.protocol):
        some, title = list(group), protocol if several else ""
        runs = len(some[0].slots)
        slots = ["Slots"] if runs == 1 else [f"Slots, run {n + 1}" for n in range(runs)]
        if some[0].frames is None:
            columns = [
                _FigureColumn(
                    textwrap.wrap(printable(one.key), _LETTERS, break_on_hyphens=False),
                    [row[0] for row in painted_rows(one)],
                    _captions(one),
                )
                for one in some
            ]
            for start in range(0, len(columns), width):
                yield _Band(title, ["Image", "Truth", *slots], columns[start : start + width])
            continue
        for one in some:
            rows = painted_rows(one)
            columns = [
                _FigureColumn([f"frame {number}"], [row[place] for row in rows], [])
                for place, number in enumerate(one.frames or ())
            ]
            parts = title, one.key, ", ".join(_captions(one))
            yield _Band("    ".join(filter(None, parts)), ["Video", "Truth", *slots], columns)


class _Page:
    """Collects pictures and texts from the top down. Its size is known only at the end."""

    def __init__(self) -> None:
        self.width, self.height = 0.0, 0.0
        self._pictures: list[tuple[float, float, float, Array]] = []
        self._texts: list[tuple[float, float, str, dict[str, Any]]] = []

    def _line(self, texts: Sequence[str], indent: float = _SIDE / 2, **style: Any) -> None:
        """A text for each column."""
        for place, text in enumerate(texts):
            left = _MARGIN + place * (_SIDE + _GAP) + indent
            self._texts.append((left, self.height + _LINE / 2, text, style))
        self.height += _LINE

    def add(self, band: _Band) -> None:
        columns = band.columns
        self.width = max(self.width, _MARGIN + len(columns) * (_SIDE + _GAP))
        self.height += _LINE / 2 if self._pictures else _GAP
        for line in textwrap.wrap(printable(band.title), (_LETTERS - 1) * len(columns)):
            self._line([line], indent=0, ha="left", weight="bold")
        for lines in itertools.zip_longest(*(column.heading for column in columns), fillvalue=""):
            self._line(lines)
        heights = [_SIDE * len(one.pictures[0]) / one.pictures[0].shape[1] for one in columns]
        for row, label in enumerate(band.labels):
            self._texts.append(
                (_MARGIN / 2, self.height + max(heights) / 2, label, {"rotation": 90})
            )
            for place, (column, height) in enumerate(zip(columns, heights, strict=True)):
                left = _MARGIN + place * (_SIDE + _GAP)
                self._pictures.append((left, self.height, height, column.pictures[row]))
            self.height += max(heights) + _GAP
            if row >= 2 and columns[0].captions:
                self._line([column.captions[row - 2] for column in columns])

    def encoded(self, format: str) -> bytes:
        """Text stays text, and pictures keep all their pixels. No user's setting has a say."""
        from matplotlib import font_manager, style
        from matplotlib.figure import Figure

        with style.context(["default", _STYLE]):
            font = font_manager.get_font(font_manager.findfont("DejaVu Sans"))
            figure, file = Figure((self.width, self.height)), io.BytesIO()
            for left, top, height, picture in self._pictures:
                bottom = 1 - (top + height) / self.height
                box = left / self.width, bottom, _SIDE / self.width, height / self.height
                axes = figure.add_axes(box, frameon=False, xticks=[], yticks=[])
                axes.imshow(
                    picture,
                    aspect="auto",
                    interpolation="antialiased" if format == "png" else "none",
                )
            for left, top, text, own in self._texts:
                # A letter that the font lacks is written as its escape, and not as an empty box.
                text = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in text)
                options: dict[str, Any] = {"ha": "center", "va": "center", "size": _POINTS} | own
                figure.text(left / self.width, 1 - top / self.height, text, **options)
            figure.savefig(file, format=format, dpi=_DPI)
        return file.getvalue()


def draw(path: Path, samples: Sequence[SamplePanels], columns: int) -> None:
    page = _Page()
    for band in _bands(samples, columns):
        page.add(band)
    path.write_bytes(page.encoded(path.suffix.lower()[1:]))

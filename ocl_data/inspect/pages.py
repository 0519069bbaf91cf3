"""Lays cards out as HTML or as one picture."""

import base64
import html
import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ocl_data.errors import ConfigError
from ocl_data.inspect.cards import HEIGHT, Card, card
from ocl_data.shards.view import Shown
from ocl_data.types import Array, Kind

_GAP, _LINE, _STILLS, _MAX_WIDTH, _NOTE_LINES = 8, 17, 3, 1600, 6
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title></head>
<body style="font:14px system-ui,sans-serif;margin:24px"><h1 style="font-size:18px">{title}</h1>
{cards}</body></html>
"""


def _data_url(frames: Array) -> str:
    """A video becomes an animated WebP, which plays without a script or a codec."""
    first, *rest = map(Image.fromarray, frames)
    file = io.BytesIO()
    first.save(
        file, "WEBP", save_all=True, append_images=rest, duration=100, loop=0, quality=90, method=0
    )
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"


def card_html(given: Card | Mapping[str, Any]) -> str:
    shown = given if isinstance(given, Card) else card(given)
    figures = "".join(
        f'<figure style="margin:0"><img alt="{html.escape(name)}" src="{_data_url(frames)}">'
        f"<figcaption>{html.escape(name)}</figcaption></figure>"
        for name, frames in shown.panels.items()
    )
    notes = "".join(
        f'<dt style="opacity:.6">{html.escape(name)}</dt>'
        f'<dd style="margin:0;white-space:pre-line">{html.escape(text)}</dd>'
        for name, text in shown.notes.items()
    )
    return (
        f'<section style="border-top:1px solid #8884"><h2 style="font-size:15px">'
        f'{html.escape(shown.key)}</h2><div style="display:flex;flex-wrap:wrap;gap:8px">{figures}'
        f'</div><dl style="display:grid;grid-template-columns:max-content 1fr;gap:0 12px">{notes}'
        "</dl></section>\n"
    )


def show(sample: Mapping[str, Any], kinds: Mapping[str, str] | None = None) -> Shown:
    """Display any sample in a notebook. Those that `open_shards` gives singly do so already.

    Args:
        sample: Its `image` or `video` is drawn, and so is each field that has a kind.
        kinds: Such as `{"mask": "planes:background"}`. They win over those of the sample's split.
    """
    shown = Shown(sample)
    vars(shown).update(vars(sample) if isinstance(sample, Shown) else {})
    shown.kinds = {**shown.kinds, **{name: Kind.parse(k) for name, k in (kinds or {}).items()}}
    return shown


def _card_picture(shown: Card) -> Image.Image:
    """Of a video, the first, middle and last frames stand side by side."""
    font, placed, x, y = ImageFont.load_default(13), [], 0, _LINE
    width = 0 if shown.panels else 2 * HEIGHT
    for name, frames in shown.panels.items():
        spread = np.unique(np.linspace(0, len(frames) - 1, _STILLS, dtype=int))
        stills = (
            frames[(len(frames) - 1) // 2]
            if name in shown.plots
            else np.hstack(list(frames[spread]))
        )
        room = max(stills.shape[1], int(font.getlength(name)) + _GAP // 2)
        if x and x + room > _MAX_WIDTH:
            x, y = 0, y + HEIGHT + _LINE + 2
        placed.append((name, stills, x, y))
        width = max(width, x + room)
        x += room + _GAP // 2
    notes = (f"{name}: {line}" for name, text in shown.notes.items() for line in text.splitlines())
    lines = [textwrap.shorten(note, max(width // 7, 20)) for note in notes][:_NOTE_LINES]
    bottom = y + (HEIGHT + _LINE if placed else 0)
    picture = Image.new("RGB", (width, bottom + _LINE * len(lines)), "white")
    pen = ImageDraw.Draw(picture)
    pen.text((0, 0), shown.key, "black", font)
    for name, stills, left, top in placed:
        picture.paste(Image.fromarray(stills), (left, top))
        pen.text((left, top + HEIGHT + 1), name, "black", font)
    for number, line in enumerate(lines):
        pen.text((0, bottom + _LINE * number), line, "dimgray", font)
    return picture


def grid(cards: Sequence[Card]) -> Image.Image:
    pictures = list(map(_card_picture, cards))
    width = max(picture.width for picture in pictures) + 2 * _GAP
    height = max(picture.height for picture in pictures) + 2 * _GAP
    columns = min(max(_MAX_WIDTH // width, 1), len(pictures))
    sheet = Image.new("RGB", (columns * width, -(-len(pictures) // columns) * height), "white")
    for number, picture in enumerate(pictures):
        sheet.paste(picture, (number % columns * width + _GAP, number // columns * height + _GAP))
    return sheet


def save(cards: Sequence[Card], path: Path, title: str) -> None:
    if path.suffix.lower() not in (".png", ".html"):
        raise ConfigError(f"{path} must end in .png or .html.")
    if not cards:
        raise ConfigError(f"{title} has no samples to show.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".png":
        grid(cards).save(path)
        return
    page = _PAGE.format(title=html.escape(title), cards="".join(map(card_html, cards)))
    path.write_text(page, "utf-8", errors="replace")

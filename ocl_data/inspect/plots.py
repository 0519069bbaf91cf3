"""Plots the entries of a vector, such as an action, over the steps of an episode."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ocl_data.types import Array

_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 8, 8, 18  # The margins, in pixels.
_MOST_LINES = 32
_COLOURS = [  # Okabe and Ito's, which the colour-blind can tell apart, and grey.
    (0, 114, 178),
    (213, 94, 0),
    (0, 158, 115),
    (204, 121, 167),
    (230, 159, 0),
    (86, 180, 233),
    (0, 0, 0),
    (150, 150, 150),
]


def _axes(height: int, width: int, low: float, high: float, steps: int, entries: int) -> Array:
    picture, font = Image.new("RGB", (width, height), "white"), ImageFont.load_default(11)
    pen, right, bottom = ImageDraw.Draw(picture), width - _RIGHT, height - _BOTTOM
    pen.rectangle((_LEFT - 1, _TOP - 1, right + 1, bottom + 1), outline="lightgray")
    pen.text((_LEFT - 4, _TOP), f"{high:.3g}", "dimgray", font, "rt")
    pen.text((_LEFT - 4, bottom), f"{low:.3g}", "dimgray", font, "rb")
    pen.text((_LEFT, bottom + 4), "0", "dimgray", font, "lt")
    pen.text((right, bottom + 4), f"step {steps - 1:,}", "dimgray", font, "rt")
    if entries > len(_COLOURS):
        shown = f"{_MOST_LINES} of " if entries > _MOST_LINES else ""
        pen.text((_LEFT + 48, bottom + 4), f"{shown}{entries} entries", "dimgray", font, "lt")
    elif entries > 1:
        for entry in range(entries):
            pen.text(
                (_LEFT + 48 + 22 * entry, bottom + 4), f"[{entry}]", _COLOURS[entry], font, "lt"
            )
    return np.array(picture)


def plot(vectors: Array, height: int, marked: Sequence[int]) -> Array:
    """T,D as uint8 N,H,W,3: a line for each entry, and in each frame a cursor at a `marked` step.

    Without marked steps it is one frame. A line is broken where it is not finite.
    """
    values, width = vectors[:, :_MOST_LINES].astype(np.float64), 2 * height
    finite = np.isfinite(values)
    low, high = (values[finite].min(), values[finite].max()) if finite.any() else (0.0, 0.0)
    low, high = (low - 1, high + 1) if low == high else (low, high)
    drawn = _axes(height, width, low, high, *vectors.shape)
    xs = np.linspace(_LEFT, width - _RIGHT, len(values))
    ys = np.interp(np.where(finite, values, low), [low, high], [height - _BOTTOM, _TOP])
    for entry in range(values.shape[1]):
        points = (16 * np.column_stack([xs, ys[:, entry]])).round().astype(np.int32)
        edges = np.flatnonzero(np.diff(finite[:, entry], prepend=False, append=False))
        # The last point comes twice, so that a single one shows too.
        runs = [points[[*range(start, stop), stop - 1]] for start, stop in edges.reshape(-1, 2)]
        cv2.polylines(drawn, runs, False, _COLOURS[entry % len(_COLOURS)], 1, cv2.LINE_AA, 4)
    frames = np.repeat(drawn[None], max(len(marked), 1), axis=0)
    for frame, step in zip(frames, marked, strict=False):
        x = round(xs[min(step, len(xs) - 1)])
        frame[_TOP : height - _BOTTOM, x - 1 : x + 1] = (90, 90, 90)
    return frames

"""How a player shows stored pixels: stretched if they are not square, and tone-mapped if HDR."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from av.video.reformatter import VideoReformatter

from ocl_data.storage.on_disk import Data
from ocl_data.types import Array
from ocl_data.video import decoding

_HDR = {16: "PQ", 18: "HLG"}  # By the number of the transfer function in ITU-T H.273.
_BT2020 = 9
_NEARLY_SQUARE = 0.01  # Scaling to even sides leaves ratios such as 1280:1281.
_WHITE = 203  # HDR's reference white in cd/m², by ITU-R BT.2408.
_KNEE = 0.75  # Of that white. Brighter light is compressed.
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = np.array(  # From BT.2020's primaries, by ITU-R BT.2407.
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


class Display(NamedTuple):
    """What a file says about its pixels. `aspect` is an upright pixel's width over its height."""

    hdr: str | None = None
    aspect: Fraction = Fraction(1)

    def size(self, height: int, width: int) -> tuple[int, int]:
        """Of an upright frame with square pixels. One side is stretched, and none shrinks."""
        if self.aspect < 1:
            return round(height / self.aspect), width
        return height, round(width * self.aspect)


def display_of(data: Data) -> Display:
    with decoding.opened(data) as stream:
        first, ratio = next(decoding.frames_of(stream)), stream.sample_aspect_ratio
        aspect = Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)
        if abs(aspect - 1) < _NEARLY_SQUARE:
            aspect = Fraction(1)
        is_sideways = decoding.turn_of(first).transpose
        return Display(_HDR.get(first.color_trc), 1 / aspect if is_sideways else aspect)


def _light(signal: Array, hdr: str) -> Array:
    """In cd/m², by ITU-R BT.2100. HLG is shown on its reference display of 1000 cd/m²."""
    if hdr == "PQ":
        power = signal ** (32 / 2523)
        linear = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
        return np.asarray(10_000 * linear ** (8192 / 1305))
    high = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, high)
    return np.asarray(1000 * scene * (scene @ _LUMINANCE)[..., None] ** 0.2)


def tone_mapped(frame: Any, turn: decoding.Upright, hdr: str, size: tuple[int, int]) -> Array:
    """An HDR frame as upright uint8 H,W,3 of this size, for a BT.709 display."""
    rows, columns = turn.size(*size)
    wide = VideoReformatter().reformat(
        frame, columns, rows, "rgb48le", interpolation=decoding.EXACT_BILINEAR, threads=1
    )
    light = _light(turn(wide.to_ndarray()) / np.float32(65535), hdr) / _WHITE
    if frame.color_primaries == _BT2020:
        light = np.maximum(light @ _TO_BT709.T, 0)
    # All three channels are scaled alike, which keeps the hue.
    peak = np.maximum(light.max(axis=2, keepdims=True), _KNEE)
    light *= (1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)) / peak
    return np.asarray(np.round(255 * light ** (1 / 2.4)), np.uint8)

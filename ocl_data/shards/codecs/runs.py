"""Planes of objects as runs of pixels, which an index may hold beside the member's address.

COCO's planes inflate to 2 MB an image, nearly all zeros. Masks are painted from runs, so with those
in the index the member is neither read nor searched.
"""

import math
import struct
from dataclasses import dataclass

import deflate
import numpy as np

from ocl_data.errors import DataError
from ocl_data.shards.codecs.base import Codec
from ocl_data.shards.limits import Limits
from ocl_data.types import Array, Bytes

_HEADER = struct.Struct("<4I")  # K, H, W and the number of edges.
_BAND = 16  # Rows that are searched for an object at once. Single rows take six times as long.


@dataclass(frozen=True, slots=True)
class Runs:
    """Where planes K,H,W,1 are above 0, as the edges at which a run in a row starts or stops."""

    shape: tuple[int, ...]
    places: Array  # Ascending. The edge before the pixel y,x is at y * (W + 1) + x.
    objects: Array  # The plane of each edge.

    @classmethod
    def of(cls, planes: Array) -> "Runs":
        count, height, width, _ = planes.shape
        if planes.dtype != np.uint8:
            planes = (planes > 0).view(np.uint8)
        lines = planes.reshape(count * height, width)
        bands = np.maximum.reduceat(lines.ravel(), np.arange(0, lines.size, _BAND * width))
        used = bands.repeat(_BAND)[: len(lines)].nonzero()[0]
        inside = np.zeros(len(used) * (width + 1) + 1, bool)  # A zero before and after each line.
        np.greater(lines.take(used, 0), 0, out=inside[1:].reshape(-1, width + 1)[:, :-1])
        line, x = np.divmod((inside[1:] != inside[:-1]).nonzero()[0], width + 1)
        objects, y = np.divmod(used.take(line), height)
        shift = count.bit_length()
        edges = np.sort(y * (width + 1) + x << shift | objects)
        return cls(planes.shape, edges >> shift, edges & (1 << shift) - 1)

    def to_bytes(self) -> bytes:
        edges = np.array([np.diff(self.places, prepend=0), self.objects], "<u4")
        packed: bytes = deflate.deflate_compress(edges.tobytes())
        return _HEADER.pack(*self.shape[:3], len(self.places)) + packed


class StoredRuns(Codec):
    """Reads a member's entry in the index's `runs`, in place of the member."""

    kind = "runs"

    def decode(self, data: Bytes, limits: Limits) -> Runs:
        count, height, width, edges = _HEADER.unpack_from(data)
        limits.check("member_bytes", math.prod(shape := (count, height, width, 1)))
        is_possible = edges <= count * height * (width + 1)
        whole = deflate.deflate_decompress(data[_HEADER.size :], 8 * edges) if is_possible else b""
        if len(whole) == 8 * edges:
            gaps, objects = np.ndarray((2, edges), "<u4", whole).astype(np.int64)
            places = gaps.cumsum()
            if not edges or (places[-1] < height * (width + 1) and objects.max() < count):
                return Runs(shape, places, objects)
        raise DataError(f"its runs in the index do not fit planes of the shape {shape}")

"""An array as a `.npy` or `.npy.gz` file.

A gzipped frame field is several gzip members in a row: the header, and then one per frame. Each
frame inflates on its own, and to `gzip` and NumPy the whole is still one file.

Small rows, such as an episode's actions, are stored in a plain `.npy` instead, whose frame table
has an entry for each block of rows. The member's `setup` holds the rows of a block.
"""

import functools
import io
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import deflate
import numpy as np
from isal import igzip, isal_zlib
from numpy.lib import format as npy

from ocl_data.errors import DataError
from ocl_data.shards.codecs.base import (
    Blob,
    Codec,
    Numbers,
    back_to_back,
    format_layout,
    parse_layout,
)
from ocl_data.shards.codecs.compression import compress, inflate, inflated_blocks
from ocl_data.shards.codecs.pickle import pickle_refused
from ocl_data.shards.limits import NO_LIMITS, Limits
from ocl_data.types import Array, Bytes

VIDEO_RANK = 4  # In other programs' tars, an array with at least this many axes counts as a video.
MAX_HEADER = 10_012  # NumPy's limit for a header, plus the bytes before it.
BLOCK_BYTES = 8192  # Reading and checking this much costs hardly more than a single row.
_USUAL_START = npy.MAGIC_PREFIX + bytes([1, 0, 118, 0])  # Version 1.0, and a header of 128 bytes.
_PLAIN_UP_TO = 512 - 128  # With its header it fits one tar block, so gzip would save nothing.


class Npy(Codec):
    kind = "npy"
    extensions = ("npy",)
    has_frames = True

    def decode(self, data: Bytes, limits: Limits) -> Any:
        header = read_header(data, zipped=self.zipped)
        limits.check("member_bytes", header.total)
        if header.dtype.hasobject:
            if not limits.allow_pickle:
                raise pickle_refused()
            file = io.BytesIO(inflate(data, limits) if self.zipped else data)
            return np.load(file, allow_pickle=True)
        whole = _inflate_exactly(data, header.total) if self.zipped else bytearray(data)
        if len(whole) != header.total:
            raise DataError(
                f"it has {len(whole):,} bytes, but its header announces {header.total:,}"
            )
        order: Any = "F" if header.fortran else "C"
        return np.ndarray(header.shape, header.dtype, whole, header.size, order=order)

    def ranges(self, table: Array, frames: Numbers, setup: bytes) -> Array:
        if not setup:
            return super().ranges(table, frames, setup)
        rows = int.from_bytes(setup, "little")
        if not rows or max(frames, default=0) // rows >= len(table):
            raise DataError(f"The index has no block for a row of {self.name!r}. Convert it again.")
        return table[sorted({frame // rows for frame in frames})]

    def decode_frames(
        self, pieces: Sequence[Bytes], layout: str, frames: Numbers, setup: bytes, limits: Limits
    ) -> Array:
        dtype, (_, *shape) = parse_layout(layout)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        limits.check("member_bytes", size * len(frames))
        if setup:
            rows = int.from_bytes(setup, "little")
            if len(pieces) == 1:  # As for most windows, of which each reads several such fields.
                block = np.frombuffer(pieces[0], dtype).reshape(-1, *shape)
                return block.take([frame % rows for frame in frames], 0)
            places = {block: n for n, block in enumerate(sorted({f // rows for f in frames}))}
            read = np.frombuffer(b"".join(pieces), dtype).reshape(-1, *shape)
            return read.take([places[f // rows] * rows + f % rows for f in frames], 0)
        if self.zipped and len(pieces) == 1:
            return np.ndarray((1, *shape), dtype, _inflate_exactly(pieces[0], size))
        video = np.empty((len(pieces), *shape), dtype)
        for row, data in zip(video.reshape(len(pieces), -1).view(np.uint8), pieces, strict=True):
            row[:] = np.frombuffer(_inflate_exactly(data, size) if self.zipped else data, np.uint8)
        return video

    def describe(self, data: bytes) -> Blob:
        dtype, shape, fortran, start, total = read_header(data, zipped=self.zipped)
        plain = not (self.zipped or fortran or dtype.hasobject or dtype.names)
        is_video = plain and len(shape) >= VIDEO_RANK and start < total == len(data)
        sizes = [(total - start) // shape[0]] * shape[0] if is_video else []
        return Blob(self.name, data, format_layout(dtype, shape), back_to_back(sizes, start))

    @staticmethod
    def extension_for(value: Any, framed: bool) -> str | None:
        if isinstance(value, str) or not isinstance(value, np.ndarray | np.generic):
            return None
        return "npy.gz" if framed or value.nbytes > _PLAIN_UP_TO else "npy"

    def encode(self, value: Any, framed: bool) -> Blob:
        self.check_name()
        array = as_array(value)
        layout = format_layout(array.dtype, array.shape)
        if not framed:
            return Blob(self.name, encode_npy(array, zipped=self.zipped), layout)
        if not array.ndim:
            raise DataError("a frame field needs a first axis of frames")
        header = header_bytes(array.dtype, array.shape)
        # Iterating over a 1-D array would give scalars, which have another byte order and size.
        frames: list[Bytes] = [_raw(array[n : n + 1]) for n in range(len(array))]
        if self.zipped:
            header, frames = compress(header), list(map(compress, frames))
        # Single frames are decoded by the layout, which cannot describe a structured dtype.
        sizes = list(map(len, frames)) if array.dtype.names is None else []
        data = b"".join([header, *frames])
        return Blob(self.name, data, layout, back_to_back(sizes, len(header)))

    def store(self, data: bytes, framed: bool) -> Blob:
        if framed:
            return self.encode(self.decode(data, Limits(member_bytes=1 << 40)), framed)
        return self.describe(data)._replace(frames=())

    def check_file(self, data: bytes) -> None:
        """Decode the file only if its size is not the one in its header."""
        header = read_header(data, zipped=self.zipped)
        size = int.from_bytes(data[-4:], "little") if self.zipped else len(data)
        if size != header.total and not header.dtype.hasobject:
            self.decode(data, NO_LIMITS)


def in_blocks(field: str, array: Array) -> Blob:
    """A frame field of small rows, as a plain `.npy` that is read a block of rows at a time."""
    data, row = encode_npy(array), array[:1].nbytes
    blob = Blob(f"{field}.npy", data, format_layout(array.dtype, array.shape))
    if not row or array.dtype.names:  # A layout cannot describe a structured dtype.
        return blob
    rows = max(BLOCK_BYTES // row, 1)
    starts = range(len(data) - array.nbytes, len(data), rows * row)
    blocks = [(start, min(rows * row, len(data) - start)) for start in starts]
    return blob._replace(frames=blocks, setup=rows.to_bytes(4, "little"))


class Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    size: int  # Of the header itself.
    total: int  # Of header and data.


def read_header(data: Bytes, *, zipped: bool = False) -> Header:
    if not zipped and data[:10] == _USUAL_START:
        return _parse(bytes(data[:128]))
    if zipped:
        start = isal_zlib.decompressobj(31).decompress(data[:1024], 256)
        if len(start) < 12 or _header_size(start) > len(start):
            with igzip.GzipFile(fileobj=io.BytesIO(data)) as file:
                start = file.read(MAX_HEADER)
        data = start
    return _parse(bytes(data[: _header_size(data)]))


def _header_size(data: Bytes) -> int:
    if data[:6] != npy.MAGIC_PREFIX:
        raise DataError("it is not a .npy file")
    start = 10 if data[6] == 1 else 12
    return min(start + int.from_bytes(data[8:start], "little"), MAX_HEADER)


@functools.lru_cache(maxsize=4096)
def _parse(raw: bytes) -> Header:
    file = io.BytesIO(raw)
    short = npy.read_magic(file) == (1, 0)
    read: Any = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
    shape, fortran, dtype = read(file)
    if min(shape, default=0) < 0:
        raise DataError(f"its shape {shape} is negative")
    return Header(dtype, shape, fortran, len(raw), len(raw) + math.prod(shape) * dtype.itemsize)


def _inflate_exactly(data: Bytes, size: int) -> bytearray:
    if int.from_bytes(data[-4:], "little") == size % (1 << 32):
        # libdeflate is faster, but silently stops after the first gzip member.
        whole: bytearray = deflate.gzip_decompress(data, size)
        if len(whole) == size:
            return whole
    whole = bytearray()
    for block in inflated_blocks(data):
        whole += block
        if len(whole) > size:
            break
    if len(whole) != size:
        raise DataError(f"it does not inflate to the {size:,} bytes that its header announces")
    return whole


def encode_npy(array: Array, *, zipped: bool = False) -> bytes:
    header, data = header_bytes(array.dtype, array.shape), _raw(array)
    if not zipped:
        return header + data
    packer = isal_zlib.compressobj(1, wbits=31)  # Avoids a slow copy of the array.
    return b"".join((packer.compress(header), packer.compress(data), packer.flush()))


@functools.lru_cache(maxsize=4096)
def header_bytes(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    if dtype.hasobject:
        raise DataError("arrays of Python objects need pickle; use a numeric or string dtype")
    file = io.BytesIO()
    described = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(file, described)
    if file.tell() > MAX_HEADER - 2 or _parse(file.getvalue()).dtype != dtype:
        raise DataError(f"a .npy file cannot hold the dtype {dtype!s:.80}; use a plainer one")
    return file.getvalue()


def _raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def as_array(value: Any) -> Array:
    """The value as an array, unless that would lose a mask or change an entry."""
    if type(value) is np.ndarray:
        return value
    if np.ma.is_masked(value):
        raise DataError("a masked array would lose its mask; store `.data` and `.mask` as two")
    array = np.asarray(value)
    if not (hasattr(value, "shape") or array.dtype.hasobject or _is_held_by(array, value)):
        raise DataError(
            f"a {type(value).__name__} would change as an array of {array.dtype}; give it a field "
            "of its own, without an extension"
        )
    return array


def _is_held_by(array: Array, value: Any) -> bool:
    if array.dtype.kind in "biu":  # NumPy picks these only where they hold every entry.
        return True
    if array.dtype.kind == "f" and not (np.abs(array) >= np.float64(2**53)).any():
        return True
    given, held = np.array(value, object), array.astype(object)
    return bool(((given == held) | ((given != given) & (held != held))).all())

"""Arrays as `.npy`, `.npy.gz` and `.npz` bytes, decoded within limits and without pickle."""

import functools
import io
import math
import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import deflate
import numpy as np
from isal import igzip, isal_zlib
from numpy.lib import format as npy

from ocl_data.errors import DataError
from ocl_data.shards.limits import Limits
from ocl_data.storage.ranges import Bytes
from ocl_data.types import Array

VIDEO_RANK = 4  # An array with this many axes or more counts as a video, unless one is told.
MAX_HEADER = 10_012  # NumPy's own bound, and the bytes before it.
_FIXED_DATE = (1980, 1, 1, 0, 0, 0)


class Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    size: int  # Of the header itself.
    total: int  # Of header and data.


def compress(data: Bytes) -> bytes:
    return igzip.compress(data, compresslevel=1, mtime=0)


def _inflated_blocks(data: Bytes) -> Iterator[bytes]:
    with igzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while block := file.read(1 << 20):
            yield block


def inflate(data: Bytes, limits: Limits) -> bytearray:
    """Any gzip data, of one member or several. A bomb is counted, never held."""
    total, kept = 0, bytearray()
    for block in _inflated_blocks(data):
        total += len(block)
        limits.check("member_bytes", total)
        if total <= 64 << 20:
            kept += block
    if total > len(kept):
        for number, block in enumerate(_inflated_blocks(data)):
            if not number:
                kept.clear()
            kept += block
    return kept


def _inflate_exactly(data: Bytes, size: int) -> bytearray:
    if int.from_bytes(data[-4:], "little") == size % (1 << 32):
        # libdeflate is the faster, but silently stops after the first gzip member.
        whole: bytearray = deflate.gzip_decompress(data, size)
        if len(whole) == size:
            return whole
    whole = bytearray()
    for block in _inflated_blocks(data):
        whole += block
        if len(whole) > size:
            break
    if len(whole) != size:
        raise DataError(f"it does not inflate to the {size:,} bytes that its header announces")
    return whole


@functools.lru_cache(maxsize=4096)
def _parse(raw: bytes) -> Header:
    file = io.BytesIO(raw)
    short = npy.read_magic(file) == (1, 0)
    read: Any = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
    shape, fortran, dtype = read(file)
    if min(shape, default=0) < 0:
        raise DataError(f"its shape {shape} is negative")
    return Header(dtype, shape, fortran, len(raw), len(raw) + math.prod(shape) * dtype.itemsize)


def _header_size(data: Bytes) -> int:
    if data[:6] != npy.MAGIC_PREFIX:
        raise DataError("it is not a .npy file")
    start = 10 if data[6] == 1 else 12
    return min(start + int.from_bytes(data[8:start], "little"), MAX_HEADER)


def read_header(data: Bytes, *, zipped: bool = False) -> Header:
    if zipped:
        start = isal_zlib.decompressobj(31).decompress(data[:1024], 256)
        if len(start) < 12 or _header_size(start) > len(start):
            with igzip.GzipFile(fileobj=io.BytesIO(data)) as file:
                start = file.read(MAX_HEADER)
        data = start
    return _parse(bytes(data[: _header_size(data)]))


def decode_npy(data: Bytes, limits: Limits, *, zipped: bool = False) -> Any:
    header = read_header(data, zipped=zipped)
    limits.check("member_bytes", header.total)
    if header.dtype.hasobject:
        if not limits.allow_pickle:
            raise pickle_refused()
        return np.load(io.BytesIO(inflate(data, limits) if zipped else data), allow_pickle=True)
    whole = _inflate_exactly(data, header.total) if zipped else bytearray(data)
    if len(whole) != header.total:
        raise DataError(f"it has {len(whole):,} bytes, but its header announces {header.total:,}")
    order: Any = "F" if header.fortran else "C"
    return np.ndarray(header.shape, header.dtype, whole, header.size, order=order)


def decode_frames(
    frames: Sequence[Bytes], dtype: str, shape: Sequence[int], limits: Limits, *, zipped: bool
) -> Array:
    """Stack frames, each raw or a gzip member of its own. `shape` is that of one frame."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    limits.check("member_bytes", size * len(frames))
    if zipped and len(frames) == 1:
        return np.ndarray((1, *shape), dtype, _inflate_exactly(frames[0], size))
    video = np.empty((len(frames), *shape), dtype)
    for target, data in zip(video.reshape(len(frames), -1).view(np.uint8), frames, strict=True):
        target[:] = np.frombuffer(_inflate_exactly(data, size) if zipped else data, np.uint8)
    return video


def pickle_refused() -> DataError:
    return DataError(
        "it is a pickle, and loading one can run any code. If you trust the source, pass "
        "`allow_pickle=True`."
    )


class _Inert:
    """Stands in for every class that a pickle names, so that nothing in it runs."""

    def __init__(self, *args: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Inert]:
        if module.partition(".")[0] != "numpy":
            raise pickle_refused()
        return _Inert


def _decode_strings(data: bytes, header: Header) -> Array:
    """An object array of strings, such as the asset names in OCLF's MOVi shards."""
    state = getattr(_InertUnpickler(io.BytesIO(data[header.size :])).load(), "state", None)
    items = state[-1] if isinstance(state, tuple) else None
    if not isinstance(items, list) or not all(isinstance(item, bytes | str) for item in items):
        raise pickle_refused()
    texts = [item.decode() if isinstance(item, bytes) else item for item in items]
    return np.array(texts, dtype=str).reshape(header.shape)


def decode_npz(data: Bytes, limits: Limits) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        limits.check("member_bytes", sum(entry.file_size for entry in archive.infolist()))
        for entry in archive.infolist():
            with archive.open(entry) as file:
                raw = file.read(entry.file_size + 1)
            header = read_header(raw)
            strings = header.dtype.hasobject and not limits.allow_pickle
            value = _decode_strings(raw, header) if strings else decode_npy(raw, limits)
            arrays[entry.filename.removesuffix(".npy")] = value
    return arrays


@functools.lru_cache(maxsize=4096)
def _header_bytes(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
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


def encode_npy(array: Array, *, zipped: bool = False) -> bytes:
    header, data = _header_bytes(array.dtype, array.shape), _raw(array)
    if not zipped:
        return header + data
    packer = isal_zlib.compressobj(1, wbits=31)  # Joining them first costs as much as packing.
    return b"".join((packer.compress(header), packer.compress(data), packer.flush()))


def encode_frames(array: Array) -> list[bytes]:
    """The gzip members of a video: the header, then one per frame."""
    header = compress(_header_bytes(array.dtype, array.shape))
    # Iterating would make scalars of one axis, which have another byte order and size.
    return [header, *(compress(_raw(array[n : n + 1])) for n in range(len(array)))]


def encode_npz(arrays: Mapping[str, Array]) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            entry = zipfile.ZipInfo(name + ".npy", _FIXED_DATE)
            if entry.filename != name + ".npy":
                raise DataError(f"a .npz cannot hold the key {name!r}; rename it")
            archive.writestr(entry, encode_npy(array), zipfile.ZIP_DEFLATED, 1)
    return file.getvalue()

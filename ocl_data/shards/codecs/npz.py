"""A dict of arrays as an `.npz` file."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from ocl_data.errors import DataError
from ocl_data.shards.codecs import npy
from ocl_data.shards.codecs.base import Codec, unwrapped
from ocl_data.shards.codecs.compression import inflate
from ocl_data.shards.codecs.json import check_keys
from ocl_data.shards.codecs.pickle import pickle_refused
from ocl_data.shards.limits import NO_LIMITS, Limits
from ocl_data.types import Array, Bytes

_ENTRY = npy.Npy("entry.npy", "entry", zipped=False)


class Npz(Codec):
    kind = "npz"
    extensions = ("npz",)
    has_entries = True

    def load(self, data: Bytes, limits: Limits) -> dict[str, Array]:
        arrays = {}
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            limits.check("member_bytes", sum(entry.file_size for entry in archive.infolist()))
            for entry in archive.infolist():
                with archive.open(entry) as file:
                    raw = file.read(entry.file_size + 1)
                header = npy.read_header(raw)
                strings = header.dtype.hasobject and not limits.allow_pickle
                value = _decode_strings(raw, header) if strings else _ENTRY.decode(raw, limits)
                arrays[entry.filename.removesuffix(".npy")] = value
        return arrays

    @staticmethod
    def extension_for(value: Any, framed: bool) -> str | None:
        items = value.values() if isinstance(value, Mapping) else ()
        return "npz" if any(hasattr(item, "shape") for item in items) else None

    def dump(self, value: Mapping[str, Any]) -> bytes:
        check_keys(value.keys())
        arrays = {name: npy.as_array(unwrapped(item)) for name, item in value.items()}
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                entry = zipfile.ZipInfo(name + ".npy")  # Dated 1980, so the bytes never vary.
                if entry.filename != name + ".npy":
                    raise DataError(f"a .npz cannot hold the key {name!r}; rename it")
                archive.writestr(entry, npy.encode_npy(array), zipfile.ZIP_DEFLATED, 1)
        return file.getvalue()

    def check_file(self, data: bytes) -> None:
        packed = io.BytesIO(inflate(data, NO_LIMITS) if self.zipped else data)
        with zipfile.ZipFile(packed) as archive:
            for entry in archive.infolist():
                with archive.open(entry) as file:
                    npy.read_header(file.read(npy.MAX_HEADER))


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


def _decode_strings(data: bytes, header: npy.Header) -> Array:
    """An object array of strings, such as the asset names in OCLF's MOVi shards."""
    state = getattr(_InertUnpickler(io.BytesIO(data[header.size :])).load(), "state", None)
    items = state[-1] if isinstance(state, tuple) else None
    if not isinstance(items, list) or not all(isinstance(item, bytes | str) for item in items):
        raise pickle_refused()
    texts = [item.decode() if isinstance(item, bytes) else item for item in items]
    return np.array(texts, dtype=str).reshape(header.shape)

"""Pickles and the files of `torch.save`. They are read, but no value is ever written as one."""

import importlib
import io
import pickle
import pickletools
import zipfile
from typing import Any

from ocl_data.errors import DataError
from ocl_data.shards.codecs.base import Codec
from ocl_data.shards.codecs.compression import inflate
from ocl_data.shards.limits import NO_LIMITS, Limits
from ocl_data.types import Bytes


class PickleRefusedError(DataError):
    """A member that may well be sound, but needs `allow_pickle`."""


def pickle_refused() -> DataError:
    return PickleRefusedError(
        "it is a pickle, and loading one can run any code. If you trust the source, pass "
        "`allow_pickle=True`."
    )


class Pickle(Codec):
    kind = "pickle"
    extensions: tuple[str, ...] = ("pyd", "pickle", "pkl")
    runs_code = True

    def load(self, data: Bytes, limits: Limits) -> Any:
        if not limits.allow_pickle:
            raise pickle_refused()
        return pickle.loads(data)

    def accepts(self, value: Any) -> bool:
        return False

    def check_file(self, data: bytes) -> None:
        """Parse the file without loading it, which could run code."""
        data = bytes(inflate(data, NO_LIMITS)) if self.zipped else data
        is_zip = isinstance(self, TorchFile) and zipfile.is_zipfile(io.BytesIO(data))
        if not (is_zip or (data.startswith(b"\x80") and data.endswith(b"."))):
            for _ in pickletools.genops(data):
                pass


class TorchFile(Pickle):
    kind = "torch"
    extensions = ("pt", "pth")
    runs_code = False

    def load(self, data: Bytes, limits: Limits) -> Any:
        if zipfile.is_zipfile(io.BytesIO(data)):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                limits.check("member_bytes", sum(entry.file_size for entry in archive.infolist()))
        try:  # torch is imported here, so that only shards that hold tensors need it.
            load = importlib.import_module("torch").load
            return load(io.BytesIO(data), map_location="cpu", weights_only=not limits.allow_pickle)
        except pickle.UnpicklingError as error:
            raise pickle_refused() from error

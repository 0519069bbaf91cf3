"""Bytes that stay in a file, so that a long video takes no memory."""

import io
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

from ocl_data.errors import DataError
from ocl_data.types import Bytes

_BLOCK = 1 << 20


class OnDisk:
    """An open file that has a length and slices, as bytes do. It closes the file when it ends."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self._size = file, file.seek(0, os.SEEK_END)

    @classmethod
    def spooled(cls, pieces: Iterable[Bytes]) -> "OnDisk":
        """The pieces, joined in a temporary file."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.writelines(pieces)
        return cls(file)

    def __del__(self) -> None:
        self.file.close()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self._size)
        data = os.pread(self.file.fileno(), max(stop - start, 0), start)
        if len(data) < stop - start:
            raise DataError(f"{self.file.name} became shorter while it was read. Run again.")
        return data


Data = Bytes | OnDisk


def as_stream(data: Data) -> IO[bytes]:
    """A file to read from its start. Those of one `OnDisk` share their position."""
    if not isinstance(data, OnDisk):
        return io.BytesIO(data)
    data.file.seek(0)
    return data.file


def blocks(data: Data, start: int, stop: int) -> Iterator[Bytes]:
    return (data[at : min(at + _BLOCK, stop)] for at in range(start, stop, _BLOCK))

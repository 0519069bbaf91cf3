"""Joins pieces of indexes into one index file, spooling to disk so that memory stays flat."""

import shutil
import struct
import tempfile
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from ocl_data.shards.codecs import npy
from ocl_data.shards.index import RAGGED_BY_MEMBER, RAGGED_BY_ROW, RUNS, Index, ragged, text_bytes
from ocl_data.types import Array

_ALIGNMENT = 64
_RAGGED = (*RAGGED_BY_ROW, *RAGGED_BY_MEMBER)


class IndexWriter(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._spools: dict[str, tuple[IO[bytes], np.dtype[Any]]] = {}
        self._tables: dict[str, dict[str, int]] = {"name": {}, "layout": {}}
        self._totals = dict.fromkeys(_RAGGED, 0)
        for name in _RAGGED:
            self._append(f"{name}_starts", np.zeros(1, "<i8"))
        self.add(Index.from_rows([]))

    def _append(self, name: str, array: Array) -> None:
        if name not in self._spools:
            self._spools[name] = self.enter_context(tempfile.TemporaryFile()), array.dtype  # noqa: SIM115
        self._spools[name][0].write(array.tobytes())

    def _cut(self, index: Index, name: str, start: int, stop: int) -> Array:
        """Append the starts of some items of a ragged array, and return their content."""
        starts = index.arrays[f"{name}_starts"][start : stop + 1]
        self._append(f"{name}_starts", starts[1:] - starts[0] + self._totals[name])
        self._totals[name] += int(starts[-1] - starts[0])
        return index.arrays[name][starts[0] : starts[-1]]

    def add(self, index: Index, start: int = 0, stop: int | None = None) -> None:
        """Append the rows from `start` to `stop`."""
        stop = len(index) if stop is None else stop
        index.check(start, stop)
        for name in ("key_hashes", "inputs", "stale"):
            self._append(name, index.arrays[name][start:stop])
        for name in ("keys", "origins"):
            self._append(name, self._cut(index, name, start, stop))
        first, last = index.arrays["members_starts"][[start, stop]]
        for name in RAGGED_BY_MEMBER:
            self._append(name, self._cut(index, name, first, last))
        members = self._cut(index, "members", start, stop).copy()
        for name, table in self._tables.items():
            used, inverse = np.unique(members[name], return_inverse=True)
            new = [table.setdefault(index.text(f"{name}s", old), len(table)) for old in used]
            members[name] = np.array(new, "<u4")[inverse]
        self._append("members", members)

    def save(self, path: Path) -> None:
        spool = self._spools["key_hashes"][0]
        spool.seek(0)
        hashes = np.frombuffer(spool.read(), "<u8")
        order = np.argsort(hashes, kind="stable").astype("<i8")
        last = {"lookup_hashes": hashes[order], "lookup_rows": order}
        for name, table in self._tables.items():
            last |= ragged(f"{name}s", list(map(text_bytes, table)))
        for name, array in last.items():
            self._append(name, array)
        for name in () if self._totals["runs"] else RUNS:
            del self._spools[name]
        with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
            for name, (spool, dtype) in sorted(self._spools.items()):
                shape = (spool.seek(0, 2) // dtype.itemsize,)
                spool.seek(0)
                entry = _aligned_entry(f"{name}.npy", file.tell())
                with archive.open(entry, "w", force_zip64=True) as out:
                    out.write(npy.header_bytes(dtype, shape))
                    shutil.copyfileobj(spool, out, 1 << 20)


def _aligned_entry(name: str, position: int) -> zipfile.ZipInfo:
    """An entry padded so that its array can be mapped; NumPy copies unaligned ones to search."""
    entry = zipfile.ZipInfo(name)
    local_header, zip64_field, own_field = 30 + len(name), 20, 4
    padding = -(position + local_header + zip64_field + own_field) % _ALIGNMENT
    entry.extra = struct.pack("<HH", 0xD935, padding) + bytes(padding)
    return entry

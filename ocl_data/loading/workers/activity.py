"""What a worker is doing, kept in memory that the main process can read at any time.

Reading needs no help from the worker, so it works even if that is stuck in C code with the GIL.
"""

import functools
import mmap
import struct
from multiprocessing.connection import Connection

from ocl_data.loading.workers.memory import new_file

_STAGE_BYTES, _SUBJECT = 256, struct.Struct("768s")  # Longer texts are cut.
_SIZE = _STAGE_BYTES + _SUBJECT.size


@functools.lru_cache(maxsize=256)
def _packed(stage: str) -> bytes:
    return struct.pack(f"{_STAGE_BYTES}s", stage.encode("utf-8", "replace"))


class Activity:
    """A stage, such as "reading", and the sample or batch that it concerns."""

    def __init__(self, file: Connection | None = None) -> None:
        self._memory = bytearray(_SIZE) if file is None else mmap.mmap(file.fileno(), _SIZE)

    def note(self, stage: str, subject: str | None = None) -> None:
        """Without a `subject`, the last one stays."""
        self._memory[:_STAGE_BYTES] = _packed(stage)
        if subject is not None:
            _SUBJECT.pack_into(self._memory, _STAGE_BYTES, subject.encode("utf-8", "replace"))

    def read(self) -> str:
        both = self._memory[:_STAGE_BYTES], self._memory[_STAGE_BYTES:]
        return " ".join(text.rstrip(b"\0").decode("utf-8", "replace") for text in both).strip()

    def close(self) -> None:
        if isinstance(self._memory, mmap.mmap):
            self._memory.close()


def activity_file() -> Connection:
    """Memory for one `Activity`. As a `Connection`, it passes to a process started in any way."""
    return Connection(new_file(_SIZE))

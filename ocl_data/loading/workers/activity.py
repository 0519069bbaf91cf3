"""What a worker is doing, kept in memory that the main process can read at any time.

Reading needs no help from the worker, so it works even if that is stuck in C code with the GIL.
"""

import mmap
import os
import struct
from multiprocessing import reduction
from typing import Any

from ocl_data.loading.workers.memory import new_file

_STAGE, _SUBJECT = struct.Struct("256s"), struct.Struct("768s")  # Longer texts are cut.
_SIZE = _STAGE.size + _SUBJECT.size


class Activity:
    """A stage, such as "reading", and the sample or batch that it concerns."""

    def __init__(self, memory: mmap.mmap | None = None) -> None:
        self._memory = bytearray(_SIZE) if memory is None else memory

    def note(self, stage: str, subject: str | None = None) -> None:
        """Without a `subject`, the last one stays."""
        _STAGE.pack_into(self._memory, 0, stage.encode("utf-8", "replace"))
        if subject is not None:
            _SUBJECT.pack_into(self._memory, _STAGE.size, subject.encode("utf-8", "replace"))

    def read(self) -> str:
        both = self._memory[: _STAGE.size], self._memory[_STAGE.size :]
        return " ".join(text.rstrip(b"\0").decode("utf-8", "replace") for text in both).strip()

    def close(self) -> None:
        if isinstance(self._memory, mmap.mmap):
            self._memory.close()


class ActivityFile:
    """Memory for one `Activity`, to hand to a process that is being started in any way."""

    def __init__(self, inherited: Any = None) -> None:
        self._descriptor = new_file(_SIZE) if inherited is None else inherited.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        return ActivityFile, (reduction.DupFd(self._descriptor),)

    def open(self) -> Activity:
        return Activity(mmap.mmap(self._descriptor, _SIZE))

    def close(self) -> None:
        os.close(self._descriptor)

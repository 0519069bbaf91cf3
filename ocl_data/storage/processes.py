"""Names for processes, by which another process can tell that one has ended."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import xxhash


def _machine() -> str:
    """An id that processes share if they see each other's pids. Each container has its own."""
    parts = [socket.gethostname()]
    with suppress(OSError):  # Only Linux has these.
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return xxhash.xxh3_64_hexdigest("".join(parts).encode())


def own_name() -> str:
    return f"{_machine()}-{os.getpid()}"


def has_ended(name: str) -> bool:
    """Whether the process whose `own_name` begins `name` has ended. False on another machine."""
    machine, _, rest = name.partition("-")
    if machine == _machine():
        try:
            os.kill(int(rest.partition("-")[0]), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False

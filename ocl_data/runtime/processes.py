"""Sets up a loader's or a conversion's worker process: its signals, output, threads and exit."""

import contextlib
import fcntl
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing import resource_tracker

from ocl_data.runtime.libc import keep_freed_memory

# SLURM sends these to all processes of a job before its time limit. The parent acts on them.
_SLURM_WARNINGS = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP}
_SIGNALS = {*_SLURM_WARNINGS, signal.SIGINT, signal.SIGTERM}


@contextlib.contextmanager
def _blocked(signals: set[signal.Signals]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def signals_held(start_method: str) -> Iterator[None]:
    """Processes that are started in this block get no signal before `become_worker`."""
    if start_method != "fork":
        with _blocked(_SLURM_WARNINGS):  # Start it now, as doing so unblocks SIGINT and SIGTERM.
            resource_tracker.ensure_running()
    # A fork server passes its mask on to processes that are not ours, which must stay stoppable.
    with _blocked(_SLURM_WARNINGS if start_method == "forkserver" else _SIGNALS):
        yield


def become_worker(outlive_sigterm: bool = False) -> None:
    """Leave signals to the parent, print by lines, use one thread, and end with the parent."""
    signal.set_wakeup_fd(-1)  # An inherited one would pass signals on to the parent's event loop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number in {*_SLURM_WARNINGS, signal.SIGTERM} if outlive_sigterm else _SLURM_WARNINGS:
        signal.signal(number, lambda *_: None)  # Not SIG_IGN, which a step's subprocesses inherit.
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It need not be a file.
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    use_one_thread()
    keep_freed_memory()
    _end_with_parent()


def use_one_thread() -> None:
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    import cv2

    cv2.setNumThreads(0)


def flush_prints() -> None:
    """Flush printed text. Call it before sending a result, as the worker may then be killed."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _end_with_parent() -> None:
    parent, started_by = multiprocessing.parent_process(), os.getppid()
    assert parent is not None
    # When the parent's end of this pipe closes, SIGIO ends this process, even if the GIL is held.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:  # The pipe stays open if the parent has forked other processes since.
        while os.getppid() == started_by and parent.is_alive():
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()

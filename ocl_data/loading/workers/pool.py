"""Worker processes that each run a generator, a few results ahead of the consumer."""

import contextlib
import gc
import io
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.util
import os
import pickle
import queue
import select
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Generator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

from ocl_data.errors import ConfigError, OclDataError
from ocl_data.loading.collate import Allocate
from ocl_data.loading.own_generators import global_generators
from ocl_data.loading.workers import watch
from ocl_data.loading.workers.activity import Activity, activity_file
from ocl_data.loading.workers.channel import Idle, receive, send
from ocl_data.loading.workers.memory import Receiver, Sender
from ocl_data.runtime.processes import become_worker, flush_prints, signals_held, use_one_thread

Batches = Generator[Any, None, None]
Work = Callable[[Any, "Worker"], Batches]  # Its first argument is that of `Pool.run`.
_SEND_FAILED = 74  # An exit code.
_IMPORTING = "(importing your script and its modules)"


class Worker(NamedTuple):
    number: int
    total: int
    allocate: Allocate  # Gives memory that the main process can map.
    activity: Activity


@dataclass(frozen=True)
class WorkerOptions:
    """How a loader uses the machine. None of it changes the batches of a planned epoch."""

    num_workers: int = 0
    prefetch_factor: int = 2
    persistent_workers: bool = False
    start_method: str | None = None
    pin_memory: bool | None = False  # None: once the program has started CUDA.
    timeout: float | None = None  # Seconds without a batch until it fails. None only reports.


class WorkerTraceback(Exception):
    """Shows, as the cause of an error, where in a worker it happened."""


def _global_generator(number: int) -> Any:
    return global_generators()[number]


class _WorkPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A step that holds a global generator gets the worker's, as after a fork, and not a copy."""

    def reducer_override(self, value: Any) -> Any:
        for number, generator in enumerate(global_generators()):
            if value is generator:
                return _global_generator, (number,)
        return super().reducer_override(value)


def _post(channel: socket.socket, outbox: queue.SimpleQueue[bytes]) -> None:
    """Runs on a thread, since a full socket must not hold up the next batch."""
    try:
        while True:
            send(channel, outbox.get())
    except ConnectionError:
        pass  # The main process has gone.
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(_SEND_FAILED)


def _serve(
    channel: socket.socket,
    files: socket.socket,
    notes: Connection,
    work: Work | None,
    place: tuple[int, int],
) -> None:
    gc.freeze()  # Collecting inherited objects would copy their pages and run their finalisers.
    channel.settimeout(None)
    activity = Activity(notes)
    activity.note("starting", "")
    become_worker(outlive_sigterm=True)  # On SIGTERM, Lightning ends its step and saves.
    outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_post, args=(channel, outbox), daemon=True).start()
    slabs, results = Sender(files), iter(list[Any]())
    with contextlib.suppress(EOFError, ConnectionError):
        pickled = b"" if work else receive(channel)
        while True:
            start, released = pickle.loads(receive(channel))
            slabs.release(released)
            try:
                if work is None:
                    activity.note("unpickling the dataset and its steps", "")
                    work, pickled = pickle.loads(pickled), b""
                    use_one_thread()  # A module that this imported may have asked for more.
                if start is not None:
                    results = work(start, Worker(*place, slabs.allocate, activity))
                message = _packed(slabs, next(results), activity)
            except StopIteration:
                message = slabs.pack(("end", None))
            except Exception as error:
                message = slabs.pack(("error", (_portable(error), traceback.format_exc())))
            flush_prints()
            outbox.put(message)
    os._exit(0)


def _packed(slabs: Sender, result: Any, activity: Activity) -> bytes:
    activity.note("sending")
    try:
        return slabs.pack(("result", result))
    except Exception as error:
        raise OclDataError(
            f"A loader worker failed in {activity.read()}: {type(error).__name__}: {error}. A "
            "batch may hold only what can be pickled. Drop the rest, or set num_workers=0."
        ) from error


def _portable(error: Exception) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
        return copy
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def default_start_method() -> str:
    """Python's, except that Linux goes on forking in 3.14, whose default is `forkserver`.

    Forked workers need no `__main__` guard, start at once, share the index with the main process,
    and outlive a SIGTERM to the whole job. A `set_start_method("forkserver")` cannot be told from
    that default, since any library that makes a lock settles it too.
    """
    method = multiprocessing.get_start_method(allow_none=True)
    if sys.platform == "linux" and sys.version_info >= (3, 14) and method in (None, "forkserver"):
        return "fork"
    return method or multiprocessing.get_all_start_methods()[0]


def _start_failed() -> ConfigError:
    return ConfigError(
        "A loader worker failed while it imported your script, and has printed why. Workers that "
        "start by `spawn` or `forkserver`, as on macOS, run the script's top level again. "
        "Set num_workers=0, or put the code that loads data under "
        '`if __name__ == "__main__":`.'
    )


def _pickled(work: Work, method: str) -> bytes:
    file = io.BytesIO()
    try:
        _WorkPickler(file).dump(work)
    except Exception as error:
        raise ConfigError(
            f"Workers that start by `{method}` need a pickled copy of the steps, the dataset and "
            f"`collate_fn`, which failed: {type(error).__name__}: {error}. Open files and locks "
            "inside the step when it first runs, or set multiprocessing_context='fork' or "
            "num_workers=0."
        ) from error
    return file.getvalue()


def _preload_torch(context: Any) -> None:
    """Else each worker of each epoch imports it. It has no effect once the fork server runs."""
    server = getattr(multiprocessing.forkserver, "_forkserver", None)
    listed = getattr(server, "_preload_modules", None)  # The program's own choice must stay.
    if listed is not None and "torch" not in listed:
        context.set_forkserver_preload([*listed, "torch"])


class _Process:
    def __init__(self, context: Any, work: Work | None, number: int, options: WorkerOptions):
        (self.channel, theirs), (files, their_files) = socket.socketpair(), socket.socketpair()
        with theirs, their_files, activity_file() as notes:
            self.activity = Activity(notes)
            self.activity.note("starting", "" if work else _IMPORTING)
            arguments = theirs, their_files, notes, work, (number, options.num_workers)
            self.process = context.Process(target=_serve, args=arguments, daemon=True)
            try:
                self.process.start()
            except (EOFError, ConnectionError) as error:  # The fork server has died.
                raise _start_failed() from error
        self.channel.setblocking(False)
        self.name = f"Loader worker {number} (process {self.process.pid})"
        self.slabs, self.timeout = Receiver(files), options.timeout
        self.owed = 0

    def _idle(self) -> Idle:
        """How to wait for one message."""
        wait = watch.Wait(self.name, self.activity, self.timeout)

        def idle(event: int) -> None:
            poll = select.poll()
            poll.register(self.channel, event)
            while not poll.poll(1000 * watch.TICK):
                # A process that a step has forked keeps the socket of a dead worker open.
                if not (self.process.is_alive() or poll.poll(0)):
                    raise EOFError
                wait.tick()

        return idle

    def tell(self, message: bytes) -> None:
        with contextlib.suppress(EOFError, ConnectionError):  # A death shows when an answer is due.
            send(self.channel, message, self._idle())

    def ask(self, start: Any = None) -> None:
        self.tell(pickle.dumps((start, self.slabs.take_released())))
        self.owed += 1

    def answer(self) -> tuple[str, Any]:
        try:
            message = receive(self.channel, self._idle())
        except (EOFError, ConnectionError):
            raise self._death() from None
        self.owed -= 1
        try:
            answer: tuple[str, Any] = self.slabs.unpack(message)
        except Exception as error:
            raise OclDataError(
                f"{self.name} sent a batch that cannot be received: {type(error).__name__}: "
                f"{error}. To do without workers, set num_workers=0."
            ) from error
        return answer

    def _death(self) -> OclDataError:
        self.process.join(5)
        if self.process.exitcode == _SEND_FAILED:
            return OclDataError(
                f"{self.name} could not send a batch, and has printed why. If memory is short, "
                "lower `prefetch_factor` or `batch_size`."
            )
        if self.process.exitcode == 1 and self.activity.read().endswith(_IMPORTING):
            return _start_failed()
        return OclDataError(
            f"{self.name} died with exit code {self.process.exitcode} while "
            f"{self.activity.read()}. Code -9 usually means that memory ran out: lower "
            "`num_workers` or `batch_size`. To debug a step, set num_workers=0."
        )


def _stop(workers: list[_Process]) -> None:
    for worker in workers:
        worker.process.kill()  # Workers only read, so there is nothing for them to finish.
    while workers:
        worker = workers.pop()
        for resource in (worker.channel, worker.slabs, worker.activity):
            resource.close()
        worker.process.join(5)  # A read from a dead network disk can outlast even a kill.
        if worker.process.exitcode is not None:
            worker.process.close()


class Pool:
    def __init__(self, work: Work, options: WorkerOptions) -> None:
        context = multiprocessing.get_context(options.start_method or default_start_method())
        method = context.get_start_method()
        pickled = b"" if method == "fork" else _pickled(work, method)
        if method == "forkserver":
            _preload_torch(context)
        self._workers: list[_Process] = []
        self._ahead = options.prefetch_factor
        # At exit this runs before multiprocessing sends SIGTERM, which workers outlive, and waits.
        self.close = multiprocessing.util.Finalize(self, _stop, [self._workers], exitpriority=0)
        try:
            with signals_held(method):
                for number in range(options.num_workers):
                    inherited = work if method == "fork" else None
                    self._workers.append(_Process(context, inherited, number, options))
            for worker in self._workers if method != "fork" else ():
                worker.tell(pickled)  # As an argument, it would block `start` unwatched.
        except BaseException:
            self.close()
            raise

    def run(self, arguments: Any) -> Batches:
        """The workers' results in turn, which makes their order independent of timing."""
        for worker in self._workers:
            while worker.owed:  # Left over from a run that was abandoned.
                worker.answer()
            for number in range(self._ahead):
                worker.ask(None if number else arguments)
        live = list(self._workers)
        while live:
            for worker in list(live):
                kind, *found = worker.answer()
                if kind == "error":
                    error, text = found[0]
                    raise error from WorkerTraceback(f"\n{text}")
                if kind == "end":
                    live.remove(worker)
                    continue
                worker.ask()
                yield found.pop()  # No local keeps the batch, so its memory can be reused.

"""Worker processes that each run a generator, a few results ahead of the consumer."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import queue
import socket
import threading
import traceback
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import cloudpickle

from ocl_data.convert.executors import become_worker
from ocl_data.errors import OclDataError
from ocl_data.loading.collate import Allocate
from ocl_data.loading.memory import MAX_NEW_SLABS, Receiver, Sender

# Called with the arguments of a run, the worker's number, their count, and where batches go.
Work = Callable[[Any, int, int, Allocate], Iterator[Any]]


class WorkerTraceback(Exception):
    """Shows, as the cause of an error, where in a worker it happened."""


def _send(channel: socket.socket, message: bytes, descriptors: list[int]) -> None:
    header = len(message).to_bytes(8, "little")
    if descriptors:
        socket.send_fds(channel, [header], descriptors)
        header = b""
    channel.sendall(header + message)


def _receive(channel: socket.socket) -> tuple[bytearray, list[int]]:
    header, descriptors, _, _ = socket.recv_fds(channel, 8, MAX_NEW_SLABS)
    if len(header) != 8:
        raise EOFError
    message = bytearray(int.from_bytes(header, "little"))
    rest = memoryview(message)
    while rest:
        if not (count := channel.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return message, descriptors


def _serve(channel: socket.socket, work: Work | bytes, number: int, count: int) -> None:
    gc.freeze()  # Collecting inherited objects would copy their pages and run their finalisers.
    run: Work = cloudpickle.loads(work) if isinstance(work, bytes) else work
    become_worker()
    outbox: queue.SimpleQueue[tuple[bytes, list[int]]] = queue.SimpleQueue()

    def post() -> None:  # A full socket must not hold up the next batch.
        with contextlib.suppress(OSError):
            while True:
                message, descriptors = outbox.get()
                _send(channel, message, descriptors)
                for descriptor in descriptors:
                    os.close(descriptor)

    threading.Thread(target=post, daemon=True).start()
    slabs, results = Sender(), iter(list[Any]())
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            start, released = pickle.loads(_receive(channel)[0])
            slabs.release(released)
            try:
                if start is not None:
                    results = run(start, number, count, slabs.allocate)
                outbox.put(slabs.pack(("result", next(results))))
            except StopIteration:
                outbox.put(slabs.pack(("end", None)))
            except Exception as error:
                outbox.put(slabs.pack(("error", (_portable(error), traceback.format_exc()))))
    os._exit(0)


def _portable(error: Exception) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
        return copy
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


class _Worker:
    def __init__(self, context: Any, work: Work | bytes, number: int, count: int) -> None:
        self.channel, theirs = socket.socketpair()
        self.channel.settimeout(None)
        with theirs:
            theirs.settimeout(None)
            arguments = theirs, work, number, count
            self.process = context.Process(target=_serve, args=arguments, daemon=True)
            self.process.start()
        self.slabs = Receiver()
        self.owed = 0

    def ask(self, start: Any = None) -> None:
        with contextlib.suppress(ConnectionError):  # A death shows when its answer is due.
            _send(self.channel, pickle.dumps((start, self.slabs.take_released())), [])
        self.owed += 1

    def answer(self) -> tuple[str, Any]:
        try:
            message, descriptors = _receive(self.channel)
        except (EOFError, ConnectionError):
            self.process.join(5)
            raise OclDataError(
                f"Loader worker {self.process.pid} died with exit code {self.process.exitcode}. "
                "Code -9 usually means that memory ran out: lower `num_workers` or `batch_size`. "
                "To debug a step, set num_workers=0."
            ) from None
        self.owed -= 1
        try:
            answer: tuple[str, Any] = self.slabs.unpack(message, descriptors)
            return answer
        finally:
            for descriptor in descriptors:
                os.close(descriptor)


def _stop(workers: list[_Worker], owner: int) -> None:
    if os.getpid() != owner:
        return
    for worker in workers:
        worker.process.kill()  # Workers only read, so there is nothing for them to finish.
    while workers:
        worker = workers.pop()
        worker.channel.close()
        worker.process.join()
        worker.process.close()


class Pool:
    def __init__(self, work: Work, count: int, start_method: str | None, ahead: int) -> None:
        context = multiprocessing.get_context(start_method)
        sent = work if context.get_start_method() == "fork" else cloudpickle.dumps(work)
        self._workers: list[_Worker] = []
        self._ahead = ahead
        self.close = weakref.finalize(self, _stop, self._workers, os.getpid())
        for number in range(count):
            self._workers.append(_Worker(context, sent, number, count))

    def run(self, arguments: Any) -> Generator[Any, None, None]:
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

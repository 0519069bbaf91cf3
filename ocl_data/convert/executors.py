"""Where shard tasks run: in this process, in a pool of processes, or on Dask."""

import concurrent.futures
import multiprocessing
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import cloudpickle

from ocl_data.errors import ConfigError, OclDataError, import_extra
from ocl_data.runtime.processes import become_worker, flush_prints, signals_held
from ocl_data.shards import limits

T = TypeVar("T")


def available_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def _run_pickled(pickled: bytes, limit_flags: Mapping[str, int] | None) -> Any:
    try:
        with limits.flags_applied(limit_flags):
            return cloudpickle.loads(pickled)()
    finally:
        flush_prints()


class Executor:
    """Runs tasks, taking only a few more from their iterator than can run at once."""

    def __init__(self, workers: int = 0, scheduler: str | None = None) -> None:
        if workers < 0:
            raise ConfigError(f"`workers` must be 0 or more, but it is {workers}.")
        self.workers, self.scheduler = workers, scheduler

    @property
    def in_process(self) -> bool:
        return self.workers <= 1 and not self.scheduler

    def run(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        """The tasks' results, in order."""
        if self.in_process:
            return (task() for task in tasks)
        return self._on_dask(tasks) if self.scheduler else self._in_pool(tasks)

    def _in_pool(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        import webdataset  # noqa: F401  It takes seconds to import; forked workers inherit it.

        can_fork = sys.platform == "linux" and not sys.modules["torch"].cuda.is_initialized()
        method = "fork" if can_fork else "spawn"
        others = set(multiprocessing.active_children())
        with signals_held(method):
            context = multiprocessing.get_context(method)
            pool = concurrent.futures.ProcessPoolExecutor(self.workers, context, become_worker)

        def submit(*call: Any) -> Any:
            with signals_held(method):  # Any call may start a worker.
                return pool.submit(*call)

        try:
            submit(int)  # Forks now, before the source has read anything.
            yield from _run_in_order(tasks, partial(submit, _run_pickled), lambda: self.workers)
        except concurrent.futures.process.BrokenProcessPool:
            raise OclDataError(
                "A worker process died, most likely for lack of memory. Run again with fewer "
                "--workers; finished shards are kept."
            ) from None
        except (KeyboardInterrupt, GeneratorExit):
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def _on_dask(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        distributed = import_extra("distributed", "dask")
        try:
            # A client that fails on the address would print a traceback when it is collected.
            scheme, _ = distributed.comm.parse_address(self.scheduler)
            distributed.comm.registry.get_backend(scheme)
            client = distributed.Client(self.scheduler, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"No Dask scheduler answers at {self.scheduler} ({error}). Check --scheduler."
            ) from None
        with client:
            yield from _run_in_order(
                tasks,
                partial(client.submit, _run_pickled, pure=False),
                lambda: max(sum(client.nthreads().values()), self.workers, 1),
            )


def _run_in_order(
    tasks: Iterable[Callable[[], T]], submit: Callable[..., Any], slots: Callable[[], int]
) -> Iterator[T]:
    pending: deque[Any] = deque()
    try:
        for task in tasks:
            pending.append(submit(cloudpickle.dumps(task), limits.FLAGS.get()))
            del task  # It may hold a shard's worth of records.
            limit = slots()
            while sum(not future.done() for future in pending) > limit:
                time.sleep(0.005)
            while pending and pending[0].done():
                yield pending.popleft().result()
    except OclDataError:
        for future in pending:  # The source failed; let the shards before that point finish.
            future.exception()
        raise
    while pending:
        yield pending.popleft().result()

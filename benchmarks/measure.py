"""Runs a contender in a process of its own, and measures it."""

import contextlib
import functools
import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

T = TypeVar("T")
Contender = Callable[[], Iterable[dict[str, Any]]]
WORKERS, BATCH = 2, 64
SECONDS, _BATCHES = 4.0, 12  # An epoch is cut once it has reached both.
_MARK_SECONDS = 0.05  # Reading the processes' CPU time more often would slow a fast loader.
_job: Callable[[], Any]


def _run_job() -> Any:
    torch.set_num_threads(1)
    return _job()


def apart(job: Callable[[], T]) -> T:
    """Run in a fork, so that no contender inherits another's heap or warm state."""
    global _job
    _job = job
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        result: T = pool.submit(_run_job).result()
    return result


def cpu_seconds() -> float:
    """Of this process and its children that have ended."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _use(batch: dict[str, Any]) -> int:
    """Touch every page of the batch, as a copy to a GPU would."""
    for value in batch.values():
        if isinstance(value, torch.Tensor):
            value.reshape(-1)[:: 4096 // value.element_size()].sum()
    return len(batch["__key__"])


def _busy(processes: Iterable[psutil.Process]) -> float:
    return float(sum(sum(process.cpu_times()[:2]) for process in processes))


def sustained(contender: Contender, seconds: float = SECONDS) -> dict[str, float]:
    """Leaves out the first quarter, in which processes and buffers are made. A slow one is cut."""
    start, samples, marks = time.perf_counter(), 0, list[tuple[int, float, float]]()
    for number, batch in enumerate(contender(), 1):
        samples += _use(batch)
        if number == 1:
            first = time.perf_counter() - start
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        # Workers deliver in bursts of one batch each, so measure between the ends of whole bursts.
        now = time.perf_counter() - start
        if number % WORKERS == 0 and (not marks or now > marks[-1][1] + _MARK_SECONDS):
            with contextlib.suppress(psutil.NoSuchProcess):  # Workers end with their last batch.
                marks.append((samples, now, _busy(processes)))
            if now > seconds and number >= _BATCHES:
                break
    else:
        marks.pop()  # Near its end, some workers are idle.
    count, took, cpu = (b - a for a, b in zip(marks[len(marks) // 4], marks[-1], strict=True))
    return {"per_second": count / took, "cpu_ms": cpu / count * 1000, "first_batch_s": first}


def _in_use() -> int:
    """The machine's private and shared memory. No process has a queued torch batch mapped."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * (int(fields["AnonPages:"]) + int(fields["Shmem:"]))


def peak_mb(contender: Contender) -> float:
    """The peak when training is the slower side, so that every contender's queue is full."""

    def worked() -> float:
        others = [t for t in psutil.Process().threads() if t.id != os.getpid()]  # As DALI has.
        return _busy(psutil.Process().children(True)) + sum(t.user_time for t in others)

    before = peak = _in_use()
    for _, batch in zip(range(6), contender(), strict=False):
        _use(batch)
        last = None
        while last != (last := worked()):
            time.sleep(0.05)
            peak = max(peak, _in_use())
    return (peak - before) / 1e6


def whole_epoch(contender: Contender) -> dict[str, float]:
    """For contenders whose samples differ in cost, so that all must do the same ones."""
    start, samples = cpu_seconds(), sum(map(_use, contender()))
    multiprocessing.active_children()  # Reaps workers, so that their time counts.
    return {"cpu_ms": (cpu_seconds() - start) / samples * 1000}


def race(
    contenders: Mapping[str, Contender],
    rounds: int,
    measure: Callable[[Contender], dict[str, float]] = sustained,
    limit: Callable[[], float] | None = None,
    once: Collection[str] = (),
) -> dict[str, dict[str, float]]:
    """Medians over several epochs. Contenders and the limit take turns, so drift hits all.

    Those in `once` run only in the last round.
    """
    jobs: dict[str, Callable[[], dict[str, float]]] = {
        name: functools.partial(measure, contender) for name, contender in contenders.items()
    }
    if limit:
        jobs = {"limit": lambda: {"per_second": limit()}} | jobs
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in jobs}
    for left in reversed(range(rounds)):
        for name, job in jobs.items():
            if not (left and name in once):
                runs[name].append(apart(job))
    return {
        name: {key: statistics.median(run[key] for run in own) for key in own[0]}
        for name, own in runs.items()
    }


def table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    names = list(header)
    lines = [names, ["---"] * len(names), *rows]
    print(f"\n### {title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n")
    print(flush=True)

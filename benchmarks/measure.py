"""Runs a contender in a process of its own, and measures it."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

T = TypeVar("T")
Contender = Callable[[], Iterable[dict[str, Any]]]
WORKERS, BATCH = 2, 64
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


def _epoch(contender: Contender) -> dict[str, float]:
    """The sustained rate leaves out the first quarter, in which processes and buffers are made."""
    cpu, start, samples, marks = cpu_seconds(), time.perf_counter(), 0, []
    for batch in contender():
        samples += _use(batch)
        marks.append((samples, time.perf_counter() - start))
    seconds = time.perf_counter() - start
    multiprocessing.active_children()  # Reaps workers, so that their time counts.
    # Workers deliver in bursts of one batch each, so measure between the ends of whole bursts.
    bursts = marks[WORKERS - 1 : -1 : WORKERS]
    (before, begun), (after, ended) = bursts[len(bursts) // 4], bursts[-1]
    return {
        "samples": samples,
        "per_second": (after - before) / (ended - begun),
        "whole_epoch": samples / seconds,
        "cpu_ms": (cpu_seconds() - cpu) / samples * 1000,
        "first_batch_s": marks[0][1],
    }


def _in_use() -> int:
    """The machine's private and shared memory. No process has a queued torch batch mapped."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * (int(fields["AnonPages:"]) + int(fields["Shmem:"]))


def _memory(contender: Contender) -> float:
    """The peak when training is the slower side, so that every contender's queue is full."""

    def worked() -> float:
        return sum(sum(one.cpu_times()[:2]) for one in psutil.Process().children(recursive=True))

    before = peak = _in_use()
    for _, batch in zip(range(8), contender(), strict=False):
        _use(batch)
        last = None
        while last != (last := worked()):
            time.sleep(0.05)
            peak = max(peak, _in_use())
    return (peak - before) / 1e6


def race(contenders: Mapping[str, Contender], rounds: int) -> dict[str, dict[str, float]]:
    """Medians over several epochs. Contenders take turns, so drift hits all."""
    memory = {name: apart(lambda c=one: _memory(c)) for name, one in contenders.items()}  # type: ignore[misc]
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            runs[name].append(apart(lambda c=contender: _epoch(c)))  # type: ignore[misc]
    return {
        name: {key: statistics.median(run[key] for run in some) for key in some[0]}
        | {"peak_mb": memory[name]}
        for name, some in runs.items()
    }


def table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    names = list(header)
    lines = [names, ["---"] * len(names), *rows]
    print(f"\n### {title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n")
    print(flush=True)

"""Runs a rank's work in this process or in workers, which it keeps if they are persistent."""

import contextlib
from typing import Any

from ocl_data.loading.workers import watch
from ocl_data.loading.workers.activity import Activity
from ocl_data.loading.workers.memory import Slabs
from ocl_data.loading.workers.pool import Batches, Pool, Work, Worker, WorkerOptions


class BatchProducer:
    def __init__(self, work: Work, options: WorkerOptions, split: str) -> None:
        self._work, self._options, self._split = work, options, split
        self._idle: list[Pool] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchProducer, (self._work, self._options, self._split)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def watched(self, results: Batches, activity: Activity) -> Batches:
        """Results that this process makes itself. A long wait for one is reported."""
        who = f"The {self._split} loader, in the main process,"
        with contextlib.closing(results):
            yield from watch.watched(results, who, activity, self._options.timeout)

    def results(self, task: object) -> Batches:
        options = self._options
        if not options.num_workers:
            worker = Worker(0, 1, Slabs().allocate, Activity())
            yield from self.watched(self._work(task, worker), worker.activity)
            return
        pool = self._idle.pop() if self._idle else Pool(self._work, options)
        reusable = options.persistent_workers
        try:
            yield from pool.run(task)
        except (Exception, KeyboardInterrupt):
            reusable = False
            raise
        finally:
            if reusable and not self._idle:
                self._idle.append(pool)
            else:
                pool.close()

"""Runs a writer in another process, a given number of storage operations at a time.

The operations are seen from below the package: Python's file calls, and the requests to S3.
"""

import contextlib
import errno
import fcntl
import multiprocessing
import os
import random
import sys
import threading
import time
from unittest import mock

from aiobotocore.client import AioBaseClient

_EVENTS = {"open", "os.rename", "os.link", "os.remove", "os.rmdir", "os.mkdir", "os.scandir"}


def is_change(what):
    """Whether an operation replaces or deletes a file."""
    return what.startswith(("os.rename", "os.remove", "CopyObject", "DeleteObject", "PutObject"))


@contextlib.contextmanager
def without_waiting(step=lambda what: None):
    """A clock that only sleeping moves, so that a writer's patience costs no time."""
    now, real, main = [0.0], time.monotonic, threading.current_thread()
    pause = time.sleep

    def sleep(seconds):
        if threading.current_thread() is not main:
            return pause(seconds)
        now[0] += 10 * seconds
        step("sleep")

    def monotonic():
        return now[0] if threading.current_thread() is main else real()

    with mock.patch.multiple(time, sleep=sleep, monotonic=monotonic):
        yield


def _refuse(number):
    def refuse(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return refuse


def _watch(url, step, bare):
    """Call `step(what)` before each operation of this process on the split at `url`."""

    def audit(event, arguments):
        if event in _EVENTS and isinstance(arguments[0], str | os.PathLike):
            paths = [os.fspath(a) for a in arguments[:2] if isinstance(a, str | os.PathLike)]
            if paths[-1].startswith(url):
                writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
                step(f"{'write' if writes else event} {paths[-1].removeprefix(url)}")

    async def request(self, name, parameters, original=AioBaseClient._make_api_call):
        step(f"{name} {parameters.get('Key') or parameters.get('Prefix')}")
        return await original(self, name, parameters)

    def flock(descriptor, how, original=fcntl.flock):
        while not how & fcntl.LOCK_NB:
            with contextlib.suppress(BlockingIOError):
                return original(descriptor, how | fcntl.LOCK_NB)
            step("sleep")
        return original(descriptor, how)

    sys.addaudithook(audit)
    AioBaseClient._make_api_call, fcntl.flock = request, flock
    if bare == "nfs":  # Each node gets the lock, and no other node sees it.
        fcntl.flock = lambda descriptor, how: None
    elif bare:
        os.link, fcntl.flock = _refuse(errno.EPERM), _refuse(errno.ENOSYS)


class Stepped:
    """`action(url)` in a process that stands still until it is told to `run`.

    `bare` takes locks and hard links away, and "nfs" gives it locks that no other process sees.
    `elsewhere` gives it another machine's name. `fail` is called before each operation, and may
    raise in its place.

    Attributes:
        outcome: None while it runs; then "done", "killed" or the exception.
        steps: The operations that it has carried out.
    """

    def __init__(self, action, url, *, bare=False, elsewhere=False, fail=lambda what: None):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self.outcome, self.steps, self.next = None, [], None

        def step(what):
            theirs.send(("step", what))
            theirs.recv()
            fail(what)

        def work():
            random.SystemRandom.random = staticmethod(random.Random(0).random)
            if elsewhere:
                mock.patch("socket.gethostname", return_value=f"node{os.getpid()}").start()
            _watch(url, step, bare)
            try:
                with without_waiting(step):
                    action(url)
                theirs.send(("end", "done"))
            except Exception as error:
                theirs.send(("end", error))

        self._process = context.Process(target=work, daemon=True)
        self._process.start()
        theirs.close()
        self._receive()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()

    def _receive(self):
        assert self._pipe.poll(60), f"a writer hangs after {self.steps[-3:]}"
        kind, self.next = self._pipe.recv()
        if kind == "end":
            self._end(self.next)

    def _end(self, outcome):
        self.outcome, self.next = outcome, None
        self._process.kill()
        self._process.join()

    def run(self, count=5000, until=lambda what: False):
        """Carry out `count` operations, or stop before the first for which `until` holds."""
        for _ in range(count):
            if self.outcome or until(self.next):
                break
            self.steps.append(self.next)
            self._pipe.send(None)
            self._receive()
        return self

    def kill(self):
        if not self.outcome:
            self._end("killed")

"""Which storage failures are tried again, how often, and how they are reported."""

import logging
import os
import random
import time
from collections.abc import Callable
from typing import TypeVar

from ocl_data.errors import ConfigError, NotFoundError, OclDataError, StorageError
from ocl_data.storage import urls

T = TypeVar("T")
log = logging.getLogger(__name__)
_jitter = random.SystemRandom()  # Never the global generator, which augmentation uses.
# These come from a mistake in the program or its arguments, so another try would fail too.
_FINAL = (AttributeError, FileExistsError, ImportError, NotImplementedError, TypeError, ValueError)


class StatusError(Exception):
    """An HTTP answer other than the one asked for."""

    def __init__(self, status: int, reason: str | None) -> None:
        super().__init__(f"HTTP {status} {reason or ''}".strip())
        self.status = status


class RefusedError(StorageError):
    """The storage denied access."""


def _setting(name: str, default: float) -> float:
    text = os.environ.get(name) or default
    try:
        return float(text)
    except ValueError:
        raise ConfigError(f"{name} must be a number, but it is {text!r}.") from None


def timeout() -> float:
    """Seconds without any data after which a request counts as failed."""
    return _setting("OCL_DATA_TIMEOUT", 20)


class Attempts:
    """Counts the failures of one request."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.failures = 0

    def pause_after(self, error: Exception) -> float:
        """Seconds to wait before the next try. Raises if there is to be none.

        The original exception is never chained: its text may hold a signed URL.
        """
        if isinstance(error, OclDataError):
            raise error
        where = urls.redact(self.url)
        status = getattr(error, "status", None) or getattr(error, "code", None)
        if str(error).startswith("Forbidden"):  # gcsfs's plain OSError.
            status = 403
        cause = urls.redact(f"{type(error).__name__}: {error}".removeprefix("StatusError: "))
        if isinstance(error, FileNotFoundError | NotADirectoryError) or status in (404, 410):
            raise NotFoundError(f"{where} does not exist ({cause}). Check the path.") from None
        if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in cause:
            raise RefusedError(
                f"{where}: access was refused ({cause}). Check the permissions, your credentials "
                "and `storage_options`."
            ) from None
        temporary = status in (408, 429) or status >= 500 if isinstance(status, int) else None
        if urls.is_local(self.url) or temporary is False or isinstance(error, _FINAL):
            raise StorageError(f"{where}: {cause}") from None
        self.failures += 1
        if self.failures > _setting("OCL_DATA_RETRIES", 10):
            raise StorageError(
                f"{where}: gave up after {self.failures} tries ({cause}). Check the server and "
                "the network, or raise OCL_DATA_RETRIES or OCL_DATA_TIMEOUT."
            ) from None
        level = logging.WARNING if self.failures > 3 else logging.DEBUG
        log.log(level, "%s: %s; trying again (%d failures)", where, cause, self.failures)
        return min(0.05 * 2.0**self.failures, 8) * _jitter.uniform(0.5, 1)


def retrying(url: str, action: Callable[[], T]) -> T:
    """Run a request on `url` until it succeeds or is given up."""
    attempts = Attempts(url)
    while True:
        try:
            return action()
        except Exception as error:
            time.sleep(attempts.pause_after(error))

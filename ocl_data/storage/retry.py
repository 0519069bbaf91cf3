"""Which storage failures are tried again, how often, and how they are reported."""

import logging
import os
import random
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from ocl_data.errors import ConfigError, NotFoundError, OclDataError, StorageError
from ocl_data.storage import credentials, pauses, urls

T = TypeVar("T")
log = logging.getLogger(__name__)
_jitter = random.SystemRandom()  # Never the global generator, which augmentation uses.
# These come from a mistake in the program or its arguments, so another try would fail too.
_FINAL = (AttributeError, FileExistsError, ImportError, NotImplementedError, TypeError, ValueError)
_LONGEST_PAUSE = 300  # The Hugging Face Hub's window.
# Credentials that have never worked are more likely wrong than late, so they get less patience.
_UNPROVEN_TRIES, _UNPROVEN_SECONDS = 5, 10


class StatusError(Exception):
    """An HTTP answer other than the one asked for."""

    def __init__(
        self, status: int, reason: str | None, *, pause: float = 0, expired: bool = False
    ) -> None:
        text = f"HTTP {status} {reason or ''}".strip()
        super().__init__(f"{text}, expired" if expired else text)
        self.status = status
        self.pause = pause  # The seconds that the server asks to wait.
        self.expired = expired  # Whether a token or signature ran out that another try may renew.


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


def hold_back(url: str, status: object, headers: Mapping[str, str]) -> float:
    """Begin the pause that an answer asks for, unless it is too long. Returns its seconds."""
    seconds = pauses.asked_for(headers) if status in (429, 503) else 0
    begin_pause(url, seconds, f"HTTP {status}")
    return seconds


def begin_pause(url: str, seconds: float, why: str) -> None:
    if 0 < seconds <= _longest_pause() and pauses.begin(url, seconds):
        level = logging.WARNING if seconds >= 5 else logging.DEBUG
        log.log(level, "%s asks for a pause of %.0f s (%s).", urls.host(url), seconds, why)


def _longest_pause() -> float:
    return max(_LONGEST_PAUSE, timeout())


def _status(error: BaseException) -> object:
    if str(error).startswith("Forbidden"):  # gcsfs's plain OSError.
        return 403
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status or getattr(getattr(error, "response", None), "status_code", None)


def _pause_asked(url: str, error: Exception) -> float:
    """Find `Retry-After` in our own error, or in one of botocore, httpx, requests or aiohttp."""
    if isinstance(error, StatusError):
        return error.pause
    for cause in credentials.causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            answer = response.get("ResponseMetadata", {})
            return hold_back(url, answer.get("HTTPStatusCode"), answer.get("HTTPHeaders", {}))
        if headers := getattr(response, "headers", None) or getattr(cause, "headers", None):
            return hold_back(url, _status(cause), headers)
    return 0


class Attempts:
    """Counts the failures of one request."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.failures = 0
        self._began = time.monotonic()

    def pause_after(self, error: Exception) -> float:
        """Seconds to wait before the next try. Raises if there is to be none.

        The original exception is never chained: its text may hold a signed URL.
        """
        if isinstance(error, OclDataError):
            raise error
        where = urls.redact(self.url)
        status = _status(error)
        cause = urls.redact(f"{type(error).__name__}: {error}".removeprefix("StatusError: "))
        if isinstance(error, FileNotFoundError | NotADirectoryError) or status in (404, 410):
            raise NotFoundError(f"{where} does not exist ({cause}). Check the path.") from None
        if self._may_be_renewed(error):
            return self._pause_for_credentials(where, cause)
        refused = isinstance(error, PermissionError) or status in (401, 403)
        if refused or "Credentials" in type(error).__name__ or credentials.are_revoked(error):
            raise RefusedError(
                f"{where}: access was refused ({cause}). Check the permissions, your credentials "
                "and `storage_options`."
            ) from None
        temporary = status in (408, 429) or status >= 500 if isinstance(status, int) else None
        if urls.is_local(self.url) or temporary is False or isinstance(error, _FINAL):
            raise StorageError(f"{where}: {cause}") from None
        if (asked := _pause_asked(self.url, error)) > _longest_pause():
            raise StorageError(
                f"{where}: the server asks for a pause of {asked:.0f} s ({cause}). Try again "
                "later, or raise OCL_DATA_TIMEOUT above that to wait for it."
            ) from None
        self.failures += 1
        if self.failures > _setting("OCL_DATA_RETRIES", 10):
            raise StorageError(
                f"{where}: gave up after {self.failures} tries ({cause}). Check the server and "
                "the network, or raise OCL_DATA_RETRIES or OCL_DATA_TIMEOUT."
            ) from None
        return self._pause(where, cause)

    def _may_be_renewed(self, error: Exception) -> bool:
        if isinstance(error, StatusError):
            return error.expired
        return not urls.is_local(self.url) and credentials.may_pass(self.url, error)

    def _pause_for_credentials(self, where: str, cause: str) -> float:
        self.failures += 1
        late = time.monotonic() > self._began + _UNPROVEN_SECONDS
        hopeless = self.failures > (1 if late else _UNPROVEN_TRIES)
        if self.failures > _setting("OCL_DATA_RETRIES", 10) or (
            hopeless and not credentials.were_accepted(self.url)
        ):
            # Not a RefusedError, which may be taken to mean that an optional file is absent.
            raise StorageError(
                f"{where}: access was refused {self.failures} times ({cause}). The credentials "
                "have expired or cannot be fetched. Log in again, or check `storage_options`."
            ) from None
        credentials.renew(self.url)
        return self._pause(where, cause)

    def _pause(self, where: str, cause: str) -> float:
        level = logging.WARNING if self.failures > 3 else logging.DEBUG
        log.log(level, "%s: %s; trying again (%d failures)", where, cause, self.failures)
        return min(0.05 * 2.0**self.failures, 8) * _jitter.uniform(0.5, 1)


def retrying(url: str, action: Callable[[], T], *, is_request: bool = True) -> T:
    """Run a request on `url` until it succeeds or is given up.

    Success shows that the credentials work, unless the action is no request, as signing is not.
    """
    attempts = Attempts(url)
    while True:
        pauses.wait(url)
        try:
            result = action()
        except Exception as error:
            time.sleep(attempts.pause_after(error))
        else:
            if is_request:
                credentials.note_accepted(url)
            return result

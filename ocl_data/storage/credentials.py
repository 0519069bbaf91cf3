"""Tells credential failures that may pass from refusals, and says when to load them anew."""

import re
import time
from collections.abc import Iterator

from ocl_data.storage import urls

EXPIRED = re.compile(
    r"ExpiredToken|TokenRefreshRequired|(token|request|signature)\b[\w ]{0,20} expired", re.I
)
# The errors of botocore and google-auth, by name because neither has to be installed.
_REFRESH_FAILED = re.compile(r"\b((Credential|Metadata|Token)RetrievalError|RefreshError):")
_MISSING = re.compile(r"\b(No|Default)CredentialsError:")
# An answer to HEAD has no body, so a bare 400 is all that S3 says about an expired token.
_UNEXPLAINED = re.compile(r"Invalid Credentials|\(400\) when calling the HeadObject")
_REVOKED = re.compile(r"invalid_grant|invalid_client|unauthorized_client|NonRetryableError:")
_RENEWAL_SECONDS = 0.5

_accepted: set[str] = set()
_renewed: dict[str, float] = {}


def causes(error: BaseException) -> Iterator[BaseException]:
    """An error and those that it was raised from."""
    found: BaseException | None = error
    for _ in range(8):
        if found is None:
            return
        yield found
        found = found.__cause__


def _text(error: BaseException) -> str:
    return "\n".join(f"{type(cause).__name__}: {cause}" for cause in causes(error))


def are_revoked(error: BaseException) -> bool:
    return bool(_REVOKED.search(_text(error)))


def may_pass(url: str, error: BaseException) -> bool:
    """Whether a token has expired or could not be fetched."""
    text = _text(error)
    if are_revoked(error):
        return False
    if _MISSING.search(text):  # A busy metadata service looks the same as having no credentials.
        return were_accepted(url)
    return any(pattern.search(text) for pattern in (EXPIRED, _REFRESH_FAILED, _UNEXPLAINED))


def note_accepted(url: str) -> None:
    if not urls.is_local(url):
        _accepted.add(urls.host(url))


def were_accepted(url: str) -> bool:
    """Whether this process, or the one that forked it, has been served by the host of `url`."""
    return urls.host(url) in _accepted


def renew(url: str) -> None:
    """Ask for a new client, which reads the credentials again. Failures close together share it."""
    if (now := time.monotonic()) > renewed_at(url) + _RENEWAL_SECONDS:
        _renewed[urls.protocol(url)] = now


def renewed_at(url: str) -> float:
    """When a new client for the protocol of `url` was last asked for, or 0."""
    return _renewed.get(urls.protocol(url), 0)

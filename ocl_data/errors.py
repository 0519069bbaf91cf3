"""The errors that ocl_data raises. Each says where, what and how to fix it."""

import difflib
import importlib
import math
import re
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral
from types import MappingProxyType
from typing import Any

_IN_URL = r'(?:(?!://)[^"\n])*'  # Any text up to the next URL, quote or line.
# A user's name, or a name and a password, which may hold a space or a slash. A port is no password.
_USER = re.compile(
    rf'(?<=://)(?:[^/\s:"\[]*:(?!\d+(?:[/?:,.)\'"\s]|$))(?![\s:]){_IN_URL}@|[^/\s]+@)'
)
# Outside HTTP, a `?` without a `=` is a wildcard. A sentence's last marks are not part of a query.
_QUERY = re.compile(
    rf'(https?://[^\s?"]*(?=\?)|://[^\s?"]*(?=\?[^\s"]*=))\?(?:{_IN_URL}&(?=[\w.%-]+=))?[^\s"]*'
    r"(?<![:,.')`])"
)
_TOKEN = re.compile(r"(?<=Bearer )[\w.~+/=-]{8,}")
# Control codes but for tabs and line ends, marks that reverse text, and undecodable bytes.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)"
)


def redact(text: str) -> str:
    """Remove passwords and query strings from every URL in a message, and bearer tokens."""
    if "://" in text:
        text = _QUERY.sub(r"\1", _USER.sub("", text))
    return _TOKEN.sub("...", text) if "Bearer " in text else text


def printable(text: str) -> str:
    """With an escape such as `\\x1b` for each character that a terminal would act on."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class OclDataError(Exception):
    """Base of all errors whose message is meant for the user. It never shows a URL's secrets."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(printable(redact(a)) if isinstance(a, str) else a for a in args))


class ConfigError(OclDataError, ValueError):
    """An argument or a configuration cannot work."""


class DataError(OclDataError, ValueError):
    """Stored or raw data is damaged, malformed or past a limit."""


class NotFoundError(OclDataError, FileNotFoundError):
    """A file, shard or dataset does not exist."""


class StorageError(OclDataError, OSError):
    """The storage refused a request, or kept failing."""


class ConflictError(OclDataError, RuntimeError):
    """Another writer holds or has changed the split."""


class TransformError(OclDataError, RuntimeError):
    """A step of a chain failed. The original exception is the cause."""


class EvaluationError(OclDataError, RuntimeError):
    """`evaluate` failed on some protocols, or on another rank.

    Attributes:
        results: The `Results` of the protocols that finished, or None.
        errors: The exception of each protocol that failed.
    """

    results: Any = None
    errors: Mapping[str, Exception] = MappingProxyType({})


class MissingFieldError(OclDataError, KeyError):
    """A field or a key that was asked for is not there."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would print the message in quotes.


class MissingExtraError(OclDataError, ImportError):
    """An optional dependency is not installed."""


__all__ = ["OclDataError", *(kind.__name__ for kind in OclDataError.__subclasses__())]


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest of `known`, with a leading space; empty if none is near."""
    near = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def missing_extra(what: str, extra: str) -> MissingExtraError:
    return MissingExtraError(
        f"{what} is not installed. It comes with the extra `ocl_data[{extra}]`: run "
        f"`pip install '.[{extra}]'` in your checkout of ocl_data."
    )


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(repr(module), extra) from error


def require_positive(**values: float | None) -> None:
    """Refuse arguments that are zero or less, or not finite. None passes."""
    for name, value in values.items():
        if value is not None and (isinstance(value, str) or not 0 < value < math.inf):
            raise ConfigError(f"`{name}` must be a number above zero and finite, not {value!r}.")


def require_count(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, Integral) and value >= 0):
            raise ConfigError(f"`{name}` must be a whole number from 0 up, but it is {value!r}.")


def require_known(what: object, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise ConfigError(f"{what} takes {list(known)}, not {name!r}.{suggest(name, known)}")


def require_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if value not in choices:
        hint = suggest(str(value), filter(None, choices))
        raise ConfigError(f"`{name}` is one of {list(choices)}, not {value!r}.{hint}")

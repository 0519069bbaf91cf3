"""What a reader is willing to decode."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from ocl_data.errors import ConfigError, DataError, require_known

DEFAULTS = {"member_bytes": 1 << 30, "image_pixels": 1 << 27, "json_depth": 100}
# What `--limit` has set. None unless a command that has this flag is running.
FLAGS: ContextVar[Mapping[str, int] | None] = ContextVar("limit_flags", default=None)


@contextmanager
def flags_applied(flags: Mapping[str, int] | None) -> Iterator[None]:
    """Every `Limits` that is made in this block starts from these values of `--limit`."""
    token = FLAGS.set(flags)
    try:
        yield
    finally:
        FLAGS.reset(token)


def _default(name: str) -> Any:
    return field(default_factory=lambda: (FLAGS.get() or {}).get(name, DEFAULTS[name]))


@dataclass(frozen=True)
class Limits:
    """Bounds that keep a damaged or hostile member from exhausting the machine."""

    member_bytes: int = _default("member_bytes")
    image_pixels: int = _default("image_pixels")
    json_depth: int = _default("json_depth")
    allow_pickle: bool = False
    from_command = False  # Kept in the object, so that a loader's workers name the flag too.

    def __post_init__(self) -> None:
        object.__setattr__(self, "from_command", FLAGS.get() is not None)

    @classmethod
    def of(cls, limits: Mapping[str, Any] | None, allow_pickle: bool = False) -> "Limits":
        """From a `limits` argument. `--limit` wins over it."""
        require_known("`limits`", limits or (), DEFAULTS)
        try:
            chosen = {name: int(value) for name, value in (limits or {}).items()}
        except (AttributeError, TypeError, ValueError, OverflowError):
            raise ConfigError(
                f"`limits` maps names to whole numbers, as in {{'json_depth': 200}}, but it is "
                f"{limits!r}."
            ) from None
        return cls(allow_pickle=allow_pickle, **{**chosen, **(FLAGS.get() or {})})

    def check(self, name: str, value: int) -> None:
        if value > getattr(self, name):
            how = f"--limit {name}=..." if self.from_command else f"limits={{'{name}': ...}}"
            raise LimitError(
                f"{value:,} is past the limit {name}={getattr(self, name):,}. If the data is "
                f"sound, raise it with `{how}`."
            )


NO_LIMITS = Limits(sys.maxsize, sys.maxsize, sys.maxsize)


class LimitError(DataError):
    """A member is past one of the `Limits`. It may well be undamaged."""

"""What a reader is willing to decode."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ocl_data.errors import DataError, require_known


@dataclass(frozen=True)
class Limits:
    """Bounds that keep a damaged or hostile member from exhausting the machine."""

    member_bytes: int = 1 << 30
    image_pixels: int = 1 << 27
    json_depth: int = 100
    allow_pickle: bool = False

    @classmethod
    def of(cls, limits: Mapping[str, Any] | None, allow_pickle: bool = False) -> "Limits":
        known = [field.name for field in fields(cls) if field.name != "allow_pickle"]
        require_known("`limits`", limits or (), known)
        chosen = {name: int(value) for name, value in (limits or {}).items()}
        return cls(allow_pickle=allow_pickle, **chosen)

    def check(self, name: str, value: int) -> None:
        if value > getattr(self, name):
            raise LimitError(
                f"{value:,} is past the limit {name}={getattr(self, name):,}. If the data is "
                f"sound, raise it with `limits={{'{name}': ...}}`."
            )


NO_LIMITS = Limits(sys.maxsize, sys.maxsize, sys.maxsize)


class LimitError(DataError):
    """A member is past one of the `Limits`. It may well be undamaged."""

"""The description of a weighted mix of datasets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ocl_data.errors import ConfigError, require_count, require_known, require_positive
from ocl_data.loading.chain import Steps
from ocl_data.types import names


@dataclass(frozen=True)
class MixPart:
    shards: Any
    weight: float = 1.0
    transforms: Steps = None
    fields: Sequence[str] = ()
    fingerprint: str | None = None


class Mix:
    """Several datasets as one split. Give it in place of a split's shards.

    Every epoch holds exactly each part's share of `size`. A part with more samples than that gives
    others in each epoch, and one with fewer repeats them.

    Args:
        parts: Name to a dict of `shards` and `weight`, and optionally `transforms` (the part's
            own leading steps), `fields` and `fingerprint`.
        size: Samples per epoch, over all ranks.
    """

    def __init__(self, parts: Mapping[str, Mapping[str, Any]], size: int) -> None:
        if not isinstance(parts, Mapping):
            raise ConfigError("The `parts` of a mix map a name to each part, and are not a list.")
        require_count(size=size)
        self.size = size
        self.parts: dict[str, MixPart] = {}
        for name, part in parts.items():
            if part is None:
                continue
            if not isinstance(part, Mapping) or "shards" not in part:
                raise ConfigError(f"The part {name!r} of the mix must be a dict with `shards`.")
            if isinstance(part["shards"], Mix):
                raise ConfigError(f"The part {name!r} is itself a mix. List its parts in this one.")
            require_known(f"The part {name!r} of the mix", part, MixPart.__dataclass_fields__)
            self.parts[name] = MixPart(**{**part, "fields": names(part.get("fields") or ())})
            require_positive(**{f"parts.{name}.weight": self.parts[name].weight or 0})
        require_positive(size=size or 0, parts=len(self.parts))

"""Where a split's samples come from. Each kind of source has a module with a function `opened`."""

import importlib
from collections.abc import Collection
from typing import Any

from ocl_data.errors import ConfigError
from ocl_data.loading.sources.base import AnySource, ReadOptions

_KINDS = ("shards", "sequence")  # The first of these modules that knows the data opens it.


def open_source(
    data: Any, fields: Collection[str] | None, options: ReadOptions, fingerprint: str | None
) -> AnySource:
    """With `fields`, only those need be read. With a `fingerprint`, the data must have it."""
    for kind in _KINDS:
        opened = importlib.import_module(f"{__name__}.{kind}").opened
        source: AnySource | None = opened(data, fields, options, fingerprint)
        if source is not None:
            if fingerprint not in (None, source.fingerprint):
                raise ConfigError(
                    f"The samples given do not have the pinned fingerprint {fingerprint}."
                )
            return source
    raise ConfigError(
        f"A split is a path, a list of paths, a Mix or a sequence of samples, not a "
        f"{type(data).__name__}. Write other iterables to shards with `write_shards`."
    )

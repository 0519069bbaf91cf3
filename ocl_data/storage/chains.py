"""fsspec's chained URLs, such as `simplecache::s3://bucket` and `zip://folder::s3://bucket/a.zip`.

Its caches fetch a whole shard for each range, and are not safe to share between workers. Its
archives cannot be read by range.
"""

import functools
import logging
import re
from collections.abc import Mapping
from typing import Any

from ocl_data.errors import ConfigError
from ocl_data.storage import urls

log = logging.getLogger(__name__)
_CACHES = ("simplecache", "filecache", "blockcache", "cached")
_CACHE_LINKS = re.compile(rf"(({'|'.join(_CACHES)})(://)?::)+")
_LINK = re.compile(r"^\w+::|::\w+://|^(zip|tar|libarchive|reference|dir)://.*::")


def _behind_caches(url: str) -> str:
    links = _CACHE_LINKS.match(url)
    return url[links.end() :] if links else url


def check(url: str) -> None:
    """Refuse a chain of anything but caches."""
    rest = _behind_caches(url)
    if not (urls.is_local(rest) or urls.is_http(rest)) and _LINK.search(rest):
        raise ConfigError(
            f"{urls.redact(url)} is a chained URL, which cannot be read. Name the storage itself, "
            "without `::`. If the files are in an archive, unpack it first."
        )


def unchained(url: str) -> str:
    """The URL of the storage itself, from which to read shards."""
    check(url)
    if (rest := _behind_caches(url)) != url:
        _warn_once(url.removesuffix(rest))
    return rest


@functools.cache
def _warn_once(links: str) -> None:
    log.warning(
        "`%s` is left out of a chained URL, and the storage is read directly. To keep shards on a "
        "local disk, set `cache_dir` or OCL_DATA_CACHE.",
        links,
    )


def options_for(protocol: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """One protocol's options. Those of a chain are grouped by protocol: `{"s3": {...}}`."""
    if "::" in protocol:
        return dict(options)
    own = options.get(protocol)
    rest = {name: value for name, value in options.items() if name not in _CACHES}
    if isinstance(own, Mapping):
        del rest[protocol]
        rest.update(own)
    return rest

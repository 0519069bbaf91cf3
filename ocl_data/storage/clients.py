"""Each process's HTTP clients and fsspec filesystems."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from ocl_data.errors import ConfigError, missing_extra
from ocl_data.storage import chains, credentials, urls
from ocl_data.storage.retry import timeout

# The protocols of object stores, each with the extra that installs its client.
OBJECT_STORES = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_SHARED = ("http", "https", "hf", *OBJECT_STORES)  # Other clients may be tied to one host.
# Keyed by process. A forked child keeps its parent's entries alive on purpose: finalising them
# would close connections that the parent still uses.
_clients: dict[tuple[object, ...], Any] = {}
_locks: dict[int, threading.RLock] = {}


def is_web(url: str) -> bool:
    """Whether `url` is read with the HTTP client."""
    return url.startswith(("http://", "https://", "hf://"))


def for_signed_urls() -> Any:
    """The HTTP client for URLs that we sign ourselves."""
    from ocl_data.storage import http

    key = (os.getpid(), "signed")
    if key not in _clients:
        _clients[key] = http.HttpClient({}, renews=True)
    return _clients[key]


def get(url: str, options: Mapping[str, Any], *, web: bool) -> Any:
    """The HTTP client for `url` if `web`, else its filesystem. Connecting may block."""
    protocol, pid = urls.protocol(url), os.getpid()
    renewed = credentials.renewed_at(url) if protocol in OBJECT_STORES else 0
    key = (pid, protocol if protocol in _SHARED else url, web, renewed, repr(options))
    if key not in _clients:
        with _locks.setdefault(pid, threading.RLock()):
            if all(known[0] != pid for known in list(_clients)):
                import fsspec.asyn

                fsspec.asyn.reset_lock()
            if key not in _clients:
                _clients[key] = _web(url, options) if web else _connect(url, options, renewed > 0)
    return _clients[key]


def _web(url: str, options: Mapping[str, Any]) -> Any:
    from ocl_data.storage import http, hub

    if urls.is_http(url):
        return http.HttpClient(chains.options_for(urls.protocol(url), options))
    return hub.HubClient(get(url, options, web=False))


def _connect(url: str, given: Mapping[str, Any], anew: bool) -> Any:
    import fsspec

    chains.check(url)
    protocol = urls.protocol(url)
    extra = OBJECT_STORES.get(protocol)
    options = {"use_listings_cache": False, **chains.options_for(protocol, given)}
    if anew:
        options["skip_instance_cache"] = True
    if extra == "s3":
        config: dict[str, Any] = {"connect_timeout": timeout(), "read_timeout": timeout()}
        config["signature_version"] = "s3v4"
        options["config_kwargs"] = config | dict(options.get("config_kwargs", {}))
    try:
        if extra == "gcs":
            # fsspec's default for gs:// also speaks gRPC, which hangs in a forked worker.
            from gcsfs.core import GCSFileSystem

            return GCSFileSystem(**options)
        return fsspec.url_to_fs(url, **options)[0]
    except ImportError as error:
        if extra:
            raise missing_extra(f"Support for {protocol}://", extra) from error
        raise ConfigError(f"{urls.redact(url)}: {error}") from None
    except ValueError as error:
        if credentials.may_pass(url, error):
            raise
        raise ConfigError(urls.redact(f"{url}: {error}. Check the URL.")) from None


def read_range(fs: Any, url: str, start: int, stop: int) -> bytes:
    """One range of a file, without the megabytes that a buffered file would read ahead."""
    from fsspec.caching import BaseCache
    from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

    if getattr(fs.cat_file, "__func__", None) is not AbstractFileSystem.cat_file:
        return bytes(fs.cat_file(url, start=start, end=stop))
    with fs.open(url, "rb") as file:
        # Not every filesystem's `open` takes `cache_type`, so the cache is replaced afterwards.
        if isinstance(file, AbstractBufferedFile) and getattr(file, "cache", None) is not None:
            file.cache = BaseCache(file.blocksize, file.cache.fetcher, file.size)
        file.seek(start)
        return bytes(file.read(stop - start))

"""String operations on URLs and paths. A query string, which may be a signature, stays last."""

import os
import re

from ocl_data.errors import ConfigError
from ocl_data.errors import redact as redact
from ocl_data.types import Url

_CUT_PASSWORD = re.compile(r"\w+://[^/?#@:\[]*:(?!\d*[/?#])[^/?#@:]*[/?#].*@")


def is_local(url: str) -> bool:
    return "://" not in url


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def is_hub(url: str) -> bool:
    return url.startswith("hf://")


def protocol(url: str) -> str:
    return url.partition("://")[0]


def host(url: str) -> str:
    """The protocol with the host and port, or with the bucket."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.partition('/')[0].partition('?')[0].rpartition('@')[2].lower()}"


def normalise(url: Url) -> str:
    """An absolute path for local files, else the URL; without a trailing slash."""
    text = os.fspath(url).removeprefix("file://")
    if is_local(text):
        return os.path.abspath(os.path.expanduser(text))
    if _CUT_PASSWORD.match(text):  # Clients would take its start for a port, and print that.
        raise ConfigError(f"The password for {text} holds /, ? or #. Write %2F, %3F or %23.")
    path, query = split_query(text)
    return path.rstrip("/") + query


def split_query(url: str) -> tuple[str, str]:
    path, mark, query = url.partition("?") if is_http(url) else (url, "", "")
    return path, mark + query


def join(url: str, *names: str) -> str:
    path, query = split_query(url)
    return "/".join([path.rstrip("/"), *names]) + query


def parent(url: str) -> str:
    path, query = split_query(url)
    return (path.rpartition("/")[0] or "/") + query


def name(url: str) -> str:
    return split_query(url)[0].rpartition("/")[2]

"""String operations on URLs and paths. A query string, which may be a signature, stays last."""

import os
import re

from ocl_data.types import Url

_USER = re.compile(r"(?<=://)[^/\s]+@")
_QUERY = re.compile(r"(://[^\s?'\"]*)\?[^\s'\"]*=[^\s'\"]*")


def is_local(url: str) -> bool:
    return "://" not in url


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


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


def redact(text: str) -> str:
    """Remove passwords and query strings from every URL in a message."""
    return _QUERY.sub(r"\1", _USER.sub("", text))

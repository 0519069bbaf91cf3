"""The address that an HTTP request goes to, and whether it may carry the user's credentials."""

import re
from urllib.parse import quote, urljoin, urlsplit

import yarl

_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")


def _escaped(text: str) -> str:
    safe = "%/?:@!$&'()*+,;=[]"
    return quote(_LONE_PERCENT.sub("%25", text), safe, errors="surrogateescape")


def exact(url: str) -> yarl.URL:
    """Escape only what cannot be sent. A signature covers the escapes as they were given."""
    parts = urlsplit(url)
    site = yarl.URL(f"{parts.scheme}://{parts.netloc}")
    path = _escaped(parts.path)
    if "/." in path and not parts.query:
        path = urljoin("/", path)  # Resolves `..`.
    query = f"?{_escaped(parts.query)}" if parts.query else ""
    return yarl.URL(f"{str(site).rstrip('/')}{path}{query}", encoded=True)


def is_same_site(first: yarl.URL, then: yarl.URL) -> bool:
    """Whether both have one scheme, host and port, or `then` is the move of `first` to HTTPS."""
    ends = (first.scheme, first.port), (then.scheme, then.port)
    return first.host == then.host and (
        ends[0] == ends[1] or ends == (("http", 80), ("https", 443))
    )


def redirected(url: yarl.URL, location: str) -> yarl.URL:
    """Where a `Location` header leads. A password in `url` goes along within its site."""
    then = exact(urljoin(str(url), location))
    if url.user is not None and then.user is None and is_same_site(url, then):
        return then.with_user(url.user).with_password(url.password)
    return then

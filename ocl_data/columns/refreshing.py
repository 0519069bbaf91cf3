"""Decides whether a transform may compute some rows of a column beside those that are stored."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from ocl_data.columns.identity import SCHEME, UnknownIdentityError, identity_of
from ocl_data.errors import ConfigError

# A transform may change while it runs: it loads a model, fills a cache or counts its calls. For
# each identity that one has reached by itself in this process, these are the ones that it had.
_EARLIER: defaultdict[str, set[str]] = defaultdict(set)


class Identity:
    """The identity of a transform before it runs. `digest` is None if `problem` prevents one."""

    def __init__(self, transform: Any) -> None:
        self._transform, self.problem = transform, ""
        self.digest: str | None = None
        try:
            self.digest = identity_of(transform)
        except UnknownIdentityError as error:
            self.problem = str(error)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """What the transform does to itself in this block does not make it another one."""
        try:
            yield
        finally:
            if self.digest and (after := Identity(self._transform).digest):
                _EARLIER[after] |= {self.digest, *_EARLIER[self.digest]}

    def doubt(self, old: Mapping[str, Any]) -> str:
        """Why it cannot be compared with what a column records. Empty if it can."""
        if self.digest is None:
            return f"the transform cannot be identified: {self.problem}"
        if not old.get("identity"):
            return "the transform that it was derived with could not be identified"
        if not old["identity"].startswith(SCHEME):
            return "another version of ocl_data or of Python recorded its transform"
        return ""

    def record(self) -> dict[str, Any]:
        """What a column keeps. Another process starts with one of the earlier identities."""
        earlier = sorted(_EARLIER[str(self.digest)] - {self.digest})
        return {"identity": self.digest} | ({"earlier_identities": earlier} if earlier else {})

    def matches(self, old: Mapping[str, Any]) -> bool:
        theirs = {old["identity"], *old.get("earlier_identities", ())}
        return not theirs.isdisjoint({self.digest, *_EARLIER[str(self.digest)]})


def is_named_otherwise(old: Mapping[str, Any], given: Any, spelled: str | None, text: str) -> bool:
    """Where identities cannot be compared, whether the name or the YAML shows another transform."""
    was, recorded = old.get("transform"), old.get("identity") or ""
    if text and recorded.isalnum():  # ocl_data 0.1 recorded the digest of a chain's text.
        return recorded != xxhash.xxh3_64_hexdigest(text.encode())
    if not was or was == spelled or not inspect.isfunction(given):
        return False
    return bool(was.replace(":", ".").rpartition(".")[2] != given.__name__)


def refusal(name: str, old: Mapping[str, Any]) -> ConfigError:
    return ConfigError(
        f"The column {name!r} was derived with {old['transform'] or 'a function'}, whose code, "
        "settings or weights were other than those given now. Refresh it with the same, or derive "
        "it whole by leaving out `refresh`. Every global and attribute that it uses counts, even "
        "a start time or a counter, and so does all of an object that it keeps or hands on."
    )

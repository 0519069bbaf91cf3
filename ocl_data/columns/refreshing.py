"""Tells whether a refresh was given the same transform that the column was derived with."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from ocl_data.columns.identity import SCHEME, UnknownIdentityError, identity_of

# A transform may change while it runs: it loads a model, fills a cache or counts its calls. That
# gives it a new identity. This maps each such identity to those that the transform had before.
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
        """If the transform changes itself in this block, it still counts as the same transform."""
        try:
            yield
        finally:
            if self.digest and (after := Identity(self._transform).digest):
                _EARLIER[after] |= {self.digest, *_EARLIER[self.digest]}

    def why_incomparable(self, old: Mapping[str, Any]) -> str:
        """Why it cannot be compared with what a column records. Empty if it can."""
        if self.digest is None:
            return f"the transform cannot be identified: {self.problem}"
        if not old.get("identity"):
            return "the transform that it was derived with could not be identified"
        if not old["identity"].startswith(SCHEME):
            return "another version of ocl_data or of Python recorded its transform"
        return ""

    def record(self) -> dict[str, Any]:
        """What a column stores. In a new process the transform has an earlier identity again."""
        earlier = sorted(_EARLIER[str(self.digest)] - {self.digest})
        return {"identity": self.digest} | ({"earlier_identities": earlier} if earlier else {})

    def matches(self, old: Mapping[str, Any]) -> bool:
        theirs = {old["identity"], *old.get("earlier_identities", ())}
        return not theirs.isdisjoint({self.digest, *_EARLIER[str(self.digest)]})


def is_named_otherwise(old: Mapping[str, Any], given: Any, label: str | None, text: str) -> bool:
    """Where identities cannot be compared, whether the name or the YAML shows another transform."""
    was, recorded = old.get("transform"), old.get("identity") or ""
    if text and recorded.isalnum():  # ocl_data 0.1 recorded the digest of a chain's text.
        return recorded != xxhash.xxh3_64_hexdigest(text.encode())
    if not was or was == label or not inspect.isfunction(given):
        return False
    return bool(was.replace(":", ".").rpartition(".")[2] != given.__name__)

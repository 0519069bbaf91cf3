"""The types that every part shares."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ocl_data.errors import ConfigError, require_choice

Array = NDArray[Any]
Bytes = bytes | bytearray | memoryview
Sample = dict[str, Any]
Url = str | os.PathLike[str]
Location = Url | Sequence[Url]


def names(fields: str | Iterable[str]) -> tuple[str, ...]:
    """Field names as a tuple. A single string is one name."""
    return (fields,) if isinstance(fields, str) else tuple(fields)


# Each kind of field, with how its one detail is written after a colon.
KINDS = {
    "image": "",
    "ids": "void=NUMBER",
    "planes": "background",
    "depth": "of=FIELD",
    "flow": "of=FIELD",
    "boxes": "of=FIELD",
    "features": "of=FIELD",
    "label": "",
    "text": "",
    "array": "",
}


@dataclass(frozen=True)
class Kind:
    """What a field holds. As text it is `image`, `ids:void=255`, `flow:of=video` and so on.

    Attributes:
        name: One of `KINDS`.
        void: In `ids`, the value of pixels that have no label.
        background: In `planes`, whether plane 0 is the background.
        of: In `depth`, `flow`, `boxes` and `features`, the picture that it moves with.
    """

    name: str = "array"
    void: int | None = None
    background: bool = False
    of: str | None = None

    @classmethod
    def parse(cls, text: "str | Kind") -> "Kind":
        name, colon, detail = (part.strip() for part in str(text).partition(":"))
        require_choice("kind", name := name.lower(), KINDS)
        form = KINDS[name]
        if not colon:
            return cls(name)
        if form == "void=NUMBER" and (void := re.fullmatch(r"void\s*=\s*(-?\d+)", detail)):
            return cls(name, void=int(void[1]))
        if form == "of=FIELD" and (picture := re.fullmatch(r"of\s*=\s*(.+)", detail)):
            return cls(name, of=picture[1])
        if form == detail == "background":
            return cls(name, background=True)
        spellings = f"'{name}' or '{name}:{form}'" if form else f"'{name}'"
        raise ConfigError(f"{str(text)!r} is not a kind of field. Write {spellings}.")

    def __str__(self) -> str:
        if self.void is not None:
            return f"{self.name}:void={self.void}"
        if self.of is not None:
            return f"{self.name}:of={self.of}"
        return f"{self.name}:background" if self.background else self.name

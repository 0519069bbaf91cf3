"""UTF-8 text."""

from typing import Any

from ocl_data.shards.codecs.base import Codec
from ocl_data.shards.limits import Limits
from ocl_data.types import Bytes


class Text(Codec):
    kind = "text"
    plain_words = ("text", "transcript")
    extensions = ("txt", *plain_words)

    def load(self, data: Bytes, limits: Limits) -> str:
        return str(data, "utf-8")

    @staticmethod
    def extension_for(value: Any, framed: bool) -> str | None:
        return "txt" if isinstance(value, str) else None

    def accepts(self, value: Any) -> bool:
        return isinstance(value, str)

    def dump(self, value: str) -> bytes:
        return str.encode(value)

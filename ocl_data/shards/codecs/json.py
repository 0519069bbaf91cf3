"""JSON, which is also the encoding of every value that has no other."""

import enum
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from ocl_data.errors import DataError
from ocl_data.shards.codecs.base import Codec
from ocl_data.shards.limits import Limits
from ocl_data.types import Bytes

_STRINGS = re.compile(rb'"(?:[^"\\]|\\.)*"?', re.DOTALL)
_SCALARS = {str, int, float, bool, type(None)}
_CONTAINERS = (dict, list, tuple)


class Json(Codec):
    kind = "json"
    extensions = ("json", "jsn")
    has_entries = True

    def load(self, data: Bytes, limits: Limits) -> Any:
        raw = bytes(data)
        if raw.count(b"[") + raw.count(b"{") > limits.json_depth:
            signs = np.frombuffer(_STRINGS.sub(b"", raw), np.uint8) | 0x20  # Turns [ ] into { }.
            opens = signs[(signs == ord("{")) | (signs == ord("}"))] == ord("{")
            depths = np.cumsum(opens.view(np.int8) * 2 - 1, dtype=np.int32)
            limits.check("json_depth", int(depths.max(initial=0)))
        return json.loads(raw)

    def dump(self, value: Any) -> bytes:
        text = json.dumps(value, default=self._plain)
        if isinstance(value, _CONTAINERS) and "{" in text:
            _check_nested_keys(value)
        return text.encode()

    def _plain(self, value: Any) -> Any:
        """An enum or a NumPy or torch value as plain Python."""
        if isinstance(value, enum.Enum):
            _check_nested_keys([value.value])
            return value.value
        if isinstance(value, bytes | bytearray | memoryview):
            raise DataError(
                "bytes cannot be stored inside a dict or a list. Give them a field of their own, "
                "named by their format, as in `'image.jpg': row['image']['bytes']`"
            )
        is_time = getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M")
        if not hasattr(value, "tolist") or is_time:
            raise DataError(
                f"there is no format for a {type(value).__name__}; give an array, bytes, a text "
                "or JSON"
            )
        if getattr(value, "ndim", 1) and isinstance(self, FallbackJson):
            raise DataError(
                "an array inside a list or a nested dict would come back as a list; stack the "
                "arrays, put them in a flat dict, or end the field's name in '.json' to get lists"
            )
        return value.tolist()


class FallbackJson(Json):
    """For a value whose name did not ask for JSON. It refuses to turn arrays into lists."""


def check_keys(keys: Iterable[Any]) -> None:
    for key in keys:
        if not isinstance(key, str):
            raise DataError(f"the key {key!r} would come back as a text; make it one yourself")


def _check_nested_keys(value: Any) -> None:
    """Raise if a dict in this list or dict has keys other than texts. It must have no cycle."""
    if isinstance(value, dict):
        check_keys(value)
        value = value.values()
    for item in value:
        if type(item) not in _SCALARS and isinstance(item, _CONTAINERS):
            _check_nested_keys(item)

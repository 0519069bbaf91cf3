"""An integer as decimal digits, which is how WebDataset stores a class label."""

from typing import Any

import numpy as np

from ocl_data.shards.codecs.base import Codec
from ocl_data.shards.limits import Limits
from ocl_data.types import Bytes


class Integer(Codec):
    kind = "int"
    plain_words = ("class", "count", "id", "index")
    extensions = ("cls", "cls2", "inx", *plain_words)

    def load(self, data: Bytes, limits: Limits) -> int:
        return int(bytes(data))

    def accepts(self, value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return not value.ndim and value.dtype.kind in "iu"
        return isinstance(value, int | np.integer) and not isinstance(value, bool | np.timedelta64)

    def dump(self, value: Any) -> bytes:
        return b"%d" % int(value)

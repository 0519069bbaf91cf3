"""Text to token ids."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ocl_data.errors import import_extra


@functools.cache
def _clip_tokenizer() -> Any:
    return import_extra("open_clip.tokenizer", "clip").SimpleTokenizer()


class TokenizeText:
    """CLIP's tokens as int32, padded with zeros: one row for a text, or one for each of a list."""

    def __init__(self, context_length: int = 77, truncate: bool = False) -> None:
        self.context_length, self.truncate = context_length, truncate
        _clip_tokenizer()  # Fails now if the extra is missing, and loads once for forked workers.

    def __call__(self, text: str | Sequence[str]) -> torch.Tensor:
        texts, tokenizer = [text] if isinstance(text, str) else list(text), _clip_tokenizer()
        for one in () if self.truncate else texts:
            if len(tokenizer.encode(one)) + 2 > self.context_length:
                raise RuntimeError(
                    f"{one!r} needs more than {self.context_length} tokens. Set truncate=True."
                )
        rows: torch.Tensor = tokenizer(texts, self.context_length).int()
        return rows[0] if isinstance(text, str) else rows

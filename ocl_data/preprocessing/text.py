"""Text to token ids."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from ocl_data.errors import ConfigError, import_extra
from ocl_data.types import Array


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


class Tokenize:
    """A text to int64 ids, with a BPE, SentencePiece or any other model of `tokenizers`.

    Args:
        tokenizer: A `tokenizer.json`, the name of a model on the Hugging Face hub, or a
            `tokenizers.Tokenizer`.
        add_special_tokens: Add the model's tokens for the start and the end of a text.
    """

    def __init__(self, tokenizer: Any, add_special_tokens: bool = True) -> None:
        kind = import_extra("tokenizers", "text").Tokenizer
        if isinstance(tokenizer, str | os.PathLike):
            name = os.fspath(tokenizer)
            try:
                is_file = os.path.exists(name) or name.endswith((".json", ".model"))
                tokenizer = kind.from_file(name) if is_file else kind.from_pretrained(name)
            except Exception as error:
                raise ConfigError(
                    f"Cannot load the tokenizer {name!r} ({error}). Give a tokenizer.json; "
                    "`transformers` saves a SentencePiece model as one."
                ) from error
        self.tokenizer, self.add_special_tokens = tokenizer, add_special_tokens

    def current_revision(self) -> str:
        """What a derived column knows the tokenizer by."""
        return xxhash.xxh3_64_hexdigest(self.tokenizer.to_str().encode())

    def __call__(self, text: str) -> Array:
        ids = self.tokenizer.encode(text, add_special_tokens=self.add_special_tokens).ids
        return np.array(ids, np.int64)

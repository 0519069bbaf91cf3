"""Keeps names from data from acting on the terminal, whichever command prints them."""

import logging
from typing import Any, TextIO

from ocl_data.errors import printable, redact


class PlainOutput:
    """A text stream that writes control codes as their escapes."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class PlainFormatter(logging.Formatter):
    """Log lines without control codes and without the secrets in URLs."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(redact(super().format(record)))

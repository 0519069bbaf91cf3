"""The error for input that can be read in several ways."""

import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ocl_data.errors import ConfigError


class Reading(NamedTuple):
    """One way to understand the input, and the flags that choose it, quoted for a shell."""

    flags: str
    meaning: str


class ChoiceError(ConfigError):
    """Only the user can say which reading is meant."""

    def __init__(self, problem: str, readings: Iterable[Reading]) -> None:
        self.problem, self.readings = problem, list(readings)
        super().__init__(problem, self.readings)

    def __str__(self) -> str:
        choices = "".join(f"\n  {flags}: {meaning}" for flags, meaning in self.readings)
        return f"{self.problem} Choose one:{choices}"

    def with_command(self, words: Sequence[str]) -> str:
        """The message, and below it the whole command line of each reading."""
        lines = "".join(f"\n  {shlex.join(words)} {flags}" for flags, _ in self.readings)
        return f"{self}\nThat is, run one of:{lines}"

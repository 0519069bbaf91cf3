"""Orders numbered names."""

import re
from collections.abc import Iterable


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted with numbers by their value, so that 2 comes before 10."""

    def parts(name: str) -> list[int | str]:
        return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]

    return sorted(sorted(names), key=parts)

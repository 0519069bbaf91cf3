"""Seeded splits by ratio."""

import math
import random
from collections.abc import Mapping

from ocl_data.errors import ConfigError


def assign(count: int, ratios: Mapping[str, float], seed: int | None) -> list[str]:
    """Each position's split. With a seed this is OCLF's rule; without, splits are consecutive."""
    positions, names = list(range(count)), list(ratios)
    if seed is not None:
        random.Random(seed).shuffle(positions)
        names.sort()
    splits, start = [names[-1]] * count, 0
    for name in names[:-1]:
        size = math.floor(ratios[name] * count)
        for position in positions[start : start + size]:
            splits[position] = name
        start += size
    return splits


def parse_ratios(text: str) -> dict[str, float]:
    try:
        pairs = [entry.split("=") for entry in text.split(",")]
        ratios = {name.strip(): float(ratio) for name, ratio in pairs}
        valid_names = len(ratios) == len(pairs) and all(name.isidentifier() for name in ratios)
        shares = ratios.values()
        if valid_names and min(shares) > 0 and math.isclose(sum(shares), 1, abs_tol=1e-6):
            return ratios
    except ValueError:
        pass
    raise ConfigError(
        f"--ratios is {text!r}. Write positive shares that add up to 1, like train=0.9,val=0.1."
    )

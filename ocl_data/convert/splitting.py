"""Seeded splits by ratio."""

import math
import random
import re
from collections.abc import Mapping, Sequence

from ocl_data.errors import ConfigError

GROUP_HELP = "What --ratios keeps together: folder, none, or a regular expression on the key."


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


def groups_of(keys: Sequence[str], rule: str) -> list[str]:
    """By `--group`. Of a regular expression, the first group counts or, without one, the match."""
    if rule in ("folder", "none"):
        return [key.rpartition("/")[0] if rule == "folder" else key for key in keys]
    try:
        matches = [(key, re.search(rule, key)) for key in keys]
    except re.error as error:
        raise ConfigError(
            f"--group is {rule!r}, which is no regular expression: {error}."
        ) from None
    for key in (key for key, match in matches if not match):
        raise ConfigError(f"--group {rule!r} does not match {key!r}. Make it match every key.")
    return [str(match[min(match.re.groups, 1)]) for _, match in matches if match]


def assign_groups(groups: Sequence[str], ratios: Mapping[str, float], seed: int) -> list[str]:
    """Each position's split, where the ratios count groups and no group is divided."""
    distinct = list(dict.fromkeys(groups))
    splits = dict(zip(distinct, assign(len(distinct), ratios, seed), strict=True))
    if len(distinct) < len(groups) and (empty := sorted(ratios.keys() - splits.values())):
        raise ConfigError(
            f"The samples form {len(distinct)} group(s), such as {distinct[0]!r}, which leaves "
            f"none for the split {empty[0]!r}. Change --ratios, or what --group keeps together."
        )
    return [splits[group] for group in groups]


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

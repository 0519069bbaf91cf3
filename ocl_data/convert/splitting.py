"""Seeded splits by ratio."""

import math
import random
import re
from collections.abc import Collection, Mapping, Sequence

from ocl_data.errors import ConfigError

GROUP_HELP = (
    "What --ratios keeps together: folder, sequence (names that differ only in their last "
    "number), none, or a regular expression on the key."
)
_NUMBERED = re.compile(r"(.*?)\d+([^\d/]*)", re.DOTALL)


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


def sequence_of(key: str) -> str:
    """What keys share if they differ only in the last number of their names."""
    return f"{match[1]}#{match[2]}" if (match := _NUMBERED.fullmatch(key)) else key


def groups_of(keys: Sequence[str], rule: str) -> list[str]:
    """By `--group`. Of a regular expression, the first group counts or, without one, the match."""
    if rule == "none":
        return list(keys)
    if rule == "folder":
        return [key.rpartition("/")[0] for key in keys]
    if rule == "sequence":
        return list(map(sequence_of, keys))
    try:
        matches = [(key, re.search(rule, key)) for key in keys]
    except re.error as error:
        raise ConfigError(
            f"--group is {rule!r}, which is no regular expression: {error}."
        ) from None
    if missed := [key for key, match in matches if not match]:
        raise ConfigError(
            f"--group {rule!r} does not match {missed[0]!r}. Make it match every key."
        )
    return [str(match[min(match.re.groups, 1)]) for _, match in matches if match]


def split_to_divide(existing: Collection[str], ratios: Mapping[str, float]) -> str:
    """Which of the raw data's own splits `--ratios` divides. The others stay as they are."""
    if len(splits := sorted(set(existing))) == 1:
        return splits[0]
    named = [split for split in splits if split.lower() in map(str.lower, ratios)]
    if len(named) != 1:
        first = next((split for split in splits if "train" in split.lower()), splits[0])
        raise ConfigError(
            f"The files are in the splits {', '.join(splits)} already, and --ratios would mix "
            "them. Leave it out, or name one of those splits and new ones to divide just that "
            f"one, as in --ratios {first}=0.9,holdout=0.1."
        )
    return named[0]


def assign_groups(groups: Sequence[str], ratios: Mapping[str, float], seed: int) -> list[str]:
    """Each position's split, where the ratios count groups and no group is divided."""
    distinct = list(dict.fromkeys(groups))
    splits = dict(zip(distinct, assign(len(distinct), ratios, seed), strict=True))
    empty = sorted(ratios.keys() - splits.values())
    if empty and len(distinct) == len(groups):
        raise ConfigError(
            f"--ratios leaves none of the {len(groups)} sample(s) for the split {empty[0]!r}. "
            "Give it a larger share."
        )
    if empty:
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

"""What an epoch holds before it is shuffled: a numbered set of items, computed on demand."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import numpy as np
import xxhash

from ocl_data.errors import require_count
from ocl_data.plan.schedule import Schedule
from ocl_data.plan.seeds import EpochSeed, permute_rounds, scramble
from ocl_data.types import Array

# An item is a `row` of one `part` of a mix, and a `slot` among the clips that the row is cut into.
# `occurrence` tells its repeats apart.
ITEM = np.dtype([("part", "i8"), ("row", "i8"), ("slot", "i8"), ("occurrence", "u8")])
_PIECE = 1 << 18


class Items(ABC):
    """The samples of an epoch, by position. A step's `plan` makes new ones with these methods.

    Attributes:
        size: Their number or, if they are endless, that of one round.
        endless: Positions go on past `size`.
        fixed: A position has the same sample in every epoch.
    """

    size: int
    endless = False
    fixed = True

    @abstractmethod
    def take(self, positions: Array, seed: EpochSeed) -> Array: ...

    def rows(self) -> Array:
        return np.concatenate([np.zeros(0, np.int64), *self.row_pieces()])

    def row_pieces(self) -> Iterator[Array]:
        return (piece["row"].copy() for piece in self._pieces())

    def _pieces(self) -> Iterator[Array]:
        for start in range(0, self.size, _PIECE):
            yield self.take(np.arange(start, min(start + _PIECE, self.size)), EpochSeed())

    def count_before(self, rows: Array) -> Array | None:
        """How many items lie before each row. None if that takes a list, or they are unordered."""
        return None

    def identity(self) -> str:
        """A text that is equal only for the same items in the same order.

        Saved states hold its digest, so it must not change between releases. The items of this
        module describe how they were made, which costs nothing for those that are not listed.
        """
        return ",".join(map(digest, self._pieces()))

    def select(self, positions: Array | Sequence[int]) -> "Items":
        """Those at these positions. One that is named again is augmented anew."""
        chosen = np.asarray(positions)
        if self.endless:
            raise ValueError("the items are endless. Return None if `items.endless`")
        valid = chosen.dtype.kind in "iu" and ((chosen >= 0) & (chosen < self.size)).all()
        if len(chosen) and not valid:
            raise ValueError(f"positions are integers below {self.size}, not flags or negative")
        return _Selected(self, chosen.astype(np.min_scalar_type(self.size)))

    def span(self, start: int, count: int | None = None) -> "Items":
        """Those from `start` on, and at most `count`."""
        require_count(start=start, count=count)
        return _Span(self, start, count)

    def repeat(self, times: int | None = None) -> "Items":
        """All of them `times` times, or for ever. Each repeat is augmented anew."""
        require_count(times=times)
        return _Repeated(self, times)

    def resample(
        self, groups: Iterable["Items | Array | Sequence[int]"], weights: Sequence[float], size: int
    ) -> "Items":
        """`size` of them, drawn anew in each epoch from groups by their weights.

        A group is some of these items, or their positions.
        """
        selected = [g if isinstance(g, Items) else self.select(g) for g in groups]
        if not all(group.size for group in selected):
            raise ValueError("a group is empty. Leave it out, with its weight")
        return Weighted(selected, weights, size)


def digest(array: Array) -> str:
    return f"{array.dtype.str}:{xxhash.xxh3_128_hexdigest(array.tobytes())}"


def mark_round(items: Array, rounds: Array | int) -> Array:
    """Give the items of later rounds an occurrence of their own."""
    later = np.broadcast_to(rounds, len(items))
    marked = scramble(later, items["occurrence"])
    items["occurrence"] = np.where(later > 0, marked, items["occurrence"])
    return items


class Rows(Items):
    """Every row of a source."""

    def __init__(self, size: int, part: int = 0) -> None:
        self.size, self.part = size, part

    def take(self, positions: Array, seed: EpochSeed) -> Array:
        items = np.zeros(len(positions), ITEM)
        items["part"], items["row"] = self.part, positions
        return items

    def count_before(self, rows: Array) -> Array:
        return rows

    def identity(self) -> str:
        return f"rows({self.size})"


class Flagged(Items):
    """The items of `inner` whose bit is set. `bits` is as `np.packbits` gives it."""

    def __init__(self, inner: Items, bits: Array) -> None:
        self.inner, self.fixed = inner, inner.fixed
        self.words = np.pad(bits, (0, -len(bits) % 8)).reshape(-1, 8)
        ones = np.array([byte.bit_count() for byte in range(256)], np.uint8)
        counts = ones[self.words].sum(axis=1, dtype=np.int64)
        self.starts = np.concatenate([[0], counts.cumsum()])
        self.size = int(self.starts[-1])

    def take(self, positions: Array, seed: EpochSeed) -> Array:
        words = self.starts.searchsorted(positions, "right") - 1
        used, nth = np.unique(words, return_inverse=True)
        ones = np.flatnonzero(np.unpackbits(self.words[used]))
        counts = self.starts[used + 1] - self.starts[used]
        bits = ones[(counts.cumsum() - counts)[nth] + positions - self.starts[words]] % 64
        return self.inner.take(words * 64 + bits, seed)

    def count_before(self, rows: Array) -> Array | None:
        if (positions := self.inner.count_before(rows)) is None or not self.size:
            return None
        words = np.minimum(positions // 64, len(self.words) - 1)
        earlier = np.arange(64) < (positions - words * 64)[:, None]
        ones = np.unpackbits(self.words[words], axis=1).astype(bool) & earlier
        return np.asarray(self.starts[words] + ones.sum(axis=1))

    def identity(self) -> str:
        if self.size == self.inner.size:
            return self.inner.identity()
        return f"flagged({self.inner.identity()}, {digest(self.words.ravel())})"


class _Selected(Items):
    def __init__(self, inner: Items, positions: Array) -> None:
        self.inner, self.positions = inner, positions
        self.size, self.fixed = len(positions), inner.fixed
        self.repeats: Array | None = None  # How often each position has come before.
        if (positions[1:] <= positions[:-1]).any():
            order, ascending = np.argsort(positions, kind="stable"), np.sort(positions)
            repeats = np.arange(self.size) - ascending.searchsorted(ascending)
            self.repeats = repeats[order.argsort()]

    def take(self, positions: Array, seed: EpochSeed) -> Array:
        items = self.inner.take(self.positions[positions].astype(np.int64), seed)
        return items if self.repeats is None else mark_round(items, self.repeats[positions])

    def identity(self) -> str:
        return f"selected({self.inner.identity()}, {digest(self.positions)})"


class _Span(Items):
    def __init__(self, inner: Items, start: int, count: int | None) -> None:
        self.inner, self.start, self.fixed = inner, start, inner.fixed
        self.endless = inner.endless and count is None
        if inner.endless:
            self.size = inner.size if count is None else count
        else:
            self.size = len(range(inner.size)[start:][:count])

    def take(self, positions: Array, seed: EpochSeed) -> Array:
        return self.inner.take(positions + self.start, seed)

    def identity(self) -> str:
        if self.size == self.inner.size and not self.inner.endless:
            return self.inner.identity()
        return f"span({self.inner.identity()}, {self.start}, {self.size}, {self.endless})"


class _Repeated(Items):
    def __init__(self, inner: Items, times: int | None) -> None:
        self.inner, self.fixed = inner, inner.fixed
        self.endless = bool(inner.size) and (times is None or (inner.endless and times > 0))
        self.size = inner.size if self.endless or times is None else inner.size * times

    def take(self, positions: Array, seed: EpochSeed) -> Array:
        rounds, within = np.divmod(positions, max(self.inner.size, 1))
        return mark_round(self.inner.take(within, seed), rounds)

    def identity(self) -> str:
        return f"repeated({self.inner.identity()}, {self.size}, {self.endless})"


class Clips(Items):
    """Item i of `inner` gives `counts[i]` items, which differ in their slot."""

    def __init__(self, inner: Items, counts: Array) -> None:
        self.inner, self.starts = inner, np.concatenate([[0], np.cumsum(counts)])
        self.size = int(self.starts[-1])

    def take(self, positions: Array, seed: EpochSeed) -> Array:
        videos = self.starts.searchsorted(positions, "right") - 1
        items = self.inner.take(videos, seed)
        items["slot"] = positions - self.starts[videos]
        return items

    def count_before(self, rows: Array) -> Array | None:
        positions = self.inner.count_before(rows)
        return None if positions is None else self.starts[positions]

    def videos(self) -> Items:
        """Those of `inner` that give any item."""
        counts = np.diff(self.starts)
        return self.inner if counts.all() else Flagged(self.inner, np.packbits(counts > 0))

    def of_videos(self, chosen: Items, positions: Array) -> "Clips":
        """The items of some `videos`, which are at these positions among all."""
        return Clips(chosen, self._video_counts[positions])

    @functools.cached_property
    def _video_counts(self) -> Array:
        counts = np.diff(self.starts)
        return np.asarray(counts[counts > 0])

    def identity(self) -> str:
        return f"clips({self.inner.identity()}, {digest(self.starts)})"


class Weighted(Items):
    """`size` items from groups, in proportion to weights. A group repeats once it is used up."""

    fixed = False

    def __init__(self, groups: Sequence[Items], weights: Sequence[float], size: int) -> None:
        self.groups, self.size = groups, size
        exact = [Fraction(str(weight)) for weight in weights]
        whole = sum(exact)
        shares = [weight * size / whole for weight in exact]
        self.counts = counts = [int(share) for share in shares]
        by_remainder = sorted(range(len(shares)), key=lambda group: counts[group] - shares[group])
        for group in by_remainder[: size - sum(counts)]:
            counts[group] += 1
        self.schedule = Schedule(counts)

    def take(self, positions: Array, seed: EpochSeed) -> Array:
        items = np.zeros(len(positions), ITEM)
        groups, numbers = self.schedule.at(positions)
        for number in np.unique(groups).tolist():
            group, chosen = self.groups[number], groups == number
            if seed.shuffle:
                within = permute_rounds(numbers[chosen], group.size, seed, "group", number)
            else:  # Successive epochs go on through the group.
                within = numbers[chosen] + seed.epoch * self.counts[number]
            # A row may be in several groups, so the group is part of the occurrence.
            rounds = numbers[chosen] // group.size * len(self.groups) + number
            items[chosen] = mark_round(group.take(within % group.size, seed), rounds)
        return items

    def identity(self) -> str:
        groups = ", ".join(group.identity() for group in self.groups)
        return f"weighted({groups}, {self.counts})"

"""Counts objects and classes, by the conventions of the datasets that ocl_data converts."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ocl_data.errors import DataError
from ocl_data.inspect.kinds import packed_colours
from ocl_data.inspect.names import VOID
from ocl_data.shards.codecs.base import unwrapped
from ocl_data.types import Array

CLASS_NAME = re.compile(r"(.*[_.-])?(labels?|cls|class(es)?|categor(y|ies))(_ids?)?", re.IGNORECASE)


class Rule(NamedTuple):
    """How a small field gives the number of objects in a sample."""

    count: Callable[[Any], int]
    text: str


def _visible(flags: Any) -> int:
    return int(np.count_nonzero(np.asarray(flags)[1:] > 0))


def _things(flags: Any) -> int:
    return int(np.count_nonzero(flags))


def _boxes(value: Any) -> int:
    boxes = np.asarray(unwrapped(value))
    if not boxes.size:
        return 0
    used = (boxes.reshape(-1, *np.atleast_2d(boxes).shape[-2:]) > 0).any(axis=(0, 2))
    return int(used.sum())


BOXES = Rule(_boxes, "its boxes; a row without a number above 0 is padding")
_ENTRIES = Rule(len, "its entries, one per annotated object, crowds included")
RULES = {  # The first that a split has is used.
    "instance_category": _ENTRIES,
    "instance_class": _ENTRIES,
    "panoptic_isthing": Rule(_things, "its things, crowds included; stuff is not counted"),
    "objects.label": Rule(len, "its entries, one per annotated object, difficult ones included"),
    "metadata.num_instances": Rule(int, "its value, which includes objects that are out of view"),
    "instances.category": Rule(len, "its entries, which include objects that are out of view"),
    "annotation.object_property": Rule(len, "its entries, one per object of the video"),
    "visibility": Rule(_visible, "its entries above 0, without the first, which is the background"),
}


def entry(sample: Mapping[str, Any], name: str) -> Any:
    """A field, or an entry of one, such as `objects.label`. None if the sample lacks it."""
    if name in sample:
        return sample[name]
    holder, _, rest = name.partition(".")
    return entry(sample[holder], rest) if isinstance(sample.get(holder), Mapping) else None


def classes_in(value: Any) -> list[int | str] | None:
    """The classes in a whole number, a text or a list of those. None for any other value."""
    value = unwrapped(value)
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    found: list[int | str] = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, int) or (isinstance(item, float) and item.is_integer()):
            found.append(int(item))
        elif isinstance(item, str):
            found.append(item.strip())
        elif item is not None and item == item:  # Null and NaN stand for no class.
            return None
    return found


class Classes:
    """How often each class occurs, and in how many samples."""

    def __init__(self) -> None:
        self.counts, self.samples = Counter[int | str](), Counter[int | str]()

    def add(self, counts: Mapping[Any, int]) -> None:
        self.counts.update(counts)
        self.samples.update(counts.keys())

    def merge(self, other: "Classes") -> None:
        self.counts.update(other.counts)
        self.samples.update(other.samples)

    def results(self, names: Mapping[int, str]) -> list[dict[str, Any]]:
        """The most frequent come first, and named classes that never occur come last."""
        found = sorted({*self.counts, *names}, key=lambda c: (-self.counts[c], type(c) is str, c))
        return [
            {
                "id": number if isinstance(number, int) else None,
                "name": names.get(number) if isinstance(number, int) else number,
                "count": self.counts[number],
                "samples": self.samples[number],
            }
            for number in found
        ]


def _without_channel(mask: Array) -> Array:
    if mask.ndim < 3 or mask.shape[-1] not in (1, 3):
        return mask
    return mask[..., 0] if mask.shape[-1] == 1 else packed_colours(mask)


class IdMaps:
    """Masks with an id per pixel. What 255 means is decided once all of them have been seen.

    With `sparse`, it is void, and fills each frame of a video that has no labels.
    """

    def __init__(self, sparse: bool = False) -> None:
        self.pixels, self._sparse = Classes(), sparse
        self.unlabelled = 0  # Videos without any labelled frame.
        self._frames = Counter[bool]()  # By whether they are labelled.
        self._objects = Counter[tuple[int, bool]]()  # By ids other than 255, and whether it occurs.

    def add(self, pieces: Iterable[Array]) -> None:
        pixels, frames = Counter[int](), Counter[bool]()
        for piece in pieces:
            if self._sparse:
                labelled = (piece != VOID).any(axis=tuple(range(1, piece.ndim)))
                frames.update(labelled.tolist())
                piece = piece[labelled]
            ids = _without_channel(piece).ravel()
            if ids.dtype.kind == "f" and (ids != ids.round()).any():
                raise DataError("it holds fractions, which are no ids")
            starts = np.flatnonzero(np.r_[True, ids[1:] != ids[:-1]][: len(ids)])  # Of runs.
            found, inverse = np.unique(ids[starts], return_inverse=True)
            counts = np.bincount(inverse, np.diff(starts, append=len(ids)))
            pixels.update(dict(zip(map(int, found), map(int, counts), strict=True)))
        self._frames.update(frames)
        if frames and not frames[True]:
            self.unlabelled += 1
            return
        self.pixels.add(pixels)
        self._objects[sum(n > 0 and n != VOID for n in pixels), VOID in pixels] += 1

    def merge(self, other: "IdMaps") -> None:
        self.pixels.merge(other.pixels)
        self.unlabelled += other.unlabelled
        self._frames.update(other._frames)
        self._objects.update(other._objects)

    def objects(self) -> tuple[Counter[int], str]:
        """The samples by their number of objects, and how those were counted."""
        ids = {int(n) for n in self.pixels.counts if int(n) > 0}
        is_void = self._sparse or (ids != {VOID} and max(ids, default=0) <= VOID)
        found = Counter[int]()
        for (others, has_255), samples in self._objects.items():
            found[others + (has_255 and not is_void)] += samples
        text = "its distinct ids, so objects that share an id count once; 0 is the background"
        if any(int(n) < 0 for n in self.pixels.counts):
            text += ", negative ids are void"
        text += " and 255 is void" if is_void else " and 255 is an id like any other"
        if self._sparse:
            text += f"; {self._frames[True]:,} of {self._frames.total():,} frames are labelled"
        if self.unlabelled:
            text += f"; {self.unlabelled:,} video(s) have no labelled frame and are left out"
        return found, text


class Planes:
    """Masks (T,)K,H,W with a plane per object. The first `background` planes may be no objects."""

    def __init__(self, background: int) -> None:
        self._background, self._all_covered = background, True
        self._objects = Counter[tuple[int, int]]()  # By used planes among the first, and the rest.

    def add(self, pieces: Iterable[Array]) -> None:
        used: Any = np.zeros(1, bool)
        for piece in pieces:
            planes = piece[..., 0] if piece.shape[-1] == 1 else piece
            if planes.dtype.kind == "f" and (planes != planes.round()).any():
                raise DataError("it holds fractions, so it is not clear which planes are empty")
            used = used | planes.any(axis=(*range(planes.ndim - 3), -2, -1))
            self._all_covered = self._all_covered and bool(planes.any(axis=-3).all())
        self._objects[int(used[: self._background].sum()), int(used[self._background :].sum())] += 1

    def merge(self, other: "Planes") -> None:
        self._all_covered &= other._all_covered
        self._objects.update(other._objects)

    def objects(self) -> tuple[Counter[int], str]:
        """The samples by their number of objects, and how those were counted."""
        found, text = Counter[int](), "its planes that are not empty"
        for (first, rest), samples in self._objects.items():
            found[rest + (0 if self._all_covered else first)] += samples
        if not (self._all_covered and self._background):
            return found, f"{text}; no plane is taken for the background"
        which = "first is" if self._background == 1 else f"first {self._background} are"
        return found, f"{text}; they cover every pixel, so the {which} taken for the background"

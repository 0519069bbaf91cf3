"""Cuts episodes into windows, in which each field has its own steps around the current one."""

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from ocl_data.errors import (
    ConfigError,
    DataError,
    MissingFieldError,
    require_choice,
    require_count,
    require_known,
    require_positive,
    suggest,
)
from ocl_data.plan.items import Items
from ocl_data.steps.base import FieldFrames, Finish, Transform, get_field
from ocl_data.steps.effect import Effect
from ocl_data.steps.fields import FieldInfo, Fields
from ocl_data.steps.pipe import Pipe
from ocl_data.steps.stored_fields import StoredFields
from ocl_data.transforms.slicer import with_videos
from ocl_data.types import Array, Sample, names

Lengths = Mapping[str, int]  # The steps that each field has in one episode.
_STREAM_EPISODES = 4  # Whose windows a streamed epoch shuffles together. They are held decoded.
_FARTHEST, _MOST_OFFSETS = 1 << 31, 1 << 20


def _nested(given: Any) -> Any:
    """As plain lists. A config has no `range`, so it may write one as {start, stop, step}."""
    if isinstance(given, Mapping):
        require_known("A range of offsets", given, ("start", "stop", "step"))
        given = range(given.get("start", 0), given["stop"], given.get("step", 1))
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, Sequence) and not isinstance(given, str | bytes):
        if len(given) > _MOST_OFFSETS:
            raise ConfigError(
                f"A window has at most {_MOST_OFFSETS:,} offsets, not {len(given):,}."
            )
        return list(map(_nested, given))
    if type(given) is not int or abs(given) >= _FARTHEST:
        raise ValueError(given)
    return given


class _Offsets:
    """One field's offsets.

    Attributes:
        flat: All of them, in C order.
        places: The position of each among `flat`, in the shape that they were given in.
    """

    def __init__(self, field: str, given: Any) -> None:
        try:
            array = np.array(_nested(given), np.int64)
        except ConfigError:
            raise
        except (KeyError, OverflowError, TypeError, ValueError):
            array = np.zeros(0, np.int64)
        if not array.size:
            raise ConfigError(
                f"The offsets of {field!r} are {given!r}. Give whole numbers of steps: one, a list "
                "such as [-2, 0], lists of one length, or a range, which a config writes as "
                "{start: 0, stop: 8}. For seconds, multiply by the frame rate and round."
            )
        self.flat: list[int] = array.ravel().tolist()
        self.places = np.arange(array.size).reshape(array.shape)
        self.low, self.high = min(self.flat), max(self.flat)
        self.is_current = not array.ndim and not self.low

    def frames(self, frame: int, length: int) -> list[int]:
        """The steps to take at this frame. Those outside the episode are its first or last."""
        if frame + self.low >= 0 and frame + self.high < length:
            return [frame + offset for offset in self.flat]
        return [min(max(frame + offset, 0), length - 1) for offset in self.flat]

    def padding(self, frame: int, length: int) -> Array:
        if frame + self.low >= 0 and frame + self.high < length:
            return np.zeros(self.places.shape, bool)
        outside = [not 0 <= frame + offset < length for offset in self.flat]
        return np.array(outside).reshape(self.places.shape)

    def shaped(self, taken: Any) -> Any:
        """From an entry for each of `flat`, to the shape of the offsets."""
        if not self.places.ndim:
            return str(taken[0]) if isinstance(taken[0], np.str_) else taken[0]
        if self.places.ndim == 1:
            return taken
        return _entries(taken, self.places.tolist()) if type(taken) is list else taken[self.places]


_CURRENT = _Offsets("", 0)


def _entries(values: Sequence[Any], places: Any) -> Any:
    return values[places] if isinstance(places, int) else [_entries(values, n) for n in places]


def _taken(value: Any, frames: list[int]) -> Any:
    """A copy of some steps. A list of numbers or arrays becomes an array, as it would be stored."""
    if not isinstance(value, list | tuple):
        return value[frames]
    entries = [value[frame] for frame in frames]
    if isinstance(entries[0], torch.Tensor):
        return torch.stack(entries)
    return entries if isinstance(entries[0], str | bytes | Mapping) else np.array(entries)


def _length(value: Any) -> int | None:
    """None for a value that has no axis of steps."""
    has_steps = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return len(value) if has_steps else None


def _is_read_unasked(info: FieldInfo) -> bool:
    """LIBERO's `states` have another size in each scene, so no batch could hold them."""
    varies = info.holds("array") and info.stored_axes == 1 and info.stored_last_axis is None
    return not (info.in_column or varies) and bool(info.per_frame or info.holds("text"))


class Windows(Transform):
    """A sample for every `step`-th frame of each episode, keyed `{episode}_{frame}`.

    Per-frame fields that are read and have no offsets give the current frame. Fields may differ in
    length, as T+1 observations and T actions do. Windows then stand at the frames that all fields
    have, and offsets reach to the end of their own field.

    Args:
        offsets: Field to steps from the current frame, such as `[-2, 0]` or `range(8)`. The field
            gets their shape in place of its first axis, so nested lists give several axes, and a
            single number gives none. A config writes a range as `{start: 0, stop: 8}`.
        edges: "pad" repeats the first or last step, and `{field}_padding` is true there, in the
            shape of the offsets. "drop" keeps only whole windows, and adds no such field.
        step: Windows stand at its multiples.
        others: Further fields to read. None stands for every text and every per-frame field, but
            for those in columns, and for vectors whose size differs between episodes.
        whole: Fields to read, and to leave uncut.
    """

    def __init__(
        self,
        offsets: Mapping[str, Any] | None,
        edges: Literal["pad", "drop"] = "pad",
        step: int = 1,
        others: Sequence[str] | None = (),
        whole: Sequence[str] = (),
    ) -> None:
        require_choice("edges", edges, ("pad", "drop"))
        require_count(step=step)
        require_positive(step=step)
        if not isinstance(offsets, Mapping | None):
            raise ConfigError(f"`offsets` maps each field to its offsets, unlike {offsets!r}.")
        given = {str(field): one for field, one in (offsets or {}).items() if one is not None}
        self.offsets, self.edges, self.step = given, edges, step or 1
        self.others, self.whole = None if others is None else names(others), names(whole)
        if both := [field for field in self.whole if field in given]:
            raise ConfigError(f"{both[0]!r} is in `offsets` and in `whole`. Remove it from one.")
        self.fields = tuple(given)
        self._cut = {field: _Offsets(field, one) for field, one in given.items()}
        moved = [field for field, one in self._cut.items() if not one.is_current]
        self._padding = {field: f"{field}_padding" for field in moved if edges == "pad"}
        self._optional = (*(self.others or ()), *self.whole)
        self._settled = {*given, *self.whole}  # Whether these are to be cut is known.

    def for_fields(self, fields: Fields) -> "Windows":
        if absent := [field for field in (*self.fields, *self._optional) if fields.lacks(field)]:
            named = "There are offsets for" if absent[0] in self.fields else "Windows is to read"
            raise MissingFieldError(
                f"{named} {absent[0]!r}, which is no field of the split. It has "
                f"{fields.described()}.{suggest(absent[0], fields)}"
            )
        step = copy.copy(self)
        if self.others is None:
            step._optional = (*(n for n, i in fields.items() if _is_read_unasked(i)), *self.whole)
        read = {n: i for n, i in fields.items() if i.read or n in step._optional}
        current = [n for n, info in read.items() if info.per_frame and n not in self._settled]
        step._cut = self._cut | dict.fromkeys(current, _CURRENT)
        step._settled = self._settled | {n for n, i in read.items() if i.per_frame is not None}
        return step

    def effect(self) -> Effect:
        padding = {name: self._cut[field].places.ndim for field, name in self._padding.items()}
        axes = {field: one.places.ndim for field, one in self._cut.items()} | padding
        return Effect(
            reads=tuple(dict.fromkeys([*self._cut, *self._optional])),
            writes=("__key__", *axes),
            draws=False,
            keeps_results=False,
            moves_pixels=False,
            kinds=dict.fromkeys(padding, "array"),
            per_frame={field: count > 0 for field, count in axes.items()},
            frame_axes={field: count for field, count in axes.items() if count > 1},
            screen=self._screened,
            only_cuts=True,
        )

    def _places(self, lengths: Lengths) -> range:
        """The frames at which an episode's windows stand."""
        first, end = 0, min(lengths.values())
        if self.edges == "drop":
            first = max(0, *(-self._cut[field].low for field in lengths))
            end = min(end, *(length - self._cut[field].high for field, length in lengths.items()))
        return range(first + -first % self.step, end, self.step)

    def _frames(self, lengths: Lengths, frame: int) -> dict[str, list[int]]:
        return {field: self._cut[field].frames(frame, length) for field, length in lengths.items()}

    def _window(self, lengths: Lengths, frame: int, taken: Sample) -> Sample:
        """From a sample whose fields hold their `_frames`."""
        self._check_others(taken, lengths)
        made = dict(taken, __key__=f"{taken['__key__']}_{frame}")
        for field in lengths:
            made[field] = self._cut[field].shaped(taken[field])
        for field, name in self._padding.items():
            made[name] = self._cut[field].padding(frame, lengths[field])
        return made

    def _check_others(self, sample: Sample, lengths: Lengths) -> None:
        for field, name in self._padding.items():
            if name in sample:
                raise ConfigError(f"The padding of {field!r} would replace {name!r}. Rename that.")
        for field in sample.keys() - self._settled:
            length = _length(sample[field])
            if length is not None and any(abs(length - n) <= 1 for n in lengths.values()):
                raise ConfigError(
                    f"{field!r} of the episode {sample['__key__']!r} has {length} entries, as if "
                    "one for each step, but the data does not say so. Give it the offset 0 for "
                    "the current step, or name it in `whole` to leave it uncut."
                )

    def _require_fields(self) -> None:
        if not self._cut:
            raise ConfigError(
                "Windows has no field to cut, as none that is read is stored per frame. Name them "
                "in `offsets`, as in `windows.offsets={action:[0,1]}` with recipe=basic_episodes."
            )

    def plan(self, items: Items, stored: StoredFields) -> FieldFrames:
        self._require_fields()
        return FieldFrames(tuple(self._cut), self._choose, self._count)

    def _count(self, lengths: Lengths) -> int:
        return len(self._places(lengths))

    def _choose(self, lengths: Lengths, slot: int) -> tuple[dict[str, list[int]], Finish]:
        frame = self._places(lengths)[slot]
        return self._frames(lengths, frame), functools.partial(self._window, lengths, frame)

    def _lengths(self, episode: Sample) -> Lengths:
        lengths = {}
        for field in (field for field in self._cut if field in episode or field in self.fields):
            if (length := _length(value := get_field(episode, field))) is None:
                raise DataError(
                    f"{field!r} of the episode {episode['__key__']!r} is one "
                    f"{type(value).__name__}, with no entry for each step. Give it no offsets."
                )
            lengths[field] = length
        if not lengths:
            raise DataError(f"The episode {episode['__key__']!r} has none of {list(self._cut)}.")
        return lengths

    def _screened(self, episode: Sample) -> Sample:
        self._lengths(episode := with_videos(episode, tuple(self._cut)))
        return episode

    def _of_episodes(self, episodes: list[Sample]) -> Iterator[Sample]:
        """A window is cut only when its turn comes, so that shuffling holds no copies."""
        opened = [(one, self._lengths(one)) for one in map(self._screened, episodes)]
        places = [(*pair, frame) for pair in opened for frame in self._places(pair[1])]
        for episode, lengths, frame in Pipe(places).shuffle(len(places) or 1):
            frames = self._frames(lengths, frame)
            taken = {field: _taken(episode[field], numbers) for field, numbers in frames.items()}
            yield self._window(lengths, frame, episode | taken)

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        self._require_fields()
        return Pipe(input_pipe).batch(_STREAM_EPISODES).flatmap(self._of_episodes)

    def __repr__(self) -> str:
        return f"Windows({self.offsets}, edges={self.edges!r}, step={self.step})"

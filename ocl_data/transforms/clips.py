"""Steps that cut videos into clips, which may start at any frame."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ocl_data.errors import ConfigError, DataError, require_choice, require_count, require_positive
from ocl_data.plan.items import Items
from ocl_data.plan.seeds import derive_seed, permute
from ocl_data.steps.base import Finish, Frames, get_field
from ocl_data.steps.effect import Effect
from ocl_data.steps.fields import Fields
from ocl_data.steps.stored_fields import StoredFields
from ocl_data.transforms.slicer import Slicer, take
from ocl_data.types import Sample, names

_STREAM_BUFFER = 64  # Clips are large, so a streamed epoch shuffles few of them at once.


def _require_one_length(lengths: Mapping[str, int]) -> None:
    if len(set(lengths.values())) > 1:
        raise DataError(
            f"Its fields have different numbers of frames, {lengths}, so their clips would "
            "not match. Cut only fields that have one entry for each frame, and name the others in "
            "`whole`, as in `clips.whole=[NAME]` with recipe=basic_video."
        )


class _Clips(Slicer):
    """A clip is keyed `{key}_{first frame}`, and `frame_index` holds its frames' numbers."""

    def __init__(
        self,
        n_frames: int | None,
        fields: Sequence[str],
        optional: Sequence[str],
        whole: Sequence[str],
        stride: int,
        pads: bool,
        buffer: int,
    ) -> None:
        super().__init__(fields, 0, buffer)
        require_count(n_frames=n_frames, stride=stride)
        require_positive(n_frames=n_frames, stride=stride)
        self.n_frames, self.stride, self._pads = n_frames, stride, pads
        self.whole = names(whole)
        if both := [field for field in self.whole if field in self.fields]:
            raise ConfigError(f"{both[0]!r} is in `fields` and in `whole`. Remove it from one.")
        self.optional = tuple(f for f in names(optional) if f not in (*self.fields, *self.whole))

    def for_fields(self, fields: Fields) -> "_Clips":
        named = (*self.fields, *self.optional, *self.whole)
        others = {name: info for name, info in fields.items() if info.read and name not in named}
        for name, info in others.items():
            if not info.per_frame and info.kind and info.kind.of in self.fields:
                raise ConfigError(
                    f"{name!r} moves with the video {info.kind.of!r}, but is not stored per frame. "
                    "Name it in `optional` to cut it with the clip, or in `whole` to leave it. "
                    f"With recipe=basic_video, add it to `clips.optional` or `clips.whole`."
                )
        if not (per_frame := [name for name, info in others.items() if info.per_frame]):
            return self
        step = copy.copy(self)
        step.optional = (*self.optional, *per_frame)
        return step

    def _to_cut(self, sample: Sample) -> Sequence[str]:
        return *self.fields, *(field for field in self.optional if field in sample)

    def _starts(self, length: int) -> int:
        """The number of frames at which a whole clip can start."""
        return max(length - ((self.n_frames or 1) - 1) * self.stride, 0)

    def _from(self, start: int, length: int) -> tuple[int, range]:
        return start, range(start, length, self.stride)[: self.n_frames]

    def _with_videos(self, sample: Sample) -> Sample:
        sample = super()._with_videos(sample)
        _require_one_length({f: len(get_field(sample, f)) for f in self._to_cut(sample)})
        return sample

    def _finished(self, clip: Sample, label: int) -> Sample:
        count = len(clip[self.fields[0]])
        places = np.arange(self.n_frames or count if self._pads else count, dtype=np.int64)
        kept = np.minimum(places, count - 1)
        cut, made = self._to_cut(clip), dict[str, Any]()
        if len(places) > count:
            for field in cut:
                value = clip[field]
                made[field] = [value[n] for n in kept] if isinstance(value, list) else value[kept]
        if self._pads:
            earlier = clip["padding"][kept] if "padding" in cut else False
            made["padding"] = earlier | (places >= count)
        if "frame_index" not in cut:  # Else it is that of an earlier step, cut in turn.
            made["frame_index"] = label + self.stride * kept
        return clip | made

    def effect(self) -> Effect:
        reads = (*self.fields, *self.optional)
        padding = ["padding"] if self._pads else []
        writes = ("__key__", *reads, "frame_index", *padding)
        per_frame = dict.fromkeys([*reads, *padding], True)
        return replace(super().effect(), reads=reads, writes=writes, per_frame=per_frame)

    def plan(self, items: Items, stored: StoredFields) -> Frames:
        """An optional field that not every video has stored is read whole, and then cut."""
        late = [field for field in self.optional if stored.measure(field, len) is None]
        fields = [field for field in (*self.fields, *self.optional) if field not in late]
        return Frames(fields, functools.partial(self._choose_beside, late), self.count)

    def _choose_beside(
        self, late: Sequence[str], key: str, length: int, slot: int, seed: int
    ) -> tuple[range, Finish]:
        frames, finish = self._choose(key, length, slot, seed)

        def finish_all(clip: Sample) -> Sample:
            found = {field: clip[field] for field in late if field in clip}
            _require_one_length({self.fields[0]: length} | {f: len(v) for f, v in found.items()})
            return finish(clip | {f: take(value, frames, 0, True) for f, value in found.items()})

        return frames, finish_all


class SampleClips(_Clips):
    """Clips from random starts, drawn anew in each training epoch.

    Args:
        n_frames: Frames in a clip.
        fields: The video, and all that has one entry for each of its frames, such as masks.
        stride: From one frame of a clip to the next.
        clips_per_video: Their starts differ, as long as the video has enough of them.
        short: What to do with a video that is shorter than a clip. "pad" repeats its last
            frame, and gives every clip the field `padding`, which is true for those repeats.
        optional: Further fields, which are read and cut if a video has them.
        step: Starts are multiples of this.
        whole: Per-frame fields to leave uncut. All others that are read are cut too.
    """

    effect = _Clips.effect

    def __init__(
        self,
        n_frames: int,
        fields: Sequence[str],
        stride: int = 1,
        clips_per_video: int = 1,
        short: Literal["error", "skip", "pad"] = "error",
        optional: Sequence[str] = (),
        step: int = 1,
        whole: Sequence[str] = (),
    ) -> None:
        require_choice("short", short, ("error", "skip", "pad"))
        require_count(clips_per_video=clips_per_video, step=step)
        require_positive(clips_per_video=clips_per_video, step=step)
        if n_frames is None:
            raise ConfigError("`n_frames` must be a number. `SplitClips` can give whole videos.")
        buffer = _STREAM_BUFFER if clips_per_video > 1 else 1
        super().__init__(n_frames, fields, optional, whole, stride, short == "pad", buffer)
        self.clips_per_video, self.short, self.step = clips_per_video, short, step

    def count(self, length: int) -> int:
        if self._starts(length) or (self._pads and length):
            return self.clips_per_video
        if self.short == "skip":
            return 0
        raise ConfigError(
            f"{self.fields[0]!r} has {length} frames, too few for {self.n_frames} that are "
            f"{self.stride} apart. Ask for fewer, or set `short` to 'skip' or 'pad', as in "
            "`clips.short=pad` with recipe=basic_video."
        )

    def piece(self, key: str, length: int, slot: int, seed: int) -> tuple[int, range]:
        starts = range(0, max(self._starts(length), 1), self.step or 1)
        count, drawn = len(starts), derive_seed(seed, "start")
        if self.clips_per_video == 1:  # A permutation takes time that grows with the video.
            return self._from(starts[drawn % count], length)
        return self._from(starts[permute(np.array([slot % count]), count, drawn)[0]], length)


class SplitClips(_Clips):
    """Every clip of a video, in order.

    Args:
        n_frames: Frames in a clip. None makes one clip of the whole video.
        fields: The video, and all that has one entry for each of its frames, such as masks.
        stride: From one frame of a clip to the next.
        step: From one clip's start to the next's. By default, they lie back to back.
        remainder: What to do with frames after the last whole clip. "keep" makes a shorter clip.
            "pad" fills it with its last frame, and gives every clip the field `padding`, which
            is true for those repeats.
        optional: Further fields, which are read and cut if a video has them.
        whole: Per-frame fields to leave uncut. All others that are read are cut too.
    """

    effect = _Clips.effect

    def __init__(
        self,
        n_frames: int | None,
        fields: Sequence[str],
        stride: int = 1,
        step: int | None = None,
        remainder: Literal["drop", "keep", "pad"] = "drop",
        optional: Sequence[str] = (),
        whole: Sequence[str] = (),
    ) -> None:
        require_choice("remainder", remainder, ("drop", "keep", "pad"))
        require_count(step=step)
        require_positive(step=step)
        if n_frames is None and step is not None:
            raise ConfigError("A whole video is one clip, so it has no `step`. Give `n_frames`.")
        buffer = _STREAM_BUFFER if n_frames else 1
        super().__init__(n_frames, fields, optional, whole, stride, remainder == "pad", buffer)
        self.step, self.remainder = step, remainder

    @property
    def _distance(self) -> int:
        return self.step or (self.n_frames or 1) * self.stride

    def count(self, length: int) -> int:
        if self.n_frames is None:
            return min(length, 1)
        whole = range(0, self._starts(length), self._distance)
        reaches_end = bool(whole) and whole[-1] == whole.stop - 1
        is_left = not reaches_end and len(whole) * self._distance < length
        return len(whole) + (is_left and self.remainder != "drop")

    def piece(self, key: str, length: int, slot: int, seed: int) -> tuple[int, range]:
        return self._from(slot * self._distance, length)

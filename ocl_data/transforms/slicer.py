"""The base of steps that cut a video into frames or clips, and read only those if planned."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ocl_data.errors import ConfigError, DataError
from ocl_data.plan.items import Items
from ocl_data.shards.codecs import video_codec
from ocl_data.steps.base import Finish, Frames, Transform, get_field
from ocl_data.steps.context import current
from ocl_data.steps.effect import Effect
from ocl_data.steps.pipe import Pipe
from ocl_data.steps.stored_fields import StoredFields
from ocl_data.types import Sample, names


def take(value: Any, frames: range, dim: int, keeps_axis: bool) -> Any:
    """A copy of some entries along an axis."""
    if isinstance(value, list):
        return [value[frame] for frame in frames] if keeps_axis else value[frames.start]
    chosen: int | slice | list[int]
    if not keeps_axis:
        chosen = frames.start
    elif frames and frames.start >= 0 and frames.step > 0:
        chosen = slice(frames.start, frames.stop, frames.step)
    else:  # A slice cannot cross from negative indices to others, nor reverse a tensor.
        chosen = list(frames)
    part = value[(slice(None),) * (dim % value.ndim) + (chosen,)]
    return part.clone() if isinstance(part, torch.Tensor) else part.copy()


def length_of(value: Any, dim: int) -> int:
    return len(value) if isinstance(value, list) and not dim else int(value.shape[dim])


def with_videos(sample: Sample, fields: Sequence[str]) -> Sample:
    """A video file without a packet table comes as bytes, under a name such as `video.mp4`."""
    made, absent = dict(sample), set(fields).difference(sample)
    for name, data in sample.items() if absent else ():
        if isinstance(data, bytes) and (video := video_codec(name)) and video.field in absent:
            from ocl_data.video.frames import LazyVideo

            try:
                made[video.field] = LazyVideo(made.pop(name))
            except DataError as error:
                raise DataError(f"Cannot decode the video {name!r}: {error}.") from error
    return made


class Slicer(Transform):
    """Makes `count` samples of each input, keyed `{key}_{label}`.

    A subclass may override `count`, `piece` and `cut`. An overridden `cut` is always given the
    whole video, so the whole of it is read for each sample.
    """

    keeps_axis = True

    def __init__(self, fields: Sequence[str], dim: int, shuffle_buffer_size: int) -> None:
        self.fields, self.dim = names(fields), dim
        self.shuffle_buffer_size = shuffle_buffer_size
        if not self.fields:
            raise ConfigError(f"{type(self).__name__} needs at least one field to cut.")

    @abstractmethod
    def count(self, length: int) -> int:
        """How many samples a video of this length gives. It depends on nothing else."""

    @abstractmethod
    def piece(self, key: str, length: int, slot: int, seed: int) -> tuple[int, range]:
        """The label and the frames of a video's sample number `slot`.

        The range may have any step, and negative indices count from the end. Take all randomness
        from `seed`.
        """

    def cut(self, sample: Sample, label: int, frames: range) -> Sample:
        """A sample of those frames, which owns its bytes and so keeps no video alive."""
        chosen = frames if self.keeps_axis else [frames.start]
        needed = max((max(frame + 1, -frame) for frame in chosen), default=0)
        made: dict[str, Any] = {"__key__": f"{sample['__key__']}_{label}"}
        for field in self._to_cut(sample):
            value = get_field(sample, field)
            if (length := length_of(value, self.dim)) < needed:
                raise ConfigError(
                    f"{field!r} has {length} entries along axis {self.dim}, too few "
                    f"for the frames {frames}. Slice only fields of one length, and within it."
                )
            made[field] = take(value, frames, self.dim, self.keeps_axis)
        return self._finished(sample | made, label)

    def _to_cut(self, sample: Sample) -> Sequence[str]:
        return self.fields

    def _finished(self, clip: Sample, label: int) -> Sample:
        return clip

    def _with_videos(self, sample: Sample) -> Sample:
        return with_videos(sample, self.fields)

    def _pieces(self, sample: Sample) -> Iterator[Sample]:
        sample = self._with_videos(sample)
        length, seed = length_of(get_field(sample, self.fields[0]), self.dim), current().next_seed()
        for slot in range(self.count(length)):
            yield self.cut(sample, *self.piece(str(sample["__key__"]), length, slot, seed))

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        return Pipe(input_pipe).flatmap(self._pieces).shuffle(max(self.shuffle_buffer_size, 1))

    def effect(self) -> Effect:
        on_frames = self.dim == 0
        return Effect(
            writes=("__key__", *self.fields),
            draws=False,
            keeps_results=False,
            moves_pixels="together",
            kinds={},
            per_frame=dict.fromkeys(self.fields, self.keeps_axis) if on_frames else None,
            screen=self._with_videos,
            only_cuts=on_frames,
        )

    def plan(self, items: Items, stored: StoredFields) -> Frames:
        return Frames(self.fields, self._choose, self.count, self.dim)

    def _choose(self, key: str, length: int, slot: int, seed: int) -> tuple[range, Finish]:
        """Read only the piece if that cannot change what `cut` makes of it, and else the video."""
        label, frames = self.piece(key, length, slot, seed)
        inside = frames and 0 <= frames[0] < length and 0 <= frames[-1] < length
        if inside and getattr(self.cut, "__func__", None) is Slicer.cut:
            return frames, lambda clip: self.cut(clip, label, range(len(frames)))
        return range(length), lambda video: self.cut(video, label, frames)

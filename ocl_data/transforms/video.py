"""OCLF's steps that decode a video file from its bytes. `clips.py` has faster ones."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ocl_data.errors import ConfigError, DataError, require_positive
from ocl_data.steps.base import OneToOne, get_field
from ocl_data.steps.effect import Effect
from ocl_data.steps.halves import Halves, key_of
from ocl_data.types import Array, Sample, names

_READER_OPTIONS = ("height", "width", "num_threads", "ctx")  # decord's `ctx` has no meaning here.
_MOST_STORED = 16 << 20  # Of a video's scaled frames, which are all read for each clip.


class VideoDecoder(OneToOne):
    """Replaces each video file by uint8 T,H,W,3, and lists its frames in `decoded_indices`.

    Args:
        fields: Undecoded videos, such as "video.mp4".
        stride: Keep every so many frames.
        split_extension: Name the result without the extension.
        video_reader_kwargs: `height` and `width` to scale while decoding, and `num_threads`.
    """

    def __init__(
        self,
        fields: str | Sequence[str],
        stride: int = 1,
        split_extension: bool = True,
        video_reader_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        require_positive(stride=stride)
        self.fields, self.stride, self.split_extension = names(fields), stride, split_extension
        self.video_reader_kwargs = dict(video_reader_kwargs or {})
        for name in self.video_reader_kwargs:
            if name not in _READER_OPTIONS:
                known = _READER_OPTIONS[:3]
                raise ConfigError(f"`video_reader_kwargs` takes {known}, not {name!r}.")

    def _choose(self, length: int) -> tuple[int | None, range]:
        """The label for the key, and the frames."""
        return None, range(0, length, self.stride)

    @property
    def _size(self) -> dict[str, int]:
        options = self.video_reader_kwargs
        return {side: n for side in ("height", "width") if (n := options.get(side, -1)) > 0}

    def _name(self, field: str) -> str:
        return (self.split_extension and field.rpartition(".")[0]) or field

    def effect(self) -> Effect:
        """As a rename, so that a later step that names the result does not have it read too."""
        made = {field: self._name(field) for field in self.fields}
        return Effect(
            renames={field: name for field, name in made.items() if field != name},
            draws=False,
            keeps_results=False,
            kinds=dict.fromkeys(made.values(), "image"),
            per_frame=dict.fromkeys(made.values(), True),
        )

    def _decoded(self, sample: Sample, field: str, choose: Callable[[int], range]) -> Array:
        from ocl_data.video.seeking import chosen_frames

        data, threads = get_field(sample, field), self.video_reader_kwargs.get("num_threads") or 1
        data = data.read() if hasattr(data, "read") else data
        try:
            return chosen_frames(data, choose, threads, **self._size)
        except DataError as error:
            raise DataError(f"Cannot decode the video {field!r}: {error}.") from error

    def apply(self, sample: Sample) -> Sample:
        made, chosen = dict(sample), list[tuple[int | None, range]]()

        def choose(length: int) -> range:
            """The first video decides for all."""
            chosen[:] = chosen or [self._choose(length)]
            return chosen[0][1]

        for field in self.fields:
            frames = self._decoded(sample, field, choose)
            del made[field]
            made[self._name(field)] = torch.from_numpy(frames)
        return _labelled(made, *chosen[0])

    def halves(self) -> Halves | None:
        """A short video that is scaled is stored whole."""
        if len(self.fields) > 1 or len(self._size) < 2:
            return None
        makes = (self._name(self.fields[0]),)
        key = key_of(**self._size)
        return Halves(key, self._all_frames, self._from_all, makes=makes, drops=self.fields)

    def _all_frames(self, sample: Sample) -> Sample:
        def all_of(length: int) -> range:
            if length * self._size["height"] * self._size["width"] * 3 > _MOST_STORED:
                raise ConfigError(
                    f"Its {length} frames are too many to read for each clip. `SampleClips` and "
                    "`SplitClips` read only a clip's frames."
                )
            return range(length)

        return {self._name(self.fields[0]): self._decoded(sample, self.fields[0], all_of)}

    def _from_all(self, sample: Sample) -> Sample:
        video = sample[name := self._name(self.fields[0])]
        label, numbers = self._choose(len(video))
        return _labelled(sample | {name: torch.from_numpy(video[list(numbers)])}, label, numbers)


def _labelled(sample: Sample, label: int | None, numbers: range) -> Sample:
    key = {} if label is None else {"__key__": f"{sample['__key__']}_{label}"}
    return sample | key | {"decoded_indices": list(numbers)}


class DecodeRandomWindow(VideoDecoder):
    """Decodes `n_consecutive_frames`, `stride` apart, from a random start s. Keyed `{key}_{s}`."""

    halves = VideoDecoder.halves

    def __init__(self, n_consecutive_frames: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_positive(n_consecutive_frames=n_consecutive_frames)
        self.n_consecutive_frames = n_consecutive_frames

    def effect(self) -> Effect:
        return replace(super().effect(), draws=True)

    def _draw(self, choices: int, length: int) -> int:
        if choices < 1:
            raise ConfigError(
                f"The video has {length} frames, too few for {self.n_consecutive_frames} that are "
                f"{self.stride} apart. Ask for fewer, or filter such videos out."
            )
        return random.randrange(choices)

    def _from(self, start: int) -> range:
        return range(start, start + self.n_consecutive_frames * self.stride, self.stride)

    def _choose(self, length: int) -> tuple[int | None, range]:
        start = self._draw(length - (self.n_consecutive_frames - 1) * self.stride, length)
        return start, self._from(start)


class DecodeRandomStridedWindow(DecodeRandomWindow):
    """Decodes a random one, j, of the back-to-back windows that fit. Keyed `{key}_{j}`."""

    effect, halves = DecodeRandomWindow.effect, VideoDecoder.halves

    def _choose(self, length: int) -> tuple[int | None, range]:
        span = self.n_consecutive_frames * self.stride
        number = self._draw(length // span, length)
        return number, self._from(number * span)

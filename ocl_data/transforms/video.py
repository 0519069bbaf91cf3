"""OCLF's steps that decode a video file from its bytes. `clips.py` has faster ones."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ocl_data.errors import ConfigError, DataError, require_positive
from ocl_data.steps.base import OneToOne, get_field
from ocl_data.steps.effect import Deterministic, Effect
from ocl_data.types import Sample, names

_READER_OPTIONS = ("height", "width", "num_threads", "ctx")  # decord's `ctx` has no meaning here.


class VideoDecoder(Deterministic, OneToOne):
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

    def apply(self, sample: Sample) -> Sample:
        from ocl_data.video.seeking import chosen_frames

        made, options = dict(sample), self.video_reader_kwargs
        size = {side: n for side in ("height", "width") if (n := options.get(side, -1)) > 0}
        chosen: list[tuple[int | None, range]] = []

        def choose(length: int) -> range:
            """The first video decides for all."""
            chosen[:] = chosen or [self._choose(length)]
            return chosen[0][1]

        for field in self.fields:
            data = get_field(sample, field)
            data = data.read() if hasattr(data, "read") else data
            try:
                frames = chosen_frames(data, choose, options.get("num_threads") or 1, **size)
            except DataError as error:
                raise DataError(f"Cannot decode the video {field!r}: {error}.") from error
            del made[field]
            name = (self.split_extension and field.rpartition(".")[0]) or field
            made[name] = torch.from_numpy(frames)
        [(label, numbers)] = chosen
        if label is not None:
            made["__key__"] = f"{sample['__key__']}_{label}"
        return made | {"decoded_indices": list(numbers)}


class DecodeRandomWindow(VideoDecoder):
    """Decodes `n_consecutive_frames`, `stride` apart, from a random start s. Keyed `{key}_{s}`."""

    def __init__(self, n_consecutive_frames: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_positive(n_consecutive_frames=n_consecutive_frames)
        self.n_consecutive_frames = n_consecutive_frames

    def effect(self) -> Effect:
        return Effect(keeps_results=False, kinds={})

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

    effect = DecodeRandomWindow.effect

    def _choose(self, length: int) -> tuple[int | None, range]:
        span = self.n_consecutive_frames * self.stride
        number = self._draw(length // span, length)
        return number, self._from(number * span)

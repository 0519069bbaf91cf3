"""Steps that decode video files with PyAV, seeking to the frames that they need."""

import bisect
import io
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ocl_data.effect import Deterministic, Effect
from ocl_data.errors import ConfigError, DataError, import_extra, require_positive
from ocl_data.transforms.base import OneToOne, get_field
from ocl_data.types import Sample, names

_READER_OPTIONS = ("height", "width", "num_threads", "ctx")  # decord's `ctx` has no meaning here.


class _Video:
    """A video file whose packets have been listed, which decodes nothing."""

    def __init__(self, container: Any, options: Mapping[str, Any]) -> None:
        self._container, self._options = container, options
        self._stream = container.streams.video[0]
        self._stream.codec_context.thread_count = options.get("num_threads") or 1
        packets = [p for p in container.demux(self._stream) if p.size]
        self._packets = packets
        shown = [p for p in packets if not p.is_discard]
        self._timed = all(p.pts is not None for p in packets)
        self._times = sorted(p.pts for p in shown) if self._timed else list(range(len(shown)))
        self._keyframes = [n for n, p in enumerate(packets) if p.is_keyframe and self._timed]

    def __len__(self) -> int:
        return len(self._times)

    def frames(self, numbers: range) -> torch.Tensor:
        if not numbers or numbers[-1] >= len(self):
            raise DataError(f"it has only {len(self)} frames")
        wanted = {self._times[number] for number in numbers}
        key_times = [self._packets[number].pts for number in self._keyframes]
        before = bisect.bisect_right(key_times, self._times[numbers[0]])
        size = {k: v for k in ("height", "width") if (v := self._options.get(k, -1)) > 0}
        found, count = [], 0
        for packet in [*self._packets[self._keyframes[before - 1] if before else 0 :], None]:
            for frame in self._stream.codec_context.decode(packet):
                if (frame.pts if self._timed else count) in wanted:
                    found.append(frame.to_ndarray(format="rgb24", **size))
                count += 1
            if len(found) >= len(wanted):
                return torch.from_numpy(np.stack(found))
        raise DataError(f"only {len(found)} of {len(wanted)} frames could be decoded")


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
        import_extra("av", "video")
        self.fields, self.stride, self.split_extension = names(fields), stride, split_extension
        self.video_reader_kwargs = dict(video_reader_kwargs or {})
        for name in set(self.video_reader_kwargs) - set(_READER_OPTIONS):
            raise ConfigError(f"`video_reader_kwargs` takes {_READER_OPTIONS[:3]}, not {name!r}.")

    def _choose(self, length: int) -> tuple[int | None, range]:
        """The label for the key, and the frames."""
        return None, range(0, length, self.stride)

    def apply(self, sample: Sample) -> Sample:
        av, made, chosen = import_extra("av", "video"), dict(sample), None
        for field in self.fields:
            data = get_field(sample, field)
            try:
                with av.open(data if hasattr(data, "read") else io.BytesIO(data)) as container:
                    video = _Video(container, self.video_reader_kwargs)
                    chosen = chosen or self._choose(len(video))
                    frames = video.frames(chosen[1])
            except (av.FFmpegError, IndexError, DataError) as error:
                raise DataError(f"Cannot decode the video {field!r}: {error}.") from error
            del made[field]
            made[(self.split_extension and field.rpartition(".")[0]) or field] = frames
        assert chosen is not None
        if chosen[0] is not None:
            made["__key__"] = f"{sample['__key__']}_{chosen[0]}"
        return made | {"decoded_indices": list(chosen[1])}


class DecodeRandomWindow(VideoDecoder):
    """Decodes `n_consecutive_frames`, `stride` apart, from a random start s. Keyed `{key}_{s}`."""

    def __init__(self, n_consecutive_frames: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_positive(n_consecutive_frames=n_consecutive_frames)
        self.n_consecutive_frames = n_consecutive_frames

    def effect(self) -> Effect:
        return Effect(keeps_results=False)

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

    def _choose(self, length: int) -> tuple[int | None, range]:
        span = self.n_consecutive_frames * self.stride
        number = self._draw(length // span, length)
        return number, self._from(number * span)

"""Steps for `derive` that store a small copy of a video, and of its masks."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ocl_data.errors import DataError
from ocl_data.shards.codecs import Blob, parse_layout
from ocl_data.steps.effect import Deterministic
from ocl_data.types import Array, Bytes, Sample


def _frames(value: Any) -> tuple[Iterable[Array], Array | None]:
    from ocl_data.convert.formats.frame_members import stored_frames  # It loads FFmpeg.

    value = Blob("video.mp4", value) if isinstance(value, Bytes) else value
    return stored_frames(value) if isinstance(value, Blob) else (np.asarray(value), None)


class ReencodeVideo(Deterministic):
    """Adds the field `key` as H.264 for fast clips, as `convert videos --reencode` stores it.

    Args:
        short_side: In pixels. A smaller video keeps its size.
        key: A video file, picture files, or uint8 T,H,W,3.
        target_key: The new field. `<target_key>_psnr` is its quality in dB.
        masks: The field holds ids T,H,W,... instead. They are resized to match, without loss.
    """

    def __init__(self, short_side: int, key: str, target_key: str, masks: bool = False) -> None:
        from ocl_data.video.encoding import require_short_side

        require_short_side(short_side, "`short_side`")
        self.short_side, self.key, self.target_key, self.masks = short_side, key, target_key, masks

    def _ids(self, value: Any) -> Blob:
        from ocl_data.convert.formats.frame_members import array_member
        from ocl_data.video.encoding import resized_ids

        shape = parse_layout(value.layout)[1] if isinstance(value, Blob) else np.shape(value)
        if len(shape) < 3 or shape[3:] not in ((), (1,)) or not shape[0]:
            raise DataError(f"{self.key!r} has the shape {list(shape)}, and ids are T,H,W,1.")
        small = (resized_ids(ids, self.short_side) for ids in _frames(value)[0])
        return array_member(self.target_key, small, shape[0])

    def __call__(self, sample: Sample) -> Sample:
        from ocl_data.video.encoding import reencode

        if self.masks:
            return sample | {self.target_key: self._ids(sample[self.key])}
        frames, times = _frames(sample[self.key])
        data, psnr = reencode(frames, self.short_side, times)
        return sample | {f"{self.target_key}.mp4": data, f"{self.target_key}_psnr": round(psnr, 2)}

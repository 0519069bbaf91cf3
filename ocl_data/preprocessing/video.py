"""Videos, optical flow and depth."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from ocl_data.errors import MissingFieldError
from ocl_data.steps.effect import Deterministic, Effect
from ocl_data.types import Array, Sample, names


class VideoToTensor(Deterministic):
    """T,H,W,C or T,H,W to a contiguous tensor T,C,H,W. uint8 becomes float from 0 to 1."""

    def __call__(self, video: Array | torch.Tensor) -> torch.Tensor:
        frames = video if isinstance(video, torch.Tensor) else torch.from_numpy(np.array(video))
        frames = (frames[..., None] if frames.ndim == 3 else frames).movedim(-1, -3).contiguous()
        return frames.to(torch.get_default_dtype()) / 255 if frames.dtype == torch.uint8 else frames


class ToSingleFrameVideo(Deterministic):
    """A tensor C,H,W to 1,C,H,W."""

    def effect(self) -> Effect:
        return replace(super().effect(), per_frame=True)

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        return image.unsqueeze(0)


class NormalizeVideo(Deterministic):
    """Subtracts `mean` from a tensor T,C,H,W and divides it by `std`."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean = torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1)
        self.std = torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1)

    def __call__(self, video: torch.Tensor) -> torch.Tensor:
        return (video - self.mean.to(video.device)) / self.std.to(video.device)


class FlowToTensor(Deterministic):
    """An array ...,H,W,2 to a float32 tensor ...,2,H,W, unscaled."""

    def __call__(self, flow: Array) -> torch.Tensor:
        return torch.from_numpy(np.moveaxis(flow, -1, -3).astype(np.float32, order="C"))


class Dequantize(Deterministic):
    """Turns MOVi's uint16 depth or flow into float32, by the ranges in the field `metadata`.

    Depth is the distance from the camera in scene units, and flow is (row, column) in pixels.
    The step that runs it must list `metadata` in its fields. Unless `keep_metadata`, it is dropped.
    """

    def __init__(self, fields: str | Iterable[str], keep_metadata: bool = False) -> None:
        self.fields, self.keep_metadata = names(fields), keep_metadata

    def __call__(self, sample: Sample) -> Sample:
        made = {k: v for k, v in sample.items() if k != "metadata" or self.keep_metadata}
        for name in self.fields:
            if f"{name}_range" not in sample.get("metadata", ()):
                raise MissingFieldError(
                    f"There is no range for {name!r} in `metadata`. Add `metadata` to the step's "
                    "`fields`, and convert it too."
                )
            low, high = sample["metadata"][f"{name}_range"]
            made[name] = (sample[name] / 65535 * (high - low) + low).astype(np.float32)
        return made

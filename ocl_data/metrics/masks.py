"""From slot masks and planes to ids, on the masks' device."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ocl_data.errors import ConfigError, require_choice
from ocl_data.metrics.enlarging import best_of_enlarged, first_best, is_worth_it
from ocl_data.types import Array

_CPU_VALUES = 1 << 20  # Worked on at once. More would not stay in the processor's cache.
_DEVICE_VALUES = 1 << 26


def chunks(frames: Tensor, values: int) -> Iterator[slice]:
    """As many frames at a time as suits their device, if each takes this many values."""
    step = max((_CPU_VALUES if frames.is_cpu else _DEVICE_VALUES) // max(values, 1), 1)
    return (slice(start, start + step) for start in range(0, len(frames), step))


def as_tensor(masks: Tensor | Array) -> Tensor:
    """Also of a mirrored array, which torch cannot view."""
    return masks if isinstance(masks, Tensor) else torch.tensor(np.ascontiguousarray(masks))


def value_range(slots: Tensor) -> tuple[float, float]:
    """The lowest and the highest value of floating-point slot masks, which must be finite."""
    lowest, highest = map(float, slots.detach().aminmax()) if slots.numel() else (0.0, 0.0)
    if not (math.isfinite(lowest) and math.isfinite(highest)):
        raise ConfigError("The slot masks hold NaN or infinity, so no slot is the best there.")
    return lowest, highest


def best_slots(frames: Tensor, size: Sequence[int], upsample: str) -> Tensor:
    """`slots_to_ids` of N,K,h,w, without its checks."""
    (height, width), count = size, frames.shape[1]
    dtype = torch.uint8 if count <= 255 else torch.int32
    ids = frames.new_empty((len(frames), height, width), dtype=dtype)
    for some in chunks(frames, count * height * width):
        planes = frames[some].detach().to(torch.float32, memory_format=torch.contiguous_format)
        if upsample == "bilinear" and is_worth_it(planes, height, width):
            for target, frame in zip(ids[some].numpy(), planes, strict=True):
                target[...] = best_of_enlarged(frame, height, width)
            continue
        if planes.shape[-2:] != (height, width):
            planes = interpolate(planes, (height, width), mode=upsample)
        ids[some] = first_best(planes)
    return ids


def slots_to_ids(slots: Tensor, size: Sequence[int], upsample: str = "bilinear") -> Tensor:
    """Soft masks ...,K,h,w to the number of the best slot at each pixel, ...,H,W.

    The masks are enlarged first, in float32, by "bilinear" or "nearest-exact". Of equal slots, the
    first wins. The result is uint8, or int32 for more than 255 slots.
    """
    require_choice("upsample", upsample, ("bilinear", "nearest-exact"))
    slots = as_tensor(slots)
    if slots.ndim < 3 or 0 in slots.shape[-3:]:
        raise ConfigError(f"Slot masks are ...,K,h,w, but these are {tuple(slots.shape)}.")
    if slots.is_floating_point():
        value_range(slots)
    ids = best_slots(slots.reshape(-1, *slots.shape[-3:]), size, upsample)
    return ids.view(*slots.shape[:-3], *size)


def planes_to_ids(planes: Tensor, background: bool | None = None) -> tuple[Tensor, Tensor]:
    """Planes ...,K,H,W to int32 ids ...,H,W, and a mask of the pixels that lie in several objects.

    Objects are numbered from 1, and a pixel in no object gets 0. The last plane keeps an overlap.

    Args:
        planes: A pixel lies in a plane where that is not 0.
        background: Whether plane 0 is the background, and no object. Without it, the background
            is what lies in no plane, so planes that cover every pixel are refused.
    """
    planes = as_tensor(planes)
    if planes.ndim < 3 or planes.shape[-1] == 1 < planes.shape[-2]:
        raise ConfigError(
            f"Planes are ...,K,H,W, but these are {tuple(planes.shape)}. Of stored masks, which "
            "end in an axis of 1, give `masks[..., 0]`."
        )
    if planes.is_floating_point() and planes.frac().any():
        raise ConfigError("These planes are soft masks. `slots_to_ids` makes ids of those.")
    ids = planes.new_zeros((*planes.shape[:-3], *planes.shape[-2:]), dtype=torch.int32)
    overlap = torch.zeros_like(ids, dtype=torch.bool)
    for number, plane in enumerate(planes.unbind(-3)[1 if background else 0 :], 1):
        inside = plane != 0
        overlap |= inside & (ids != 0)
        ids.masked_fill_(inside, number)
    if background is None:
        covered = (ids != 0).flatten(-2)
        if covered.any() and covered.all(-1).equal(covered.any(-1)):  # Empty maps may be padding.
            raise ConfigError(
                "These planes cover every pixel, so the first may be the background. Give "
                "`background=True` if it is, and `background=False` if it is an object."
            )
    return ids, overlap

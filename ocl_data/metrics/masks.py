"""From slot masks and planes to ids, and from ids to contingency tables, on the masks' device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ocl_data.errors import ConfigError, require_choice
from ocl_data.types import Array

_CPU_VALUES = 1 << 20  # Enlarged at once. More would not stay in the processor's cache.
_DEVICE_VALUES = 1 << 26
_DENSE_IDS = 1 << 10  # Larger ids are numbered anew, as a table has a row for every id.


def as_tensor(masks: Tensor | Array) -> Tensor:
    """Also of a mirrored array, which torch cannot view."""
    return masks if isinstance(masks, Tensor) else torch.tensor(np.ascontiguousarray(masks))


def _first_best(planes: Tensor) -> Tensor:
    """The argmax over K of N,K,H,W. On the CPU this is several times as fast as torch's."""
    count = planes.shape[1]
    if not planes.is_cpu or count > 255:
        return planes.argmax(1)
    ranks = torch.arange(count, 0, -1, dtype=torch.uint8).view(-1, 1, 1)
    is_best = planes.numpy() == planes.amax(1, keepdim=True).numpy()
    return count - torch.from_numpy(is_best).view(torch.uint8).mul_(ranks).amax(1)


def slots_to_ids(slots: Tensor, size: Sequence[int], upsample: str = "bilinear") -> Tensor:
    """Soft masks ...,K,h,w to the number of the best slot at each pixel, ...,H,W.

    The masks are enlarged first, in float32, by "bilinear" or "nearest-exact". Of equal slots, the
    first wins. The result is uint8, or int32 for more than 255 slots.
    """
    require_choice("upsample", upsample, ("bilinear", "nearest-exact"))
    slots = as_tensor(slots)
    if slots.ndim < 3 or 0 in slots.shape[-3:]:
        raise ConfigError(f"Slot masks are ...,K,h,w, but these are {tuple(slots.shape)}.")
    if slots.is_floating_point() and not slots.isfinite().all():
        raise ConfigError("The slot masks hold NaN or infinity, so no slot is the best there.")
    frames, (height, width) = slots.detach().reshape(-1, *slots.shape[-3:]), size
    dtype = torch.uint8 if frames.shape[1] <= 255 else torch.int32
    ids = frames.new_empty((len(frames), height, width), dtype=dtype)
    values = _CPU_VALUES if slots.is_cpu else _DEVICE_VALUES
    step = max(values // (frames.shape[1] * height * width), 1)
    for some, target in zip(frames.split(step), ids.split(step), strict=True):
        planes = some.to(torch.float32, memory_format=torch.contiguous_format)
        if planes.shape[-2:] != (height, width):
            planes = interpolate(planes, (height, width), mode=upsample)
        target.copy_(_first_best(planes))
    return ids.view(*slots.shape[:-3], height, width)


def planes_to_ids(planes: Tensor) -> tuple[Tensor, Tensor]:
    """Planes ...,K,H,W to int32 ids ...,H,W, and a mask of the pixels that lie in several planes.

    Plane j gets the id j + 1, and a pixel in no plane gets 0. The last plane keeps an overlap.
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
    for number, plane in enumerate((planes != 0).unbind(-3), 1):
        overlap |= plane & (ids != 0)
        ids.masked_fill_(plane, number)
    return ids, overlap


def numbered(ids: Tensor, name: str) -> tuple[Tensor, int]:
    """The same segments in the same order, with small ids, and a bound on those. 0 stays 0."""
    if ids.is_floating_point():
        raise ConfigError(
            f"{name} is {ids.dtype}, and must hold integer ids. `slots_to_ids` makes them of soft "
            "masks, and `planes_to_ids` of planes."
        )
    if ids.dtype != torch.uint8:
        ids = ids.long()
    lowest, highest = map(int, ids.aminmax()) if ids.numel() else (0, 0)
    if lowest < 0:
        raise ConfigError(f"{name} holds the id {lowest}. Mark pixels without a label as ignored.")
    if highest < _DENSE_IDS:
        return ids, highest + 1
    values, ranks = ids.unique(return_inverse=True)
    return ranks + (lowest > 0), len(values) + 1


def contingency(
    truth: Tensor, rows: int, predicted: Tensor, columns: int, ignore: Tensor | None
) -> Array:
    """Pixel counts N,2,rows,columns of ids N,P: of the pixels that count, then the ignored."""
    cells = 2 * rows * columns
    step = max((_CPU_VALUES if truth.is_cpu else _DEVICE_VALUES) // max(truth.shape[1], cells), 1)
    tables = []
    for start in range(0, max(len(truth), 1), step):
        some = slice(start, start + step)
        index = truth[some].to(torch.int32, copy=True)
        if ignore is not None:
            index.add_(ignore[some].view(torch.uint8), alpha=rows)
        index.mul_(columns).add_(predicted[some])
        index += torch.arange(len(index), dtype=torch.int32, device=index.device)[:, None] * cells
        tables.append(index.reshape(-1).bincount(minlength=len(index) * cells))
    return torch.cat(tables).view(-1, 2, rows, columns).cpu().numpy()

"""The little that ranks have to tell each other."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

_gloo: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def connected() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank_and_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if connected() else (0, 1)


def _group() -> Any:
    """A group on the CPU, so that asking never waits for the accelerator."""
    if dist.get_backend() == "gloo":
        return None
    if dist.group.WORLD not in _gloo:
        _gloo[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _gloo[dist.group.WORLD]


def gather(value: Any) -> list[Any]:
    """Every rank's value. All ranks must call it."""
    if not connected():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, _group())
    return values


def on_any(flag: bool) -> bool:
    """Whether the flag is set on any rank. All ranks must call it."""
    if not connected():
        return flag
    flags = torch.tensor([int(flag)], device="cpu")
    dist.all_reduce(flags, dist.ReduceOp.MAX, _group())
    return bool(flags.item())

"""The little that ranks have to tell each other, over the process group that training uses."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


def connected() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank_and_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if connected() else (0, 1)


def device_for(backend: str) -> str:
    """The CPU if the backend can send from there. NCCL needs this rank's current GPU."""
    devices = dist.BackendConfig(dist.Backend(backend)).get_device_backend_map()
    return "cpu" if "cpu" in devices else next(iter(devices))


def gather(value: Any) -> list[Any]:
    """Every rank's value. All ranks must call it."""
    if not connected():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_any(flag: bool) -> bool:
    """Whether the flag is set on any rank. All ranks must call it."""
    if not connected():
        return flag
    flags = torch.tensor([int(flag)], device=device_for(dist.get_backend()))
    dist.all_reduce(flags, dist.ReduceOp.MAX)
    return bool(flags.item())


def largest(numbers: Sequence[int]) -> list[int]:
    """At each place, the largest number that any rank has there. All ranks must call it."""
    found = torch.tensor(numbers, device=device_for(dist.get_backend()))
    dist.all_reduce(found, dist.ReduceOp.MAX)
    return found.tolist()


def broadcast(value: Any, process: int) -> Any:
    """That process's value. All ranks must call it."""
    values = [value]
    dist.broadcast_object_list(values, process)
    return values[0]

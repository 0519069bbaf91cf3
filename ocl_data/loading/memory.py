"""Shared memory for batches, reused only once nothing refers to it any more.

Each large tensor has a slab to itself, so keeping one tensor keeps no other alive. A slab is an
anonymous memory file: it does not count against `/dev/shm`, and it ends with its last user.
"""

import io
import math
import os
import pickle
import tempfile
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ocl_data.types import Array

_SHARED_FROM = 1 << 16  # Smaller tensors are cheaper to copy through the socket.
_SPARE_SLABS = 12
MAX_NEW_SLABS = 64  # In one message, which can carry only so many descriptors.


def _new_file(size: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("ocl_data-batch")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:  # Taking the memory now turns a later SIGBUS into an error here.
        getattr(os, "posix_fallocate", lambda fd, _, n: os.ftruncate(fd, n))(descriptor, 0, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _map(descriptor: int, size: int) -> Array:
    """Unlike `mmap.mmap`, this holds no descriptor, so any number of batches can be kept."""
    return torch.from_file(f"/dev/fd/{descriptor}", True, size, dtype=torch.uint8).numpy()


def _lend(memory: Array, size: int, on_release: Any, number: int) -> torch.Tensor:
    """Bytes of a slab. Every view and NumPy array of the tensor keeps `owner` alive."""
    owner = memory[:size]
    weakref.finalize(owner, on_release, number).atexit = False
    return torch.from_numpy(owner)


@dataclass
class _Slab:
    memory: Array
    descriptor: int | None  # Until the main process has it.
    users: int = 0


class Sender:
    """A worker's slabs."""

    def __init__(self) -> None:
        self._slabs: dict[int, _Slab] = {}
        self._by_address: dict[int, int] = {}
        self._released: deque[int] = deque()
        self._dropped: list[int] = []
        self._count = 0

    def release(self, numbers: Iterable[int]) -> None:
        self._released.extend(numbers)

    def _free_slab(self, size: int) -> int:
        while self._released:
            self._slabs[self._released.popleft()].users -= 1
        free = [number for number, slab in self._slabs.items() if not slab.users]
        fitting = [n for n in free if size <= len(self._slabs[n].memory) <= 2 * size]
        best = min(fitting, key=lambda number: len(self._slabs[number].memory), default=None)
        for number in [n for n in free if n != best][: -_SPARE_SLABS if fitting else -2]:
            self._drop(number)
        if best is None:
            step = 1 << size.bit_length() - 4  # Sizes within an eighth share their slabs.
            size = -(-size // step) * step
            descriptor, best = _new_file(size), self._count
            self._slabs[best] = _Slab(_map(descriptor, size), descriptor)
            self._by_address[self._slabs[best].memory.ctypes.data] = best
            self._count += 1
        self._slabs[best] = self._slabs.pop(best)  # The least recently used come first.
        return best

    def _drop(self, number: int) -> None:
        slab = self._slabs.pop(number)
        del self._by_address[slab.memory.ctypes.data]
        if slab.descriptor is None:
            self._dropped.append(number)
        else:
            os.close(slab.descriptor)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        unsent = sum(slab.descriptor is not None for slab in self._slabs.values())
        if size < _SHARED_FROM or unsent >= MAX_NEW_SLABS:
            return torch.empty(shape, dtype=dtype)
        try:
            number = self._free_slab(size)
        except OSError:  # No shared memory is left: the batch goes through the socket.
            return torch.empty(shape, dtype=dtype)
        self._slabs[number].users += 1
        lent = _lend(self._slabs[number].memory, size, self._released.append, number)
        return lent.view(dtype).view(shape)

    def pack(self, value: Any) -> tuple[bytes, list[int]]:
        """A message, and the descriptors that go with it. The caller closes them."""
        new: list[tuple[int, int]] = []
        descriptors: list[int] = []

        def describe(tensor: Any) -> Any:
            if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.is_sparse:
                return None
            tensor = tensor.detach()
            if tensor.untyped_storage().data_ptr() not in self._by_address:
                tensor = self.allocate(tensor.shape, tensor.dtype).copy_(tensor)
            number = self._by_address.get(tensor.untyped_storage().data_ptr())
            if number is None:
                data = bytearray(tensor.reshape(-1).view(torch.uint8).numpy().data)
                return data, tensor.dtype, (tuple(tensor.shape),)
            slab = self._slabs[number]
            slab.users += 1
            if slab.descriptor is not None:
                new.append((number, len(slab.memory)))
                descriptors.append(slab.descriptor)
                slab.descriptor = None
            layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
            return (number, tensor.untyped_storage().nbytes()), tensor.dtype, layout

        file = io.BytesIO()
        _Pickler(file, describe).dump(value)
        dropped, self._dropped = self._dropped, []
        return pickle.dumps((new, dropped)) + file.getbuffer(), descriptors


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, describe: Any) -> None:
        super().__init__(file, 5)
        self._describe = describe

    def persistent_id(self, value: Any) -> Any:
        return self._describe(value) if type(value) is torch.Tensor else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, rebuild: Any) -> None:
        super().__init__(file)
        self._rebuild = rebuild

    def persistent_load(self, description: Any) -> Any:
        return self._rebuild(*description)


class Receiver:
    """The main process's side of one worker's slabs."""

    def __init__(self) -> None:
        self._slabs: dict[int, Array] = {}
        self._released: deque[int] = deque()

    def take_released(self) -> list[int]:
        return [self._released.popleft() for _ in range(len(self._released))]

    def unpack(self, message: bytes | bytearray, descriptors: Sequence[int]) -> Any:
        file = io.BytesIO(message)
        new, dropped = pickle.load(file)
        for (number, size), descriptor in zip(new, descriptors, strict=True):
            self._slabs[number] = _map(descriptor, size)
        for number in dropped:
            del self._slabs[number]
        return _Unpickler(file, self._rebuild).load()

    def _rebuild(self, place: Any, dtype: torch.dtype, layout: Any) -> torch.Tensor:
        if isinstance(place, tuple):
            number, size = place
            lent = _lend(self._slabs[number], size, self._released.append, number)
            return lent.view(dtype).as_strided(*layout)
        if not place:
            return torch.empty(*layout, dtype=dtype)
        return torch.from_numpy(np.frombuffer(place, np.uint8)).view(dtype).view(*layout)

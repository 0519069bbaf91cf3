"""Shared memory for batches, reused only once nothing refers to it any more.

Each large tensor has a slab to itself, so keeping one tensor keeps no other alive. A slab is an
anonymous memory file: it does not count against `/dev/shm`, and it ends with its last user.
"""

import io
import math
import mmap
import os
import pickle
import socket
import tempfile
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch

from ocl_data.runtime.libc import map_pages
from ocl_data.types import Array

_SHARED_FROM = 1 << 16  # Smaller tensors are cheaper to copy through the socket.
_SPARE_SLABS = 12


def new_file(size: int) -> int:
    """Its pages take memory only once they are used."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("ocl_data-batch")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _map(descriptor: int, size: int) -> Array:
    """Unlike `mmap.mmap`, this holds no descriptor, so any number of batches can be kept."""
    try:
        return torch.from_file(f"/dev/fd/{descriptor}", True, size, dtype=torch.uint8).numpy()
    except RuntimeError as error:
        raise OSError(f"{error}. Check `ulimit -n` and `ulimit -v`") from None


def _lend(owner: Array, on_release: Any, number: int) -> torch.Tensor:
    """Bytes of a slab. Every view and NumPy array of the tensor keeps `owner` alive."""
    weakref.finalize(owner, on_release, number).atexit = False
    return torch.from_numpy(owner)


@dataclass
class _Slab:
    memory: Array
    users: int = 0
    mapped: int = 0

    def map(self, size: int, *, writing: bool) -> Array:
        if size > self.mapped:
            page = self.mapped - self.mapped % mmap.PAGESIZE
            map_pages(self.memory[page:size], writing=writing)
            self.mapped = size
        return self.memory[:size]


class Slabs:
    """Hands out tensors, and takes a slab back when the last reference to its tensor is gone."""

    def __init__(self) -> None:
        self._slabs: dict[int, _Slab] = {}
        self._released: deque[int] = deque()
        self._count = 0

    def _new(self, size: int) -> _Slab:
        return _Slab(np.empty(size, np.uint8), mapped=size)

    def _drop(self, number: int) -> None:
        del self._slabs[number]

    def _free_slab(self, size: int) -> int:
        while self._released:
            self._slabs[self._released.popleft()].users -= 1
        free = [number for number, slab in self._slabs.items() if not slab.users]
        fitting = [n for n in free if size <= len(self._slabs[n].memory) <= 8 * size]
        best = min(fitting, key=lambda n: abs(self._slabs[n].mapped - size), default=self._count)
        for number in [n for n in free if n != best][: -_SPARE_SLABS if fitting else -2]:
            self._drop(number)
        if not fitting:
            self._slabs[best] = self._new(2 * size)  # With room for a batch that is padded further.
            self._count += 1
        self._slabs[best] = self._slabs.pop(best)  # The least recently used come first.
        return best

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SHARED_FROM:
            return torch.empty(shape, dtype=dtype)
        try:
            number = self._free_slab(size)
        except OSError:  # No shared memory is to be had: the batch goes through the socket.
            return torch.empty(shape, dtype=dtype)
        slab = self._slabs[number]
        slab.users += 1
        lent = _lend(slab.map(size, writing=True), self._released.append, number)
        return lent.view(dtype).view(shape)


class Sender(Slabs):
    """A worker's slabs, which it shares with the main process.

    A slab's descriptor goes through the socket `files` as soon as the slab is made. If the system
    refuses that, there is no slab, and the tensor's bytes go into the message instead.
    """

    def __init__(self, files: socket.socket) -> None:
        super().__init__()
        files.setblocking(False)
        self._files = files
        self._made: list[tuple[int, int]] = []
        self._by_address: dict[int, int] = {}
        self._dropped: list[int] = []

    def release(self, numbers: Iterable[int]) -> None:
        self._released.extend(numbers)

    def _new(self, size: int) -> _Slab:
        descriptor = new_file(size)
        try:
            slab = _Slab(_map(descriptor, size))
            socket.send_fds(self._files, [b"."], [descriptor])
        finally:
            os.close(descriptor)
        self._made.append((self._count, size))
        self._by_address[slab.memory.ctypes.data] = self._count
        return slab

    def _drop(self, number: int) -> None:
        slab = self._slabs.pop(number)
        del self._by_address[slab.memory.ctypes.data]
        self._dropped.append(number)

    def pack(self, value: Any) -> bytes:
        used: list[_Slab] = []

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
            used.append(slab)
            layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
            return (number, tensor.untyped_storage().nbytes()), tensor.dtype, layout

        try:
            _Pickler(file := io.BytesIO(), describe).dump(value)
        except (pickle.PicklingError, AttributeError):  # A class that cannot be imported by name.
            for slab in used:
                slab.users -= 1
            _ByValuePickler(file := io.BytesIO(), describe).dump(value)
        changes, self._made, self._dropped = (self._made, self._dropped), [], []
        return pickle.dumps(changes) + file.getbuffer()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, describe: Any) -> None:
        super().__init__(file, 5)
        self._describe = describe

    def persistent_id(self, value: Any) -> Any:
        return self._describe(value) if type(value) is torch.Tensor else None


class _ByValuePickler(_Pickler, cloudpickle.Pickler):  # type: ignore[misc]
    """Slower, but it can send back a class that reached a spawned worker by value."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, rebuild: Any) -> None:
        super().__init__(file)
        self._rebuild = rebuild

    def persistent_load(self, description: Any) -> Any:
        return self._rebuild(*description)


class Receiver:
    """The main process's side of one worker's slabs."""

    def __init__(self, files: socket.socket) -> None:
        self._files = files
        self._slabs: dict[int, _Slab] = {}
        self._released: deque[int] = deque()

    def take_released(self) -> list[int]:
        return [self._released.popleft() for _ in range(len(self._released))]

    def close(self) -> None:
        self._files.close()

    def _next_slab(self, size: int) -> _Slab:
        if not (descriptors := socket.recv_fds(self._files, 1, 1)[1]):
            raise OSError("this process has too many open files. Raise `ulimit -n`")
        try:
            return _Slab(_map(descriptors[0], size))
        finally:
            os.close(descriptors[0])

    def unpack(self, message: bytes | bytearray) -> Any:
        file = io.BytesIO(message)
        new, dropped = pickle.load(file)
        for number, size in new:
            self._slabs[number] = self._next_slab(size)
        for number in dropped:
            del self._slabs[number]
        return _Unpickler(file, self._rebuild).load()

    def _rebuild(self, place: Any, dtype: torch.dtype, layout: Any) -> torch.Tensor:
        if isinstance(place, tuple):
            number, size = place
            memory = self._slabs[number].map(size, writing=False)
            return _lend(memory, self._released.append, number).view(dtype).as_strided(*layout)
        if not place:
            return torch.empty(*layout, dtype=dtype)
        return torch.from_numpy(np.frombuffer(place, np.uint8)).view(dtype).view(*layout)

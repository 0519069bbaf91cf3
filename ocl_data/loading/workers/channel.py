"""Whole messages over a stream socket."""

import socket
from collections.abc import Callable
from select import POLLIN, POLLOUT

# Called when a socket that does not block is not ready, with the event to wait for.
Idle = Callable[[int], None]


def send(channel: socket.socket, message: bytes, idle: Idle | None = None) -> None:
    rest = memoryview(len(message).to_bytes(8, "little") + message)
    while rest:
        try:
            rest = rest[channel.send(rest) :]
        except BlockingIOError:
            if idle is None:
                raise
            idle(POLLOUT)


def receive(channel: socket.socket, idle: Idle | None = None) -> bytearray:
    return _read(channel, int.from_bytes(_read(channel, 8, idle), "little"), idle)


def _read(channel: socket.socket, size: int, idle: Idle | None) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        try:
            if not (count := channel.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        except BlockingIOError:
            if idle is None:
                raise
            idle(POLLIN)
    return data

"""Whole messages over a stream socket."""

import socket
from collections.abc import Callable
from select import POLLIN, POLLOUT

# Called when a socket that does not block is not ready, with the event to wait for.
Idle = Callable[[int], None]


def send(channel: socket.socket, message: bytes, idle: Idle = lambda _: None) -> None:
    rest = memoryview(len(message).to_bytes(8, "little") + message)
    while rest:
        try:
            rest = rest[channel.send(rest) :]
        except BlockingIOError:
            idle(POLLOUT)


def receive(channel: socket.socket, idle: Idle = lambda _: None) -> bytearray:
    return _read(channel, int.from_bytes(_read(channel, 8, idle), "little"), idle)


def _read(channel: socket.socket, size: int, idle: Idle) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        try:
            if not (count := channel.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        except BlockingIOError:
            idle(POLLIN)
    return data

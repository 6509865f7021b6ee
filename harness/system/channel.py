"""Typed messages over a socket. Each is a frozen dataclass, sent as JSON behind its length, and never as a pickle."""

import json
import os
import select
import socket
import struct
from collections.abc import Sequence
from typing import TypeVar

from harness import limits
from harness.errors import UsageError
from harness.plain import from_plain, to_plain

M = TypeVar("M")
_LENGTH = struct.Struct("!I")


class Garbled(Exception):
    """The other side sent something that the protocol does not allow."""


def encode(message: object) -> bytes:
    body = json.dumps([type(message).__name__, to_plain(message)], separators=(",", ":")).encode()
    return _LENGTH.pack(len(body)) + body


def send(connection: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    data = encode(message)
    sent = socket.send_fds(connection, [data[:1]], descriptors) if descriptors else 0
    connection.sendall(data[sent:])


def readable(descriptors: Sequence[int], timeout_s: float | None) -> set[int]:
    """Those that have data or have been shut. Unlike `select`, `poll` takes descriptors above 1,023."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poll.poll(None if timeout_s is None else timeout_s * 1e3)}


class Decoder:
    """Reassembles messages from a stream of bytes."""

    def __init__(self, limit_bytes: int | None = limits.MESSAGE_BYTES) -> None:
        self._limit_bytes = limit_bytes
        self._pending = bytearray()

    def feed(self, data: bytes) -> None:
        self._pending += data

    @property
    def has_message(self) -> bool:
        is_framed = len(self._pending) >= _LENGTH.size
        return is_framed and len(self._pending) >= _LENGTH.size + _LENGTH.unpack_from(self._pending)[0]

    def pop(self, kinds: Sequence[type[M]]) -> M | None:
        """The next message, or None if it has not all come. Raises Garbled unless it is of one of `kinds`."""
        if len(self._pending) < _LENGTH.size:
            return None
        (size,) = _LENGTH.unpack_from(self._pending)
        if self._limit_bytes is not None and size > self._limit_bytes:
            raise Garbled(f"a message of {size} bytes, over the limit of {self._limit_bytes}")
        end = _LENGTH.size + size
        if len(self._pending) < end:
            return None
        body = self._pending[_LENGTH.size : end]
        del self._pending[:end]
        try:
            name, fields = json.loads(body)
            for kind in kinds:
                if kind.__name__ == name:
                    return from_plain(kind, fields)
        except (ValueError, TypeError, RecursionError, UsageError) as error:
            raise Garbled(f"a malformed message ({error})") from error
        raise Garbled("a message of a kind that was not asked for")


class Channel:
    """One end of the socket, which blocks without a timeout."""

    def __init__(self, connection: socket.socket, limit_bytes: int | None = None) -> None:
        self._connection = connection
        self._decoder = Decoder(limit_bytes)
        self.descriptors: list[int] = []  # open files that came with the messages
        self._enclosed: list[int] = []

    def send(self, message: object) -> None:
        send(self._connection, message, self._enclosed)
        while self._enclosed:
            os.close(self._enclosed.pop())

    def enclose(self, descriptor: int) -> None:
        """Hands an open file over with the next message."""
        self._enclosed.append(descriptor)

    def close(self) -> None:
        self._connection.close()

    def receive(self, kinds: Sequence[type[M]]) -> M | None:
        """The next message, or None once the other end has closed."""
        while (message := self._decoder.pop(kinds)) is None:
            data, descriptors, _, _ = socket.recv_fds(self._connection, 1 << 16, 4)
            if not data:
                return None
            self.descriptors += descriptors
            self._decoder.feed(data)
        return message

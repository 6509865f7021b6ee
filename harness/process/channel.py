"""JSON objects over a socket, each behind its length. Never a pickle, and never more than a fixed size."""

import json
import socket
import struct
from typing import Any

from harness import limits

Message = dict[str, Any]
_LENGTH = struct.Struct("!I")


class Garbled(Exception):
    """The other side sent something that the protocol does not allow."""


def encode(message: Message) -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode()
    return _LENGTH.pack(len(body)) + body


class Decoder:
    """Is fed bytes as they come, and yields whole messages."""

    def __init__(self, limit_bytes: int | None = limits.MESSAGE_BYTES) -> None:
        self._limit_bytes = limit_bytes
        self._pending = bytearray()

    def feed(self, data: bytes) -> None:
        self._pending += data

    def pop(self) -> Message | None:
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
            message = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise Garbled("a message that is not JSON") from error
        if not isinstance(message, dict):
            raise Garbled("a message that is not an object")
        return message


class Channel:
    """A child's end: it trusts its parent, and waits for it as long as it takes."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._decoder = Decoder(limit_bytes=None)

    def send(self, message: Message) -> None:
        self._connection.sendall(encode(message))

    def receive(self) -> Message | None:
        """None once the parent has hung up."""
        while (message := self._decoder.pop()) is None:
            if not (data := self._connection.recv(1 << 20)):
                return None
            self._decoder.feed(data)
        return message

"""A socket for signals whose moment matters. They are raw bytes, since making a typed message takes 100 us."""

import math
import socket
import time
from dataclasses import dataclass

_MOST_BYTES = 1 << 17


@dataclass(frozen=True)
class Signal:
    at_ns: int  # when it was seen
    data: bytes


class Line:
    def __init__(self, end: socket.socket) -> None:
        self._end, self.fileno, self.close = end, end.fileno, end.close
        self.awake_after_s = math.inf  # whoever waits for a signal stops sleeping then, to see it without delay

    @classmethod
    def pair(cls) -> tuple["Line", "Line"]:
        """The first end never blocks, so it may face a process that is not trusted."""
        first, second = socket.socketpair(type=socket.SOCK_SEQPACKET)
        first.setblocking(False)
        return cls(first), cls(second)

    def send(self, data: bytes = b".") -> None:
        try:  # noqa: SIM105 (`suppress` is slower)
            self._end.send(data or b".")
        except OSError:  # the other end is gone or does not listen, which shows on its channel
            pass

    def take(self) -> Signal:
        """The signal that is there."""
        at_ns = time.perf_counter_ns()
        try:
            return Signal(at_ns, self._end.recv(_MOST_BYTES))
        except OSError:
            return Signal(at_ns, b"")

    def wait(self, *, awake: bool) -> None:
        while True:
            try:
                self._end.recv(1, socket.MSG_DONTWAIT if awake else 0)
                return
            except BlockingIOError:
                continue

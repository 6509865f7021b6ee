"""A parent's end of a process that the fork server made. It assumes that the child may hang, flood, lie or die."""

import contextlib
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

from harness import limits
from harness.system import usage
from harness.system.channel import Decoder, encode, readable, send
from harness.system.line import Line, Signal

M = TypeVar("M")
FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGSTOP)  # as a rule
_POLL_S, _LEAST_SLEEP_S = 0.1, 0.001  # `poll` rounds up to whole milliseconds
_START_WAIT_S, _EXIT_WAIT_S = 600.0, 60.0  # the first start waits for torch to be imported


@dataclass(frozen=True)
class Exit:
    """How a process ended."""

    code: int | None  # negative for a signal; None if the fork server was lost before it could say

    @property
    def signal(self) -> int:
        return max(0, -(self.code or 0))

    def __str__(self) -> str:
        if self.signal:
            return f"was killed by signal {self.signal} ({signal.strsignal(self.signal)})"
        return "was ended" if self.code is None else f"exited with status {self.code}"


class Gone(Exception):
    """The child's process ended."""

    def __init__(self, ending: Exit) -> None:
        super().__init__(str(ending))
        self.exit = ending


class Overdue(Exception):
    """The child did not answer in time."""


class OverLimit(Exception):
    """The child used too much of something. The message names the limit."""


class Child:
    def __init__(
        self,
        server: socket.socket,
        request: object,
        *,
        is_trusted: bool = False,
        kept_bytes: int = limits.KEPT_PRINTED_BYTES,
    ) -> None:
        """Has the fork server at `server` start what `request` describes.

        Unless the child is trusted, its messages and what it prints are bounded.
        """
        self._connection, connection = socket.socketpair()
        self._status, status = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._output, output = os.pipe()
        self._facts, facts = socket.socketpair()
        self._facts.setblocking(False)
        self._fact_decoder = Decoder()
        self._decoder = Decoder(None if is_trusted else limits.MESSAGE_BYTES)
        self._is_trusted = is_trusted
        self._printed, self._printed_bytes, self._kept_bytes = bytearray(), 0, kept_bytes
        self.descriptor: int | None = None  # the first open file that the child has sent
        self._exit: Exit | None = None
        self._closing = threading.Lock()
        os.set_blocking(self._output, False)
        with connection, status, facts, open(output, "wb"):
            socket.send_fds(server, [encode(request)], [status.fileno(), connection.fileno(), output, facts.fileno()])
        if not (pid := readable([self._status.fileno()], _START_WAIT_S) and self._status.recv(32)):
            raise Gone(self.end())
        self.pid = int(pid)

    @property
    def printed(self) -> str:
        """The end of what the child wrote to standard output and error."""
        return self._printed.decode(errors="replace")

    def send(self, message: object, timeout_s: float | None = None, descriptors: Sequence[int] = ()) -> None:
        for descriptor in descriptors:
            usage.lend(self._facts, descriptor)
        try:
            self._connection.settimeout(None if timeout_s is None else max(timeout_s, 0.001))
            send(self._connection, message, descriptors)
        except TimeoutError as error:
            raise Overdue from error
        except OSError as error:
            raise Gone(self.end()) from error

    def receive(self, kinds: Sequence[type[M]], timeout_s: float = math.inf) -> M:
        """The next message, which must be of one of `kinds`. Raises Gone, Overdue, OverLimit or Garbled."""
        return cast(M, self.receive_or_signal(kinds, timeout_s, None))

    def receive_or_signal(self, kinds: Sequence[type[M]], timeout_s: float, line: Line | None) -> M | Signal:
        """The same, but whatever comes on `line` goes first."""
        started, awake_after_s = time.monotonic(), line.awake_after_s if line else math.inf
        descriptors = [
            self._connection.fileno(),
            self._output,
            self._status.fileno(),
            *([line.fileno()] if line else []),
        ]
        while True:
            waited_s = time.monotonic() - started
            is_awake = awake_after_s - _LEAST_SLEEP_S < waited_s < awake_after_s + _POLL_S
            asleep_s = _POLL_S if waited_s > awake_after_s else min(awake_after_s - waited_s - _LEAST_SLEEP_S, _POLL_S)
            ready = readable(descriptors, 0 if is_awake or self._decoder.has_message else asleep_s)
            if line and descriptors[-1] in ready:
                return line.take()
            if self._output in ready:
                self._drain()
            if self._connection.fileno() in ready and not self._decoder.has_message:
                self._decoder.feed(self._read())
            if (message := self._decoder.pop(kinds)) is not None:
                return message
            if self._status.fileno() in ready and self._connection.fileno() not in ready:
                raise Gone(self.end())
            if self._printed_bytes > limits.PRINTED_BYTES and not self._is_trusted:
                raise OverLimit(f"printed more than the limit of {limits.PRINTED_BYTES >> 20} MiB; print less")
            if time.monotonic() - started > timeout_s:
                raise Overdue

    def facts(self, kind: type[M]) -> list[M]:
        """New messages on the side channel, which only its first process holds, and not its descendants."""
        with contextlib.suppress(OSError):
            self._fact_decoder.feed(self._facts.recv(1 << 20))
        return list(iter(lambda: self._fact_decoder.pop([kind]), None))

    def wait(self, timeout_s: float) -> Exit:
        """Closes the connection, and lets the child end by itself. Raises Overdue."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + timeout_s
        while self._exit is None and not readable([self._status.fileno()], 0.01):
            self._drain()
            if time.monotonic() > deadline:
                raise Overdue
        return self.end()

    def interrupt(self) -> None:
        """Has the child killed, from any thread. Whoever waits for it gets Gone."""
        with self._closing, contextlib.suppress(OSError):
            self._status.shutdown(socket.SHUT_WR)

    def end(self) -> Exit:
        """Ends the child with all its descendants, and waits for that."""
        if self._exit is None:
            code = b""
            self.interrupt()
            with contextlib.suppress(OSError):
                self._status.settimeout(_EXIT_WAIT_S)
                code = self._status.recv(32)
            self._exit = Exit(int(code) if code else None)
            self._drain()
            with self._closing:
                self._status.close()
            self._connection.close()
            with contextlib.suppress(OSError):
                self._fact_decoder.feed(self._facts.recv(1 << 20))
            self._facts.close()
            for descriptor in filter(None, [self._output, self.descriptor]):
                os.close(descriptor)
            self.descriptor = None
        return self._exit

    def _read(self) -> bytes:
        with contextlib.suppress(OSError):
            data, descriptors, _, _ = socket.recv_fds(self._connection, 1 << 16, int(self.descriptor is None))
            self.descriptor = descriptors.pop() if descriptors else self.descriptor
            list(map(os.close, descriptors))
            if data:
                return data
        readable([self._status.fileno()], 1.0)  # let it finish dying, so that the status is its own
        raise Gone(self.end())

    def _drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._output, 1 << 20)
            self._printed_bytes += len(data)
            self._printed += data
            del self._printed[: -self._kept_bytes]

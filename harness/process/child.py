"""A parent's end of a judge or a worker. It assumes that the child may hang, flood, lie or die."""

import contextlib
import json
import os
import select
import signal
import socket
import time

import psutil

from harness import limits
from harness.process.channel import Decoder, Message, encode

_POLL_S = 0.1
_EXIT_WAIT_S = 60.0


class Gone(Exception):
    """The child's process ended. The message says how."""


class Overdue(Exception):
    pass


class OverLimit(Exception):
    """The message names the limit."""


class Child:
    def __init__(
        self, server: socket.socket, role: str, gpu: str, *, staging: int | None = None, memory_bytes: int | None = None
    ) -> None:
        self._connection, connection = socket.socketpair()
        self._status, status = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._output, output = os.pipe()
        self._decoder = Decoder(limits.MESSAGE_BYTES if role == "worker" else None)
        self._is_limited, self._memory_bytes, self._weighed_at = role == "worker", memory_bytes, time.monotonic()
        self._printed, self._printed_bytes, self._weighings = bytearray(), 0, 0
        self._members: list[psutil.Process] = []
        self._ending: str | None = None
        os.set_blocking(self._output, False)
        with connection, status, open(output, "wb"):
            descriptors = [status.fileno(), connection.fileno(), output, *([] if staging is None else [staging])]
            socket.send_fds(server, [json.dumps({"role": role, "gpu": gpu}).encode()], descriptors)
        if not (pid := self._status.recv(32)):
            raise Gone(self.end())
        self.pid = int(pid)

    @property
    def printed(self) -> str:
        """The end of what the child wrote to standard output and error."""
        return self._printed.decode(errors="replace")

    def send(self, message: Message, timeout_s: float | None = None) -> None:
        self._connection.settimeout(None if timeout_s is None else max(timeout_s, 0.001))
        try:
            self._connection.sendall(encode(message))
        except TimeoutError as error:
            raise Overdue from error
        except OSError as error:
            raise Gone(self.end()) from error

    def receive(self, timeout_s: float = float("inf")) -> Message:
        deadline = time.monotonic() + timeout_s
        while (message := self._decoder.pop()) is None:
            if time.monotonic() > deadline:
                raise Overdue
            watched: list[socket.socket | int] = [self._connection, self._output, self._status]
            ready, _, _ = select.select(watched, [], [], _POLL_S)
            if self._output in ready:
                self._drain()
            if self._connection in ready:
                self._decoder.feed(self._read())
            elif self._status in ready:
                raise Gone(self.end())
            if self._is_limited:
                self._enforce_limits()
        return message

    def end(self) -> str:
        """Ends the child with all its descendants, waits for that, and says how it ended."""
        if self._ending is None:
            code = b""
            with contextlib.suppress(OSError):
                self._status.shutdown(socket.SHUT_WR)
            with contextlib.suppress(OSError):
                self._status.settimeout(_EXIT_WAIT_S)
                code = self._status.recv(32)
            self._ending = _describe_exit(int(code)) if code else ""
            self._drain()
            self._status.close()
            self._connection.close()
            os.close(self._output)
        return self._ending

    def _read(self) -> bytes:
        with contextlib.suppress(OSError):
            if data := self._connection.recv(1 << 20):
                return data
        select.select([self._status], [], [], 1.0)  # let it finish dying, so that the status is its own
        raise Gone(self.end())

    def _drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._output, 1 << 20)
            self._printed_bytes += len(data)
            self._printed += data
            del self._printed[: -limits.KEPT_LOG_BYTES // 16]

    def _enforce_limits(self) -> None:
        if self._printed_bytes > limits.PRINTED_BYTES:
            raise OverLimit(f"printed more than the limit of {limits.PRINTED_BYTES >> 20} MiB; print less")
        if self._memory_bytes is None or time.monotonic() - self._weighed_at < _POLL_S:
            return
        with contextlib.suppress(psutil.Error):
            self._weighings += 1
            if not self._members or self._weighings % 10 == 0:  # finding them takes long enough to disturb a timing
                self._members = psutil.Process(self.pid).children(recursive=True)
            usage = [member.memory_info() for member in self._members if member.is_running()]
            if sum(info.rss - info.shared for info in usage) > self._memory_bytes:
                raise OverLimit(f"used more than {self._memory_bytes / 2**30:.3g} GiB of memory; see --memory")
        self._weighed_at = time.monotonic()


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"

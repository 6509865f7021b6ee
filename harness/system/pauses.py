"""Notices when processes are stopped from outside, since their deadlines run on meanwhile, and resumes them in time."""

import threading
import time
from contextlib import suppress

import psutil

from harness import limits

_POLL_S, _GAP_S = 0.25, 1.0


def is_stopped_now(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


class Pauses:
    def __init__(self) -> None:
        self.stopped_at = 0.0  # when one of the processes was last seen stopped
        self.absent_at = 0.0  # when this process last came back from a pause, which they may have shared
        self._since: dict[psutil.Process, float | None] = {}
        self._closed = threading.Event()
        self._looked_at = time.monotonic()
        threading.Thread(target=self._look_until_closed, name="pauses", daemon=True).start()

    def watch(self, pid: int) -> None:
        with suppress(psutil.Error):
            self._since[psutil.Process(pid)] = None

    def was_absent_since(self, moment: float) -> bool:
        return self.absent_at > moment or time.monotonic() - self._looked_at > _GAP_S

    def close(self) -> None:
        self._closed.set()

    def _look_until_closed(self) -> None:
        while not self._closed.wait(_POLL_S):
            if (now := time.monotonic()) - self._looked_at > _GAP_S:
                self.absent_at = now
            self._looked_at = now
            for process, since in self._since.copy().items():
                try:
                    is_stopped = process.status() == psutil.STATUS_STOPPED and process.is_running()
                    self._since[process] = (since or now) if is_stopped else None
                    self.stopped_at = now if is_stopped else self.stopped_at
                    if is_stopped and since and now - since > limits.STOPPED_S:
                        process.resume()
                except psutil.Error:
                    del self._since[process]

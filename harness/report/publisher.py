"""Keeps a results folder's reports up to date in the background, for `--watch` and `serve`."""

import gc
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from harness.errors import HarnessError
from harness.results.store import Store
from harness.system.paths import PACKAGE
from harness.system.processes import die_with_parent, module_command


class Publisher:
    """A child process does the work, since a thread would slow the caller. Requests that pile up are served as one.

    After each time it pauses for `least_pause_s`, or for `pause_factor` times what that took if that is longer.
    """

    def __init__(self, store: Store, *, least_pause_s: float = 0.0, pause_factor: float = 0.0) -> None:
        self._store, self._least_pause_s, self._pause_factor = store, least_pause_s, pause_factor
        self._changed = threading.Condition()
        self._is_requested = self._has_failed = self._is_closing = False
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._serve, name="publisher", daemon=True)
        self._thread.start()

    def request(self) -> None:
        """Returns at once. The reports will hold every record that is stored by now."""
        with self._changed:
            self._is_requested = True
            self._changed.notify()

    def close(self) -> None:
        """Waits until the reports are up to date. If the last try failed, there is one more."""
        with self._changed:
            self._is_requested |= self._has_failed and not self._is_closing
            self._is_closing = True
            self._changed.notify()
        self._thread.join()

    def abort(self) -> None:
        """Stops at once, and so ends a `close` in another thread. Each report is left whole, but may be stale."""
        with self._changed:
            self._is_requested, self._is_closing = False, True
            if self._process:
                self._process.kill()
            self._changed.notify()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_requested or self._is_closing)
                if not self._is_requested:
                    return
                started_s = time.monotonic()
                self._is_requested, self._process = False, self._start()
            has_failed = not self._process or self._process.wait() != 0
            pause_s = max(self._least_pause_s, self._pause_factor * (time.monotonic() - started_s))
            with self._changed:
                self._has_failed = has_failed
                self._changed.wait_for(lambda: self._is_closing, pause_s)

    def _start(self) -> "subprocess.Popen[bytes] | None":
        """In a session of its own, so that Ctrl-C lets it finish."""
        command = module_command("harness.report.publisher", f"sys.path.insert(0, {str(PACKAGE.parent)!a})")
        try:
            return subprocess.Popen([*command, self._store.folder], stdout=subprocess.DEVNULL, start_new_session=True)
        except OSError as error:
            _complain(error)
            return None


def _complain(error: Exception) -> None:
    print(f"warning: The CSV and the leaderboard were not updated: {error}", file=sys.stderr)


if __name__ == "__main__":
    from harness.report.publish import publish_store

    die_with_parent()
    os.nice(5)
    gc.disable()
    try:
        publish_store(Store(Path(sys.argv[1])))
    except (HarnessError, OSError) as error:
        _complain(error)
        sys.exit(1)

"""Runs the compilers of one build: niced, within a time limit, and with their CPU time counted."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from harness.build import cache
from harness.build.outcome import BuildTimeout
from harness.errors import HarnessError
from harness.system.confinement import Policy, confine
from harness.system.processes import kill_tree, usable_cores

T = TypeVar("T")
PolicyFor = Callable[[Path, Sequence[Path]], Policy | None]

NICENESS = 10
_MIN_FREE_BYTES = 16 * 2**20
_KILLS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGXFSZ)
# Compilers indent the source lines that they quote, and those may say anything.
_MACHINE_FAULT = re.compile(
    r"^(?!\s|.*(?:#error|static.assert|warning)).*(?:No space left on device|Disk quota exceeded|Cannot allocate memory"
    r"|memory exhausted|[Oo]ut of memory|Memory allocation failure|(?:Killed|Terminated) signal terminated"
    r"|(?:due to|with) signal (?:9|15)\b|File size limit exceeded|Resource temporarily unavailable).*|^Killed$",
    re.MULTILINE,
)


class CompilerFailed(Exception):
    """A compiler rejected its input. The message is its output."""

    @property
    def is_cacheable(self) -> bool:
        """False for a missing header or library, or a compiler that died, since the next try may differ."""
        return not re.search(
            r"No such file or directory|cannot find -l|Permission denied|signal terminated|due to signal", str(self)
        )


class Runner:
    """Safe to use from several threads."""

    def __init__(self, timeout_s: float, policy: PolicyFor | None = None) -> None:
        """`policy` says how a compiler is confined, given its folder and the cache's entries that it reads."""
        self.policy = policy
        self.cpu_s = 0.0
        self._timeout_s = timeout_s
        self._started_s = time.monotonic()
        self._running: set[int] = set()
        self._stopped = False
        self._lock = threading.Lock()

    @property
    def wall_s(self) -> float:
        return time.monotonic() - self._started_s

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the one-time set-up out of this build's time and its limit."""
        before_s = time.monotonic()
        try:
            yield
        finally:
            self._started_s += time.monotonic() - before_s

    def run(self, command: Sequence[str], folder: Path) -> str:
        """The command's output. Raises `CompilerFailed`, or `HarnessError` where the machine is the cause."""
        policy = self.policy and self.policy(
            folder, [Path(word).parent for word in command if cache.is_entry_file(word)]
        )
        with self._lock:
            if self._stopped or self.wall_s >= self._timeout_s:
                raise self._timeout(command, "")
            process = subprocess.Popen(
                ["nice", "-n", str(NICENESS), *command] if shutil.which("nice") else command,
                cwd=folder,
                env={**os.environ, "LC_ALL": "C", "TMPDIR": str(folder)},  # a killed compiler's files go with it
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                preexec_fn=partial(confine, policy) if policy else None,
            )
            self._running.add(process.pid)
        alarm = threading.Timer(min(self._timeout_s - self.wall_s, threading.TIMEOUT_MAX), self.stop)
        alarm.daemon = True
        try:
            alarm.start()
            assert process.stdout is not None
            with process.stdout:
                output = process.stdout.read().decode(errors="replace")
        except BaseException:
            self.stop()
            raise
        finally:
            alarm.cancel()
            with self._lock:
                self._running.discard(process.pid)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        with self._lock:
            self.cpu_s += usage.ru_utime + usage.ru_stime
        if process.returncode == 0:
            return output
        if self._stopped:
            raise self._timeout(command, output)
        if fault := machine_fault(process.returncode, output, folder):
            raise HarnessError(
                f"{Path(command[0]).name} failed through no fault of the solution ({fault}). "
                f"Free some memory, or some space under {folder.parents[1]}, then run again."
            )
        raise CompilerFailed(f"$ {shlex.join(command)}\n{output}")

    def in_parallel(self, *jobs: Callable[[], T]) -> list[T]:
        """Run jobs at the same time. When all have ended, the failure of the first in order is raised."""
        with ThreadPoolExecutor(max(1, min(len(jobs), usable_cores() + 1))) as pool:
            futures = [pool.submit(job) for job in jobs]
            try:
                errors = [error for future in futures if (error := future.exception())]
            except BaseException:
                self.stop()
                raise
        if errors:  # a fault of the machine outranks a compile error, which would be cached
            raise next((error for error in errors if isinstance(error, HarnessError)), errors[0])
        return [future.result() for future in futures]

    def stop(self) -> None:
        """Kill the running compilers and start no more."""
        with self._lock:
            self._stopped = True
            for pid in self._running:
                kill_tree(pid)

    def _timeout(self, command: Sequence[str], output: str) -> BuildTimeout:
        summary = f"error: the build did not finish in {self._timeout_s:g} s"
        return BuildTimeout(summary, f"$ {shlex.join(command)}\n{output}\n{summary}\n")


def machine_fault(returncode: int, output: str, folder: Path) -> str | None:
    """Why a compiler failed, if the cause is the machine and not its input."""
    if found := _MACHINE_FAULT.search(output):
        return found[0].strip()
    if -returncode in _KILLS or returncode - 128 in _KILLS:
        return "it was killed, perhaps because memory ran out"
    if returncode in (126, 127):
        return output.strip() or "it could not be started"
    if shutil.disk_usage(folder).free < _MIN_FREE_BYTES:
        return "the disk is full"
    return None

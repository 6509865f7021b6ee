"""Starts Python, ties a process to its parent, and ends a process tree."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from harness.system import cgroups
from harness.system.libc import libc

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_SET_PTRACER = 1, 36, 0x59616D61


def python_command(code: str) -> list[str]:
    """The command that runs `code` in this Python, with the working directory left off the import path."""
    return [sys.executable, "-c", f"import sys; sys.path[:] = filter(None, sys.path)\n{code}"]


def module_command(module: str, first: str = "") -> list[str]:
    """The command that runs the code `first`, and then a module as a program. The module's name is one of its words."""
    return [*python_command(f"{first}\nimport runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__')"), module]


def die_with_parent() -> None:
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def adopt_orphans() -> None:
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def fork_helper(work: Callable[[], object], kept: int) -> None:
    """Runs `work` in a child that may read this process's memory, has one of its files open, and ends with it."""
    if (pid := os.fork()) == 0:
        try:
            die_with_parent()
            for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, kept}:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
            work()
        finally:
            os._exit(0)
    libc.prctl(_PR_SET_PTRACER, pid, 0, 0, 0)


def end_as(wait_status: int) -> NoReturn:
    """Ends this process as a child has ended, by the same signal or with the same code."""
    if (code := os.waitstatus_to_exitcode(wait_status)) < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def kill_tree(pid: int) -> None:
    """Kills a process and all its descendants. It does not wait for them."""
    stopped: set[psutil.Process] = set()  # so that they start no child after the last listing
    with contextlib.suppress(psutil.Error):
        new = {root := psutil.Process(pid)}
        while new:
            for process in new:
                with contextlib.suppress(psutil.Error):
                    process.suspend()
            stopped |= new
            new = set(root.children(recursive=True)) - stopped
    for process in stopped:
        with contextlib.suppress(psutil.Error):
            process.kill()


def kill_group(pid: int) -> None:
    """Kills a child and, at one stroke, the other members of its process group, unless that is the caller's."""
    with contextlib.suppress(OSError):
        if (group := os.getpgid(pid)) != os.getpgrp():
            os.killpg(group, signal.SIGKILL)
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)


def usable_cores() -> int:
    """Those that this process may run on, or as many as a container's quota pays for."""
    return max(1, int(min(len(os.sched_getaffinity(0)), cgroups.cpu_limit())))


@dataclass(frozen=True)
class Activity:
    """What some processes have done up to one moment."""

    is_running: bool  # one of their threads is, and its latest time may not be counted yet
    cpu_ns: int


def activity_of(pids: Iterable[int]) -> Activity:
    """Linux lets any process read another's CPU clock. A process that has gone counts as running."""
    is_running, cpu_ns = False, 0
    for pid in pids:
        try:
            for thread in os.scandir(f"/proc/{pid}/task"):
                is_running |= Path(thread.path, "stat").read_bytes().rpartition(b") ")[2].startswith(b"R")
            clock = ctypes.c_int()
            is_running |= bool(libc.clock_getcpuclockid(pid, ctypes.byref(clock)))
            cpu_ns += time.clock_gettime_ns(clock.value)
        except OSError:
            is_running = True
    return Activity(is_running, cpu_ns)


class Descendants:
    """Those of one process. Listing them takes milliseconds, so that waits until the system has made a new one."""

    def __init__(self, pid: int, *, without_children: bool = False) -> None:
        self._pid, self._without_children = pid, without_children
        self._newest, self._pids = "", list[int]()

    def pids(self) -> list[int]:
        newest = Path("/proc/loadavg").read_text().split()[-1]
        if newest != self._newest or newest == "0":  # gVisor does not say
            self._newest, self._pids = newest, []
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(self._pid)
                left_out = root.children() if self._without_children else []
                self._pids = [process.pid for process in root.children(recursive=True) if process not in left_out]
        return self._pids

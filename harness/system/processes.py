"""Starts Python, ties a process to its parent, and ends a process tree."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Iterable

import psutil

from harness.system import cgroups

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None)


def python_command(code: str) -> list[str]:
    """The command that runs `code` in this Python, with the working directory left off the import path."""
    return [sys.executable, "-c", f"import sys; sys.path[:] = filter(None, sys.path)\n{code}"]


def module_command(module: str, first: str = "") -> list[str]:
    """The command that runs the code `first`, and then a module as a program. The module's name is one of its words."""
    return [*python_command(f"{first}\nimport runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__')"), module]


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def adopt_orphans() -> None:
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_tree(pid: int) -> None:
    """Kills a process and all its descendants. It does not wait for them."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        process.suspend()  # so that it starts no child after the listing
        try:
            for child in process.children():
                kill_tree(child.pid)
        finally:
            process.kill()


def usable_cores() -> int:
    """Those that this process may run on, or as many as a container's quota pays for."""
    return max(1, int(min(len(os.sched_getaffinity(0)), cgroups.cpu_limit())))


def stay_on(cores: Iterable[int]) -> None:
    """Keeps this thread to these cores, where the system lets it choose."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cores)

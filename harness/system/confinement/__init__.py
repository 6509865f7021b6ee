"""Confines a process and all that it starts, without root.

Landlock decides which files it may use, or where there is none a view that holds no others, in a PID namespace. A
seccomp filter refuses the network, other processes and shared memory, or leaves the decision to a supervisor.
"""

import ctypes
import errno
import os
import signal
import socket
import struct
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from harness.system.confinement import calls, landlock, proc, seccomp, view
from harness.system.libc import checked, libc
from harness.system.processes import adopt_orphans, die_with_parent, end_as

_PR_SET_NO_NEW_PRIVS, _CAPABILITIES_V3 = 38, 0x20080522
_OVERRIDE_PERMISSIONS, _ADMINISTER, _MONITOR = 1 << 1, 1 << 21, 1 << 38  # CAP_DAC_OVERRIDE, _SYS_ADMIN and _PERFMON


@dataclass(frozen=True)
class Policy:
    """Each path stands for all below it. A link stands for itself alone: see `paths.with_links`."""

    writable: tuple[str, ...]
    readable: tuple[str, ...]
    listed: tuple[str, ...] = ()  # folders in which it sees the names of the files that it cannot read
    temporary: str = ""  # the folder that becomes its /tmp, where the machine grants namespaces
    sees_processes: bool = False  # all of the machine's, in /proc
    is_tool: bool = False  # it starts a process and connects to it, and that one calls `confine_under_tool`
    reads_counters: bool = False  # root keeps the capabilities that a GPU's counters need


@dataclass(frozen=True)
class Means:
    """What this machine confines a process by."""

    landlock: int  # the version of its interface, or 0
    namespaces: bool
    supervisor: bool  # seccomp's notifications, from Linux 5.9


@cache
def means() -> Means:
    """Tries each in a child process."""
    if not seccomp.is_available():
        return Means(0, False, False)
    abi, supervisor = landlock.version(), _succeeds(_try_a_listener)
    # Without a supervisor, the first Landlock lets no file move to another folder, as Triton's cache needs.
    if abi < (1 if supervisor else landlock.RENAMES_SINCE) and _succeeds(_try_a_whole_view):
        return Means(0, True, supervisor)
    return Means(abi, bool(abi) and _succeeds(_try_a_view), supervisor)


def missing() -> str:
    """What keeps this machine from confining a process; empty if nothing does."""
    if not seccomp.is_available():
        return "seccomp filters on x86-64 or AArch64"
    if landlock.version() or means().namespaces:
        return ""
    return "Landlock (Linux 5.13 or later) or else user namespaces in which /proc can be mounted"


def covered() -> tuple[str, ...]:
    """The folders in which a file that a confined process may not read seems not to exist."""
    found = means()
    return () if not found.namespaces else (view.TMP, view.SHM) if found.landlock else ("/",)


def prepare() -> None:
    """Does once what each of this process's children would otherwise do as it is confined."""
    if not missing():
        by = means()
        for lacks_proc in (False, True):
            _filter(by.landlock, by.namespaces, False, by.supervisor, lacks_proc)


def enter_pid_namespace() -> None:
    """Returns in a child, which sees no process outside. The caller waits for it, and ends as it does.

    Its other child is the namespace's first process, which only waits: that one could not end itself by a signal.
    """
    held = _capabilities()
    view.unshare(as_user=not held & _ADMINISTER, with_pids=True)
    if (first := os.fork()) == 0:
        die_with_parent()
        while True:
            signal.pause()
    if second := os.fork():
        try:
            status = os.waitpid(second, 0)[1]
        finally:
            os.kill(first, signal.SIGKILL)  # and with it all that are left in the namespace
            os.waitpid(first, 0)
        end_as(status)
    adopt_orphans()
    view.mount_proc()
    _keep_capabilities(held)


def confine(policy: Policy, handover: socket.socket | None = None, by: Means | None = None) -> None:
    """Call it before the process has a second thread. A `Supervisor` serves the other end of `handover`."""
    by = by or means()
    # The CUDA driver names its threads through /proc. A tool's child must not depend on a supervisor for that.
    own = "/proc" if policy.is_tool and by.landlock else f"/proc/{os.getpid()}"
    writable, has_view = [*policy.writable, own], by.namespaces and bool(policy.temporary or not by.landlock)
    readable, listed, must_hide = policy.readable, policy.listed, not (policy.sees_processes or policy.is_tool)
    if has_view:
        is_privileged = bool(_capabilities() & _ADMINISTER)
        view.unshare(as_user=not (is_privileged and (by.landlock or policy.reads_counters)))
        view.build(policy.temporary, set(writable), set(readable), listed, whole=not by.landlock)
        writable += [view.TMP, view.SHM]
        if not (policy.sees_processes or by.landlock):
            view.cover_other_processes()
        elif must_hide and is_privileged:
            must_hide = not view.hide_other_processes()
    if lacks_proc := must_hide and bool(by.landlock):
        readable = (*(path for path in readable if path != "/proc"), *proc.without_other_processes())
        listed = (*listed, "/proc")
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _keep_capabilities(_OVERRIDE_PERMISSIONS * (os.geteuid() == 0) | (_ADMINISTER | _MONITOR) * policy.reads_counters)
    if by.landlock:
        landlock.restrict(by.landlock, writable, readable, listed)
    lacks_proc |= policy.is_tool and bool(by.landlock)  # as the process that it starts will
    is_supervised = handover is not None and by.supervisor
    listener = seccomp.install(
        _filter(by.landlock, has_view, policy.is_tool, is_supervised, lacks_proc), with_listener=is_supervised
    )
    if handover and is_supervised:
        socket.send_fds(handover, [b"."], [listener])
        os.close(listener)


def confine_under_tool(writable: tuple[str, ...], top_level: list[str]) -> None:
    """Takes away what only the tool needs: other processes in /proc, and a way into the tool's own.

    `top_level` are the names in `/`, which it can no longer list.
    """
    if abi := landlock.version():
        own = (*writable, "/dev", view.TMP, view.SHM, f"/proc/{os.getpid()}")
        elsewhere = (f"/{name}" for name in top_level if name != "proc")
        readable = (*elsewhere, *proc.without_other_processes(), f"/proc/{os.getppid()}")
        landlock.restrict(abi, own, readable, ["/"], scoped=False)
    seccomp.install(seccomp.compiled(calls.after_a_tools_start()))


@cache
def _filter(abi: int, has_view: bool, is_tool: bool, is_supervised: bool, lacks_proc: bool) -> bytes:
    rules = calls.rules(abi, has_own_shm=has_view, may_connect=is_tool, lacks_proc=lacks_proc)
    return seccomp.compiled(rules, with_listener=is_supervised)


def _capabilities() -> int:
    held = ctypes.create_string_buffer(24)
    libc.capget(ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_V3, 0)), held)
    low, _, _, high, _, _ = struct.unpack("6I", held.raw)
    return int(high << 32 | low)


def _keep_capabilities(most: int) -> None:
    high, low = divmod(_capabilities() & most, 1 << 32)
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_V3, 0))
    checked(libc.capset(header, struct.pack("6I", low, low, 0, high, high, 0)), "capset")


def _succeeds(attempt: Callable[[], bool]) -> bool:
    reading, writing = os.pipe()  # an exit status would be lost in a program that ignores SIGCHLD
    with warnings.catch_warnings():  # the child takes no lock that another thread could hold
        warnings.simplefilter("ignore")
        pid = os.fork()
    if pid == 0:
        try:
            os.write(writing, b"." * attempt())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as answer, suppress(ChildProcessError):
        has_succeeded = bool(answer.read(1))
        os.waitpid(pid, 0)
    return has_succeeded


def _try_a_listener() -> bool:
    """A process can have only one, and WSL 2 has given every process its own."""
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    listener = seccomp.Listener(seccomp.install(seccomp.compiled([]), with_listener=True))
    try:
        listener.give(seccomp.Call(0, 0, "", ()), os.open(os.devnull, os.O_RDONLY), 0)
    except OSError as error:
        return error.errno == errno.ENOENT  # there is no such call, but it has understood the request
    return False


def _try_a_view() -> bool:
    os.chdir("/")
    view.unshare(as_user=not _capabilities() & _ADMINISTER)
    view.build("/usr", (), (), (), whole=False)
    return True


def _try_a_whole_view() -> bool:
    """Older versions of gVisor show any process's variables to any other, which leaves nothing to enforce."""
    os.chdir("/")
    enter_pid_namespace()
    confine(Policy((), ("/proc", "/usr"), sees_processes=True), by=Means(0, True, False))
    try:
        os.close(os.open("/proc/1/environ", os.O_RDONLY))
    except PermissionError:
        return not os.access("/usr", os.W_OK)
    return False

"""Confines a process and all that it starts, without root and without namespaces."""

import ctypes
import errno
import os
import socket
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.system import landlock, seccomp
from harness.system.seccomp import Rule

_PR_SET_NO_NEW_PRIVS, _CAPABILITIES_V3 = 38, 0x20080522
_OVERRIDE_PERMISSIONS = 0b110  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH, by which root reads other users' files
_SET_OWNER = {"fcntl": (8, 15), "ioctl": (0x8901, 0x8902)}  # each has the kernel send SIGIO to a chosen process
_CHMODS = {"chmod": 1, "fchmod": 1, "fchmodat": 2, "fchmodat2": 2}  # with the position of the mode
_CHOWNS = ("chown", "fchown", "lchown", "fchownat")
_XATTRS = (
    *(f"{kind}{verb}xattr" for kind in ("", "l", "f") for verb in ("set", "remove")),
    "setxattrat",
    "removexattrat",
)
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Policy:
    writable: tuple[Path, ...]
    readable: tuple[Path, ...] | None = None  # None for everything
    isolated: bool = False  # no network, and no control over other processes
    privileged: bool = False  # root keeps its capabilities, which a profiler needs


def missing() -> str:
    """What keeps this machine from confining a process; empty if nothing does."""
    if landlock.version() < landlock.RENAMES_SINCE:
        return "Landlock (Linux 5.19 or later, with Landlock enabled; gVisor and old Docker versions lack it)"
    return "" if seccomp.is_available() else "seccomp filters on x86-64 or AArch64"


def confine(policy: Policy) -> None:
    """Call it before the process has a second thread."""
    with entrance(policy) as enter:
        enter()


@contextmanager
def entrance(policy: Policy) -> Iterator[Callable[[], None]]:
    """A function that confines its caller. It takes no lock, so it may run between a fork and an exec."""
    rules = landlock.ruleset(policy.writable, policy.readable, scoped=policy.isolated)
    program = seccomp.compiled(_refused_calls(policy))

    def enter() -> None:
        _libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        if not policy.privileged:
            _drop_capabilities()
        landlock.restrict(rules)
        seccomp.install(program)
        if policy.isolated and landlock.version() < landlock.SCOPES_SINCE:
            seccomp.install(seccomp.compiled(_signal_rules(os.getpid())))

    try:
        yield enter
    finally:
        os.close(rules)


def without(roots: Iterable[Path], hidden: Iterable[Path]) -> Iterator[Path]:
    """`roots`, with each that has a hidden path inside it replaced by its other contents."""
    hidden = list(hidden)
    for root in roots:
        inside = [path for path in hidden if path != root and path.is_relative_to(root)]
        if not inside:
            yield root
        elif os.access(root, os.R_OK):
            yield from without((entry for entry in root.iterdir() if entry not in inside), inside)


def _refused_calls(policy: Policy) -> Iterator[Rule]:
    """Landlock does not cover a file's mode, owner, times or attributes, so such changes are ignored or refused."""
    for call, mode in _CHMODS.items():  # making a program executable is harmless
        yield Rule(call, error=0) if policy.isolated else Rule(call, mode, unless=(0o700,), mask=0o700, error=0)
    yield from (Rule(call, error=0) for call in (*_CHOWNS, *_XATTRS))
    if landlock.version() < landlock.TRUNCATION_SINCE:
        yield Rule("truncate")
    if not policy.isolated:
        return
    yield from (Rule(call) for call in ("utime", "utimes", "futimesat", "utimensat"))
    # The CUDA driver listens on a local socket. Without `connect` and datagrams, such a socket cannot send anything.
    yield Rule("socket", 0, unless=(socket.AF_UNIX,))
    for call in ("socket", "socketpair"):
        yield Rule(call, 1, unless=(socket.SOCK_STREAM, socket.SOCK_SEQPACKET), mask=0xF)
    yield from map(Rule, ("connect", "add_key", "request_key", "keyctl", "ioprio_set", "setpgid"))
    yield Rule("io_uring_setup", error=errno.ENOSYS)  # its operations would bypass this filter
    for call in ("prlimit64", "sched_setaffinity", "sched_setscheduler", "sched_setparam", "sched_setattr"):
        yield Rule(call, 0, unless=(0,))
    yield from (Rule("setpriority", argument, unless=(0,)) for argument in (0, 1))


def _signal_rules(pid: int) -> Iterator[Rule]:
    """For a kernel whose Landlock cannot keep signals inside: a process may only signal itself."""
    yield from (Rule(call, 0, unless=(pid,)) for call in ("kill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"))
    yield from map(Rule, ("tkill", "pidfd_send_signal"))
    yield from (Rule(call, 1, when=commands) for call, commands in _SET_OWNER.items())


def _drop_capabilities() -> None:
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_V3, 0))
    held = ctypes.create_string_buffer(24)
    _libc.capget(header, held)
    kept = struct.unpack_from("I", held)[0] & _OVERRIDE_PERMISSIONS
    if _libc.capset(header, struct.pack("6I", kept, kept, 0, 0, 0, 0)):
        raise OSError(ctypes.get_errno(), f"capset: {os.strerror(ctypes.get_errno())}")

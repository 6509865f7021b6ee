"""A seccomp filter from a list of rules, and its notifications. See the kernel's seccomp(2) and seccomp_unotify(2)."""

import ctypes
import errno
import fcntl
import os
import platform
import select
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from harness.system.libc import checked, libc

# Each call's number on x86-64 and on AArch64, from the kernel's unistd.h. None where there is no such call.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "open": (2, None), "ioctl": (16, 29), "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195),
    "socket": (41, 198), "connect": (42, 203), "socketpair": (53, 199), "kill": (62, 129), "semget": (64, 190),
    "semop": (65, 193), "semctl": (66, 191), "msgget": (68, 186), "msgsnd": (69, 189), "msgrcv": (70, 188),
    "msgctl": (71, 187), "fcntl": (72, 25), "truncate": (76, 45), "rename": (82, None), "link": (86, None),
    "unlink": (87, None), "chmod": (90, None), "fchmod": (91, 52), "chown": (92, None), "fchown": (93, 55),
    "lchown": (94, None), "syslog": (103, 116), "setpgid": (109, 154), "rt_sigqueueinfo": (129, 138),
    "utime": (132, None), "setpriority": (141, 140), "sched_setparam": (142, 118), "sched_setscheduler": (144, 119),
    "pivot_root": (155, 41), "chroot": (161, 51), "mount": (165, 40), "umount2": (166, 39), "swapon": (167, 224),
    "swapoff": (168, 225), "sethostname": (170, 161), "setdomainname": (171, 162), "quotactl": (179, 60),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "removexattr": (197, 14),
    "lremovexattr": (198, 15), "fremovexattr": (199, 16), "tkill": (200, 130), "sched_setaffinity": (203, 122),
    "semtimedop": (220, 192), "tgkill": (234, 131), "utimes": (235, None), "mq_open": (240, 180),
    "mq_unlink": (241, 181), "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    "ioprio_set": (251, 30), "openat": (257, 56), "fchownat": (260, 54), "futimesat": (261, None),
    "unlinkat": (263, 35), "renameat": (264, 38), "linkat": (265, 37), "fchmodat": (268, 53), "utimensat": (280, 88),
    "rt_tgsigqueueinfo": (297, 240), "perf_event_open": (298, 241), "fanotify_init": (300, 262),
    "prlimit64": (302, 261), "open_by_handle_at": (304, 265), "setns": (308, 268), "sched_setattr": (314, 274),
    "renameat2": (316, 276), "seccomp": (317, 277), "bpf": (321, 280), "pidfd_send_signal": (424, 424),
    "io_uring_setup": (425, 425), "open_tree": (428, 428), "move_mount": (429, 429), "fsopen": (430, 430),
    "fsconfig": (431, 431), "fsmount": (432, 432), "fspick": (433, 433), "openat2": (437, 437),
    "mount_setattr": (442, 442), "quotactl_fd": (443, 443), "fchmodat2": (452, 452), "setxattrat": (463, 463),
    "removexattrat": (466, 466), "open_tree_attr": (467, 467), "file_setattr": (469, 469),
    "prctl": (157, 167), "ptrace": (101, 117), "process_vm_writev": (311, 271), "pidfd_getfd": (438, 438),
}  # fmt: skip
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # the column above, and the audit code
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _NOTIFY, _ERRNO, _FIRST_X32_CALL = 0x7FFF0000, 0x7FC00000, 0x00050000, 0x40000000
_PR_GET_SECCOMP, _SET_FILTER, _ALL_THREADS, _NEW_LISTENER = 21, 1, 1, 8
_KEEP_SPECULATION = 4  # or Linux before 5.16 turns on mitigations that slow the solution, and not the reference
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
OWN_PID = 0x7EDCBA98  # in a rule, it stands for the id of the process that installs the filter
_NOTIFICATION = struct.Struct("QIIiIQ6Q")


@dataclass(frozen=True)
class Rule:
    """Refuses a call: always, or by one argument under `mask`. The first rule that fits a call decides."""

    call: str
    argument: int | None = None
    when: tuple[int, ...] = ()  # it fits only these values,
    unless: tuple[int, ...] = ()  # or all but these
    mask: int = 0xFFFFFFFF
    error: int | None = errno.EPERM  # 0 makes the call do nothing and succeed, and None lets it through
    asks: bool = False  # a listener decides instead, if there is one


@dataclass(frozen=True)
class Call:
    """One that waits for the listener's answer."""

    id: int
    thread: int
    name: str
    arguments: tuple[int, ...]


def is_available() -> bool:
    return platform.machine() in _MACHINES and libc.prctl(_PR_GET_SECCOMP, 0, 0, 0, 0) >= 0


def install(program: bytes, *, with_listener: bool = False) -> int:
    """Applies to this process and all that it starts, and cannot be undone. Returns the listener's descriptor."""
    program = program.replace(struct.pack("I", OWN_PID), struct.pack("I", os.getpid()))
    steps = ctypes.create_string_buffer(program, len(program))
    number, flags = _number("seccomp"), _NEW_LISTENER if with_listener else _ALL_THREADS
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(steps))
    result = libc.syscall(number, _SET_FILTER, flags | _KEEP_SPECULATION, header)
    if result < 0 and ctypes.get_errno() == errno.EINVAL:  # gVisor has no mitigations to turn off
        result = libc.syscall(number, _SET_FILTER, flags, header)
    return checked(result, "seccomp")


class Listener:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def calls(self) -> Iterator[Call]:
        """Each must be answered. They end with the last process that has the filter."""
        names, poll = {_number(name): name for name in _NUMBERS}, select.poll()
        poll.register(self._descriptor, select.POLLIN)
        while poll.poll()[0][1] & select.POLLIN:
            data = bytearray(_NOTIFICATION.size)
            try:
                fcntl.ioctl(self._descriptor, _RECEIVE, data)
            except OSError:  # its thread has been killed or interrupted since
                continue
            call_id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(data)
            yield Call(call_id, thread, names[number], tuple(arguments))

    def answer(self, call: Call, result: int | None) -> None:
        """A negative result is an error's number. None has the kernel make the call after all."""
        answer = struct.pack("QqiI", call.id, max(result or 0, 0), min(result or 0, 0), result is None)
        with suppress(OSError):
            fcntl.ioctl(self._descriptor, _SEND, bytearray(answer))

    def give(self, call: Call, descriptor: int, flags: int, in_place_of: int | None = None) -> int:
        """Copies an open file into the caller's process, and returns its number there."""
        request = (call.id, in_place_of is not None, descriptor, in_place_of or 0, flags & os.O_CLOEXEC)
        return fcntl.ioctl(self._descriptor, _ADD_DESCRIPTOR, bytearray(struct.pack("QIIII", *request)))


def _number(call: str) -> int | None:
    return _NUMBERS[call][_MACHINES[platform.machine()][0]]


def compiled(rules: Iterable[Rule], *, with_listener: bool = False) -> bytes:
    column, machine = _MACHINES[platform.machine()]
    refuse = (_RETURN, 0, 0, _ERRNO | errno.ENOSYS)  # the calls of other instruction sets have other numbers
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, machine), refuse]
    steps += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL), refuse]
    for rule in rules:
        if (number := _NUMBERS[rule.call][column]) is not None:
            action = _NOTIFY if rule.asks and with_listener else _ALLOW if rule.error is None else _ERRNO | rule.error
            body = [*_tests(rule), (_RETURN, 0, 0, action)]
            steps += [(_IF_EQUAL, 0, len(body), number), *body]
            steps += [(_LOAD, 0, 0, 0)] * (rule.argument is not None)
    return b"".join(struct.pack("HBBI", *step) for step in (*steps, (_RETURN, 0, 0, _ALLOW)))


def _tests(rule: Rule) -> list[tuple[int, int, int, int]]:
    """Steps that fall through to the rule's action, or jump over it."""
    if rule.argument is None:
        return []
    steps = [(_LOAD, 0, 0, 16 + 8 * rule.argument), (_AND, 0, 0, rule.mask)]
    values = rule.when or rule.unless
    for left, value in zip(range(len(values) - 1, -1, -1), values, strict=True):
        steps.append((_IF_EQUAL, left, int(left == 0), value) if rule.when else (_IF_EQUAL, left + 1, 0, value))
    return steps

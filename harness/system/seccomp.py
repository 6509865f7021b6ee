"""A seccomp filter from a list of rules, for what Landlock does not govern. See the kernel's seccomp(2)."""

import ctypes
import errno
import os
import platform
import struct
from collections.abc import Iterable
from dataclasses import dataclass

# Each call's number on x86-64 and on AArch64, from the kernel's unistd.h. None where there is no such call.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "ioctl": (16, 29), "socket": (41, 198), "connect": (42, 203), "socketpair": (53, 199), "kill": (62, 129),
    "fcntl": (72, 25), "truncate": (76, 45), "chmod": (90, None), "fchmod": (91, 52), "chown": (92, None),
    "fchown": (93, 55), "lchown": (94, None), "setpgid": (109, 154), "rt_sigqueueinfo": (129, 138),
    "utime": (132, None), "setpriority": (141, 140), "sched_setparam": (142, 118), "sched_setscheduler": (144, 119),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "removexattr": (197, 14),
    "lremovexattr": (198, 15), "fremovexattr": (199, 16), "tkill": (200, 130), "sched_setaffinity": (203, 122),
    "tgkill": (234, 131), "utimes": (235, None), "add_key": (248, 217), "request_key": (249, 218),
    "keyctl": (250, 219), "ioprio_set": (251, 30), "fchownat": (260, 54), "futimesat": (261, None),
    "fchmodat": (268, 53), "utimensat": (280, 88), "rt_tgsigqueueinfo": (297, 240), "prlimit64": (302, 261),
    "sched_setattr": (314, 274), "pidfd_send_signal": (424, 424), "io_uring_setup": (425, 425),
    "fchmodat2": (452, 452), "setxattrat": (463, 463), "removexattrat": (466, 466), "seccomp": (317, 277),
}  # fmt: skip
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # the column above, and the audit code
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _ERRNO, _FIRST_X32_CALL = 0x7FFF0000, 0x00050000, 0x40000000
_PR_GET_SECCOMP, _SET_FILTER = 21, 1
_KEEP_SPECULATION = 4  # or Linux before 5.16 turns on mitigations that slow the solution, and not the reference
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Rule:
    """Refuses a call: always, or by one argument under `mask`. An `error` of 0 makes it do nothing, and succeed."""

    call: str
    argument: int | None = None
    when: tuple[int, ...] = ()  # refused only for these values,
    unless: tuple[int, ...] = ()  # or for all but these
    mask: int = 0xFFFFFFFF
    error: int = errno.EPERM


def is_available() -> bool:
    return platform.machine() in _MACHINES and _libc.prctl(_PR_GET_SECCOMP, 0, 0, 0, 0) >= 0


def compiled(rules: Iterable[Rule]) -> bytes:
    column, machine = _MACHINES[platform.machine()]
    refuse = (_RETURN, 0, 0, _ERRNO | errno.ENOSYS)  # the calls of other instruction sets have other numbers
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, machine), refuse]
    steps += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL), refuse]
    for rule in rules:
        if (number := _NUMBERS[rule.call][column]) is not None:
            body = [*_tests(rule), (_RETURN, 0, 0, _ERRNO | rule.error)]
            steps += [(_LOAD, 0, 0, 0), (_IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *step) for step in (*steps, (_RETURN, 0, 0, _ALLOW)))


def install(program: bytes) -> None:
    """Applies to this thread and all that it starts, and cannot be undone."""
    steps = ctypes.create_string_buffer(program, len(program))
    number = _NUMBERS["seccomp"][_MACHINES[platform.machine()][0]]
    if _libc.syscall(
        number, _SET_FILTER, _KEEP_SPECULATION, struct.pack("HP", len(program) // 8, ctypes.addressof(steps))
    ):
        raise OSError(ctypes.get_errno(), f"seccomp: {os.strerror(ctypes.get_errno())}")


def _tests(rule: Rule) -> list[tuple[int, int, int, int]]:
    """Steps that fall through to the refusal, or jump over it."""
    if rule.argument is None:
        return []
    steps = [(_LOAD, 0, 0, 16 + 8 * rule.argument), (_AND, 0, 0, rule.mask)]
    values = rule.when or rule.unless
    for left, value in zip(range(len(values) - 1, -1, -1), values, strict=True):
        steps.append((_IF_EQUAL, left, int(left == 0), value) if rule.when else (_IF_EQUAL, left + 1, 0, value))
    return steps

"""Landlock, by which a process without privileges gives up access to files. See the kernel's landlock(7)."""

import ctypes
import os
import stat
import struct
from collections.abc import Iterable

from harness.system.libc import checked, libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICE, _REFER, _TRUNCATE = 1 << 6 | 1 << 11, 1 << 13, 1 << 14
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_SCOPE_SOCKETS_AND_SIGNALS = 3

RENAMES_SINCE, TRUNCATION_SINCE, SCOPES_SINCE = 2, 3, 6  # versions of its interface: Linux 5.19, 6.2 and 6.12


def version() -> int:
    """0 where the kernel lacks Landlock or a container hides it."""
    return max(0, int(libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)))


def restrict(
    abi: int, writable: Iterable[str], readable: Iterable[str], listed: Iterable[str] = (), *, scoped: bool = True
) -> None:
    """Applies to this thread and all that it starts, and cannot be undone. `scoped` keeps signals among those."""
    handled = (_REFER - 1) | _REFER * (abi >= RENAMES_SINCE) | _TRUNCATE * (abi >= TRUNCATION_SINCE)
    attributes = struct.pack("QQQ", handled, 0, _SCOPE_SOCKETS_AND_SIGNALS * (scoped and abi >= SCOPES_SINCE))
    rules = checked(libc.syscall(_CREATE_RULESET, attributes, ctypes.c_size_t(len(attributes)), 0), "Landlock")
    try:
        for paths, rights in ((writable, handled & ~_MAKE_DEVICE), (readable, _READ), (listed, _READ_DIR)):
            for path in paths:
                _allow(rules, path, rights)
        checked(libc.syscall(_RESTRICT_SELF, rules, 0), "Landlock")
    finally:
        os.close(rules)


def _allow(rules: int, path: str, rights: int) -> None:
    """A link needs no rule, and grants nothing of its target."""
    try:
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return  # this machine has no such path
    try:
        mode = os.fstat(descriptor).st_mode
        if rights := rights if stat.S_ISDIR(mode) else 0 if stat.S_ISLNK(mode) else rights & _ON_FILES:
            checked(libc.syscall(_ADD_RULE, rules, 1, struct.pack("=Qi", rights, descriptor), 0), "Landlock")
    finally:
        os.close(descriptor)

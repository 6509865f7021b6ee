"""Landlock, by which a process without privileges gives up access to files. See the kernel's landlock(7)."""

import ctypes
import os
import stat
import struct
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICE, _TRUNCATE = 1 << 6 | 1 << 11, 1 << 14
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_SCOPE_SOCKETS_AND_SIGNALS = 3

RENAMES_SINCE, TRUNCATION_SINCE, SCOPES_SINCE = 2, 3, 6  # versions of its interface
_libc = ctypes.CDLL(None, use_errno=True)


@cache
def version() -> int:
    """0 where the kernel lacks Landlock or a container hides it."""
    return max(0, int(_libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)))


def ruleset(writable: Iterable[Path], readable: Iterable[Path] | None, *, scoped: bool = False) -> int:
    """A descriptor for `restrict`. `readable` is None for everything. `scoped` keeps signals among its processes."""
    write = ((1 << 14) - 1 | _TRUNCATE * (version() >= TRUNCATION_SINCE)) & ~_READ
    handled = write if readable is None else write | _READ
    attributes = struct.pack("QQQ", handled, 0, _SCOPE_SOCKETS_AND_SIGNALS * (scoped and version() >= SCOPES_SINCE))
    rules = _checked(_libc.syscall(_CREATE_RULESET, attributes, ctypes.c_size_t(len(attributes)), 0))
    for paths, rights in ((writable, handled & ~_MAKE_DEVICE), (readable or (), _READ)):
        for path in paths if rights & handled else ():
            _allow(rules, path, rights & handled)
    return rules


def restrict(rules: int) -> None:
    """Applies to this thread and all that it starts, and cannot be undone."""
    _checked(_libc.syscall(_RESTRICT_SELF, rules, 0))


def _allow(rules: int, path: Path, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:
        return  # this machine has no such path
    try:
        rights &= -1 if stat.S_ISDIR(os.fstat(descriptor).st_mode) else _ON_FILES
        _checked(_libc.syscall(_ADD_RULE, rules, 1, struct.pack("=Qi", rights, descriptor), 0))
    finally:
        os.close(descriptor)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result

"""The memory of the machine itself, which is the device's when the device is the CPU.

The harness can recover from a failed allocation. Without a limit Linux would grant it, and kill some process once
its pages are touched: perhaps the solution's, or the user's own.
"""

import ctypes
import fcntl
import mmap
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from harness.settings import Settings
from harness.system import cgroups
from harness.system.libc import checked, libc

_LIFETIME_SHARE = 0.6
_USABLE_SHARE = 0.9
_MADV_HUGEPAGE = 14
# conda-forge's Python is built for an old glibc, and has neither `os.memfd_create` nor these.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_SHRINK = 1, 2, 1033, 2


def free_bytes(share: float = _USABLE_SHARE) -> int:
    return int(share * min(psutil.virtual_memory().available, cgroups.free_memory_bytes()))


def solution_limit_bytes(settings: Settings) -> int:
    """By default half the machine's memory, or half the container's."""
    if settings.memory_gib:
        return int(settings.memory_gib * 2**30)
    return int(min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), cgroups.memory_limit_bytes())) // 2


def limit_memory() -> None:
    """Bounds this process's memory, for the rest of its life, by what is free now."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    _allow(free_bytes(_LIFETIME_SHARE), hard, hard)


@contextmanager
def within_free_memory() -> Iterator[None]:
    """Tighten the limit for a while, since other processes may have taken memory after it was set."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    _allow(free_bytes(), soft, hard)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _allow(more_bytes: int, ceiling: int, hard: int) -> None:
    most = psutil.Process().memory_info().data + more_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (most if ceiling == resource.RLIM_INFINITY else min(most, ceiling), hard))


def prefer_huge_pages(address: int, size_bytes: int) -> None:
    """For new memory that is about to be filled, where page faults would take as long as the filling."""
    libc.madvise(ctypes.c_void_p(address - address % mmap.PAGESIZE), ctypes.c_size_t(size_bytes), _MADV_HUGEPAGE)


def memory_file(name: str) -> int:
    return checked(libc.memfd_create(name.encode(), _MFD_ALLOW_SEALING | _MFD_CLOEXEC), "memfd_create")


def sealed_memory(name: str, size_bytes: int) -> int:
    """A file in memory to share with another process, which cannot shrink it and so crash this one."""
    descriptor = memory_file(name)
    os.ftruncate(descriptor, size_bytes)
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
    return descriptor

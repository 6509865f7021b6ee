"""The memory of the machine itself, which is the device's when the device is the CPU."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_USABLE_SHARE = 0.9


def free_bytes() -> int:
    return int(_USABLE_SHARE * psutil.virtual_memory().available)


@contextmanager
def within_free_memory() -> Iterator[None]:
    """Make an allocation fail if the machine has no room for it.

    Linux would grant it, and kill some process once its pages are touched: perhaps the solution's, or the user's own.
    """
    before = resource.getrlimit(resource.RLIMIT_DATA)
    most = psutil.Process().memory_info().data + free_bytes()
    if before[0] == resource.RLIM_INFINITY or most < before[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)

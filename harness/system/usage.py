"""Holds a process's descendants to limits on memory, files, processes and threads, by looking ten times a second.

Looking must not disturb a timing. So what is slow to count is counted once a second, and sooner only if the machine's
totals have moved by enough to matter.
"""

import os
import re
import socket
import stat
import struct
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from harness import limits
from harness.system import disk, memory
from harness.system.confinement.view import SHM
from harness.system.processes import usable_cores

_POLL_S, _SLOW_POLL_S, _PAUSE_FACTOR = 0.1, 1.0, 20
_NEW_TASKS = 32  # on the machine, after which the descendants are listed again
_LOAN = struct.Struct("QQ")
_MAPPING = re.compile(rb"^\S+ ...(.) \S+ (\w+):(\w+) (\d+).*\n(?:.*\n)*?Pss: +(\d+)(?:.*\n)*?Anonymous: +(\d+)", re.M)


def lend(watcher: socket.socket, descriptor: int) -> None:
    """Tells the watcher that this memory file is not its descendants' own."""
    if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
        with suppress(OSError):
            watcher.send(_LOAN.pack(status.st_ino, status.st_size))


def most_processes() -> int:
    return limits.PROCESSES + limits.PROCESSES_PER_CORE * usable_cores()


def machine_tasks() -> int:
    """Its processes and their threads."""
    return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])


class Watcher:
    """Of this process's descendants, of which `first` is the first. `lender` is the other end of `lend`'s socket."""

    def __init__(self, first: int, memory_bytes: int, allowances: dict[str, int], lender: socket.socket) -> None:
        self._first, self._memory_bytes, self._allowances, self._lender = first, memory_bytes, allowances, lender
        self._pids, self._lent = [first], dict[int, int]()
        self._in_files: dict[int, int] = {}  # bytes of memory, by inode
        self._on_disk = dict.fromkeys(allowances, 0)
        self._counted_at = time.monotonic()

    def until_excess(self) -> str:
        """Returns only once a limit is passed, and names it."""
        time.sleep(_POLL_S / 4)  # or this would slow their start
        self._tasks, self._totals = machine_tasks(), self._machine_totals()
        self._most_processes, self._count_s = most_processes(), 0.0
        self._memory_device = os.fstat(probe := memory.memory_file("probe")).st_dev
        os.close(probe)
        while True:
            time.sleep(_POLL_S)
            with suppress(OSError, psutil.Error):
                if excess := self._excess():
                    return excess

    def _excess(self) -> str:
        with suppress(BlockingIOError):
            self._lent |= dict(_LOAN.iter_unpack(self._lender.recv(_LOAN.size << 10, socket.MSG_DONTWAIT)))
        is_due = time.monotonic() - self._counted_at > max(_SLOW_POLL_S, _PAUSE_FACTOR * self._count_s)
        tasks, totals = machine_tasks(), self._machine_totals()
        room = [self._memory_bytes - sum(self._in_files.values())]
        room += [most - self._on_disk[folder] for folder, most in self._allowances.items()]
        has_grown = any(now - then > left / 4 for now, then, left in zip(totals, self._totals, room, strict=True))
        if is_due or has_grown or tasks > self._tasks + _NEW_TASKS:
            started, self._tasks, self._totals = time.monotonic(), tasks, totals
            self._pids = [child.pid for child in psutil.Process().children(recursive=True)]
            if len(self._pids) > self._most_processes:
                return f"had more than the limit of {self._most_processes} processes at once; start fewer"
            self._count_files()
            self._counted_at = time.monotonic()
            self._count_s = self._counted_at - started
        for folder, most in self._allowances.items():
            if self._on_disk[folder] > most:
                return too_many_files(most)
        statuses = list(map(_status, self._pids))
        if sum(status["Threads"] for status in statuses) > (most := self._most_processes * limits.THREADS_PER_PROCESS):
            return f"had more than the limit of {most} threads at once; start fewer"
        if self._is_over_memory(statuses):
            return f"used more than {self._memory_bytes / 2**30:.3g} GiB of memory; see --memory"
        return ""

    def _is_over_memory(self, statuses: Sequence[Counter[str]]) -> bool:
        """The quick sum counts a page once for each process that shares it, so only the slow one may condemn."""
        left_bytes = self._memory_bytes - sum(self._in_files.values())
        private_bytes = sum(status["VmRSS"] - status["RssFile"] - status["RssShmem"] for status in statuses) << 10
        shared_bytes = max(0, (sum(status["RssShmem"] for status in statuses) << 10) - sum(self._lent.values()))
        if private_bytes + shared_bytes <= left_bytes:
            return False
        counted = {*self._lent, *self._in_files}
        return sum(_mapped_bytes(pid, self._memory_device, counted) for pid in self._pids) > left_bytes

    def _count_files(self) -> None:
        """Also those that are open and have no name. This process holds some for them, in place of a /dev/shm."""
        unnamed = {(one.st_dev, one.st_ino): one for pid in (os.getpid(), *self._pids) for one in _unnamed_files(pid)}
        self._in_files = {
            inode: status.st_blocks * 512
            for (device, inode), status in unnamed.items()
            if device == self._memory_device and inode not in self._lent
        }
        with suppress(OSError):
            if os.stat(own := f"/proc/{self._first}/root{SHM}").st_dev != os.stat(SHM).st_dev:
                self._in_files[-1] = psutil.disk_usage(own).used
        for folder in filter(os.path.isdir, self._allowances):
            device = os.stat(folder).st_dev
            held_bytes = sum(status.st_blocks * 512 for status in unnamed.values() if status.st_dev == device)
            self._on_disk[folder] = disk.size_bytes(folder) + held_bytes

    def _machine_totals(self) -> list[int]:
        """Each grows with one kind of file."""
        return [psutil.virtual_memory().shared, *(-disk.free_bytes(folder) for folder in self._allowances)]


def too_many_files(most_bytes: int) -> str:
    return f"kept more than the limit of {most_bytes >> 20:,} MiB or {limits.FILES:,} files on disk; write less"


def _status(pid: int) -> Counter[str]:
    with suppress(OSError):
        fields = re.findall(rb"^(VmRSS|Rss\w+|Threads):\s+(\d+)", Path(f"/proc/{pid}/status").read_bytes(), re.M)
        return Counter({name.decode(): int(value) for name, value in fields})
    return Counter()


def _unnamed_files(pid: int) -> list[os.stat_result]:
    found = []
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                found.append(descriptor.stat())
    return [status for status in found if stat.S_ISREG(status.st_mode) and not status.st_nlink]


def _mapped_bytes(pid: int, memory_device: int, counted: Collection[int]) -> int:
    """Its share of the memory that no file on disk holds. A process that hides its mappings counts in full."""
    try:
        mappings = _MAPPING.findall(Path(f"/proc/{pid}/smaps").read_bytes())
    except OSError:
        return _status(pid)["VmRSS"] << 10
    total_kib = 0
    for sharing, major, minor, inode, share_kib, anonymous_kib in mappings:
        if sharing == b"p":
            total_kib += min(int(share_kib), int(anonymous_kib))
        elif os.makedev(int(major, 16), int(minor, 16)) == memory_device and int(inode) not in counted:
            total_kib += int(share_kib)
    return total_kib << 10

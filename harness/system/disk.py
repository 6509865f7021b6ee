"""How much a folder holds, how much it may hold, and whether its disk is full."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from harness import limits

_BLOCK_BYTES = 4096
_FULL_BYTES, _LEAST_BYTES, _ENOUGH_BYTES = 1 << 20, 16 << 20, 256 << 20
TOO_MANY_BYTES = 1 << 50


def size_bytes(folder: str) -> int:
    """For a folder that a solution has written. With too many files, or too deep ones, it counts as huge."""
    total_bytes, pending, files = 0, [folder], 0
    while pending:
        try:
            if not os.access(here := pending.pop(), os.R_OK | os.X_OK):
                _open_up(here)
            with os.scandir(here) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        total_bytes += max(entry.stat(follow_symlinks=False).st_blocks * 512, _BLOCK_BYTES)
                    pending += [entry.path] * entry.is_dir(follow_symlinks=False)
                    if (files := files + 1) > limits.FILES:
                        return TOO_MANY_BYTES
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return TOO_MANY_BYTES
    return total_bytes


def remove(folder: str | Path) -> None:
    """Even one that is too deep for Python, or whose modes forbid it. No process may still write there."""
    with suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
    for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
        if os.path.lexists(folder):
            with suppress(OSError):
                subprocess.run([*command, folder], capture_output=True, check=False)


def free_bytes(folder: str | Path) -> int:
    """On the disk where `folder` is or would be."""
    status = _status(folder)
    return 0 if status.f_files and not status.f_favail else status.f_bavail * status.f_frsize


def allowance_bytes(folder: str) -> int:
    """What one solution may keep there. It leaves as much to the others."""
    return min(limits.DISK_BYTES, max(free_bytes(folder) // 2, _owed_bytes(folder)))


def is_full(folder: str | Path) -> bool:
    return free_bytes(folder) < _FULL_BYTES


def is_short(folder: str | Path) -> bool:
    """Whether a solution could run out of space there within its allowance."""
    return free_bytes(folder) < _owed_bytes(folder)


def _owed_bytes(folder: str | Path) -> int:
    status = _status(folder)
    return min(_ENOUGH_BYTES, max(status.f_blocks * status.f_frsize // 4, _LEAST_BYTES))


def _status(folder: str | Path) -> os.statvfs_result:
    while True:
        try:
            return os.statvfs(folder)
        except (FileNotFoundError, NotADirectoryError):
            folder = os.path.dirname(os.path.abspath(folder))


def _open_up(folder: str) -> None:
    """Its writer may have put a link in its place, or in that of a folder above."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        if os.readlink(by_number := f"/proc/self/fd/{descriptor}") == folder:
            os.chmod(by_number, 0o700)
    finally:
        os.close(descriptor)

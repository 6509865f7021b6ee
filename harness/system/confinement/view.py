"""A process's own view of the files, in a mount namespace. See the kernel's mount_namespaces(7).

It has a /tmp and a /dev/shm of its own. A whole view also holds nothing but the given paths, and so can stand in for
Landlock.
"""

import errno
import os
import re
import stat
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from harness.system.libc import checked, libc
from harness.system.paths import is_within

TMP, SHM = os.path.realpath("/tmp"), os.path.realpath("/dev/shm")
_NEW_MOUNTS, _NEW_USER, _NEW_PIDS = 0x20000, 0x10000000, 0x20000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE, _DETACH = 1, 0x20, 0x1000, 0x4000, 0x80000, 2
_EMPTY = "/.empty"  # in a whole view
_ESCAPE = re.compile(rb"\\(\d{3})")
_LOCKED_FLAGS = {b"nosuid": 2, b"nodev": 4, b"noexec": 8}  # a user namespace may not clear them


def unshare(*, as_user: bool, with_pids: bool = False) -> None:
    """`as_user` adds a user namespace, which needs no privilege and keeps it from tracing any process outside.

    `with_pids` adds a PID namespace for its children.
    """
    user, group = os.geteuid(), os.getegid()
    checked(libc.unshare(_NEW_MOUNTS | _NEW_USER * as_user | _NEW_PIDS * with_pids), "unshare")
    if as_user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with suppress(FileNotFoundError):  # gVisor has no `setgroups`
                Path("/proc/self", name).write_text(text)
    _mount(None, "/", flags=_RECURSIVE | _SLAVE)  # nothing that follows reaches the other processes


def build(
    temporary: str, writable: Collection[str], readable: Collection[str], listed: Collection[str], *, whole: bool
) -> None:
    """The folder `temporary` becomes /tmp. Paths are real ones, but for a last part that is a link."""
    working_directory = os.getcwd()
    view = _View(TMP if whole else "")
    if whole:
        _mount("tmpfs", TMP, "tmpfs")
        os.mkdir(view.root + _EMPTY)
    if temporary:
        view.bind(temporary, TMP)
        os.makedirs(view.root + SHM, exist_ok=True)
        _mount("tmpfs", view.root + SHM, "tmpfs")
    for path in sorted({*readable, *writable, *listed, working_directory}):
        if whole or is_within(path, (TMP, SHM)):
            view.show(path, is_shown=path in readable, is_writable=path in writable)
    view.finish()
    if whole:
        os.chdir(view.root)
        checked(libc.syscall(155 if os.uname().machine == "x86_64" else 41, b".", b"."), "pivot_root")
        checked(libc.umount2(b".", _DETACH), "umount")
        _mount(None, "/", flags=_REMOUNT | _BIND | _READ_ONLY)
    os.chdir(working_directory)


def mount_proc(options: str = "") -> None:
    """That of its PID namespace. Only root may, unless its user namespace owns that one."""
    _mount("proc", "/proc", "proc", sum(_LOCKED_FLAGS.values()), options)


def hide_other_processes() -> bool:
    """/proc then shows only those that it may trace, which Landlock keeps to its own."""
    with suppress(OSError):
        mount_proc("hidepid=ptraceable")
        return True
    return False


def cover_other_processes() -> None:
    """For a whole view: an empty folder lies over each that is in its PID namespace now."""
    for pid in set(filter(str.isdecimal, os.listdir("/proc"))) - {str(os.getpid())}:
        with suppress(OSError):  # it has ended
            _mount(_EMPTY, f"/proc/{pid}", flags=_BIND)


class _View:
    def __init__(self, root: str) -> None:
        self.root = root
        self._covered = {folder: os.open(folder, os.O_PATH) for folder in (TMP, SHM)}
        self._is_writable: dict[str, bool] = {}  # by the path of each mount

    def show(self, path: str, *, is_shown: bool, is_writable: bool) -> None:
        """A folder that is neither shown nor writable is only there. It creates nothing inside a real folder."""
        target, is_there = self.root + path, self._mount_above(path) is not None
        try:
            mode = os.lstat(self._source(path)).st_mode
        except OSError:
            return  # this machine has no such path
        if not is_there and path not in (TMP, SHM):
            os.makedirs(target if stat.S_ISDIR(mode) else os.path.dirname(target), exist_ok=True)
            if stat.S_ISLNK(mode):
                os.symlink(os.readlink(self._source(path)), target)
            elif not stat.S_ISDIR(mode):
                os.close(os.open(target, os.O_CREAT))
        if not stat.S_ISLNK(mode) and (is_writable or (is_shown and not is_there)):
            self.bind(path, path)
            # A device can be written through a read-only mount, which keeps its mode from being changed.
            self._is_writable[path] = is_writable and (is_within(path, (SHM,)) or not path.startswith("/dev/"))

    def bind(self, source: str, path: str) -> None:
        if not os.path.lexists(self.root + path):
            os.makedirs(self.root + path)
        _mount(self._source(source), self.root + path, flags=_BIND | _RECURSIVE)

    def finish(self) -> None:
        """Makes the mounts read-only, each with all those below it."""
        for descriptor in self._covered.values():
            os.close(descriptor)
        if all(self._is_writable.values()):
            return
        for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
            escaped, options = line.split(b" ")[4:6]
            point = os.fsdecode(_ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), escaped))
            above = self._mount_above(point[len(self.root) :]) if point.startswith(f"{self.root}/") else None
            if above and not self._is_writable[above]:
                flags = sum(_LOCKED_FLAGS.get(option, 0) for option in options.split(b","))
                try:
                    _mount(None, point, flags=_REMOUNT | _BIND | _READ_ONLY | flags)
                except OSError as error:  # one that another covers, or that is out of reach, cannot be written either
                    if point == self.root + above or error.errno not in (errno.EINVAL, errno.ENOENT, errno.EACCES):
                        raise

    def _mount_above(self, path: str) -> str | None:
        while path and path not in self._is_writable:
            path = path.rpartition("/")[0]
        return path or None

    def _source(self, path: str) -> str:
        for folder, descriptor in self._covered.items():
            if is_within(path, (folder,)):
                return f"/proc/self/fd/{descriptor}{path[len(folder) :]}"
        return path


def _mount(source: str | None, target: str, kind: str | None = None, flags: int = 0, options: str = "") -> None:
    words = (word and os.fsencode(word) for word in (source, target, kind))
    checked(libc.mount(*words, flags, options.encode() or None), f"mount {target}")

"""Which files are opened in some folders, by any process and in any language. See the kernel's inotify(7)."""

import os
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from harness.system.libc import libc

_MODIFIED, _OPENED, _OVERFLOWED, _UNWATCHED, _IS_A_FOLDER = 2, 0x20, 0x4000, 0x8000, 0x40000000
_EVENT = struct.Struct("iIII")


class Opens:
    def __init__(self) -> None:
        self._descriptor, self._watched = -1, dict[int, str]()
        self.has_missed_some = False
        self.written: set[str] = set()  # by the first that opened them
        self._times: Counter[str] = Counter()

    def forget(self) -> None:
        self.take()
        self.has_missed_some, self.written, self._times = False, set(), Counter()

    def watch(self, path: str) -> None:
        """A file, or the files of a folder without its subfolders."""
        if self._descriptor < 0:
            self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if (number := libc.inotify_add_watch(self._descriptor, os.fsencode(path), _OPENED | _MODIFIED)) >= 0:
            self._watched[number] = path
        elif os.access(path, os.R_OK):  # the user has too many watches
            self.has_missed_some = True

    def take(self) -> set[str]:
        """Those since the last call."""
        opened = set()
        for number, kind, name in self._events():
            self.has_missed_some |= bool(kind & _OVERFLOWED)
            if kind & _UNWATCHED:
                self._watched.pop(number, None)
            elif number in self._watched and not kind & _IS_A_FOLDER:
                path = f"{self._watched[number]}/{name}".rstrip("/")
                if kind & _OPENED:
                    opened.add(path)
                    self._times[path] += 1
                elif self._times[path] <= 1:
                    self.written.add(path)
        return opened

    def _events(self) -> Iterator[tuple[int, int, str]]:
        with suppress(OSError):
            while data := os.read(self._descriptor, 1 << 16):
                at = 0
                while at < len(data):
                    number, kind, _, length = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + length
                    yield number, kind, os.fsdecode(data[at - length : at].rstrip(b"\0"))

"""A private view of some folders: links to what they hold, which become copies when Python is about to write."""

import os
import shutil
import sys
import threading
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

_LINKED_AT_ONCE, _LINKED_ABOVE = 256, 32  # entries of a folder, and of each above it; Python finds the others too
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_PATHS_OF = {"open": 1, "os.mkdir": 1, "os.remove": 1, "os.rename": 2, "shutil.rmtree": 1}  # by audit event


class Mirror:
    """`root/a/b` stands for `/a/b`, so that `..` works too."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._opened: set[Path] = set()
        self._removed: set[Path] = set()
        self._busy = threading.local()  # the mirror's own file operations raise events too

    def folder(self, real: Path, most: int = _LINKED_AT_ONCE) -> Path:
        """The private folder that stands for `real`."""
        self._busy.now = True
        try:
            return self._open(real, most)
        finally:
            self._busy.now = False

    def link(self, real: Path) -> None:
        """For a path in a folder that cannot be listed, so that native code finds it too."""
        if not os.path.lexists(private := self.root / real.relative_to("/")):
            self.folder(real.parent, _LINKED_ABOVE)
            with suppress(FileExistsError):
                private.symlink_to(real)

    def _open(self, real: Path, most: int = _LINKED_AT_ONCE) -> Path:
        private = self.root / real.relative_to("/")
        if real not in self._opened:
            if real != real.parent:
                self._open(real.parent, _LINKED_ABOVE)
            self._opened.add(real)
            if private.is_symlink():
                private.unlink()
            private.mkdir(exist_ok=True)
            with suppress(OSError), os.scandir(real) as entries:
                visible = (entry.name for entry in islice(entries, 16 * most) if not entry.name.startswith("."))
                names = sorted(visible, key=lambda name: name.endswith(".py"))
                for name in names[:most]:
                    os.symlink(f"{real}/{name}", f"{private}/{name}")
        return private

    def real(self, private: Path) -> Path:
        return Path("/") / private.relative_to(self.root)

    def follow_python(self) -> None:
        """From now on, Python's own file operations find every real file, and write to copies."""
        sys.addaudithook(self._on_event)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _PATHS_OF or getattr(self._busy, "now", False):
            return
        self._busy.now = True
        try:
            for path in (path for path in arguments[: _PATHS_OF[event]] if not isinstance(path, int)):
                with suppress(OSError):
                    if (private := Path(os.path.abspath(os.fsdecode(path)))).is_relative_to(self.root):
                        self._prepare(private, event, writes=event != "open" or bool(arguments[2] & _WRITING))
        finally:
            self._busy.now = False

    def _prepare(self, private: Path, event: str, *, writes: bool) -> None:
        real = self.real(private)
        is_missing = real not in self._removed and not os.path.lexists(private) and os.path.lexists(real)
        if (writes or is_missing) and real.parent.is_dir():
            self._open(real.parent)
        if is_missing and not os.path.lexists(private):
            private.symlink_to(real)
        if event == "open" and writes and private.is_symlink() and real.is_file():
            private.unlink()
            shutil.copyfile(real, private)
        elif event == "shutil.rmtree" and private.is_symlink():
            self._open(real)
        if event not in ("open", "os.mkdir"):
            self._removed.add(real)

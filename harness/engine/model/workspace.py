"""Gives a user's file a folder of its own to run from, and its process a working directory."""

import os
import sys
from pathlib import Path

from harness.engine.sandbox import Sandbox
from harness.job import Source
from harness.system.mirror import Mirror


class Workspace:
    """Under `auto` the folders mirror the real ones. Under `strict` they hold only the files that came along."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self.mirror = Mirror(Path(sandbox.scratch, "root")) if sandbox.level == "auto" else None
        self._prefixes: dict[str, str] = {}  # the real folder behind each private one
        if self.mirror:
            self._prefixes[str(self.mirror.root)] = ""
            os.chdir(self.mirror.folder(Path.cwd()))
            self.mirror.follow_python()

    def place(self, source: Source, role: str) -> str:
        """The source's `__file__`. The folder that holds it is put on the import path."""
        real = Path(os.path.abspath(source.filename))
        if self._sandbox.is_strict:
            folder, files = Path(self._sandbox.scratch, role), source.files
            self._prefixes[str(folder)] = str(real.parent) if source.path else "."
        elif self.mirror and role == "solution":
            folder, files = self.mirror.folder(real.parent), source.files
        else:
            _importable(real.parent if source.path else None)
            return source.filename
        for name, content in (files | {real.name: source.text.encode(errors="replace").decode("latin-1")}).items():
            if not Path(name).is_absolute() and ".." not in Path(name).parts:
                _write(folder / name, content.encode("latin-1"))
        if self._sandbox.is_strict:
            os.chdir(folder)
        _importable(folder if source.path else None)
        _importable(real.parent if source.path and self.mirror else None)
        return str(folder / real.name)

    def with_real_paths(self, text: str) -> str:
        for private, real in self._prefixes.items():
            text = text.replace(private, real)
        return text


def use_import_path(source: Source) -> None:
    """The caller's comes first, so that each name finds the module that it found there."""
    sys.path[:] = dict.fromkeys([*source.import_path, *sys.path])


def _importable(folder: Path | None) -> None:
    if folder and str(folder) not in sys.path:
        sys.path.append(str(folder))


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)

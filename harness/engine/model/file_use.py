"""Notes the files and installed packages that a process reads, so that a change to one makes its result stale."""

import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from harness import limits
from harness.build import toolchain
from harness.record import Dependency
from harness.sources.dependencies import file_version
from harness.system.paths import PACKAGE, cache_dir

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/share", "/usr/lib", "/lib")


class FileUse:
    """Sees what Python opens, imports or loads. A file's version is taken before it is read."""

    def __init__(self, scratch: str = "", mirror_root: Path | None = None, own_files: Iterable[Path] = ()) -> None:
        self._mirror = f"{mirror_root}/" if mirror_root else None
        self._packages = _prefixes([*site.getsitepackages(), site.getusersitepackages(), toolchain.torch_root().parent])
        own = [
            os.path.dirname(scratch),  # with the copies of its extensions
            PACKAGE,
            cache_dir(),
            sysconfig.get_path("stdlib"),
            *toolchain.stock_folders().values(),
        ]
        self._ignored = _prefixes([*_SYSTEM, *own])
        self._seen = set(map(str, own_files))
        self._new: list[Dependency] = []
        self._busy = threading.local()
        sys.addaudithook(self._on_event)

    def take(self) -> tuple[Dependency, ...]:
        """Those that are new since the last call. A package's version is left for the scheduler to fill in.

        A file that is gone by now was a temporary one, such as a compiler's output.
        """
        new, self._new = self._new, []
        return tuple(found for found in new if found.is_package or os.path.exists(found.name))

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """For the harness's own reading."""
        self._busy.now = True
        try:
            yield
        finally:
            self._busy.now = False

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "import", "ctypes.dlopen") or getattr(self._busy, "now", False):
            return
        path = arguments[1] if event == "import" else arguments[0]
        if isinstance(path, str | bytes | os.PathLike) and len(self._seen) < limits.DEPENDENCIES:
            with self.unseen(), suppress(OSError, ValueError):
                self._note(os.path.abspath(os.fsdecode(path)), event == "open" and bool(arguments[2] & _WRITING))

    def _note(self, path: str, is_written: bool) -> None:
        path = source_from_cache(path) if path.endswith(".pyc") else path
        if self._mirror and path.startswith(self._mirror):
            path = path[len(self._mirror) - 1 :]
        if folder := next((folder for folder in self._packages if path.startswith(folder)), None):
            found = Dependency(path[len(folder) :].partition("/")[0].partition(".")[0], "", is_package=True)
        elif path in self._seen or path.startswith(self._ignored) or not (is_written or os.path.isfile(path)):
            return
        else:
            found = Dependency(path, "" if is_written else file_version(path))
        if found.name not in self._seen:
            self._seen.add(found.name)
            self._new += [found] * (not is_written)  # what it wrote itself follows from the rest


def _prefixes(folders: list[Any]) -> tuple[str, ...]:
    return tuple({f"{form(folder)}/" for folder in folders if folder for form in (os.path.abspath, os.path.realpath)})

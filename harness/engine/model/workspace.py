"""Gives a user's file a folder of its own to run from, and its process a working directory."""

import ast
import os
import re
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from harness.build import cache
from harness.engine.protocol.faults import Fault
from harness.engine.sandbox import Sandbox, refusals
from harness.job import CALLABLE, Job, Source
from harness.system.mirror import Mirror

_IN_TMP = re.compile(r"(?:(?<![\w./~-])|(?<=-[ILo]))/tmp(?![\w.-])")


class Workspace:
    """Under `auto` the folders mirror the real ones. Under `strict` they hold only the files that came along."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._held = sandbox, ExitStack()  # held for as long as the process lives
        self.mirror = Mirror(Path(sandbox.scratch, "root")) if sandbox.level == "auto" else None
        self._prefixes: dict[str, str] = {}  # the real folder behind each private one
        if self.mirror:
            self._prefixes[str(self.mirror.root)] = ""
            os.chdir(self.mirror.folder(Path.cwd()))
            self.mirror.follow_python()
        if sandbox.level != "off":
            self._prefixes[os.environ["HOME"]] = sandbox.real_home
            self._prefixes |= {} if sandbox.covered else {sandbox.temporary: "/tmp"}

    def adopted(self, job: Job) -> Job:
        """Under `strict` a solution's real path cannot be read, and Dynamo opens the file that its code names."""
        if not (self._sandbox.is_strict and job.solution.path and job.solution.form != CALLABLE):
            return job
        folder = Path(self._sandbox.scratch, "solution")
        self._prefixes[str(folder)] = os.path.dirname(job.solution.path)
        return replace(job, solution=replace(job.solution, path=str(folder / os.path.basename(job.solution.path))))

    def place(self, source: Source, role: str) -> str:
        """The source's `__file__`. The folder that holds it is put on the import path."""
        real = Path(os.path.abspath(source.filename))
        if self._sandbox.is_strict:
            folder = Path(self._sandbox.scratch, role)
            real = Path(self._prefixes.setdefault(str(folder), str(real.parent) if source.path else "."), real.name)
        elif self.mirror and role == "solution":
            folder = self.mirror.folder(real.parent)
        else:
            _importable(real.parent if source.path else None)
            return source.filename
        for name, content in (
            source.files | {real.name: source.text.encode(errors="replace").decode("latin-1")}
        ).items():
            if not Path(name).is_absolute() and ".." not in Path(name).parts:
                _write(folder / name, content.encode("latin-1"))
        for granted in map(Path, self._sandbox.granted):
            if self.mirror:
                self.mirror.link(granted)
            elif source.path:
                _link_beside(granted, real.parent, folder)
        if self._sandbox.is_strict:
            os.chdir(folder)
        _importable(folder if source.path else None)
        _importable(real.parent if source.path and self.mirror else None)
        return str(folder / real.name)

    def unpack(self, source: Source) -> Path:
        """A folder that holds only its `files`. It is the same for each worker, so that builds from it are reused."""

        def write(folder: Path) -> None:
            for name, content in source.files.items():
                _write(folder / name, content.encode("latin-1"))

        folder = cache.obtain(cache.key_of("sources", source.files), write, self._held)
        self._prefixes = {str(folder): source.filename} | self._prefixes
        return folder

    def program(self, source: Source) -> str | ast.Module:
        """Where a solution cannot be given a /tmp of its own, its one-line strings name its TMPDIR in place of that."""
        if self._sandbox.level == "off" or self._sandbox.covered or "/tmp" not in source.text:
            return source.text
        for node in ast.walk(tree := ast.parse(source.text)):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and "\n" not in node.value:
                node.value = _IN_TMP.sub(lambda _: self._sandbox.temporary, node.value)
        return tree

    def with_real_paths(self, text: str) -> str:
        for private, real in self._prefixes.items():
            text = text.replace(private, real)
        return text

    def advice(self, fault: Fault, source: Source) -> str:
        """Words for the end of its message, if the sandbox may be its cause."""
        if self._sandbox.level == "off":
            return ""
        level, covered = self._sandbox.level, self._sandbox.covered
        return refusals.advice(f"{fault.message}\n{fault.log}", source.text, level, covered, self.with_real_paths)


def use_import_path(source: Source) -> None:
    """The caller's comes first, so that each name finds the module that it found there."""
    sys.path[:] = dict.fromkeys([*source.import_path, *sys.path])


def _importable(folder: Path | None) -> None:
    if folder and str(folder) not in sys.path:
        sys.path.append(str(folder))


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():
        path.unlink()
    path.write_bytes(content)


def _link_beside(granted: Path, real: Path, folder: Path) -> None:
    """What was granted of the folder `real` appears in the private one too."""
    with suppress(OSError):
        for path in real.iterdir() if real.is_relative_to(granted) else [granted] * granted.is_relative_to(real):
            if not os.path.lexists(link := folder / path.relative_to(real)):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)

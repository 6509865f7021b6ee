"""Notes the files that native code or a child process reads for a problem or a solution, which Python does not see.

The kernel tells the judge that a file was opened, and not by whom. So the judge watches only where the two may well
read, and what another program opens there meanwhile counts too. That can only have a solution judged again for nothing.
"""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harness.engine.sandbox import user_files
from harness.job import Job
from harness.record import Dependency
from harness.settings import Settings
from harness.sources.companions import COMPILED, imported_modules, quoted_names
from harness.sources.dependencies import UNKNOWN, file_version
from harness.system.opens import Opens
from harness.system.paths import PACKAGE, file_state

_MOST_FOLDERS = 64  # below one that is watched
_WHOLE_PATH = re.compile(r"""["']((?:~|/[^/"'\s]{1,255})(?:/[^/"'\s]{1,255}){1,20})""")


class NativeReads:
    def __init__(self) -> None:
        self._opens, self._by_the_reference, self._by_the_solution = Opens(), set[str](), set[str]()
        self._texts, self._general, self._started_ns, self._is_confined = "", set[str](), 0, False

    def begin(self, job: Job, settings: Settings) -> None:
        """Before each evaluation."""
        self._opens.forget()
        self._started_ns, self._is_confined = time.time_ns(), settings.sandbox != "off"
        sources = job.problem, job.solution
        codes = [text for s in sources for name, text in {".py": s.text, **s.files}.items() if _is_code(name)]
        self._texts = "\n".join(codes)
        names = {*quoted_names(self._texts), *imported_modules(self._texts)}
        own = {*settings.allow_read, *map(os.path.expanduser, _WHOLE_PATH.findall(self._texts))}
        general = {os.path.abspath(path) for path in os.environ["PYTHONPATH"].split(":")[1:]}
        if settings.sandbox != "strict":
            own |= {os.path.dirname(os.path.abspath(source.path)) for source in sources if source.path}
            general |= {os.getcwd(), *job.problem.import_path, *job.solution.import_path}
        self._general = set(filter(user_files.is_the_users, general - own))
        for folder in self._general:
            self._opens.watch(folder)
            own.update(path for path in user_files.subfolders(folder) if os.path.basename(path) in names)
        for root in filter(user_files.is_the_users, own - {str(PACKAGE)}):
            folders = [root]
            for folder in folders:
                self._opens.watch(folder)
                nearest = sorted(user_files.subfolders(folder), key=lambda path: os.path.basename(path) not in names)
                folders += (path for path in nearest if len(folders) < _MOST_FOLDERS or os.path.basename(path) in names)

    def on_step(self, *, has_ended: bool) -> None:
        """As a step of the reference starts or ends."""
        (self._by_the_reference if has_ended else self._by_the_solution).update(self._opens.take())

    def take(self, known: Iterable[Dependency]) -> tuple[list[Dependency], list[Dependency]]:
        """The reference's and the solution's. `known` has the modules that they imported, which may name others."""
        self.on_step(has_ended=False)
        written = self._opens.written  # what either wrote itself follows from the rest
        opened = self._by_the_reference - written, self._by_the_solution - (set() if self._is_confined else written)
        self._by_the_reference, self._by_the_solution = set(), set()
        seen = {one.name for one in known if not one.is_package}
        if self._opens.has_missed_some:
            return [Dependency(os.getcwd(), UNKNOWN)], []
        if not (others := {path for path in opened[0] | opened[1] if not path.endswith((".py", ".pyc"))}):
            return [], []
        texts, counted = self._texts + _texts_of(seen), set[str]()
        while new := {path for path in others - counted if self._may_be_theirs(path, texts)}:
            counted |= new
            texts += _texts_of(new)
        ours, theirs = ([self._dependency(path) for path in sorted(paths & counted)] for paths in opened)
        return ours, [one for one in theirs if one.name not in seen]

    def _may_be_theirs(self, path: str, texts: str) -> bool:
        """The scheduler reads the sources of other solutions, and people read what lies in their working directory."""
        folder, name = os.path.split(path)
        if not os.path.isfile(path):
            return False
        if name.endswith(COMPILED):
            return name in texts
        stem, suffix = os.path.splitext(name)
        is_named = any(part and f"{part}{quote}" in texts for part in (stem, suffix) for quote in "'\"")
        return is_named or not (folder in self._general or name.startswith("."))

    def _dependency(self, path: str) -> Dependency:
        version, state = file_version(path), file_state(path)
        return Dependency(path, version if state and state[0] < self._started_ns else UNKNOWN)


def _is_code(name: str) -> bool:
    return name.endswith((".py", *COMPILED))


def _texts_of(paths: Iterable[str]) -> str:
    texts = []
    for path in filter(_is_code, paths):
        with suppress(OSError):
            texts.append(Path(path).read_text(errors="replace"))
    return "\n".join(texts)

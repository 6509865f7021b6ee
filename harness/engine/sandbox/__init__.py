"""What each level of the sandbox lets a worker, its compilers and a judge do. docs/sandbox.md describes the levels."""

import json
import os
import socket
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from harness.engine.sandbox import system_files, user_files
from harness.engine.sandbox.user_files import Shown
from harness.errors import HarnessError
from harness.system import confinement, variables
from harness.system.confinement import Policy
from harness.system.confinement.supervisor import Supervisor
from harness.system.paths import is_within, with_links
from harness.system.processes import fork_helper


@dataclass(frozen=True)
class Sandbox:
    level: str = "off"
    scratch: str = ""  # a folder that goes when the process does
    caches: str = ""  # a folder that stays, and that no other solution can write
    granted: tuple[str, ...] = ()  # paths that it may read, with all that is in them
    covered: tuple[str, ...] = ()  # see `confinement.covered`
    real_home: str = field(default_factory=lambda: os.path.realpath(Path.home()))

    @property
    def is_strict(self) -> bool:
        return self.level == "strict"

    @property
    def libraries(self) -> Path:
        """Where the keeper puts a worker's extensions. The worker can only read there."""
        return Path(self.scratch).with_name("libraries")

    @property
    def temporary(self) -> str:
        """Its TMPDIR."""
        return f"{self.scratch}/tmp"

    @property
    def _behind_tmp(self) -> str:
        return f"{os.path.dirname(self.scratch)}/tmp" if self.covered else ""

    def supervisor(self, pid: int) -> Supervisor:
        return Supervisor(pid, (self.scratch, self.caches), self._behind_tmp)

    def enter(self, shown: Shown, handover: socket.socket, **liberties: bool) -> None:
        """Confines this process, and points its home, temporary files and caches at its own folders.

        `handover` leads to its supervisor, and `liberties` are fields of `Policy`.
        """
        if self.level == "off":
            return
        if lacking := confinement.missing():
            raise HarnessError(cannot_be_enforced(self.level, lacking))
        for folder in filter(None, (self.temporary, self._behind_tmp, str(self.libraries))):
            os.makedirs(folder, exist_ok=True)
        os.environ.update({name: str(Path(self.caches, folder)) for name, folder in variables.CACHES.items()})
        os.environ["TMPDIR"] = tempfile.tempdir = self.temporary
        os.environ["HOME"] = self._home(shown)
        if not self.covered:
            _link(confinement.view.TMP, shown, self.temporary)
        if self.is_strict:
            os.chdir(self.scratch)
        readable = (*system_files.paths(), *shown.paths, str(self.libraries))
        writable = (self.scratch, self.caches, *system_files.devices())
        confinement.confine(Policy(writable, readable, shown.listed, self._behind_tmp, **liberties), handover)

    def enter_as_judge(self, shown: Shown) -> None:
        """A judge has no keeper, so its supervisor is a child. It sees its workers' processes, to time them."""
        if self.level == "off":
            return
        supervisor, (supervising, handover) = self.supervisor(os.getpid()), socket.socketpair()
        with handover:
            with supervising:
                fork_helper(partial(supervisor.serve, supervising), supervising.fileno())
            self.enter(shown, handover, sees_processes=True)

    def enter_under_tool(self, top_level: list[str]) -> None:
        """In the process that a tool has started."""
        if self.level != "off":
            confinement.confine_under_tool((self.scratch, self.caches), top_level)

    def for_compiler(self, folder: Path, inputs: Sequence[Path]) -> Policy | None:
        """What a compiler may do while it fills one folder of the shared cache from the entries `inputs`."""
        if self.level == "off":
            return None
        *links, real = with_links(str(folder))
        shown = user_files.public(_named) + user_files.granted(map(str, inputs))
        return Policy((real, os.devnull), (*system_files.paths(), *shown.paths, *links), shown.listed)

    def _home(self, shown: Shown) -> str:
        """It has links to what may be read of the real one. Only its `.cache` lasts."""
        os.mkdir(home := f"{self.scratch}/home")
        with suppress(FileExistsError):  # as anything that an earlier run has made of it
            os.mkdir(f"{self.caches}/home")
        os.symlink(f"{self.caches}/home", f"{home}/.cache")
        _link(self.real_home, shown, home)
        return home


_named: list[str] = []  # the paths that the kept variables name


def prepare(named_paths: Sequence[str]) -> None:
    """In the fork server, once for all its children."""
    _named[:] = (path for path in named_paths if os.path.realpath(path) != os.path.realpath(Path.home()))
    system_files.paths()
    confinement.prepare()


def shown_to(level: str, granted: Sequence[str], folders: Sequence[str]) -> Shown:
    """What a process may read beyond the system. `folders` are those of its problem and its solution."""
    roots = [*folders, os.getcwd(), *_import_path(), *_named] if level == "auto" else _named
    return user_files.public(roots) + user_files.granted([os.environ["HF_HUB_CACHE"], *granted])


def has_pid_namespace(level: str) -> bool:
    """Whether a worker and its keeper have one. Only where nothing else hides the other processes, because NVIDIA does
    not promise that CUDA IPC crosses one.
    """
    return level != "off" and not confinement.missing() and not confinement.means().landlock


def cannot_be_enforced(level: str, lacking: str, machine: str = "this machine") -> str:
    return (
        f"--sandbox {level} needs {lacking}, which {machine} lacks. To run code that you trust unconfined, give "
        "--sandbox off, or sandbox='off' to Settings or among a reward's options."
    )


@cache
def _import_path() -> list[str]:
    """With the folders of editable installs, which a finder may stand for."""
    roots = [os.path.abspath(folder) for folder in sys.path if folder]
    for package in metadata.distributions():
        with suppress(ValueError, KeyError, TypeError):
            origin = json.loads(package.read_text("direct_url.json") or "")
            roots += [unquote(urlsplit(origin["url"]).path)] * origin["dir_info"]["editable"]
    return [root for root in roots if user_files.is_the_users(os.path.realpath(root))]


def _link(real: str, shown: Shown, private: str) -> None:
    """Gives a private folder links to those entries of a real one that lead to something readable."""
    inside = (path for path in (*shown.paths, *shown.listed) if path != real and is_within(path, [real]))
    for name in {path[len(real) :].lstrip("/").partition("/")[0] for path in inside} - {".cache"}:
        os.symlink(os.path.join(real, name), f"{private}/{name}")

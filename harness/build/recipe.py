"""What stock torch would compile, and with which flags. Everything that decides a build's key is here."""

import functools
import hashlib
import itertools
import os
import platform
import re
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.build import toolchain, user_folders
from harness.build.cache import key_of
from harness.system import back_ends

_INCLUDE = re.compile(
    r'(?:^[ \t]*#[ \t]*include(?:_next)?|__has_include(?:_next)?[ \t]*\()[ \t]*(?:[<"]([^>"\n]+)[>"]|(\w+))',
    re.MULTILINE,
)
_HEADER_SUFFIXES = {".h", ".hh", ".hpp", ".cuh", ".inl", ".inc"}
_PATH_FLAGS = ("-I", "-isystem", "-iquote", "--include-path")
_FORCED_INCLUDES = ("-include", "--pre-include")
NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")


@dataclass(frozen=True)
class Unit:
    """One source file and the command that stock torch compiles it with."""

    name: str
    text: str
    cuda: bool
    compiler: tuple[str, ...]
    flags: tuple[str, ...]
    local_headers: str  # a digest of the user's own headers that it includes; empty if none
    origins: tuple[tuple[str, int], ...] = ()  # for line info: the file and line that each line came from
    original: str | None = None  # if `text` is generated: the user's text, for the compiler to quote, or "" for none


@dataclass(frozen=True)
class Recipe:
    """One extension."""

    name: str
    units: tuple[Unit, ...]
    link_flags: tuple[str, ...]
    cuda: bool
    stock: bool

    @functools.cached_property
    def key(self) -> str:
        """Contains no path, so that it is the same in every checkout and on every node with the same software."""
        units = [
            (unit.name, unit.text, unit.cuda, portable(unit.flags), unit.local_headers, unit.origins, unit.original)
            for unit in self.units
        ]
        link = (portable(self.link_flags), [_digest(file) for file in _linked_files(self.link_flags)])
        return key_of("extension", self.name, units, link, self.stock, software(cuda=self.cuda), _builder_version())


def software(*, cuda: bool) -> list[object]:
    """The versions and settings, outside a command line, that a compiler's output depends on."""
    versions = toolchain.versions()
    return [
        versions.get("c++"),
        versions.get("nvcc") if cuda else None,
        _digest(toolchain.torch_root() / "version.py"),
        sysconfig.get_config_var("SOABI"),
        platform.libc_ver(),
        toolchain.cxx()[1:],
        [os.environ.get(name) for name in (*back_ends.SEARCH_VARIABLES, *(NVCC_VARIABLES if cuda else ()))],
    ]


def portable(flags: Sequence[str]) -> list[str]:
    """The flags with this machine's folders left out, and `native` spelt as this machine's CPU."""
    kept = []
    for previous, flag in zip(["", *flags], flags, strict=False):
        if previous in _PATH_FLAGS + _FORCED_INCLUDES or flag.startswith(("-I", "-L")) or os.path.isabs(flag):
            option = flag[:2] if flag.startswith("-") else ""
            kept.append(option + (stock_name(flag.removeprefix(option)) or ("" if option else "<path>")))
        else:
            kept.append(flag + _cpu_features() if "=native" in flag else flag)
    return kept


def stock_name(folder: str) -> str | None:
    """A name, the same on every machine, for a folder of torch, Python or the toolkit. None for any other."""
    for name, root in toolchain.stock_folders().items():
        if Path(folder).is_relative_to(root):
            inside = str(Path(folder).relative_to(root))
            return f"<{name}>/{inside}" if re.fullmatch(r"\.|[\w/-]+", inside, re.ASCII) else None
    return None


def local_headers(text: str, folder: Path | None, flags: Sequence[str]) -> str:
    """A digest of the headers that `text` may reach in the user's own folders, or nothing if it reaches none."""
    stock_roots = toolchain.stock_folders().values()
    folders = [path for path in search_path(flags) if not any(map(path.is_relative_to, stock_roots))]
    forced = [flag for before, flag in itertools.pairwise(flags) if before in _FORCED_INCLUDES]
    forced += map(str, user_folders.headers_that_others_may_include(flags))
    seen: dict[Path, tuple[str, str]] = {}
    pending = [("".join(f'#include "{file}"\n' for file in forced) + text, folder)]
    while pending:
        text, folder = pending.pop()
        for name, file in _included(text, [folder, *folders] if folder else folders):
            if file not in seen:
                content = file.read_bytes()
                seen[file] = (Path(name).name, hashlib.sha256(content).hexdigest())
                pending.append((content.decode(errors="replace"), file.parent))
    return key_of(list(seen.values())) if seen else ""


def _included(text: str, folders: list[Path]) -> Iterator[tuple[str, Path]]:
    for name, macro in _INCLUDE.findall(text):
        if macro:  # `#include SOME_MACRO` could be any header
            files = [file for root in folders for file in sorted(root.rglob("*")) if file.suffix in _HEADER_SUFFIXES]
        else:
            files = [Path(name)] if os.path.isabs(name) else [root / name for root in folders]
        yield from ((name or file.name, file.resolve()) for file in files if os.path.isfile(file))


def search_path(flags: Sequence[str]) -> Iterator[Path]:
    """The folders that the environment and the flags give the compiler for headers."""
    yield from back_ends.folders_in_the_environment()
    for previous, flag in zip(["", *flags], flags, strict=False):
        if previous in _PATH_FLAGS:
            yield Path(flag)
        elif joined := re.fullmatch(r"(?:-I|-isystem=?|-iquote|--include-path=)(.+)", flag):
            yield from map(Path, dict.fromkeys([joined[1], *joined[1].split(",")]))


def _linked_files(flags: Sequence[str]) -> list[Path]:
    """The user's objects and libraries, whose code the extension runs."""
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-L")]
    files = [Path(flag) for flag in flags if os.path.isabs(flag)]
    for name in (flag[2:] for flag in flags if flag.startswith("-l")):
        files += [folder / f"lib{name}.a" for folder in folders]
        files += [
            folder / f"lib{name}.so"
            for folder in folders
            if not (stock_name(str(folder)) or folder.is_relative_to("/usr"))
        ]
    return [file for file in files if file.is_file()]


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


@functools.cache
def _cpu_features() -> str:
    found = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return key_of(found[1] if found else platform.processor())


@functools.cache
def _builder_version() -> str:
    """A hash of this package, so that changing it invalidates cached builds."""
    here = Path(__file__).parent
    return key_of([_digest(file) for file in sorted([*here.glob("*.py"), *here.glob("native/*")])])

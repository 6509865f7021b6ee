"""The files beside a source that it may import or compile. Editing one makes its stored result stale."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path

from harness import limits
from harness.job import JSON, PYTHON, Source, digest

COMPILED = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hh", ".hpp", ".inc", ".inl", ".ptx")
_IMPORTED = re.compile(r"(?:^|[;:])[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
_IN_A_PATH = re.compile(r"""["'/]([\w.-]+)(?=["'/])""")
_TENSOR_FILE = re.compile(r"""["']([^"'/\n\0]+\.safetensors)["']""")
_ENTRIES_PER_SUBFOLDER = 2_000


class Companions:
    """Every `_*.py` and C++ or CUDA file of a folder, and the modules and subfolders that a text names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            names = [name for name in os.listdir(folder) if not name.startswith(".")]
        except OSError:
            names = []
        shared = {n for n in names if n.endswith(COMPILED) or (n.startswith("_") and n.endswith(".py"))}
        self._shared = self._digest_of(folder / name for name in shared)
        self._shared_names, self._others = shared, set(names) - shared
        self._may_have_subfolders = any(not name.endswith(".py") for name in self._others)
        self._named: dict[str, str] = {}

    def digest(self, text: str) -> str:
        """A digest of the companions of `text`; empty where there are none."""
        named = sorted(self._named_in(text))
        for name in named:
            if name not in self._named:
                self._named[name] = self._digest_of(self._sources_under(name))
        whole = self._shared + "".join(self._named[name] for name in named)
        return digest(whole) if whole else ""

    def contents(self, text: str) -> dict[str, bytes]:
        """The files themselves and those that they name in turn, by their paths from the folder."""
        files: dict[str, bytes] = {}
        pending = list(seen := self._shared_names | self._named_in(text))
        while pending:
            for path in filter(os.path.isfile, self._sources_under(pending.pop())):
                with suppress(OSError):
                    content = files[str(path.relative_to(self._folder))] = path.read_bytes()
                    pending += (further := self._named_in(content.decode(errors="replace")) - seen)
                    seen |= further
        return files

    def _named_in(self, text: str) -> set[str]:
        modules = imported_modules(text)
        paths = quoted_names(text) if self._may_have_subfolders else ()
        folders = {name for name in (*modules, *paths) if not name.endswith(".py")}
        return self._others & (folders | {f"{module}.py" for module in modules})

    def _sources_under(self, name: str) -> list[Path]:
        path = self._folder / name
        found = [path, *islice(path.rglob("*"), _ENTRIES_PER_SUBFOLDER)] if os.path.isdir(path) else [path]
        return [file for file in found if file.suffix in (".py", *COMPILED)]

    def _digest_of(self, paths: Iterable[Path]) -> str:
        parts = [f"{path.relative_to(self._folder)}:{_content(path)}" for path in sorted(paths) if os.path.isfile(path)]
        return digest("\n".join(parts)) if parts else ""


def imported_modules(text: str) -> set[str]:
    """The top-level names in its import statements."""
    return {name for word in ("import", "from") for line in _lines_with(word, text) for name in _imported_in(line)}


@lru_cache(maxsize=4096)  # most solutions share their import lines
def _imported_in(line: str) -> tuple[str, ...]:
    listed = (entry for found in _IMPORTED.findall(line) for entry in "".join(found).split(","))
    return tuple(re.split(r"[.\s]", entry.strip())[0] for entry in listed)


def _lines_with(word: str, text: str) -> Iterator[str]:
    end = 0
    while (at := text.find(word, end)) >= 0:
        end = found if (found := text.find("\n", at)) >= 0 else len(text)
        yield text[text.rfind("\n", 0, at) + 1 : end]


def quoted_names(text: str) -> list[str]:
    return list(map(_as_listed, _IN_A_PATH.findall(text)))


def _as_listed(name: str) -> str:
    """As a folder's listing spells it. Under an ASCII locale, that escapes each byte of UTF-8."""
    return os.fsdecode(name.encode()) if sys.getfilesystemencoding() == "ascii" else name


def packed(source: Source) -> Source:
    """The source with its companions' contents, for a process or a machine that cannot read them."""
    if not source.companions or source.files:
        return source
    contents = Companions(Path(source.path).parent).contents(source.text)
    return replace(source, files={name: content.decode("latin-1") for name, content in contents.items()})


def with_data(source: Source) -> Source:
    """A packed source, and also the other files beside it that it names in quotes, such as a table that it reads."""
    if not source.path or source.path.endswith(".json"):  # which lists all that it needs
        return source
    folder, files = Path(source.path).parent, dict(with_tensors(source).files)
    names = {name for text in (source.text, *files.values()) for name in quoted_names(text) if name[0] != "."}
    pending = [folder / name for name in sorted(names - {Path(source.path).name})]
    for path in islice(pending, _ENTRIES_PER_SUBFOLDER):
        with suppress(OSError):
            if path.is_dir():
                pending += (path / name for name in sorted(names.intersection(os.listdir(path))))
            elif path.is_file() and path.stat().st_size <= limits.SOURCE_BYTES:
                files.setdefault(str(path.relative_to(folder)), path.read_bytes().decode("latin-1"))
    return replace(source, files=files)


def with_tensors(source: Source) -> Source:
    """The source, and the safetensors files beside it that it names in quotes, as a captured problem does."""
    files = dict(source.files)
    for name in _TENSOR_FILE.findall(source.text) if source.path and source.form == PYTHON else ():
        with suppress(OSError):
            files[name] = files.get(name) or Path(source.path).with_name(name).read_bytes().decode("latin-1")
    return replace(source, files=files)


def named_files(source: Source) -> dict[str, bytes]:
    """Those of a packed source's companions that it or another of them mentions by name, by their whole paths."""
    if source.form == JSON:  # its digest covers them
        return {}
    texts = "\n".join([source.text, *source.files.values()])
    words = set(re.findall(r"[\w.-]+", texts))
    return {
        str(Path(source.path).parent / name): content.encode("latin-1")
        for name, content in source.files.items()
        if (Path(name).stem if name.endswith(".py") else Path(name).name) in words
        or len(Path(name).parts) > 1
        or "glob" in texts
    }


def _content(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return "unreadable"

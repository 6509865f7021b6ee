"""The data files that a problem names, which are part of its version.

They are found in its text, not as it runs: all its results need one version, also those for which it read nothing.
"""

import ast
import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path

from harness.job import Source, digest
from harness.sources import paired
from harness.sources.companions import COMPILED, packed
from harness.sources.dependencies import file_version
from harness.system.paths import file_state

_MOST_FILES, _MOST_FOLDERS = 10_000, 100
_NO_DATA, _SYSTEM = (".py", ".pyc", ".so", *COMPILED), ("/proc/", "/sys/", "/dev/")
_READS = re.compile(r"load|read|open|file|memmap|from_pretrained", re.IGNORECASE)
_LISTS = re.compile(r"\b(listdir|iterdir|scandir|walk|r?glob|from_pretrained)\b")
_WRITES = re.compile(r"save\w*|dump|write\w*|tofile|to_csv|FileHandler|basicConfig")
_MODE_TO_WRITE = re.compile(r"[wax][bt+]*")
_OPEN_PART = re.compile(r"\{[^{}]*\}|%\d*[ds]|^(?=\.\w+$)")  # of a name that is formatted, or is only a suffix


def problem_version(problem: Source) -> str:
    """A hash of the reference's text, its data and a suite's workloads. A paired file's solution is no part of it."""
    of_text, rest = paired.problem_hash(problem.text), problem.data + problem.spec
    return digest(of_text + rest) if rest else of_text


def with_data_version(problem: Source) -> Source:
    """For a problem that has just been read from its file. Moving it with its data does not change its version."""
    files = set(islice(_files(problem), _MOST_FILES))
    versions = sorted(f"{os.path.basename(file)} {_version(file, file_state(file))}" for file in files)
    return replace(problem, data=digest("\n".join(versions))) if versions else problem


@lru_cache(maxsize=_MOST_FILES)
def _version(file: str, _state: object) -> str:
    return file_version(file)


def _files(problem: Source) -> Iterator[str]:
    """Each string is tried as a path: from where it may start, and from each folder that another string names."""
    code = _reference_code(problem)
    if not _READS.search(code):
        return
    folder, names = Path(problem.path).parent, _names_in(code)
    if "with_suffix" in code:
        names = tuple(name.replace("*", Path(problem.path).stem) if name[:2] == "*." else name for name in names)
    above = list(folder.parents)[:2] if "__file__" in code else []
    places = list(starts := dict.fromkeys(map(str, (folder, Path.cwd(), *above))))
    for place in islice(places, _MOST_FOLDERS):
        is_shared = any(Path(start).is_relative_to(place) for start in starts)  # with much that is not this problem's
        for name in (*names, *["*"] * bool(_LISTS.search(code))):
            is_vague = name[0] == "*" and (place != str(folder) or not name.startswith("*."))
            for path in () if is_shared and is_vague else _matching(place, name):
                if os.path.isdir(path):
                    places += [path] * (path not in places and "*" not in name)
                elif os.path.isfile(path) and not (path.endswith(_NO_DATA) or path.startswith(_SYSTEM)):
                    yield path


def _matching(folder: str, pattern: str) -> list[str]:
    with suppress(UnicodeError):  # no file has such a name under this locale
        return sorted(map(os.path.normpath, glob.glob(os.path.join(glob.escape(folder), pattern))))
    return []


def _reference_code(problem: Source) -> str:
    """With the modules beside it that it imports."""
    code = _without_prose(problem.text)
    helpers = packed(problem).files.items()
    imported = (
        text for name, text in helpers if name.endswith(".py") and Path(name).parts[0].removesuffix(".py") in code
    )
    return "\n".join([code, *map(_without_prose, imported)])


@lru_cache(maxsize=1024)
def _without_prose(text: str) -> str:
    """The statements that run when it is imported, without comments."""
    with suppress(*paired.UNPARSABLE):
        body = [node for node in paired.reference_half(text).body if not paired.is_main_block(node)]
        return code if paired.parses(code := ast.unparse(ast.Module(body, []))) else ""
    return ""


@lru_cache(maxsize=1024)
def _names_in(code: str) -> tuple[str, ...]:
    """Its strings as patterns for `glob`, but for those of the files that it writes, which follow from the rest."""
    tree, words = ast.parse(code), Counter([*re.findall(r"\w+", code), *paired.PROBLEM_NAMES])
    tree.body = [node for node in tree.body if not isinstance(node, ast.FunctionDef) or words[node.name] > 1]
    assigned = {
        target.id: node.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    writing = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and _is_a_write(node)]
    named = [assigned.get(node.id) for call in writing for node in ast.walk(call) if isinstance(node, ast.Name)]
    written = {name for node in filter(None, (*writing, *named)) for name in _patterns(node) if Path(name).suffix}
    return tuple(sorted(name for name in {*_patterns(tree)} - written if name.strip("*/.")))


def _patterns(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.JoinedStr):
        parts = (str(part.value) if isinstance(part, ast.Constant) else "{}" for part in node.values)
        yield from _patterns(ast.Constant("".join(parts)))
    elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isprintable():
        pattern = _OPEN_PART.sub("*", os.path.expanduser(node.value)).replace("[", "[[]")
        yield from {pattern.removeprefix("*/"), pattern.removeprefix("*/").removeprefix("/")}  # after a folder's name
    else:
        for child in ast.iter_child_nodes(node):
            yield from _patterns(child)


def _is_a_write(call: ast.Call) -> bool:
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    values = (*call.args, *(keyword.value for keyword in call.keywords))
    modes = [value.value for value in values if isinstance(value, ast.Constant) and isinstance(value.value, str)]
    return bool(_WRITES.fullmatch(name)) or (name == "open" and any(map(_MODE_TO_WRITE.fullmatch, modes)))

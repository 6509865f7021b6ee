"""What `torch/extension.h` declares that a smaller set of headers does not.

With fewer headers, most sources that needed more simply fail, and the stock build takes over. The danger is a source
that compiles all the same and means something else, or that the stock build rejects: `torch::cuda::` finds `at::cuda::`
until the full header declares a namespace of that name. A source that uses any such name gets the full header.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from harness.build.syntax import Declaration

_MARKER = re.compile(r'^# \d+ "(.*)".*\n', re.MULTILINE)
_NOT_CODE = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|^#.*""", re.MULTILINE)
_SCOPE = re.compile(r"\b(?:namespace\s+(\w+)(\s*::[\w:\s]+)?[^;{}=]*|extern\s*)$")
_NOT_NAMES = {"__attribute__", "const", "noexcept", "operator", "decltype", "static_assert"}
_DECLARED = re.compile(r"(?<![\w:])([A-Za-z_]\w*)\s*(?=[@;={\[,]|:(?!:))|\busing\s[\w:\s]*::(\w+)\s*;")


@dataclass(frozen=True)
class MissingNames:
    """The names that one set of headers lacks."""

    macros: frozenset[str]
    in_global: frozenset[str]
    in_torch: frozenset[str]

    def used_by(self, words: set[str], declarations: Iterable[Declaration], own_macros: Iterable[str]) -> set[str]:
        """Which of them a source uses or declares. `words` is from `Source.words`."""
        declared = {name for item in declarations for name in item.names}
        used = {word.rstrip("(:") for word in words if word.endswith(("(", "::"))}
        members = {word.removeprefix("torch::") for word in words if word.startswith("torch::")}
        if "namespace torch" in words:
            members |= used | declared
        return (words - set(own_macros)) & self.macros | (declared | used) & self.in_global | members & self.in_torch


@dataclass
class FileNames:
    in_global: set[str] = field(default_factory=set)
    in_torch: set[str] = field(default_factory=set)
    torch_namespaces: set[str] = field(default_factory=set)


def by_file(preprocessed: str) -> dict[str, FileNames]:
    """What each header in a preprocessor's output declares globally and directly in `torch`, possibly with extras."""
    parts = _MARKER.split(preprocessed)
    texts = defaultdict(list)
    for file, text in zip(parts[1::2], parts[2::2], strict=True):
        texts[file].append(text)
    return {file: _scan(_NOT_CODE.sub("", "".join(pieces))) for file, pieces in texts.items()}


def missing(
    files: Mapping[str, FileNames], macros: set[str], own_files: set[str], own_macros: set[str]
) -> MissingNames:
    """Compare the full header's files and macros with those of a smaller set."""
    own = [names for file, names in files.items() if file in own_files]
    rest = [names for file, names in files.items() if file not in own_files]
    namespaces = _union(n.torch_namespaces for n in rest) - _union(n.torch_namespaces for n in own)
    return MissingNames(
        frozenset(macros - own_macros),
        _union(n.in_global for n in rest) - _union(n.in_global for n in own),
        _union(n.in_torch for n in rest) | namespaces,  # even a known name: one more overload can change a call
    )


def _union(sets: Iterable[set[str]]) -> frozenset[str]:
    return frozenset().union(*sets)


def _scan(text: str) -> FileNames:
    names = FileNames()
    outer: dict[str, list[str]] = {"": [], "torch": []}
    scopes: list[str | None] = [""]  # None inside anything but the two scopes of interest
    done = 0
    for brace in re.finditer(r"[{}]", text):
        scope, inner = scopes[-1], None
        if scope is not None:
            piece = text[done : brace.start()]
            if brace[0] == "{" and (opened := _SCOPE.search(piece, max(0, len(piece) - 200))):
                piece = piece[: opened.start()]
                path = [*filter(None, [scope, opened[1]]), *re.findall(r"\w+", opened[2] or "")]
                inner = "::".join(path) if path in ([], ["torch"]) else None
                names.in_global.update(path[:1])
                names.torch_namespaces.update(path[1:2] if path[:1] == ["torch"] else [])
            outer[scope].append(piece + "{;")
        done = brace.end()
        if brace[0] == "{":
            scopes.append(inner)
        elif len(scopes) > 1:
            scopes.pop()
    outer[""].append(text[done:])
    names.in_global |= _declared("".join(outer[""]))
    # `using at::Tensor;` adds nothing: `using namespace at;` is in the precompiled header.
    names.in_torch |= _declared(re.sub(r"\busing\s+at::\w+\s*;", "", "".join(outer["torch"])))
    return names


def _declared(text: str) -> set[str]:
    text = re.sub(r"\(\s*\*\s*(\w+)\s*\)", r" \1 ", text)  # function pointers
    for brackets, mark in ((r"\([^()]*\)", "@"), (r"<[^<>;{]*>", " ")):
        count = 1
        while count:
            text, count = re.subn(brackets, mark, text)
    text = re.sub(r"=[^;{]*", "=", text)
    return {plain or imported for plain, imported in _DECLARED.findall(text)} - _NOT_NAMES

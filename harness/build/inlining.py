"""Puts the text of the user's own headers into a source, as the preprocessor would.

The source then needs no folder of the user's. So it can take a fast route and be shared, and its cache key, which
covers its text, changes with any of those headers.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from harness.build import user_folders
from harness.build.syntax import Source
from harness.build.tokens import Edit, Token, Unsupported, apply

_MOST_CHARACTERS = 1 << 20  # of all the headers; more is a library, which no fast route can split
_DEPENDS_ON_ITS_FOLDER = re.compile(
    r"__has_include|include_next|#\s*(?:include\s+\w|line\b|pragma\s+GCC\s+system_header)"
)


def inlined(name: str, text: str, folder: Path | None, flags: Sequence[str]) -> str:
    """The source `name`, which lies in `folder`, with `#line` directives that keep every line's file and number.

    Raises `Unsupported`.
    """
    if any(flag.startswith(("-iquote", "-I-")) for flag in flags):
        raise Unsupported("its flags change the order of the folders")
    inliner = _Inliner(user_folders.include_folders(flags, "-I"))
    whole = inliner.expand(name, Source(text), folder, [])
    for guard in inliner.guards:
        if len(re.findall(rf"\b{guard}\b", " ".join([whole, *(flag[2:] for flag in flags)]))) > 1:
            raise Unsupported(f"the include guard {guard} is used outside its header")
    return whole


class _Inliner:
    def __init__(self, folders: list[Path]) -> None:
        self._folders = folders
        self._characters = 0
        self._included_once: set[Path] = set()
        self.guards: list[str] = []

    def expand(self, name: str, source: Source, folder: Path | None, guard: list[Token]) -> str:
        """`guard` has the directives that keep this file from being included twice. They are left out."""
        if _DEPENDS_ON_ITS_FOLDER.search(source.text):
            raise Unsupported(f"{name} may depend on where it lies")
        edits = [Edit(directive.start, directive.end, "") for directive in guard]
        for directive, header in source.includes.items():
            is_quoted = source.directives[directive][1].text.startswith('"')
            if not (file := self._find(header, folder if is_quoted else None)):
                continue
            text = ""
            if file.resolve() not in self._included_once:
                if source.condition_depth(directive.start) > (len(guard) > 1) or "\n" in directive.text:
                    raise Unsupported(f"{header} is included under a condition")
                text = self._header(file) + _line(source.text.count("\n", 0, directive.start) + 2, name)
            edits.append(Edit(directive.start, directive.end, text))
        return f"{_line(1, name)}\n{apply(source.text, edits)}"

    def _find(self, header: str, first_folder: Path | None) -> Path | None:
        """The file, if it is the user's."""
        files = (folder / header for folder in filter(None, [first_folder, *self._folders]))
        file = next((file for file in files if file.is_file()), None)
        return file if file and user_folders.is_users(file.parent) else None

    def _header(self, file: Path) -> str:
        source = Source(file.read_text("utf-8-sig", "surrogateescape"))
        self._characters += len(source.text) + 1
        if self._characters > _MOST_CHARACTERS:
            raise Unsupported("its headers are too large")
        definition = ""
        if guard := _guard(source):
            self._included_once.add(file.resolve())
        if len(guard) > 1:
            self.guards.append(source.directives[guard[0]][1].text)
            definition = f"#define {self.guards[-1]}\n"
        return f"{self.expand(file.name, source, file.parent, guard)}\n\n{definition}"


def _guard(source: Source) -> list[Token]:
    """A header's `#pragma once`; or else its `#ifndef`, `#define` and `#endif`, if they enclose all of it."""
    words = {directive: [part.text for part in parts] for directive, parts in source.directives.items()}
    for directive, texts in words.items():
        if texts == ["pragma", "once"]:
            if source.condition_depth(directive.start):
                raise Unsupported("#pragma once is under a condition")
            return [directive]
    if len(words) < 3:
        return []
    opening, definition, *inner, closing = words
    is_guard = words[opening][:1] == ["ifndef"] and words[definition] == ["define", *words[opening][1:]]
    encloses_all = (
        words[closing][:1] == ["endif"]
        and all(definition.start < token.start < closing.start for token in source.code)
        and all(source.condition_depth(directive.start) for directive in (*inner, closing))
        and not any(words[one][:1] in (["else"], ["elif"]) and source.condition_depth(one.start) == 1 for one in inner)
    )
    return [opening, definition, closing] if is_guard and encloses_all else []


def _line(number: int, name: str) -> str:
    return f"#line {number} {json.dumps(name, ensure_ascii=False)}"

"""A lexer for C++ and CUDA, just enough to cut sources apart and put them back together."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_COMMENT = r"//(?:\\\n|[^\n])*|/\*.*?\*/"
_STRING = r'"(?:\\.|[^"\\\n])*"'
_CODE = rf"""
    (?P<comment>{_COMMENT}|\\\n)
  | (?P<literal>(?:u8|[uUL])?(?:R"(?P<fence>[^\s()\\]*)\(.*?\)(?P=fence)"|{_STRING}|'(?:\\.|[^'\\\n])*')
      | \.?\d(?:[eEpP][+-]|'\w|[\w.])*)
  | (?P<name>[^\W\d]\w*)
  | (?P<mark><<<|::|->|\S)
"""
_DIRECTIVE = rf"(?P<directive>^[ \t]*\#(?:{_COMMENT}|{_STRING}|\\\n|[^\n])*)"
_IN_FILE = re.compile(f"{_DIRECTIVE}|{_CODE}", re.VERBOSE | re.DOTALL | re.MULTILINE)
_IN_DIRECTIVE = re.compile(_CODE, re.VERBOSE | re.DOTALL)
SOURCE_START = "#line 1\n"  # in a generated text, where the harness's lines end and the user's begin
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Unsupported(Exception):
    """A fast route might not build this source as the stock command does. The message says why."""


class Token(NamedTuple):
    kind: str  # "name", "literal", "mark" or "directive", which is a whole preprocessor line
    text: str
    start: int
    end: int


class Edit(NamedTuple):
    start: int
    end: int
    text: str


def lex(text: str) -> list[Token]:
    """The tokens of a file, without its comments."""
    found = _IN_FILE.finditer(text)
    return [Token(str(m.lastgroup), m[0], m.start(), m.end()) for m in found if m.lastgroup != "comment"]


def lex_directive(directive: Token) -> list[Token]:
    """The tokens after the `#`, at their positions in the file."""
    found = _IN_DIRECTIVE.finditer(directive.text)
    at = directive.start
    return [Token(str(m.lastgroup), m[0], at + m.start(), at + m.end()) for m in found if m.lastgroup != "comment"][1:]


def closing(tokens: Sequence[Token], opening: int) -> int:
    """The index of the bracket that closes the one at `opening`."""
    expected = []
    for index in range(opening, len(tokens)):
        text = tokens[index].text
        if text in _CLOSERS:
            expected.append(_CLOSERS[text])
        elif text in (")", "]", "}"):
            if expected.pop() != text:
                break
            if not expected:
                return index
    raise Unsupported("unbalanced brackets")


def apply(text: str, edits: Iterable[Edit], *, keep_lines: bool = True) -> str:
    """Make the edits, by default keeping every line at its number. An edit inside another is dropped."""
    pieces, done = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end > edit.start, -edit.end)):
        if edit.start >= done:
            newlines = re.findall(r"\\?\n", text[edit.start : edit.end])
            pieces += [text[done : edit.start], edit.text, *(newlines if keep_lines else newlines[-1:])]
            done = edit.end
    return "".join([*pieces, text[done:]])


def with_origins(text: str, origins: Sequence[tuple[str, int]]) -> str:
    """Add `#line` directives, so that line N (counted from SOURCE_START, if any) is reported as `origins[N - 1]`."""
    prelude, restart, rest = text.partition(SOURCE_START)
    if restart:
        return prelude + with_origins(rest, origins)
    inside = {
        found.start() + offset + 1
        for found in _IN_FILE.finditer(text)
        if "\n" in found[0]
        for offset, character in enumerate(found[0])
        if character == "\n"
    }
    lines, position, expected = [], 0, ("", 0)
    for number, line in enumerate(text.split("\n")):
        if number < len(origins) and origins[number] != expected and position not in inside:
            expected = origins[number]
            lines.append(f"#line {expected[1]} {json.dumps(expected[0], ensure_ascii=False)}")
        lines.append(line)
        # A directive in a skipped #if branch is skipped too, so say it again after one.
        expected = ("", 0) if re.match(r"\s*#\s*(el|endif)", line) else (expected[0], expected[1] + 1)
        position += len(line) + 1
    return "\n".join(lines)

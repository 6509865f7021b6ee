"""Takes a program out of the Markdown that a language model wrapped it in, in time linear in its length.

A Markdown library does not serve: CommonMark ends a block at a fence inside one of the program's strings, and not at
one with an end token behind it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from harness.sources.paired import parses

_FENCE = re.compile(r"([ \t]*)(`{3,}|~{3,})[ \t]*(\S*)")
_PYTHON = ("", "py", "py3", "python", "python3", "triton")
_IMPORTS = re.compile(r"^(import|from) ", re.MULTILINE)
_CLOSERS_TRIED = 8
_LEAST_TRY = 4096  # characters that one try counts for


@dataclass(frozen=True)
class _Block:
    start: int  # the index of its first line of code
    lines: list[str]
    is_python: bool

    @property
    def text(self) -> str:
        return "\n".join(self.lines)


def unfenced(text: str) -> str:
    """`text` with all but the program blanked, so that lines keep their numbers. Raises ValueError if ambiguous."""
    if ("```" not in text and "~~~" not in text) or parses(text):
        return text
    lines = text.split("\n")
    chosen = _program(list(_blocks(lines)), text)
    if not chosen:
        return _before_a_lone_fence(lines) or text
    kept = [""] * (chosen[-1].start + len(chosen[-1].lines))
    for block in chosen:
        kept[block.start : block.start + len(block.lines)] = block.lines
    return "\n".join(kept).rstrip("\n") + "\n"


def _program(blocks: list[_Block], text: str) -> list[_Block]:
    for name in ("ModelNew", "Model"):
        defines = re.compile(rf"^[ \t]*(class\s+{name}\b|{name}\s*=)", re.MULTILINE)
        found = [block for block in blocks if defines.search(block.text)]
        if len({block.text.strip() for block in found}) > 1:
            where = " and ".join(str(block.start) for block in found[:2])
            raise ValueError(f"the Markdown code fences at lines {where} both define {name}. Keep one of them")
        if found and _IMPORTS.search(found[0].text):
            return found[:1]
        if found:  # a program that is split over several blocks
            return [b for b in blocks if b.start < found[0].start and b.is_python and parses(b.text)] + found[:1]
        if defines.search(text):  # Python with a fence in a string, and a syntax error of its own
            return []
    return [block for block in blocks if block.is_python][:1]


def _blocks(lines: list[str]) -> Iterator[_Block]:
    fences = [(at, found) for at, line in enumerate(lines) if (found := _FENCE.match(line))]
    allowance = _CLOSERS_TRIED * (sum(map(len, lines)) + len(lines) + 32 * _LEAST_TRY)  # of characters to parse
    number = 0
    while number < len(fences):
        at, opening = fences[number]
        number += 1
        if "`" in lines[at][opening.end(2) :]:
            continue
        indent, fence, language = opening.groups()
        number = next((i for i in range(number, len(fences)) if fences[i][1][2].startswith(fence)), len(fences))
        body = _between(lines, at, fences[number][0] if number < len(fences) else len(lines), indent)
        # A fence inside one of the program's strings does not end it.
        has_strings = any('"""' in line or "'''" in line for line in body)
        for closer in range(number, min(number + _CLOSERS_TRIED, len(fences))) if has_strings else ():
            if allowance > 0 and fences[closer][1][2].startswith(fence):
                text = "\n".join(longer := _between(lines, at, fences[closer][0], indent))
                allowance -= max(len(text), _LEAST_TRY)
                if parses(text):
                    number, body = closer, longer
                    break
        yield _Block(at + 1, body, language.lower() in _PYTHON)
        number += 1


def _between(lines: list[str], opening: int, closing: int, indent: str) -> list[str]:
    return [line.removeprefix(indent) for line in lines[opening + 1 : closing]]


def _before_a_lone_fence(lines: list[str]) -> str:
    """The opening fence was part of the prompt, so only the closing one was saved."""
    stop = next((i for i, line in enumerate(lines) if line.strip() == "```"), 0)
    code = "\n".join(lines[:stop]) + "\n"
    return code if stop and parses(code) else ""

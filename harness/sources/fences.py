"""Takes a program out of the Markdown that a language model wrapped it in."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from harness.sources.paired import parses

_OPENS = re.compile(r"([ \t]*)(`{3,}|~{3,})[ \t]*([^\s`]*)[^`]*")
_PYTHON = ("", "py", "py3", "python", "python3", "triton")
_IMPORTS = re.compile(r"^(import|from) ", re.MULTILINE)
_CLOSERS_TRIED = 8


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
    at = 0
    while at < len(lines):
        opening = _OPENS.fullmatch(lines[at])
        at += 1
        if not opening:
            continue
        indent, fence, language = opening.groups()
        closers = (i for i in range(at, len(lines)) if lines[i].strip().startswith(fence))
        stops = list(islice(closers, _CLOSERS_TRIED)) or [len(lines)]
        bodies = [[line.removeprefix(indent) for line in lines[at:stop]] for stop in stops]
        # A fence inside one of the program's strings does not end it.
        body = next((body for body in bodies if parses("\n".join(body))), bodies[0])
        yield _Block(at, body, language.lower() in _PYTHON)
        at += len(body) + 1


def _before_a_lone_fence(lines: list[str]) -> str:
    """The opening fence was part of the prompt, so only the closing one was saved."""
    stop = next((i for i, line in enumerate(lines) if line.strip() == "```"), 0)
    code = "\n".join(lines[:stop]) + "\n"
    return code if stop and parses(code) else ""

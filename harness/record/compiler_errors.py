"""Reads the errors in the output of g++, nvcc, ptxas, the linker and the loader."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

PRINTED = "--- the end of what the solution printed ---"  # in a record's log, where the solution's own output starts

_LINE_CHARACTERS = 2_400  # of each line that is searched
_MOST_CONTEXT_LINES = 6
_LINE_NUMBER = r"(?::(?P<gcc>\d{1,9})(?::\d+)?|\((?P<nvcc>\d{1,9})\))"
_ERROR = re.compile(
    r"\b(?:(?:fatal |catastrophic )?[Ee]rror|[Ff]atal)(?: #[\w-]+| [A-Z]+\d+)?\s*: *(?P<message>.*)"
    r"|(?P<link>(?:cannot find|multiple definition|undefined (?:symbol|reference)|dynamic module does not).*)"
)
_PLACE = re.compile(rf"(?P<file>.+?){_LINE_NUMBER}: ")
_ONLY_MENTIONS_ONE = re.compile(r"(?<!\S)(?:[Ww]arning|note|remark)(?: #[\w-]+)?\s*:")
_CONTEXT = re.compile(r"\s+\S|\S.*: note: ")


@dataclass(frozen=True)
class Diagnostic:
    """One error."""

    message: str
    file: str  # its name, without folders; empty if the error has no place in a source
    line: int
    log_lines: range  # counted from 0: the error's own line, and then the compiler's excerpt and notes


def read(log: str) -> Iterator[Diagnostic]:
    """Every error, in order. Commands, quoted source lines and warnings are none, whatever words they hold."""
    lines = log.split("\n")
    for at, whole in enumerate(lines):
        text = whole[:_LINE_CHARACTERS]
        found = None if text.startswith(("$ ", " ", "\t")) else _ERROR.search(text)
        if found is None or _ONLY_MENTIONS_ONE.search(text, 0, found.start()):
            continue
        place = _PLACE.fullmatch(text, 0, found.start())
        file, line = (PurePath(place["file"]).name, int(place["gcc"] or place["nvcc"])) if place else ("", 0)
        yield Diagnostic((found["link"] or found["message"]).strip(), file, line, with_context(lines, at))


def first(log: str) -> Diagnostic | None:
    """The first error that has a place in a source, or else the first of all."""
    errors = list(read(log))
    return next((error for error in errors if error.file), errors[0] if errors else None)


def with_context(lines: Sequence[str], start: int) -> range:
    """The line `start`, and the indented lines and notes that belong to it."""
    stop = start + 1
    while stop < min(len(lines), start + 1 + _MOST_CONTEXT_LINES) and _CONTEXT.match(lines[stop], 0, _LINE_CHARACTERS):
        stop += 1
    return range(start, stop)


def origin(log: str, error: Diagnostic, files: Sequence[str]) -> tuple[str, int] | None:
    """The line of one of `files` that led to an error in a header. g++ gives it before the error, and nvcc after."""
    name = rf"(?<![\w.-])(?P<file>{'|'.join(map(re.escape, files))})"
    lines = log.split("\n")
    before, after = "\n".join(lines[: error.log_lines.start]), "\n".join(lines[error.log_lines.start :])
    places = [
        *reversed(list(re.finditer(rf"{name}:(?P<line>\d{{1,9}})(?![:\d]* (?:warning|note))", before))),
        *re.finditer(rf"line (?P<line>\d{{1,9}}) of \S*?{name}", after),
        *re.finditer(rf"{name}:(?P<line>\d{{1,9}})", after),
    ]
    return (places[0]["file"], int(places[0]["line"])) if places else None


def line_named(text: str, file: str) -> int:
    """The first line of `file` that a message cites, as `file:12` or `file(12)`; 0 if it cites none."""
    found = re.search(rf"(?<![\w.-]){re.escape(file)}{_LINE_NUMBER}(?!\d)", text)
    return int(found["gcc"] or found["nvcc"]) if found else 0


def missing_header(log: str) -> str:
    """The header that the first error could not find, if that is the error."""
    error = first(log)
    found = error and re.fullmatch(r"(\S+): No such file or directory|'(\S+)' file not found", error.message)
    return (found[1] or found[2]) if found else ""


def missing_libraries(log: str) -> set[str]:
    return set(re.findall(r"cannot find -l([\w+-]+)", log))

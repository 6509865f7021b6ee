"""Finds a failure in a record's texts: the log's first error, and the line of the solution that it names."""

import re
from pathlib import PurePath

from harness.record import Record, compiler_errors

_TRACEBACK = ("Traceback (most recent call last):", '  File "')
_AFTER_A_MESSAGE = (*_TRACEBACK, "The above exception was", "During handling of", compiler_errors.PRINTED)
_MOST_MESSAGE_LINES = 30
_FILE_AND_LINE = re.compile(r"(?P<place>[^:\n]{1,255}\.\w+:\d+): (?:error: )?")
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception|Exit)\b(?::|$)")


def first_error(log: str) -> range:
    """The lines that hold the log's first error, counted from 0: a compiler's with its excerpt, or an exception."""
    lines, in_traceback = log.split("\n"), False
    error = next(compiler_errors.read(log), None)
    for at, line in enumerate(lines):
        if error and at == error.log_lines.start and not in_traceback:
            break
        if line.startswith(_TRACEBACK):
            in_traceback = True
        elif line[:1].strip() and (in_traceback or _EXCEPTION.match(line)):
            return _whole_message(lines, at)
    return error.log_lines if error else range(0)


def _whole_message(lines: list[str], start: int) -> range:
    """An exception's message may take many lines. Triton's quotes the kernel first, and has the error last."""
    end = min(len(lines), start + _MOST_MESSAGE_LINES)
    stop = next((at for at in range(start + 1, end) if lines[at].startswith(_AFTER_A_MESSAGE)), end)
    while not lines[stop - 1].strip():
        stop -= 1
    return range(start, stop)


def failing_line(record: Record) -> int:
    """The line of the solution's file that its reason names, or else the last in its traceback; 0 if there is none."""
    name = PurePath(record.solution_path).name or f"{record.solution.rpartition('/')[2]}.py"
    traceback, log = record.log.partition(compiler_errors.PRINTED)[0], record.log.split("\n")
    frames = re.findall(rf'^  File "(?:[^"\n]*/)?{re.escape(name)}", line (\d{{1,9}})', traceback, re.M)
    texts = (
        record.reason,
        *(failure.message for failure in record.failures),
        *(log[i] for i in first_error(record.log)),
    )
    numbers = (*(compiler_errors.line_named(text, name) for text in texts), *map(int, reversed(frames)))
    return next((number for number in numbers if 0 < number <= record.source.count("\n") + 1), 0)


def cause_first(record: Record) -> str:
    """The reason with its trial, file and line moved behind the cause, since a narrow list shows only its start."""
    message = record.failures[0].message if record.failures else ""
    trial, found, rest = record.reason.partition(message) if message else ("", "", "")
    if not found:
        trial, message, rest = "", record.reason, ""
    line = _FILE_AND_LINE.match(message)
    place = ", ".join(filter(None, (line and line["place"], trial.rstrip(": "))))
    return " \u00b7 ".join(filter(None, (message[line.end() if line else 0 :], place))) + rest

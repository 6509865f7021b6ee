"""Tells a failure's reader what the sandbox refused, and which grant allows it."""

import errno
import os
import re
import resource
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from harness.job import Job
from harness.record import Record, Verdict
from harness.settings import Settings
from harness.system import usage, variables
from harness.system.paths import is_within

_DENIED = re.compile("|".join(os.strerror(code) for code in (errno.EACCES, errno.EPERM, errno.EROFS)))
_ABOUT_A_FILE = re.compile(rf"{_DENIED.pattern}|(?i:no such file|not found|not exist|(?:unable to|cannot) open)")
_PATH = re.compile(r"""['"<]([^'"<>\n]{1,1000})['">]|(?<![\w.])(/[^\s'"<>:,;()]+)|([\w./-]{1,200})(?=: [A-Z])""")
_WHOLE_PATH = re.compile(r"""["'](?:-[IL] ?)?((?:~|/[\w.@+-]{1,255})(?:/[\w.@+-]{1,255}){1,20})""")
_PERHAPS = re.compile(r" \(if (/.*) exists, (the \w+ sandbox hides) it(; --allow-read .*? shows it\))")
_MOST_LINES, _LONGEST_LINE = 20, 2_000


def advice(error: str, code: str, level: str, covered: Sequence[str], real_path: Callable[[str], str] = str) -> str:
    """Words to append to an error's. Call it inside the sandbox: it tries the paths in the error, and then in the code.

    `covered` are the folders where a hidden file seems not to exist, and `real_path` undoes a private folder's name.
    """
    if os.strerror(errno.EFBIG) in error and (most_bytes := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) > 0:
        return f" (it would have {usage.too_many_files(most_bytes)})"
    own, is_denied = [os.path.dirname(tempfile.gettempdir())], bool(_DENIED.search(error))
    for path in (*_paths_in(error), *_WHOLE_PATH.findall(code)[:_MOST_LINES]):
        with suppress(OSError, ValueError):
            real = os.path.realpath(real_path(os.path.abspath(os.path.expanduser(path))))
            grant = f"--allow-read {shlex.quote(real)} shows it"
            try:
                os.close(os.open(real, os.O_RDONLY | os.O_NONBLOCK))
            except PermissionError:
                if not is_within(real, ["/proc"]):
                    return f" (the {level} sandbox hides {real}; {grant})"
            except FileNotFoundError:
                if not is_denied and is_within(real, covered) and not is_within(real, own):
                    return f" (if {real} exists, the {level} sandbox hides it; {grant})"
    return f" (the {level} sandbox may have refused that; --sandbox off allows it)" if is_denied else ""


def confirmed(record: Record, job: Job, settings: Settings) -> Record:
    """In the caller's process, which knows whether a hidden file exists, and which variables were withheld."""
    if record.verdict == Verdict.CORRECT or settings.sandbox == "off":
        return record

    def settled(text: str) -> str:
        return _PERHAPS.sub(lambda one: f" ({one[2]} {one[1]}{one[3]}" if os.path.exists(one[1]) else "", text, 1)

    failures = tuple(replace(failure, message=settled(failure.message)) for failure in record.failures)
    return replace(record, reason=settled(record.reason) + _withheld(record, job, settings), failures=failures)


def _withheld(record: Record, job: Job, settings: Settings) -> str:
    confined = [job.solution] * (record.verdict.scored and not record.verdict.accepted)
    confined += [job.problem] * (record.verdict == Verdict.PROBLEM_ERROR and settings.sandbox == "strict")
    texts = [text for source in confined for text in (source.text, *source.files.values())]
    names = [*re.findall(r"KeyError: '(\w+)'", record.reason if confined else ""), *sorted(variables.named_in(texts))]
    name = next((name for name in names if name in os.environ and not variables.reaches(name, settings)), None)
    return f" (the {settings.sandbox} sandbox withholds {name}; --allow-env {name} passes it on)" if name else ""


def _paths_in(error: str) -> Iterator[str]:
    lines = [line for line in (line[:_LONGEST_LINE] for line in error.splitlines()) if _ABOUT_A_FILE.search(line)]
    for line in lines[:_MOST_LINES]:
        for found in reversed(_PATH.findall(line)):  # a line starts with the place of the error
            path = "".join(found)
            if ("." in path or "/" in path or "[Errno" in line) and not path.endswith("Error"):
                yield path

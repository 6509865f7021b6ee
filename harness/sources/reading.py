"""Source files as people save them, turned into plain text with every line where the file has it."""

import json
import os
import re
import stat
from dataclasses import replace
from importlib.util import decode_source
from pathlib import Path

from harness import limits
from harness.job import JSON, Source, digest
from harness.sources.companions import Companions
from harness.sources.replies import program_in
from harness.sources.suites.fields import Fields
from harness.sources.suites.solution import solution_of

_ENCODING_LINE = re.compile(r"\A((?:[ \t\f]*(?:#.*)?\n)??[ \t\f]*#.*?coding[:=][ \t]*)([-\w.]+)", re.ASCII)
_TOO_LARGE = f"it is larger than {limits.SOURCE_BYTES >> 20} MiB. Keep data out of the source"


class Reader:
    """Reads many files, and looks through each folder for companions once."""

    def __init__(self) -> None:
        self._companions: dict[str, Companions] = {}

    def read(self, path: Path, name: str | None = None) -> Source:
        folder, file = os.path.split(whole := os.path.abspath(path))
        name = Path(file).stem if name is None else name
        try:
            if file.endswith(".json"):
                return _json_solution(Source(name, text_of(whole), whole, form=JSON))
            text = _cleaned(text_of(whole))
        except OSError as error:
            return Source(name, "", whole, f"Cannot read {file}: {error.strerror}.")
        except ValueError as error:
            return Source(name, "", whole, f"Cannot read {file}: {error}.")
        if folder not in self._companions:
            self._companions[folder] = Companions(Path(folder))
        return Source(name, text, whole, companions=self._companions[folder].digest(text))


def read_source(path: Path, name: str | None = None) -> Source:
    """A file that cannot be read gives a `Source` with a `fault`, so that only its own row fails."""
    return Reader().read(path, name)


def source_from_text(name: str, text: str) -> Source:
    source = Source(name, "")
    try:
        if len(text) > limits.SOURCE_BYTES or len(text.encode(errors="replace")) > limits.SOURCE_BYTES:
            raise ValueError(_TOO_LARGE)
        return replace(source, text=_cleaned(text))
    except ValueError as error:
        return replace(source, fault=f"Cannot read {source.filename}: {error}.")


def text_of(path: str | Path) -> str:
    """Raises OSError, or ValueError with the cause and the fix."""
    return decoded(_bytes_of(path))


def decoded(data: bytes) -> str:
    """As Python reads a source file, and UTF-16 too. Raises ValueError with the cause and the fix.

    Nothing is guessed from the content: a statistical detector misreads valid UTF-8 whose comments hold a formula.
    """
    unicode = json.detect_encoding(data)
    try:
        return decode_source(re.sub(rb"\r\n?", b"\n", data)) if unicode == "utf-8" else data.decode(unicode)
    except (UnicodeDecodeError, SyntaxError, LookupError) as error:
        raise ValueError(f"{_why_undecodable(error)}. Save the file as UTF-8") from None


def _why_undecodable(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        where = "line " + str(error.object.count(b"\n", 0, error.start) + 1)
    elif isinstance(error.__context__, UnicodeDecodeError):  # from the search for an encoding line
        error, where = error.__context__, "line 1 or 2"
    else:
        return str(error).partition(";")[0]
    return f"byte 0x{error.object[error.start]:02x} on {where} is not valid {error.encoding.upper()}"


def _json_solution(source: Source) -> Source:
    """With its sources as its `files`. One that has no `content` is read from beside it."""
    files = {}
    try:
        for position, (path, content) in enumerate(solution_of(Fields.parsed(source.text)).sources.items()):
            beside = Path(source.path).parent / path
            if content is None and not beside.is_file() and beside.name != "__init__.py":
                raise ValueError(f"`sources[{position}].content` is missing, and no {path} lies beside it")
            content = content or (text_of(beside) if beside.is_file() else "")
            files[path] = content.encode(errors="replace").decode("latin-1")
    except ValueError as error:
        return replace(source, fault=f"Cannot read {Path(source.path).name}: {error}.")
    return replace(source, files=files, companions=digest(repr(files)))


def _bytes_of(path: str | Path) -> bytes:
    if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
        raise ValueError("it is not a regular file")
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > limits.SOURCE_BYTES:
            raise ValueError(_TOO_LARGE)
        return file.read(size)


def _cleaned(text: str) -> str:
    text = text.lstrip("\ufeff").rstrip("\x1a\0").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} holds a NUL byte, so it is not Python source. Save it as plain UTF-8 text")
    # Whoever writes this text to a file writes UTF-8, and Python would believe the old line.
    return program_in(_ENCODING_LINE.sub(r"\1utf-8", text[:1024]) + text[1024:])

"""Runs a user's text as a module of its own."""

import ast
import linecache
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from harness import popcorn_pri, sizes
from harness.engine.dialect import stand_ins
from harness.engine.model.seeds import seed_everything
from harness.job import DEFINITION, Source


def execute(
    source: Source, program: str | ast.Module, name: str, file: str, given: dict[str, Any] | None = None
) -> ModuleType:
    """`program` is the source's text or a part of it. Tracebacks and Triton see the lines that were judged.

    `file` is where a Workspace has placed it.
    """
    lines, filename = source.text.splitlines(keepends=True), _code_filename(source)
    linecache.cache[filename] = (len(source.text), None, lines, filename)
    code = compile(program, filename, "exec", dont_inherit=True)
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(given or {}, __file__=file, popcorn_pri=popcorn_pri)
    stand_ins.install()
    seed_everything(0)
    with sizes.steered(sizes.NOMINAL):
        exec(code, vars(module))
    return module


def explain(error: BaseException, source: Source) -> str:
    """The error in one line, at the last line of the user's file that it passed through."""
    filename = _code_filename(source)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
    line, text = (frames[-1].lineno if frames else None), str(error)
    if isinstance(error, SyntaxError) and not frames:
        line, text = error.lineno, error.msg
    place = f"{Path(filename).name}:{line}: " if line else ""
    first_line = next((line.strip() for line in text.splitlines() if line.strip()), "")
    return f"{place}{type(error).__name__}{': ' if first_line else ''}{first_line}"


def _code_filename(source: Source) -> str:
    """A definition's lines are those of its `reference`, not of its JSON."""
    return source.filename + "/reference" * (source.form == DEFINITION)

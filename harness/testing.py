"""For a project's own pytest suite."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.job import Job, Source
from harness.record import Record, Verdict
from harness.schedule.jittered_sizes import require_enough_jittered
from harness.schedule.shared import shared_evaluator
from harness.settings import Settings
from harness.sources.reading import read_source

__all__ = ["assert_correct"]

_FEEDBACK_CHARACTERS = 4000


def assert_correct(
    problem_path: str | os.PathLike[str], solution_path: str | os.PathLike[str], **settings: Any
) -> Record:
    """Judges a solution's file against a problem's, and returns the record if it is `correct`.

    `settings` are fields of `harness.Settings`. On `needs_gpu` it skips the test. Any other verdict, `fragile`
    included, raises AssertionError with the record's feedback. All calls share one evaluator, and nothing is stored.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    chosen = _settings(settings)
    job = Job(_source(problem_path, "problem"), _source(solution_path, "solution"), chosen)
    ((_, record),) = shared_evaluator(None, chosen.device).run([job])
    if record.verdict == Verdict.NEEDS_GPU:
        import pytest

        pytest.skip(f"{record.solution_path} is needs_gpu: {record.reason}", allow_module_level=True)
    require_enough_jittered(chosen.sizes, [(job.problem.name, record.jittered_sizes)])
    if record.verdict != Verdict.CORRECT:
        repeat = f"\nseed={record.seed} repeats the same trials." if any(f.calls for f in record.failures) else ""
        raise AssertionError(f"{record.solution_path}: {record.feedback(_FEEDBACK_CHARACTERS)}{repeat}")
    return record


def _settings(given: dict[str, Any]) -> Settings:
    names = [field.name for field in fields(Settings)]
    if unknown := [name for name in given if name not in names]:
        raise UsageError(f"There is no setting {unknown[0]}. Choose among: {', '.join(names)}.")
    sizes = given.get("sizes", ())
    if not (isinstance(sizes, list | tuple) and all(isinstance(size, int) for size in sizes)):
        raise UsageError(f"sizes is {sizes!r}. Give whole numbers in a tuple, such as (32, 4096).")
    return Settings(**{**given, "sizes": tuple(sizes)})


def _source(path: str | os.PathLike[str], role: str) -> Source:
    if "\n" in os.fspath(path):
        raise UsageError(f"The {role} is source text. Give its file's path, or use harness.Evaluator for text.")
    if not os.path.isfile(file := os.path.abspath(os.path.expanduser(path))):
        raise UsageError(f"The {role} {file} is no file. A relative path starts at the working directory.")
    return read_source(Path(file))

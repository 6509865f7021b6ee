"""Makes jobs of a caller's arguments: files, functions or modules, and settings as keywords."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.job import CALLABLE, Job, Source
from harness.schedule.evaluator import Evaluator
from harness.schedule.shared import shared_evaluator
from harness.settings import Settings
from harness.sources.problems import read_problem
from harness.sources.reading import read_source


def is_path(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def settings_of(given: Mapping[str, Any]) -> Settings:
    names = [field.name for field in fields(Settings)]
    if unknown := [name for name in given if name not in names]:
        raise UsageError(f"There is no setting {unknown[0]}. Choose among: {', '.join(names)}.")
    sizes = given.get("sizes", ())
    if not (isinstance(sizes, list | tuple) and all(isinstance(size, int) for size in sizes)):
        raise UsageError(f"sizes is {sizes!r}. Give whole numbers in a tuple, such as (32, 4096).")
    return Settings(**{**given, "sizes": tuple(sizes)})


def job_of(
    reference: Any, solution: Any, inputs: Any, workloads: Mapping[str, Mapping[str, Any]], settings: Settings
) -> Job:
    """`inputs` and `workloads` are for a reference that is no file."""
    if is_path(reference) and is_path(solution):
        return Job(_file(reference, "problem"), _file(solution, "solution"), settings)
    from harness.functions import callables

    reference = reference if is_path(reference) else callables.checked(reference, "reference")
    if is_path(solution):
        own, shares = _file(solution, "solution"), hasattr(reference, "named_parameters")
    else:
        solution = callables.checked(solution, "solution")
        shares = callables.share_weights(reference, solution, backward=settings.backward)
        own = callables.solution_source(solution, shares_weights=shares)
    if is_path(reference):
        return Job(_file(reference, "problem"), own, settings)
    return Job(callables.problem_source(reference, inputs, workloads, shares_weights=shares), own, settings)


def evaluator_for(job: Job) -> Evaluator:
    """A function needs this machine's Python and import path, so no server can judge it."""
    assert job.settings is not None
    is_local = CALLABLE in (job.problem.form, job.solution.form)
    return shared_evaluator("" if is_local else None, job.settings.device)


def _file(path: str | os.PathLike[str], role: str) -> Source:
    if "\n" in os.fspath(path):
        raise UsageError(f"The {role} is source text. Give its file's path, or use harness.Evaluator for text.")
    if not os.path.isfile(file := os.path.abspath(os.path.expanduser(path))):
        raise UsageError(f"The {role} {file} is no file. A relative path starts at the working directory.")
    return (read_problem if role == "problem" else read_source)(Path(file))

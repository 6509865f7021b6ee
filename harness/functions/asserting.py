"""`assert_correct`, for a project's own tests."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from harness.errors import UsageError
from harness.functions import grid, jobs
from harness.record import UNKNOWN_WORKLOAD, Record, Verdict
from harness.schedule.jittered_sizes import require_enough_jittered

Given = str | os.PathLike[str] | Callable[..., Any]

_FEEDBACK_CHARACTERS = 4000
_WEAK = ("would pass", "inputs are the same")  # in the audit's findings
_FOR_TIMING = {"time_budget_s", "compile_baseline", "rank"}


def assert_correct(
    reference: Given,
    solution: Given,
    inputs: Callable[..., Any] | None = None,
    over: Mapping[str, Iterable[Any]] | None = None,
    **settings: Any,
) -> Record:
    """Judges a solution against a reference, and returns the record if it is `correct`.

    Each is a file's path, a function, an `autograd.Function`, a custom operator or a module. A reference that is no
    file needs `inputs`, a function that returns a list of arguments or a dict of keywords. Each combination of the
    values in `over` is a workload, whose values `inputs` gets as keywords.

    `settings` are fields of `harness.Settings`. With `inputs`, nothing is timed unless `check_only=False` or a setting
    of the timing asks for it. On `needs_gpu` it skips the test. Any other verdict, `fragile` included, raises
    AssertionError with the record's feedback. All calls share one evaluator, and nothing is stored.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    workloads = {}
    if not jobs.is_path(reference):
        workloads = grid.workloads(inputs, over)
        has_modes = hasattr(reference, "training") or hasattr(solution, "training")
        settings = {"check_only": _FOR_TIMING.isdisjoint(settings), "mode": "both" if has_modes else "eval"} | settings
    elif inputs is not None or over is not None:
        raise UsageError("A problem's file has its own get_inputs and WORKLOADS. Leave `inputs` and `over` out.")
    chosen = jobs.settings_of(settings)
    job = jobs.job_of(reference, solution, inputs, workloads, chosen)
    ((_, record),) = jobs.evaluator_for(job).run([job])
    name = record.solution_path if jobs.is_path(solution) else record.solution
    if record.verdict == Verdict.NEEDS_GPU:
        import pytest

        pytest.skip(f"{name} is needs_gpu: {record.reason}", allow_module_level=True)
    if any(failure.trial == UNKNOWN_WORKLOAD for failure in record.failures):
        raise UsageError(f"{job.problem.name}: {record.reason}")
    require_enough_jittered(chosen.sizes, [(job.problem.name, record.jittered_sizes)])
    if record.verdict != Verdict.CORRECT:
        repeat = f"\nseed={record.seed} repeats the same trials." if any(f.calls for f in record.failures) else ""
        raise AssertionError(f"{name}: {record.feedback(_FEEDBACK_CHARACTERS)}{repeat}")
    if workloads and (weak := [finding for finding in record.audit if any(words in finding for words in _WEAK)]):
        warnings.warn(f"This test of {name} proves little: {weak[0]}. Have `inputs` draw other values.", stacklevel=2)
    return record

"""Refuses a choice of workloads or sizes that the problems do not have, before anything is judged."""

from collections.abc import Sequence
from dataclasses import replace

from harness.engine.protocol.evaluating import Order
from harness.errors import UsageError
from harness.job import Job, Source
from harness.record import UNKNOWN_WORKLOAD
from harness.schedule.evaluator import Evaluator, run_order
from harness.schedule.jittered_sizes import require_sizes


def require_selection(evaluator: Evaluator, jobs: Sequence[Job]) -> None:
    """Raises UsageError unless every problem has the chosen workloads, and one takes the chosen sizes."""
    if evaluator.settings.workloads:
        settings = replace(evaluator.settings, sizes=(), only_sizes=False)
        for problem in dict.fromkeys(job.problem for job in jobs):
            surveyed = run_order(evaluator, Job(problem, Source("survey", ""), settings), Order(survey=True))
            if any(failure.trial == UNKNOWN_WORKLOAD for failure in surveyed.failures):
                raise UsageError(f"{problem.name}: {surveyed.reason}")
    require_sizes(evaluator, jobs)

"""Checks the gradients of a solution's inputs and parameters."""

from harness.engine.judge.checks.notes import Notes
from harness.engine.judge.checks.solution_checker import SolutionChecker
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import Rejected, during, place
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.model.outputs import GRADIENT
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol.faults import Cause
from harness.engine.reference.precisions import NoTruth
from harness.record import Verdict
from harness.trial import BACKWARD


def check(checker: SolutionChecker, reference: Reference, worker: WorkerClient, notes: Notes) -> str:
    """Checks them at two shapes, and returns `Record.gradients`. Raises Rejected for wrong ones."""
    trials = reference.trials
    for number, shape in enumerate((trials.nominal, trials.odd(1)), 1):
        history = reference.after_declared(trials.one(f"gradient trial {number}", BACKWARD, shape))
        try:
            with during(place(history)):
                worker.rewind()
            answer = checker.answer(history)
            if not any(name.startswith(GRADIENT) for name in answer.expected):
                raise ProblemError("no output depends on an input or a parameter in a differentiable way")
            failure = checker.check(history, lambda: answer)  # noqa: B023
        except (ProblemError, NoTruth) as error:
            notes.add(f"Gradients were not checked: {error}")
            return ""
        except Rejected as rejection:
            if rejection.cause != Cause.NO_BACKWARD:
                raise
            notes.add(f"Forward only: {rejection}")
            return "forward_only"
        if failure and failure.tensor.startswith(GRADIENT):
            with during(place(history)):
                if failure.tensor not in worker.outlines():
                    notes.add(f"Forward only: there is no {failure.tensor}.")
                    return "forward_only"
        if failure:
            raise Rejected(Verdict.INCORRECT, failure)
    return "correct"

"""Checks the gradients of a solution's inputs and parameters."""

from dataclasses import replace

from harness.engine.judge.checks.notes import Notes
from harness.engine.judge.checks.solution_checker import SolutionChecker
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import Rejected, during, place
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.model.outputs import GRADIENT, INCOMING
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol.faults import Cause
from harness.engine.reference.answers import Answer
from harness.engine.reference.precisions import NoTruth
from harness.record import Failure, Verdict
from harness.trial import PACKED, History

_CANCELLED_SHARE = 1e-3  # of its usual size: what is left of a softmax's gradient under a constant one is noise


class ForwardOnly(Rejected):
    """It gives no gradient at all."""

    def __init__(self, failure: Failure) -> None:
        message = f"{failure.message}. It gives no gradient at all: write a backward, or leave out --backward"
        super().__init__(Verdict.INCORRECT, replace(failure, message=message))


def check(checker: SolutionChecker, reference: Reference, worker: WorkerClient, notes: Notes) -> bool:
    """Returns whether the reference has gradients. Raises Rejected for one that is wrong or missing."""
    usual: dict[str, float] = {}
    for trial in reference.trials.gradients():
        history = reference.after_declared(trial)
        try:
            answer = checker.answer(history)
            if not (sizes := _sizes(answer)):
                raise ProblemError("no output depends on an input or a parameter in a differentiable way")
        except (ProblemError, NoTruth) as error:
            if trial.incoming != PACKED:
                continue
            notes.add(f"Gradients were not checked: {error}")
            return False
        usual = usual or sizes
        if trial.incoming == PACKED or all(size >= _CANCELLED_SHARE * usual.get(n, 0) for n, size in sizes.items()):
            _check_call(history, answer, checker, worker)
    return True


def _sizes(answer: Answer) -> dict[str, float]:
    return {name: e.scale.rms if e.scale else 0.0 for name, e in answer.expected.items() if name.startswith(GRADIENT)}


def _check_call(history: History, answer: Answer, checker: SolutionChecker, worker: WorkerClient) -> None:
    try:
        with during(place(history)):
            worker.rewind()
        failure = checker.check(history, lambda: answer)
    except Rejected as rejection:
        is_its_own = rejection.verdict == Verdict.RUNTIME_ERROR and rejection.cause != Cause.OUT_OF_MEMORY
        if history[-1].incoming != PACKED and is_its_own:
            rejection.verdict = Verdict.INCORRECT
        elif rejection.cause == Cause.NO_BACKWARD:
            raise ForwardOnly(rejection.failure) from None
        raise
    if failure is None:
        return
    with during(failure):
        if failure.tensor.startswith(GRADIENT) and not any(name.startswith(GRADIENT) for name in worker.outlines()):
            raise ForwardOnly(failure)
    if failure.tensor.startswith(INCOMING):
        failure = replace(failure, message=f"its backward overwrites the {failure.tensor}, which autograd may share")
    elif history[-1].incoming != PACKED:
        failure = replace(failure, message=f"{failure.message}. Follow the gradient's strides, or call .contiguous()")
    raise Rejected(Verdict.INCORRECT, failure)

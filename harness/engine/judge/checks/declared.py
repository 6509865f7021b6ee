"""Runs the declared trials, whose failure makes a solution incorrect."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from harness import sizes
from harness.engine.compare.tolerance import roughly
from harness.engine.judge.checks.solution_checker import SolutionChecker
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import Rejected, during, place
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.memory_plan import OutOfMemory
from harness.engine.reference.answers import Answer
from harness.engine.reference.precisions import NoTruth
from harness.engine.reference.products import MATMUL
from harness.record import Failure, Verdict
from harness.trial import History, Shape


def check(checker: SolutionChecker, reference: Reference, worker: WorkerClient, first_matching: int = 0) -> None:
    """Raises Rejected, or leaves the solution in the state that later calls start from."""
    if failure := construct_and_check(checker, reference, reference.trials.declared, first_matching):
        raise Rejected(Verdict.INCORRECT, failure)
    if reference.models.is_stateful:
        with during(Failure("saving the state", "")):
            worker.save_state()


def check_at(given: tuple[int, ...], checker: SolutionChecker, reference: Reference, worker: WorkerClient) -> None:
    """One call in each mode at these sizes, for a run that makes no timed calls there. Raises Rejected."""
    for mode in reference.trials.modes:
        history = reference.after_declared(
            reference.trials.one("a call at --sizes", mode, Shape(sizes.NOMINAL, 0, given))
        )
        with during(place(history)):
            worker.rewind()
        if failure := checker.check(history):
            raise Rejected(Verdict.INCORRECT, failure)


def construct_and_check(
    checker: SolutionChecker, reference: Reference, history: History, first_matching: int = 0
) -> Failure | None:
    """Checks each call of `history` under one matching of the weights after another, until one passes them all.

    Otherwise it returns the failure that came latest, and among those the likeliest matching's.
    """
    failures: list[Failure] = []
    for _ in checker.constructions(first_matching):
        due = (history[:length] for length in range(1, len(history) + 1))
        checked = (
            check_one(checker, reference, calls, partial(checker.answer, calls), hint=not failures) for calls in due
        )
        if (failure := next(filter(None, checked), None)) is None:
            checker.note_unmatched_buffers()
            return None
        failures.append(failure)
        if failure.footprint is None or failure.stress:  # other weights would not mend that
            break
    return max(failures, key=lambda failure: len(failure.calls))


def check_one(
    checker: SolutionChecker, reference: Reference, history: History, answer: Callable[[], Answer], *, hint: bool = True
) -> Failure | None:
    """With `hint`, a failure says if `--allow-tf32` would lift it."""
    answer = cache(answer)
    failure = checker.check(history, answer)
    if failure is None or failure.footprint is None or not hint:
        return failure
    with during(failure):
        if _tf32_would_pass(checker, reference, history, answer()):
            return replace(
                failure, message=f"{failure.message}. It is within TF32's precision: --allow-tf32 grants that"
            )
    return failure


def _tf32_would_pass(checker: SolutionChecker, reference: Reference, history: History, answer: Answer) -> bool:
    if reference.allows_tf32 or MATMUL not in reference.models.traits(history[-1].mode).products:
        return False
    if checker.mismatches(
        place(history), replace(answer, expected={n: roughly(e) for n, e in answer.expected.items()})
    ):
        return False
    try:
        answer = reference.variant(reference.models.arguments, allow_tf32=True).answer(history)
    except (OutOfMemory, NoTruth):
        return False
    return not checker.mismatches(place(history), answer)

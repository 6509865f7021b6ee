"""Runs the declared and the gradient trials, and maps each failure to a verdict."""

import math
from dataclasses import replace
from functools import cache, partial

from harness import sizes
from harness.engine.compare.distance import Magnitude
from harness.engine.judge.checks.solution_checker import SolutionChecker, some
from harness.engine.judge.context.rejection import Rejected, during, place
from harness.engine.memory_plan import OutOfMemory
from harness.engine.model.outputs import GRADIENT, OUTPUT
from harness.engine.model.seeds import derive_seed
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol.faults import Cause
from harness.engine.reference import trials
from harness.engine.reference.answers import Answer
from harness.engine.reference.precisions import NoTruth
from harness.record import Failure, Verdict
from harness.trial import BACKWARD, History, Shape, Trial


def declared(checker: SolutionChecker) -> None:
    """Runs the declared trials. Raises Rejected, or leaves the solution in the state that later calls start from."""
    if failure := construct_and_check(checker, checker.oracle.declared):
        raise Rejected(Verdict.INCORRECT, failure)
    with during(Failure("saving the state", "")):
        checker.keep_state()


def at_given_sizes(checker: SolutionChecker) -> None:
    """Checks one call in each mode at `--sizes`, for a run that makes no timed calls there. Raises Rejected."""
    settings, seed = checker.attempt.settings, checker.oracle.seed
    for mode in settings.modes if settings.sizes and not settings.only_sizes else ():
        trial = Trial("a call at --sizes", mode, Shape(sizes.NOMINAL, 0, settings.sizes), derive_seed(seed, mode))
        history = (*checker.oracle.declared, trial)
        with during(place(history)):
            checker.rewind()
        if failure := checker.check(history):
            raise Rejected(Verdict.INCORRECT, failure)


def construct_and_check(checker: SolutionChecker, history: History) -> Failure | None:
    """Checks each call of `history` under one matching of the weights after another, until one passes them all.

    Otherwise it returns the failure that came latest, and among those the likeliest matching's.
    """
    failures: list[Failure] = []
    for _ in checker.constructions():
        due = (history[:length] for length in range(1, len(history) + 1))
        checked = (_declared_trial(checker, calls, hint=not failures) for calls in due)
        if (failure := next(filter(None, checked), None)) is None:
            checker.note_unmatched_buffers()
            return None
        failures.append(failure)
        if failure.footprint is None or failure.stress:  # other weights would not mend that
            break
    return max(failures, key=lambda failure: len(failure.calls))


def _declared_trial(checker: SolutionChecker, history: History, *, hint: bool) -> Failure | None:
    answer = cache(partial(checker.answer, history))
    failure = checker.check(history, answer)
    _note_opaque(checker)
    if failure is None or failure.footprint is None or not hint:
        return failure
    with during(failure):
        if _tf32_would_pass(checker, history, answer()):
            return replace(
                failure, message=f"{failure.message}. It is within TF32's precision: --allow-tf32 grants that"
            )
    return failure


def _note_opaque(checker: SolutionChecker) -> None:
    opaque = [f"{name} ({outline})" for name, outline in checker.outlines.items() if outline.is_opaque]
    if opaque and all(outline.is_opaque for name, outline in checker.outlines.items() if name.startswith(OUTPUT)):
        raise ProblemError(f"nothing in its output can be compared: {some(opaque)}. Return tensors, in any container")
    if opaque:
        checker.notes[f"Only the type of {some(opaque)} was compared, since its contents cannot be read."] = None


def _tf32_would_pass(checker: SolutionChecker, history: History, answer: Answer) -> bool:
    attempt, oracle = checker.attempt, checker.oracle
    if attempt.settings.allow_tf32 or "matmul" not in oracle.models.traits(history[-1].mode).tf32_families:
        return False
    near = {
        name: replace(
            e, allowance=e.scale.times(0.05, 0.05), outsize=dict.fromkeys(e.outsize, Magnitude(math.inf, math.inf))
        )
        if e.allowance
        else e
        for name, e in answer.expected.items()
    }
    if checker.mismatches(place(history), near):
        return False
    try:
        lenient = attempt.own_oracle(oracle.models.arguments, allow_tf32=True)
        with attempt.guard.step("with TF32", calls=len(history)):
            expected = lenient.answer(history).expected
    except (OutOfMemory, NoTruth):
        return False
    return not checker.mismatches(place(history), expected)


def gradients(checker: SolutionChecker) -> str:
    """Checks the gradients at two shapes, and returns `Record.gradients`. Raises Rejected for wrong ones."""
    seed = checker.oracle.seed
    for number, shape in enumerate((trials.nominal(seed), Shape(sizes.DRAWN, derive_seed(seed, BACKWARD))), 1):
        trial = Trial(f"gradient trial {number}", BACKWARD, shape, derive_seed(seed, BACKWARD, number))
        history = (*checker.oracle.declared, trial)
        try:
            with during(place(history)):
                checker.rewind()
            answer = checker.answer(history)
            if not any(name.startswith(GRADIENT) for name in answer.expected):
                raise ProblemError("no output depends on an input or a parameter in a differentiable way")
            failure = checker.check(history, lambda: answer)  # noqa: B023
        except (ProblemError, NoTruth) as error:
            checker.notes[f"Gradients were not checked: {error}"] = None
            return ""
        except Rejected as rejection:
            if rejection.cause != Cause.NO_BACKWARD:
                raise
            checker.notes[f"Forward only: {rejection}"] = None
            return "forward_only"
        if failure and failure.tensor.startswith(GRADIENT):
            with during(place(history)):
                if failure.tensor not in checker.worker.outlines():
                    checker.notes[f"Forward only: there is no {failure.tensor}."] = None
                    return "forward_only"
        if failure:
            raise Rejected(Verdict.INCORRECT, failure)
    return "correct"

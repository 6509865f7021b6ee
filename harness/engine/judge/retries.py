"""Starts an evaluation again, with more memory, a narrower truth or empty caches, for as long as that can help."""

import signal
from collections.abc import Callable
from dataclasses import replace

from harness.engine.judge.checks.stress import DiedInSkippedTrial
from harness.engine.judge.context.attaching import StagingMoved
from harness.engine.judge.context.attempt import Attempt
from harness.engine.judge.context.problem_context import ProblemContext
from harness.engine.judge.evaluation import Evaluation
from harness.engine.memory_plan import MemoryPlan, NeedsWholeCard, OutOfMemory, check_room_on_host
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol.evaluating import Evaluate
from harness.engine.reference import trials
from harness.engine.reference.precisions import NoTruth
from harness.record import LOAD, Failure, Record, Verdict


def evaluate(context: ProblemContext, request: Evaluate, report: Callable[[object], None]) -> Record:
    """What the reference needs by itself is remembered for the next solution. What this solution needs is not."""
    plan: MemoryPlan | None = context.plan
    is_second_try = fits_alone = False
    skipped = request.skipped
    while plan is not None:
        attempt = Attempt(context, request, plan, report, skipped, fresh_caches=is_second_try)
        is_the_references, ran_out = plan == context.plan, False
        try:
            record = (evaluation := Evaluation(attempt)).run()
            if is_second_try or not _may_be_no_fault_of_its_own(record, evaluation.had_caches):
                return record
            is_second_try = True
            continue
        except StagingMoved:
            continue
        except DiedInSkippedTrial as death:
            skipped += death.episode
            continue
        except ProblemError as error:
            return _without_verdict(request, Verdict.PROBLEM_ERROR, str(error))
        except NeedsWholeCard:
            plan, is_the_references = plan.with_whole_card(), False
        except NoTruth as error:
            plan = plan.narrowed(str(error))
        except OutOfMemory:
            ran_out = not plan.can_take_more_of(context.card.device)
            plan = plan.after_running_out(context.card.device)
        context.free_memory()
        if is_the_references and ran_out:
            fits_alone = _fits_alone(attempt) and plan is not None
        if plan is not None and is_the_references and not (ran_out and fits_alone):
            context.remember(attempt.plan, plan)
    if fits_alone:  # even with a wider truth than was tried last
        message = "it holds so much memory that the reference no longer fits beside it; allocate less"
        return replace(_without_verdict(request, Verdict.RUNTIME_ERROR, message), failures=(Failure(LOAD, message),))
    message = "the reference does not fit in memory; use a larger machine or smaller sizes"
    return _without_verdict(request, Verdict.HARNESS_ERROR, message)


def _may_be_no_fault_of_its_own(record: Record, had_caches: bool) -> bool:
    """A SIGKILL may have come from outside, and a file in its own caches may be damaged."""
    was_killed = any(failure.signal == signal.SIGKILL for failure in record.failures)
    return was_killed or (had_caches and record.verdict in (Verdict.RUNTIME_ERROR, Verdict.CRASHED))


def _fits_alone(attempt: Attempt) -> bool:
    """Whether the reference comes through the declared trials, and `--sizes`, with no solution on the device."""
    try:
        with attempt.context.on_the_card():
            attempt.context.reserve(attempt.plan, attempt.guard)
            oracle = attempt.oracle()
            check_room_on_host(attempt.settings, oracle.call_bytes, oracle.models.parameter_bytes)
            for length, trial in enumerate(oracle.declared, 1):
                with attempt.guard.step(trial.name):
                    oracle.answer(oracle.declared[:length])
            if given := attempt.settings.sizes:
                trial = replace(oracle.declared[-1], shape=trials.panel(given, jittered=False)[0])
                with attempt.guard.step("a call at --sizes"):
                    oracle.answer((*oracle.declared, trial))
    except (OutOfMemory, NoTruth, ProblemError):
        return False
    return True


def _without_verdict(request: Evaluate, verdict: Verdict, why: str) -> Record:
    return Record(problem=request.job.problem.name, solution=request.job.solution.name, verdict=verdict, reason=why)

"""Judges each workload in turn, and starts one again for as long as that can help."""

import secrets
from contextlib import closing
from dataclasses import replace

from harness.engine.judge.checks.stress import DiedInSkippedTrial
from harness.engine.judge.context.attaching import StagingMoved
from harness.engine.judge.context.attempt import Attempt
from harness.engine.judge.context.handover import Handover
from harness.engine.judge.context.problem_context import ProblemContext
from harness.engine.judge.context.reference_guard import ReferenceGuard
from harness.engine.judge.context.scheduler_link import SchedulerLink
from harness.engine.judge.evaluation import Evaluation
from harness.engine.judge.summary import summary
from harness.engine.memory_plan import MemoryPlan, NeedsMoreMemory, OutOfMemory, check_room_on_host
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol.evaluating import Evaluate
from harness.engine.reference import trials
from harness.engine.reference.precisions import NoTruth
from harness.record import LOAD, UNKNOWN_WORKLOAD, Failure, Record, Verdict
from harness.system.child import FROM_OUTSIDE

_NO_ROOM = "the reference does not fit in memory; use a larger machine or smaller sizes"


def evaluate(context: ProblemContext, request: Evaluate, scheduler: SchedulerLink) -> Record:
    """The problem is loaded first, so that a broken one is never the solution's fault."""
    guard, records = ReferenceGuard(request.job.problem, request.settings, scheduler.report), {}
    timing_seed = secrets.randbits(53)  # which JSON's readers hold exactly
    try:
        names = (problem := context.load(guard)).workloads
    except ProblemError as error:
        return _ended(Verdict.PROBLEM_ERROR, str(error))
    except OutOfMemory:
        return _ended(Verdict.HARNESS_ERROR, _NO_ROOM)
    asked = {choice: problem.workload_called(choice) for choice in request.settings.workloads}
    if unknown := [choice for choice, name in asked.items() if name is None]:
        has = f"Choose among: {', '.join(names)}" if any(names) else "It names no WORKLOADS, so leave --workload out"
        why = f"the problem has no workload {unknown[0]!r}. {has}."
        return replace(_ended(Verdict.PROBLEM_ERROR, why), failures=(Failure(UNKNOWN_WORKLOAD, why),))
    chosen = [name for name in names if name in (asked.values() or names)]
    chosen = [request.order.replay[-1].workload] if request.order.replay else chosen
    with closing(Handover()) as handover:
        for name in chosen:
            workload, handover.is_wanted = context.workload(name), problem.shares_a_worker and name != chosen[-1]
            where = context.access, workload, scheduler, guard
            records[name] = _with_retries(
                Attempt(request, *where, timing_seed, workload.plan, request.skipped, handover)
            )
            if not records[name].verdict.accepted:
                break
    return replace(summary(records, problem.calls, request.seed), timing_seed=timing_seed)


def _with_retries(attempt: Attempt) -> Record:
    """What the reference needs by itself is remembered for the next solution. What this solution needs is not."""
    workload, card, fits_alone = attempt.workload, attempt.access.card, False
    while True:
        plan: MemoryPlan | None
        is_the_references, had_all_memory = attempt.plan == workload.plan, False
        try:
            record = (evaluation := Evaluation(attempt)).run()
            if attempt.fresh_caches or not should_retry(record, evaluation.had_caches):
                return record
            attempt = replace(attempt, fresh_caches=True)
            continue
        except StagingMoved:
            continue
        except DiedInSkippedTrial as death:
            attempt = replace(attempt, skipped=attempt.skipped + death.episode)
            continue
        except ProblemError as error:
            return _ended(Verdict.PROBLEM_ERROR, str(error))
        except NeedsMoreMemory:
            plan, is_the_references = attempt.plan.with_more_memory(workload.needs, card.memory_bytes), False
        except NoTruth as error:
            plan = attempt.plan.narrowed(str(error))
        except OutOfMemory:
            plan = attempt.plan.after_running_out(workload.needs, card)
            had_all_memory = not attempt.plan.can_take_more_of(card.device)
        workload.free_memory()
        if is_the_references and had_all_memory:
            fits_alone = _fits_alone(attempt) and plan is not None
        if plan is None:
            break
        if is_the_references and not (had_all_memory and fits_alone):
            workload.remember(attempt.plan, plan)
        attempt = replace(attempt, plan=plan)
    if fits_alone:  # even with a wider truth than was tried last
        message = "it holds so much memory that the reference no longer fits beside it; allocate less"
        return replace(_ended(Verdict.RUNTIME_ERROR, message), failures=(Failure(LOAD, message),))
    return _ended(Verdict.HARNESS_ERROR, _NO_ROOM)


def should_retry(record: Record, had_caches: bool) -> bool:
    """Such a signal may have come from outside, and a file in its own caches may be damaged."""
    was_killed = any(failure.signal in FROM_OUTSIDE for failure in record.failures)
    return was_killed or (had_caches and record.verdict in (Verdict.RUNTIME_ERROR, Verdict.CRASHED))


def _fits_alone(attempt: Attempt) -> bool:
    """Whether the reference comes through the declared trials, and `--sizes`, with no solution on the device."""
    settings = attempt.request.settings
    try:
        with attempt.workload.on_the_card():
            attempt.workload.reserve(attempt.plan, attempt.guard)
            reference = attempt.reference()
            check_room_on_host(settings, reference.needs)
            history = reference.trials.declared
            if settings.sizes:
                history += (replace(history[-1], shape=trials.panel(settings.sizes, jittered=False)[0]),)
            for length in range(1, len(history) + 1):
                reference.answer(history[:length])
    except (OutOfMemory, NoTruth, ProblemError):
        return False
    return True


def _ended(verdict: Verdict, why: str) -> Record:
    return Record(problem="", solution="", verdict=verdict, reason=why)

"""Runs the stress trials, which go beyond what a problem declares. A failure in one makes a solution fragile."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from harness import sizes
from harness.engine import memory_plan
from harness.engine.judge.checks import declared
from harness.engine.judge.checks.solution_checker import SolutionChecker
from harness.engine.judge.context.rejection import Rejected, during, place
from harness.engine.model.outputs import fingerprint
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol import calling
from harness.engine.protocol.faults import Cause
from harness.engine.reference import trials
from harness.engine.reference.answers import Answer
from harness.engine.reference.models import call_for
from harness.engine.reference.precisions import NoTruth
from harness.record import Failure, Verdict
from harness.trial import History, Trial

_LARGE_CALL_COST = sizes.ENLARGEMENT**3  # in calls at the nominal shape, for work that is cubic in the size
_NO_ROOM = "it would not fit in memory"


class DiedInSkippedTrial(Exception):
    """Called on eager's word alone, the solution died in a trial that the reference turns out not to take."""

    def __init__(self, episode: History) -> None:
        super().__init__()
        self.episode = episode


class _Skipped(Exception):
    """The message says why."""


def stress(checker: SolutionChecker) -> Iterator[Failure]:
    """Runs every stress episode and yields every failure, so that the reason can name each fault."""
    attempt, done = checker.attempt, list[Trial]()
    for episode in checker.oracle.stress_episodes():
        if checker.modes_are_alike and any(trials.alike(episode[-1], other) for other in done):
            continue
        done.append(episode[-1])
        try:
            yield from _episode(checker, episode)
        except _Skipped as why:
            if not checker.worker.is_alive:
                raise DiedInSkippedTrial(episode) from None
            checker.notes[f"Skipped, since {why}: {episode[-1].name} ({episode[-1].mode})."] = None
        except Rejected as rejection:
            ran_out_of_time = rejection.verdict == Verdict.TIMEOUT and not rejection.was_hanging
            needs_room = rejection.cause == Cause.OUT_OF_MEMORY and attempt.plan.can_take_more_of(
                attempt.settings.device
            )
            if ran_out_of_time or needs_room or rejection.verdict in (Verdict.INVALID, Verdict.HARNESS_ERROR):
                raise
            yield rejection.failure
            if rejection.fault and rejection.fault.fatal:
                return


def replay(checker: SolutionChecker, calls: History) -> None:
    """Makes and checks the calls of a stored failure. Raises Rejected if one fails again."""
    held = calls[-1].rereads + 1 if calls[-1].rereads else 0
    failure = declared.construct_and_check(checker, calls[: len(calls) - held])
    failure = failure or (_reread(checker, calls) if held else next(iter(checker.counter_failures.values()), None))
    if failure:
        raise Rejected(Verdict.FRAGILE if failure.stress else Verdict.INCORRECT, failure)


def _episode(checker: SolutionChecker, episode: History) -> Iterator[Failure]:
    """Runs one episode. One that leaves a sampler under suspicion is run again, until that is settled."""
    declared, strikes = checker.oracle.declared, checker.strikes.strikes
    with during(place((*declared, episode[0]))):
        checker.rewind()
    if episode[-1].rereads:
        yield from filter(None, [_reread(checker, (*declared, *episode))])
        return
    lengths = range(1, len(episode) + 1)
    failures = list(filter(None, (_trial(checker, (*declared, *episode[:n])) for n in lengths)))
    yield from failures
    if not failures and checker.strikes.strikes > strikes:
        yield from _episode(checker, tuple(trials.redrawn(trial, 0) for trial in episode))


def _trial(checker: SolutionChecker, history: History) -> Failure | None:
    """A skipped trial ends its episode, or the solution would be a call behind the reference."""
    if history[-1].shape.kind != sizes.LARGE:
        return checker.check(history, partial(_answer, checker, history))
    if not checker.worker.has_time_for(_LARGE_CALL_COST):
        raise _Skipped("it would not end within --timeout")
    try:
        memory_plan.check_room_on_host(checker.attempt.settings, sizes.ENLARGEMENT * checker.oracle.call_bytes, 0)
        memory_plan.check_room_in_worker(checker.attempt.settings, sizes.ENLARGEMENT * checker.oracle.call_bytes)
        if checker.attempt.settings.device == "cuda":
            return checker.check(history, partial(_answer, checker, history))
        answer = _answer(checker, history)  # on the host, only its real size tells whether the worker has room
        memory_plan.check_room_in_worker(checker.attempt.settings, answer.size_bytes)
        return checker.check(history, lambda: answer)
    except memory_plan.OutOfMemory:
        raise _Skipped(_NO_ROOM) from None
    except Rejected as rejection:
        if rejection.cause == Cause.OUT_OF_MEMORY:
            raise _Skipped(_NO_ROOM) from None
        raise


def _answer(checker: SolutionChecker, history: History) -> Answer:
    try:
        if not _has_killed_a_judge(checker, history[-1]) and checker.oracle.can_take(answer := checker.answer(history)):
            return answer
    except (ProblemError, NoTruth):
        pass
    raise _Skipped("the reference cannot take it")


def _has_killed_a_judge(checker: SolutionChecker, trial: Trial) -> bool:
    return any(trials.alike(trial, fatal) for fatal in checker.attempt.skipped)


def _reread(checker: SolutionChecker, history: History) -> Failure | None:
    """Holds on to one call's outputs while more calls are made, and then reads them again."""
    oracle, worker, last = checker.oracle, checker.worker, history[-1]
    calls = history[-1 - last.rereads :]
    with checker.attempt.guard.step(last.name, calls=len(calls)):
        lasting = oracle.lasting_outputs(history[: -len(calls)], calls)
    before: dict[str, list[int]] = {}
    for trial in calls:
        with checker.attempt.guard.step(last.name):
            inputs = oracle.inputs.draw(trial)
        where = place(history, inputs)
        with during(where):
            worker.call(call_for(trial, inputs), inputs)
            if trial is calls[0]:
                outlines = worker.outlines()
                lasting = {name: outline for name, outline in lasting.items() if outlines.get(name) == outline}
                before = {name: fingerprint(tensor) for name, tensor in worker.fetch(lasting)}
                worker.ask(calling.HoldOutputs())
    with during(where):
        worker.ask(calling.RecallOutputs())
        changed = [name for name, tensor in worker.fetch(lasting) if fingerprint(tensor) != before[name]]
    if not changed:
        return None
    message = f"{changed[0]} was overwritten by a later call: return a new tensor, as the reference does"
    return replace(where, tensor=changed[0], message=message)

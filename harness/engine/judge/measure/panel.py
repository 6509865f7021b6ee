"""Times a solution against the baselines, in every mode and at every shape of the panel."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from statistics import median

from harness.engine.device import health
from harness.engine.judge.checks.solution_checker import SolutionChecker
from harness.engine.judge.context.rejection import Rejected, during
from harness.engine.judge.measure.sampler import BLOCK, LONG_CALL_US, SHORTEST_SPIN_US, Sampler
from harness.engine.judge.measure.timed_calls import EAGER, SOLUTION, TimedCalls
from harness.engine.memory_plan import CPU_PANEL_BYTES, OutOfMemory
from harness.engine.model.runner import Runner
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol.calling import UseCores
from harness.engine.reference import trials
from harness.engine.reference.baseline import Baseline
from harness.engine.reference.models import call_for
from harness.engine.timing import cautions
from harness.record import Caution, Failure, Profile, Timing, Verdict
from harness.system.processes import stay_on
from harness.trial import BACKWARD, Shape, Trial


@dataclass(frozen=True)
class Measurements:
    timings: tuple[Timing, ...]
    profiles: tuple[Profile, ...]
    cautions: tuple[Caution, ...]


def measure(checker: SolutionChecker, modes: Sequence[str]) -> Measurements:
    """Times and profiles each mode, with the card to itself. Raises Rejected if a checked call is wrong."""
    attempt, context, oracle = checker.attempt, checker.attempt.context, checker.oracle
    on_gpu = context.card.device == "cuda"
    jittered = oracle.inputs.is_jittered(trials.nominal(oracle.seed))
    shapes = trials.panel(attempt.settings.sizes, jittered and (on_gpu or oracle.input_bytes <= CPU_PANEL_BYTES))
    shapes = [shapes[0], *(shape for shape in shapes[1:] if _can_take(checker, modes, shape))]
    if len(shapes) > 1 and not checker.worker.has_time_for(2 * BLOCK * (len(modes) * len(shapes) + 1)):
        shapes = shapes[:1]
        checker.notes["Timed at the nominal shape alone, to stay within --timeout."] = None
    sides = [context.baseline(oracle, attempt.guard, compiled=False), *_compiled(checker, modes, shapes)]
    baselines = {side: Runner(side.caller, context.device) for side in sides}
    cells = [[TimedCalls(checker, baselines, mode, shape) for shape in shapes] for mode in modes]
    if oracle.is_large:
        context.device.release_memory()
    timings, profiles, found = list[Timing](), list[Profile](), list[Caution]()
    try:
        for rounds in (rounds for row in cells for rounds in row[1:] if on_gpu):
            context.lock.give_way()  # a new shape may mean compiling, which need not keep others off the card
            rounds.rewind()
            rounds.play(SHORTEST_SPIN_US)
        if on_gpu:
            cells[0][0].start_trace(attribute=False)  # a process's first trace is slow to start
            cells[0][0].stop_trace(0)
        attempt.stage("waiting to time")
        with context.lock.exclusive(), _on_separate_cores(checker) if on_gpu else nullcontext():
            attempt.stage("timing")
            for row in cells:
                if timings and row[0].mode != BACKWARD and checker.modes_are_alike:
                    timings += [replace(timing, mode=row[0].mode) for timing in timings]
                    profiles += [replace(profile, mode=row[0].mode) for profile in profiles]
                    continue
                for rounds in row:
                    timings.append((sampler := Sampler(checker, rounds)).measure())
                    found += [*health.inspect(context.card), *[cautions.OUTSIDE_CLOCK] * sampler.was_corrected]
                profiles += [_profile(row[0], median(timings[-len(row)].solution_us), found)] if on_gpu else []
    finally:
        context.device.stop_trace()
        for runner in baselines.values():
            runner.release()
    if oracle.is_large:
        context.device.release_memory()
    distinct = {caution.kind: caution for caution in (*found, *cautions.of_timings(timings))}
    return Measurements(tuple(timings), tuple(profiles), tuple(distinct.values()))


def _can_take(checker: SolutionChecker, modes: Sequence[str], shape: Shape) -> bool:
    try:
        for mode in modes:
            with checker.attempt.guard.step("a timed shape"):
                checker.oracle.try_call(Trial("a timed shape", mode, shape, checker.oracle.seed))
    except ProblemError as error:
        checker.notes[f"Not timed at one of the odd shapes, where {error}"] = None
        return False
    return True


@contextmanager
def _on_separate_cores(checker: SolutionChecker) -> Iterator[None]:
    """Both processes spin during a call. With no core idle, Linux would wake the worker on the judge's own."""
    cores = tuple(sorted(os.sched_getaffinity(0)))
    half = len(cores) // 2
    with during(Failure("timed calls", "")):
        checker.worker.ask(UseCores(cores[half:]))
        stay_on(cores[:half] or cores)
    try:
        yield
    finally:
        stay_on(cores)
    with during(Failure("timed calls", "")):
        checker.worker.ask(UseCores(cores))


def _profile(rounds: TimedCalls, time_us: float, found: list[Caution]) -> Profile:
    """Traces some calls for their kernels, and guards the last for its memory. A long call is made only once."""
    rounds.rewind()
    for count in (1, 3) if time_us > LONG_CALL_US else (3,):
        rounds.start_trace(attribute=True)
        for _ in range(count - 1):
            rounds.play(rounds.longest_spin_us)
        guarded = rounds.play(rounds.longest_spin_us, guarded=True)
        traces = rounds.stop_trace(count)
        rounds.check()
        if not (unfinished := sum(call.unfinished for call in traces[SOLUTION]) if traces else 0):
            break
    if unfinished > 1:
        message = "kernels on another stream outlast the call: make the caller's stream wait for them"
        raise Rejected(Verdict.INVALID, replace(rounds.where, message=message))
    found += [cautions.L2_PINNING] if guarded[SOLUTION].pinned_l2 else []
    launches = [traces[side][-min(count, 2)].launches if traces else () for side in (SOLUTION, EAGER)]
    return Profile(rounds.mode, launches[0], launches[1], guarded[SOLUTION].peak_bytes, guarded[EAGER].peak_bytes)


def _compiled(checker: SolutionChecker, modes: Sequence[str], shapes: Sequence[Shape]) -> list[Baseline]:
    """The torch.compile baseline, if it is asked for and works, compiled for every mode and shape."""
    attempt, context, oracle = checker.attempt, checker.attempt.context, checker.oracle
    if not attempt.settings.compile_baseline:
        return []
    try:
        baseline = context.baseline(oracle, attempt.guard, compiled=True)
        runner = Runner(baseline.caller, context.device)
        for mode in modes:
            for shape in shapes:
                trial = Trial("torch.compile", mode, shape, oracle.seed)
                context.lock.give_way()
                with attempt.guard.step("torch.compile", calls=4 if mode != BACKWARD else 8):
                    baseline.rewind()
                    inputs = oracle.inputs.draw(trial)
                    runner.call_on(call_for(trial, inputs), inputs)
    except (ProblemError, OutOfMemory) as error:
        if isinstance(error, OutOfMemory) and attempt.plan.can_take_more_of(context.card.device):
            raise
        checker.notes[f"No torch.compile baseline: {str(error) or 'out of memory'}"] = None
        return []
    return [baseline]

"""Calls the solution and the baselines in turn under the stopwatch, and checks any such call."""

import time
from dataclasses import replace

from harness.engine.device.base import Reading, TracedCall
from harness.engine.judge.checks.solution_checker import SolutionChecker
from harness.engine.judge.context.rejection import Rejected, during, place
from harness.engine.model.arguments import Arguments
from harness.engine.model.call import Call
from harness.engine.model.runner import Runner
from harness.engine.model.seeds import derive_seed
from harness.engine.protocol import calling
from harness.engine.reference.baseline import Baseline
from harness.engine.reference.models import call_for
from harness.engine.reference.work import Work
from harness.record import Failure, Verdict
from harness.trial import BACKWARD, History, Shape, Trial

SOLUTION, EAGER = 0, 1  # positions in a round's readings; torch.compile comes third
_LONGEST_SPIN_US = (1200.0, 15_000.0)  # bounded, because a forward that synchronises waits for it
_HOST_US_PER_OPERATOR = 50.0  # several times what a quiet host needs


class TimedCalls:
    """Makes the rounds of one mode at one shape. A round is one call of each side, on the same fresh inputs."""

    wants_lead_in = False  # for `play` alone

    def __init__(self, checker: SolutionChecker, baselines: dict[Baseline, Runner], mode: str, shape: Shape) -> None:
        self._checker, self._baselines, self.mode, self.shape = checker, baselines, mode, shape
        self._runners = list(baselines.values())
        self._context, self._guard, self._oracle = checker.attempt.context, checker.attempt.guard, checker.oracle
        self._history: History = ()
        self._made = 0
        self._can_repeat = False  # every side still holds the last call's inputs
        self.overheads_us: list[float] = []  # what each call of eager took beside its own time
        self.where = Failure("timed calls", "", mode)

    @property
    def operators(self) -> int:
        """How many the reference runs in one call."""
        return self._oracle.models.traits(self.mode).operators * (3 if self.mode == BACKWARD else 1)

    @property
    def longest_spin_us(self) -> float:
        """A spin long enough for the host to queue the whole reference, so that no host time is measured."""
        return min(max(self.operators * _HOST_US_PER_OPERATOR, _LONGEST_SPIN_US[0]), _LONGEST_SPIN_US[1])

    @property
    def is_suspect(self) -> bool:
        """Whether the last check of a sampler left a doubt, which the next call should settle."""
        return self._checker.strikes.is_suspect

    def rewind(self) -> None:
        """Puts every side back in the state that the declared trials left, so that no state grows without end."""
        with during(self.where):
            self._checker.rewind()
        with self._guard.timed_call():
            for baseline in self._baselines:
                baseline.rewind()
        self._history, self._can_repeat = self._oracle.declared, False

    def play(self, spin_us: float, *, guarded: bool = False) -> list[Reading]:
        trial, call, inputs = self._draw(self._made + 1, spin_us)
        return self._play(trial, replace(call, guarded_bytes=() if guarded else None), inputs)

    def play_in_a_row(self, most: int, spin_us: float, stop_below_us: float) -> list[list[Reading]]:
        """Several rounds: first all the solution's calls, then the baselines'. Only the last can be checked.

        A call that follows a change of context takes a little longer, by an amount that differs between processes.
        """
        drawn = [self._draw(self._made + 1, spin_us)]
        if (count := min(most, self._context.staging.slots(drawn[0][2].memories))) < 2:
            return [self._play(*drawn[0])]
        drawn += [self._draw(self._made + 1 + ahead, spin_us) for ahead in range(1, count)]
        _, calls, arguments = zip(*drawn, strict=True)
        solution, played = self._checker.worker.calls(calls, arguments), []
        for trial, call, inputs in drawn:
            self._begin(trial, call, inputs)
            with during(self.where):
                played.append([next(solution)])
            if played[-1][SOLUTION].time_us < stop_below_us:
                break
        for readings, call, inputs in zip(played, calls, arguments, strict=False):
            readings += [self._call(EAGER + index, call, inputs) for index in range(len(self._runners))]
        return played

    def check(self) -> None:
        """Judges the last round."""
        if self._oracle.is_large:
            self._release()
        with during(self.where):
            if failure := self._checker.check_last_call(self._history):
                raise Rejected(Verdict.INCORRECT, failure)

    def count_work(self) -> Work:
        self._release()
        return self._oracle.work(self._history[-1])

    def start_trace(self, attribute: bool) -> None:
        self._context.device.start_trace(attribute)
        with during(self.where):
            self._checker.worker.ask(calling.StartTrace(attribute))

    def stop_trace(self, rounds: int) -> list[tuple[TracedCall, ...]] | None:
        """Each side's calls, or None if the traces do not account for them all."""
        own, device = list[TracedCall](), self._context.device
        with during(self.where):  # reading a trace is slow, so both sides do it at once
            theirs = self._checker.worker.ask(calling.StopTrace(), (), lambda: own.extend(device.stop_trace())).calls
        count = len(self._runners)
        if (len(theirs), len(own)) != (rounds, rounds * count):
            return None
        return [theirs, *(tuple(own[index::count]) for index in range(count))]

    def _draw(self, number: int, spin_us: float) -> tuple[Trial, Call, Arguments]:
        seed = derive_seed(self._oracle.seed, self.mode, self.shape, number)
        trial = Trial(f"timed call {number}", self.mode, self.shape, seed)
        with self._guard.timed_call():
            inputs = self._oracle.inputs.draw(trial)
        lead_in = self.wants_lead_in and self._can_repeat and self._stay_intact(inputs)
        return trial, replace(call_for(trial, inputs), spin_us=spin_us, lead_in=lead_in), inputs

    def _stay_intact(self, inputs: Arguments) -> bool:
        """Whether such inputs are written neither by the model, nor by an early window of the next ones."""
        are_kept = len(self._oracle.models.traits(self.mode).untouched) >= len(inputs.form.layout.views)
        return are_kept and self._context.staging.slots(inputs.memories) > 0

    def _release(self) -> None:
        self._runners[0].release()
        self._can_repeat = False

    def _play(self, trial: Trial, call: Call, inputs: Arguments) -> list[Reading]:
        self._begin(trial, call, inputs)
        order = [SOLUTION, *range(EAGER, EAGER + len(self._runners))]
        if self._made % 2:  # neither process always follows the other
            order = [*order[1:], SOLUTION]
        readings = {side: self._call(side, call, inputs) for side in order}
        return [readings[side] for side in sorted(readings)]

    def _begin(self, trial: Trial, call: Call, inputs: Arguments) -> None:
        self._made, self._can_repeat = self._made + 1, True
        self._history += (self._history[-1], trial) if call.lead_in else (trial,)
        self.where = place(self._history, inputs)

    def _call(self, side: int, call: Call, inputs: Arguments) -> Reading:
        if side == SOLUTION:
            with during(self.where):
                return self._checker.worker.call(call, inputs)
        self._context.drain_signals()
        with self._guard.timed_call():
            started_ns = time.perf_counter_ns()
            reading = self._runners[side - EAGER].call_on(call, inputs)
        if side == EAGER:
            self.overheads_us.append((time.perf_counter_ns() - started_ns) / 1e3 - reading.time_us)
        return reading

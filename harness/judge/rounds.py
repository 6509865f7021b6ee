"""A round is one call of each baseline and of the solution, on the same fresh inputs. Any round may be checked."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from harness.compare.distance import Magnitude, is_inexact, measure
from harness.compare.values import Expected
from harness.device.base import Reading, TracedCall
from harness.judge.examiner import Examiner, Rejected, during
from harness.model.bundle import Bundle
from harness.model.call import BACKWARD, Call
from harness.model.construct import derive_seed
from harness.model.leaves import GRADIENT, INPUT, OUTPUT, Leaf
from harness.model.runner import Runner
from harness.reference.models import call_for, run
from harness.reference.operators import Observer
from harness.reference.trials import History, Shape, Trial
from harness.results.record import Failure, Verdict

SOLUTION, EAGER = 0, 1  # positions in a round's readings; torch.compile comes third
_LONGEST_SPIN_US = (1200.0, 15_000.0)  # bounded, because a forward that synchronises waits for it
_HOST_US_PER_OPERATOR = 50.0  # several times what a quiet host needs
_EAGER_SHARE = 0.25  # of an allowance, that eager's own error can take up


class Rounds:
    """In one mode, at one shape."""

    def __init__(self, examiner: Examiner, baselines: Sequence[Runner], mode: str, shape: Shape) -> None:
        self._examiner, self._baselines, self.mode, self.shape = examiner, baselines, mode, shape
        self._bench, self._oracle = examiner.bench, examiner.oracle
        self._history: History = ()
        self._made = 0
        self.where = Failure("timed calls", "", mode)

    @property
    def longest_spin_us(self) -> float:
        """Enough to queue the reference. A spin that ends midway would leave a small and unsteady part of host time."""
        operators = self._oracle.models.traits(self.mode).operators * (3 if self.mode == BACKWARD else 1)
        return min(max(operators * _HOST_US_PER_OPERATOR, _LONGEST_SPIN_US[0]), _LONGEST_SPIN_US[1])

    def rewind(self) -> None:
        """Back to the state that the declared trials left, so that no state runs over however long timing takes."""
        with during(self.where):
            self._examiner.rewind()
        with self._bench.blaming_the_problem("a timed call"):
            self._oracle.lend(self._oracle.declared)
            self._bench.rewind_compiled()
        self._history = self._oracle.declared

    def play(self, spin_us: float, *, guarded: bool = False) -> list[Reading]:
        trial, call, inputs = self._draw(self._made + 1, spin_us)
        return self._play(trial, replace(call, guarded_bytes=() if guarded else None), inputs)

    def play_in_a_row(self, most: int, spin_us: float, stop_below_us: float) -> list[list[Reading]]:
        """Several rounds: first all the solution's calls, then the baselines'. Only the last can be checked.

        A call that follows a change of context takes a little longer, by an amount that differs between processes.
        """
        drawn = [self._draw(self._made + 1, spin_us)]
        if (count := min(most, self._bench.staging.slots(drawn[0][2].memories))) < 2:
            return [self._play(*drawn[0])]
        drawn += [self._draw(self._made + 1 + ahead, spin_us) for ahead in range(1, count)]
        trials, calls, bundles = zip(*drawn, strict=True)
        solution, played = self._examiner.worker.calls(calls, bundles), []
        for trial, inputs in zip(trials, bundles, strict=True):
            self._begin(trial, inputs)
            with during(self.where):
                played.append([next(solution)])
            if played[-1][SOLUTION].time_us < stop_below_us:
                break
        for readings, call, inputs in zip(played, calls, bundles, strict=False):
            readings += [self._call(EAGER + index, call, inputs) for index in range(len(self._baselines))]
        return played

    def check(self) -> None:
        """Judge the last round. Close agreement with eager settles it; otherwise the full comparison does."""
        examiner, leaves = self._examiner, self._baselines[0].leaves
        with during(self.where):
            if not examiner.mismatches(self.where, {name: self._near(name, leaf) for name, leaf in leaves.items()}):
                return
            del leaves
            self._baselines[0].release()
            with self._bench.reference(self.where.trial, steps=len(self._history)):
                answer = self._oracle.answer(self._history)
            if failure := examiner.compare(self._history, answer):
                raise Rejected(Verdict.INCORRECT, failure)

    def count_work(self) -> tuple[int, int, int]:
        """The bytes that one call must read, the bytes that it must write, and the flops of its matrix products."""
        self._baselines[0].release()
        self._oracle.lend(self._oracle.declared)
        trial, observer, own = self._history[-1], Observer(), self._oracle.models.own
        inputs = self._oracle.problem.draw(trial)
        leaves = run(own, inputs.map(torch.clone), trial, [observer])
        results = [leaf.tensor for name, leaf in leaves.items() if name.startswith((OUTPUT, GRADIENT))]
        state_bytes = sum(tensor.nbytes for tensor in (*own.model.parameters(), *own.model.buffers()))
        return inputs.size_bytes + state_bytes, sum(t.nbytes for t in results if t is not None), observer.flops

    def start_trace(self, attribute: bool) -> None:
        self._bench.device.start_trace(attribute)
        with during(self.where):
            self._examiner.worker.ask("start_trace", attribute=attribute)

    def stop_trace(self, rounds: int) -> list[tuple[TracedCall, ...]] | None:
        """Each side's calls, or None if the traces do not account for them all."""
        own = self._bench.device.stop_trace()
        with during(self.where):
            theirs = self._examiner.worker.ask("stop_trace", tuple[TracedCall, ...])
        count = len(self._baselines)
        if (len(theirs), len(own)) != (rounds, rounds * count):
            return None
        return [theirs, *(own[index::count] for index in range(count))]

    def _draw(self, number: int, spin_us: float) -> tuple[Trial, Call, Bundle]:
        seed = derive_seed(self._oracle.seed, self.mode, self.shape, number)
        trial = Trial(f"timed call {number}", self.mode, self.shape, seed)
        with self._bench.blaming_the_problem("a timed call"):
            inputs = self._oracle.problem.draw(trial)
        return trial, replace(call_for(trial, inputs), spin_us=spin_us), inputs

    def _play(self, trial: Trial, call: Call, inputs: Bundle) -> list[Reading]:
        self._begin(trial, inputs)
        order = [SOLUTION, *range(EAGER, EAGER + len(self._baselines))]
        if self._made % 2:  # neither process always follows the other
            order = [*order[1:], SOLUTION]
        readings = {side: self._call(side, call, inputs) for side in order}
        return [readings[side] for side in sorted(readings)]

    def _begin(self, trial: Trial, inputs: Bundle) -> None:
        self._made += 1
        self._history += (trial,)
        self._oracle.disturbed()
        self.where = Failure(trial.name, "", self.mode, shape=inputs.shape)

    def _call(self, side: int, call: Call, inputs: Bundle) -> Reading:
        if side == SOLUTION:
            with during(self.where):
                return self._examiner.worker.call(call, inputs)
        with self._bench.blaming_the_problem("a timed call"):
            return self._baselines[side - EAGER].call_on(call, inputs)

    def _near(self, name: str, leaf: Leaf) -> Expected:
        untouched = name.startswith(INPUT) and name not in self._oracle.models.traits(self.mode).changed
        if leaf.tensor is None or untouched or not is_inexact(leaf.tensor):
            return Expected(leaf.outline, leaf.tensor)
        share, scale = self._examiner.shares.get((self.mode, name), Magnitude()), measure(leaf.tensor)[0]
        allowance = scale.times(share.rms, share.largest).times(1 - _EAGER_SHARE, 1 - _EAGER_SHARE)
        return Expected(leaf.outline, leaf.tensor, allowance)

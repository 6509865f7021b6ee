"""Decides whether a solution's results come from a kernel of its own, by calls that its worker watches."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from harness.engine.judge.checks.solution_checker import SolutionChecker
from harness.engine.judge.context.rejection import Rejected, Stopped, during, place
from harness.engine.model.seeds import derive_seed
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol import calling
from harness.engine.reference import trials
from harness.engine.reference.models import call_for
from harness.record import Profile
from harness.trial import Trial

_OTHER_SCALE = -3.0
_MOST_OPERATORS = 200


class OwnKernels:
    def __init__(self, checker: SolutionChecker) -> None:
        self._checker = checker
        self._seen: dict[str, calling.Watched] = {}

    def watch(self) -> None:
        """Watches one call in each mode. Raises Rejected if the solution dies in it."""
        for mode in self._checker.attempt.settings.modes:
            if not (self._seen and self._checker.modes_are_alike):
                self._seen[mode] = self._watched(mode)

    def look_again(self) -> None:
        """Settles what one call left open. These calls may fail and may rebuild the model, so they come last."""
        for mode, seen in self._seen.items():
            with suppress(Rejected, Stopped, ProblemError):
                if seen.saw_graph and self._checker.worker.is_alive:
                    self._checker.worker.ask(calling.StartWatch(without_graphs=True))
                    next(self._checker.constructions())
                    seen = self._seen[mode] = self._watched(mode, fresh=True) if self._checker.worker.is_alive else seen
                elif seen.saw_copy and not seen.reaches and self._checker.worker.is_alive:
                    # On the declared inputs, a ReLU of positive numbers is a copy too.
                    self._seen[mode] = replace(seen, reaches=self._watched(mode, _OTHER_SCALE).reaches)

    def verdict(self, profiles: Sequence[Profile]) -> tuple[str, tuple[str, ...]]:
        """`Record.own_kernel` and `Record.torch_operators`. On a GPU, the timed calls must launch such a kernel too."""
        traced = {profile.mode: profile.launches for profile in profiles if profile.launches}
        used = all(
            seen.reaches and (any(launch.own for launch in traced[mode]) if mode in traced else seen.has_code)
            for mode, seen in self._seen.items()
        )
        operators = sorted({name[:80] for seen in self._seen.values() for name in seen.operators})
        return "used" if used else "unused", tuple(operators[:_MOST_OPERATORS])

    def _watched(self, mode: str, input_scale: float = 1.0, *, fresh: bool = False) -> calling.Watched:
        checker, seed = self._checker, self._checker.oracle.seed
        trial = Trial(
            "watched call", mode, trials.nominal(seed), derive_seed(seed, "watched", mode), False, input_scale
        )
        checker.attempt.context.lock.give_way()
        with checker.attempt.guard.step(trial.name):
            inputs = checker.oracle.inputs.draw(trial)
        with during(place((*checker.oracle.declared, trial), inputs)):
            if not fresh:
                checker.rewind()
                checker.worker.ask(calling.StartWatch(without_graphs=False))
            try:
                checker.worker.call(call_for(trial, inputs), inputs)
            except Stopped as stop:
                if stop.fault.fatal or fresh or input_scale != 1:
                    raise
                # Some of PyTorch's operators refuse a dispatch mode. Then only the code that it has can speak for it.
                checker.notes["Its calls could not be watched, so `own_kernel` only says that it has one."] = None
                return replace(checker.worker.ask(calling.StopWatch()), reaches=True)
            return checker.worker.ask(calling.StopWatch())

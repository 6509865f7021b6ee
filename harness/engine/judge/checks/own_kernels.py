"""Decides whether a solution's results come from a kernel of its own, by calls that its worker watches."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from harness.engine.judge.checks.notes import Notes
from harness.engine.judge.context.construction import constructions
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import Rejected, Stopped, during, place
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol import calling
from harness.record import Launch

_OTHER_SCALE = -3.0
_MOST_OPERATORS = 200


class OwnKernels:
    def __init__(self, reference: Reference, worker: WorkerClient, notes: Notes) -> None:
        self._reference, self._worker, self._notes = reference, worker, notes
        self._seen: dict[str, calling.Watched] = {}

    def watch(self, modes: Sequence[str]) -> None:
        """Watches one call in each mode. Raises Rejected if the solution dies in it."""
        self._seen = {mode: self._watched(mode) for mode in modes}

    def look_again(self) -> None:
        """Settles what one call left open. These calls may fail and may rebuild the model, so they come last."""
        for mode, seen in self._seen.items():
            with suppress(Rejected, Stopped, ProblemError):
                if seen.saw_graph and self._worker.is_alive:
                    self._worker.ask(calling.StartWatch(without_graphs=True))
                    next(constructions(self._reference, self._worker))
                    seen = self._seen[mode] = self._watched(mode, fresh=True) if self._worker.is_alive else seen
                elif seen.saw_copy and not seen.reaches and self._worker.is_alive:
                    # On the declared inputs, a ReLU of positive numbers is a copy too.
                    self._seen[mode] = replace(seen, reaches=self._watched(mode, _OTHER_SCALE).reaches)

    def verdict(self, traced: Mapping[str, Sequence[Launch]]) -> tuple[str, tuple[str, ...]]:
        """`Record.own_kernel` and `Record.torch_operators`. On a GPU, the timed calls must launch such a kernel too."""
        used = all(
            seen.reaches and (any(launch.own for launch in traced[mode]) if traced.get(mode) else seen.has_code)
            for mode, seen in self._seen.items()
        )
        operators = sorted({name[:80] for seen in self._seen.values() for name in seen.operators})
        return "used" if used else "unused", tuple(operators[:_MOST_OPERATORS])

    def _watched(self, mode: str, input_scale: float = 1.0, *, fresh: bool = False) -> calling.Watched:
        worker, trial = self._worker, self._reference.trials.one("watched call", mode, input_scale=input_scale)
        inputs = self._reference.draw(trial)
        with during(place(self._reference.after_declared(trial), inputs)):
            if not fresh:
                worker.rewind()
                worker.ask(calling.StartWatch(without_graphs=False))
            try:
                worker.call(trial, inputs)
            except Stopped as stop:
                if stop.fault.fatal or fresh or input_scale != 1:
                    raise
                # Some of PyTorch's operators refuse a dispatch mode. Then only the code that it has can speak for it.
                self._notes.add("Its calls could not be watched, so `own_kernel` only says that it has one.")
                return replace(worker.ask(calling.StopWatch()), reaches=True)
            return worker.ask(calling.StopWatch())

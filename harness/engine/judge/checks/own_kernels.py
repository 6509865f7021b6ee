"""Decides whether a solution's own code replaces some of the reference's work, by calls that its worker watches."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from harness.engine.judge.checks.notes import Notes
from harness.engine.judge.context.construction import constructions
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import Rejected, Stopped, during, place
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.memory_plan import OutOfMemory
from harness.engine.origins.contents import COPY
from harness.engine.origins.tally import CONVOLUTION, MATMUL, Tally
from harness.engine.origins.tracker import COMPUTED
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol import calling
from harness.record import Launch
from harness.trial import Trial

_OTHER_SCALE, _OTHER_SHIFT = 16.0, -8.0  # even `torch.rand` then gives both signs, and values that a clamp changes
_MOST_OPERATORS = 200
_LIBRARY_KERNELS = {MATMUL: re.compile("gemm|gemv|nvjet"), CONVOLUTION: re.compile("cudnn|fprop|dgrad|convolve")}


def replaces_work(seen: calling.Watched, launches: Sequence[Launch], reference: Callable[[], Tally]) -> bool:
    """`launches` are those of a timed call on a GPU, or none. The reference is only asked for where it matters."""
    has_code = any(launch.own for launch in launches) if launches else seen.has_code
    marks = set(seen.marks) if seen.was_followed else {COMPUTED}
    if not (has_code and marks):
        return False
    by_libraries = set() if seen.operators else _called_directly(launches)
    if not (seen.operators or seen.tally.tensors or by_libraries):
        return True  # nothing else can have done the work
    whole = reference()
    is_any_gone = bool(whole.operators_missing_from(seen.tally) - by_libraries)
    return is_any_gone and bool(marks & {COMPUTED, *whole.light_steps_missing_from(seen.tally)})


def _called_directly(launches: Sequence[Launch]) -> set[str]:
    """The operators that a vendor's library runs for the solution's own code, if that is most of the call."""
    own_us = sum(launch.duration_us for launch in launches if launch.own)
    return {
        operator
        for operator, pattern in _LIBRARY_KERNELS.items()
        if sum(one.duration_us for one in launches if not one.own and pattern.search(one.name)) > own_us
    }


class OwnKernels:
    def __init__(self, reference: Reference, worker: WorkerClient, notes: Notes) -> None:
        self._reference, self._worker, self._notes = reference, worker, notes
        self._seen: dict[str, calling.Watched] = {}

    def watch(self, modes: Sequence[str]) -> None:
        """Watches one call in each mode. Raises Rejected if the solution dies in it."""
        self._seen = {mode: self._watched(self._trial(mode), is_first=True) for mode in modes}

    def verdict(self, traced: Mapping[str, Sequence[Launch]]) -> tuple[str, tuple[str, ...]]:
        """`Record.own_kernel` and `torch_operators`. Its further calls may fail or rebuild the model: it comes last."""
        idle = [mode for mode in self._seen if not self._is_used(mode, traced.get(mode, ()))]
        if not idle and not all(seen.was_followed for seen in self._seen.values()):
            self._notes.add(
                "Its values could not be followed, so `own_kernel` may be `used` for a kernel that is idle."
            )
        if 0 < len(idle) < len(self._seen):
            self._notes.add(f"Its own kernel is `unused` because of {idle[0]} mode alone, where PyTorch does the work.")
        operators = sorted({name[:80] for seen in self._seen.values() for name in seen.operators})
        return "unused" if idle else "used", tuple(operators[:_MOST_OPERATORS])

    def _is_used(self, mode: str, launches: Sequence[Launch]) -> bool:
        reference = partial(self._reference_tally, mode)
        if self._seen[mode].saw_graph:
            self._seen[mode] = self._look_again(self._trial(mode, "call without graphs"), rebuilds=True)
        seen = self._seen[mode]
        if replaces_work(seen, launches, reference):
            return True
        # A ReLU in place changes nothing on positive inputs. Then the reference's changes nothing either.
        may_be_idle = not seen.saw_graph and replaces_work(replace(seen, marks=(COMPUTED,)), launches, reference)
        if may_be_idle and any(step.startswith(COPY) for step in reference().light_steps_missing_from(seen.tally)):
            trial = self._trial(mode, "call on other values")
            again = self._look_again(replace(trial, input_scale=_OTHER_SCALE, input_shift=_OTHER_SHIFT))
            return again.was_followed and COMPUTED in again.marks
        return False

    def _trial(self, mode: str, name: str = "watched call") -> Trial:
        return self._reference.trials.one(name, mode)

    def _reference_tally(self, mode: str) -> Tally:
        """Where the reference cannot be watched, some of its work is taken to be gone."""
        with suppress(ProblemError, OutOfMemory):
            return self._reference.tally(self._trial(mode))
        return Tally({"unknown": 1}, {"unknown": 1})

    def _look_again(self, trial: Trial, *, rebuilds: bool = False) -> calling.Watched:
        """If this call fails, the first one stands."""
        with suppress(Rejected, Stopped, ProblemError, OutOfMemory):
            if rebuilds and self._worker.is_alive:
                self._worker.ask(calling.StartWatch(without_graphs=True))
                next(constructions(self._reference, self._worker))
            if self._worker.is_alive:
                return self._watched(trial, is_started=rebuilds)
        return self._seen[trial.mode]

    def _watched(self, trial: Trial, *, is_first: bool = False, is_started: bool = False) -> calling.Watched:
        worker, inputs = self._worker, self._reference.draw(trial)
        with during(place(self._reference.after_declared(trial), inputs)):
            if not is_started:
                worker.rewind()
                worker.ask(calling.StartWatch(without_graphs=False))
            try:
                worker.call(trial, inputs)
            except Stopped as stop:
                if stop.fault.fatal or not is_first:
                    raise
                # Some of PyTorch's operators refuse a dispatch mode.
                return replace(worker.ask(calling.StopWatch()), was_followed=False)
            return worker.ask(calling.StopWatch())

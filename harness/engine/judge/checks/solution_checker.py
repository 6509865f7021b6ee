"""Calls a solution on one trial, and compares the result with the answer."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial

import torch

from harness.engine.compare import distribution
from harness.engine.compare.distance import is_inexact, measure
from harness.engine.compare.values import Expected, Mismatch, compare_selection
from harness.engine.judge.checks.leaf_reader import LeafReader
from harness.engine.judge.context.attempt import Attempt
from harness.engine.judge.context.rejection import Rejected, Stopped, during, place
from harness.engine.judge.context.construction import constructions
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.model.outputs import BUFFER, OUTPUT, Outline
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol import calling
from harness.engine.reference import trials
from harness.engine.reference.answers import Answer
from harness.engine.reference.models import call_for
from harness.engine.reference.oracle import Oracle
from harness.engine.ties.choices import Forced
from harness.record import Failure
from harness.trial import BACKWARD, History, Trial

COUNTERS = "integer counters"
_FEW_ELEMENTS = 256  # two draws of a smaller result may lie close together by chance


class SolutionChecker:
    """Holds what is learned about one solution as its calls are checked."""

    def __init__(self, attempt: Attempt, oracle: Oracle, worker: WorkerClient) -> None:
        self.attempt, self.oracle, self.worker = attempt, oracle, worker
        self._context = attempt.context
        self.notes: dict[str, None] = {}
        self.outlines: dict[str, Outline] = {}  # of the reference's leaves in the last checked call
        self._start_over(LeafReader(worker, (), self.notes))

    def constructions(self) -> Iterator[None]:
        """Each step builds the solution's model afresh, with the reference's weights matched in another way."""
        for found in constructions(self.oracle, self.worker):
            self._start_over(LeafReader(self.worker, found.links, self.notes))
            yield

    def note_unmatched_buffers(self) -> None:
        buffers = (entry.name for entry in self.oracle.models.entries if entry.kind == "buffer")
        if unmatched := [name for name in buffers if not self.leaves.is_comparable(name)]:
            self.notes[f"No counterpart for {some(unmatched)}: judged by the later outputs alone."] = None

    def keep_state(self) -> None:
        if self.oracle.models.is_stateful:
            self.worker.ask(calling.SaveState())

    def rewind(self) -> None:
        """Puts the solution back in the state that the declared trials left."""
        if self.oracle.models.is_stateful:
            self.worker.ask(calling.RestoreState())

    def answer(self, history: History) -> Answer:
        self._context.lock.give_way()
        if self.oracle.is_large:
            if self.worker.is_alive:
                with during(place(history)):
                    self.worker.ask(calling.ReleaseMemory())
            self._context.device.release_memory()
        with self.attempt.guard.step(
            history[-1].name, calls=max(1, len(history) - len(self.oracle.declared)), trial=history[-1]
        ):
            return self.oracle.answer(history)

    def check(self, history: History, answer: Callable[[], Answer] | None = None) -> Failure | None:
        """Calls the solution on the last trial of `history`. It must have had the others.

        `answer` gives the true answer, and may raise to skip the trial. A heavy problem only asks for it if the
        solution's result is not close to eager's.
        """
        trial, answer = history[-1], cache(answer or partial(self.answer, history))
        estimate = self._estimate(history) if self.oracle.is_heavy else None
        inputs, expected = (estimate.inputs, estimate.expected) if estimate else (answer().inputs, answer().expected)
        self.outlines, where = {name: e.outline for name, e in expected.items()}, place(history, inputs)
        sizes = tuple(o.size_bytes for name, o in self.outlines.items() if name.startswith(OUTPUT) and o.has_numbers)
        if self.oracle.is_large and not estimate:
            self._context.device.release_memory()
        try:
            with during(where), self._scaled(trial):
                overrun = self.worker.call(replace(call_for(trial, inputs), guarded_bytes=sizes), inputs).overrun
                if not overrun and estimate and self._meets(where, estimate):
                    return None
                del estimate, inputs, expected
                true = answer()
                return replace(where, message=overrun[:200]) if overrun else self.compare(history, true)
        except Rejected:
            if trial.stress:  # it may be a trial that the reference cannot take either
                answer()
            raise

    def check_last_call(self, history: History) -> Failure | None:
        """Judges a call that the worker has already made."""
        estimate = self._estimate(history)
        if estimate and self._meets(place(history, estimate.inputs), estimate):
            return None
        del estimate
        return self.compare(history, self.answer(history))

    def _meets(self, where: Failure, estimate: Answer) -> bool:
        if (is_missed := bool(self.mismatches(where, estimate.expected))) and not where.stress:
            self._far_from_eager.add(where.mode)
        return not is_missed

    @property
    def modes_are_alike(self) -> bool:
        """Whether neither model has looked at its mode, so that a call in one stands for the other too."""
        return not (self.oracle.knows_its_mode or self.worker.knows_its_mode)

    def _estimate(self, history: History) -> Answer | None:
        """None where only the true answer will do, or where the solution has missed an estimate before."""
        trial = history[-1]
        models = self.oracle.models
        if trial.mode == BACKWARD or trial.mode in self.own_randomness:
            return None
        if models.is_stateful and models.traits(trial.mode).choices:  # the buffers must follow the true answer's
            return None
        if trial.mode in self._far_from_eager and not trial.stress:
            return None
        if any(trials.alike(trial, fatal) for fatal in self.attempt.skipped):
            return None
        self._context.lock.give_way()
        try:
            with self.attempt.guard.step(trial.name, calls=len(history), trial=trial):
                estimate = self.oracle.estimate(history)
                results = (e.truth for name, e in estimate.expected.items() if name.startswith(OUTPUT))
                halves = (tensor for tensor in estimate.inputs.tensors if tensor.dtype == torch.float16)
                floats = (t for t in (*results, *halves) if t is not None and is_inexact(t))
                return estimate if not trial.stress or all(measure(tensor)[1] for tensor in floats) else None
        except ProblemError:
            return None

    def compare(self, history: History, answer: Answer) -> Failure | None:
        """Judges the call that the worker has just made."""
        mode, where = history[-1].mode, place(history, answer.inputs)
        answer, wrong = self._under_its_own_ranking(history, answer)
        random = {name: e for name, e in answer.expected.items() if e.is_random}
        if not wrong and mode not in self.own_randomness:
            wrong = self.mismatches(where, answer.expected)
            if any(_is_another_draw(wrong[name], random[name]) for name in wrong.keys() & random.keys()):
                self.own_randomness.add(mode)
                wrong = {}
        if not wrong and mode in self.own_randomness:
            wrong = self.mismatches(where, answer.expected, random) or self._implausible(history, answer, random)
        self._follow_the_reference(mode, answer)
        if not wrong:
            return None
        (name, mismatch), *others = wrong.items()
        also = f" (also wrong: {some([other for other, _ in others])})" if others else ""
        message = f"{name} {mismatch.message}{also}"
        return replace(
            where, tensor=name, message=message, footprint=mismatch.footprint, difference=mismatch.difference
        )

    def mismatches(
        self, where: Failure, expected: dict[str, Expected], only_outlines: Collection[str] = ()
    ) -> dict[str, Mismatch]:
        """The wrong leaves of the last call. Integer counters go to `counter_failures`: they only make it fragile."""
        is_unfollowed = len(where.calls) > len(self.oracle.declared) + 1  # earlier calls may have gone unchecked
        wrong = self.leaves.mismatches(expected, {*only_outlines, *(self._drifting if is_unfollowed else ())})
        for name, mismatch in list(wrong.items()):
            truth = expected[name].truth if name in expected else None
            if name.startswith(BUFFER) and truth is not None and not is_inexact(truth) and not mismatch.is_structural:
                failure = replace(where, trial=COUNTERS, stress=True, tensor=name, message=f"{name} {mismatch.message}")
                self.counter_failures.setdefault(name, failure)
                del wrong[name]
        return wrong

    def _start_over(self, leaves: LeafReader) -> None:
        self.leaves = leaves
        self.counter_failures: dict[str, Failure] = {}
        self.own_randomness: set[str] = set()  # the modes in which the solution draws other numbers
        self.strikes = distribution.Strikes()
        self._far_from_eager: set[str] = set()  # modes
        self._drifting: set[str] = set()  # buffers that a near-tie has been seen to move

    def _under_its_own_ranking(self, history: History, answer: Answer) -> tuple[Answer, dict[str, Mismatch]]:
        """Where outputs are indices with ties: the answer if the reference selects the solution's, or why it cannot."""
        forced: Forced = {}
        while held := {n: e for n, e in answer.expected.items() if e.selection and e.selection.key not in forced}:
            name, expected = min(held.items(), key=lambda item: item[1].selection.position)  # type: ignore[union-attr]
            if self.worker.outlines().get(name) != expected.outline or expected.is_random:
                break
            assert expected.selection is not None and expected.truth is not None
            ((_, actual),) = self.worker.fetch({name: expected.outline})
            if mismatch := compare_selection(actual, expected):
                return answer, {name: mismatch}
            forced[expected.selection.key] = expected.selection.ranking.completed(expected.selection.rows(actual))
            with self.attempt.guard.step(history[-1].name, calls=len(history), trial=history[-1]):
                answer = self.oracle.answer(history, forced)
        return answer, {}

    def _implausible(self, history: History, answer: Answer, random: dict[str, Expected]) -> dict[str, Mismatch]:
        """What one call with its own random numbers can show. A single odd call is only a strike."""
        doubted = {}
        for name, actual in self.worker.fetch({n: e.outline for n, e in random.items() if not n.startswith(BUFFER)}):
            truth = random[name].truth
            assert truth is not None
            if measure(truth)[1] and not measure(actual)[1]:
                return {name: Mismatch("has NaN or infinity where the reference has none")}
            doubted[name] = distribution.OneCall(actual)
        draws = self.oracle.redraws(history, answer.inputs, 1 + distribution.FURTHER_DRAWS)
        with self.attempt.guard.step(history[-1].name, calls=len(history), trial=history[-1]), closing(draws):
            while doubted and (draw := next(draws, None)):
                doubted = {name: call for name, call in doubted.items() if not call.is_explained_by(draw[name].tensor)}
        self.strikes.add(bool(doubted), len(random))
        if not (doubted and self.strikes.are_too_many):
            return {}
        tally = f"{self.strikes.strikes} of {self.strikes.calls} checked calls are as far out"
        return {name: Mismatch(f"{call}; {tally}") for name, call in doubted.items()}

    def _follow_the_reference(self, mode: str, answer: Answer) -> None:
        """Copies over the buffers that depend on random draws or near-ties, which would otherwise spoil later calls."""
        buffers = {n: e for n, e in answer.expected.items() if n.startswith(BUFFER) and self.leaves.is_comparable(n)}
        self._drifting |= {name for name, expected in buffers.items() if expected.leeway}
        values = {
            name.removeprefix(BUFFER): e.truth
            for name, e in buffers.items()
            if e.truth is not None and (e.leeway or (e.is_random and mode in self.own_randomness))
        }
        if values:
            self.worker.assign(values)

    @contextmanager
    def _scaled(self, trial: Trial) -> Iterator[None]:
        if trial.parameter_scale == 1:
            yield
            return
        self.worker.ask(calling.ScaleParameters(trial.parameter_scale))
        try:
            yield
        except Stopped as stop:
            if not stop.fault.fatal:
                self.worker.ask(calling.ScaleParameters(1 / trial.parameter_scale))
            raise
        self.worker.ask(calling.ScaleParameters(1 / trial.parameter_scale))


def _is_another_draw(mismatch: Mismatch, expected: Expected) -> bool:
    """Whether a random leaf is as far from the reference's as another seed could put it."""
    assert expected.truth is not None
    return not mismatch.is_structural and (expected.truth.numel() < _FEW_ELEMENTS or mismatch.rms > expected.spread / 4)


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

"""Calls a solution on one trial, and compares the result with the answer."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

from harness.engine.compare import distribution
from harness.engine.compare.distance import is_inexact, measure
from harness.engine.compare.values import Expected, Mismatch, compare_selection
from harness.engine.judge.checks.call_results import CallResults
from harness.engine.judge.checks.leaf_reader import LeafReader
from harness.engine.judge.checks.notes import Notes, some
from harness.engine.judge.context.construction import constructions
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import Rejected, during, place
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.model.outputs import BUFFER, OUTPUT
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol import calling
from harness.engine.reference.answers import Answer
from harness.engine.ties.choices import Forced
from harness.record import Failure
from harness.trial import History, Trial

COUNTERS = "integer counters"
_FEW_ELEMENTS = 256  # two draws of a smaller result may lie close together by chance


class SolutionChecker:
    """Holds what is learned about one solution as its calls are checked."""

    def __init__(self, reference: Reference, worker: WorkerClient, notes: Notes) -> None:
        self._reference, self._worker, self._notes = reference, worker, notes
        self._start_over(0, LeafReader((), notes))

    def constructions(self, first: int = 0) -> Iterator[None]:
        """Each step builds the solution's model afresh, with the reference's weights matched in another way."""
        for number, found in constructions(self._reference, self._worker, first):
            self._start_over(number, LeafReader(found.links, self._notes))
            yield

    def note_unmatched_buffers(self) -> None:
        buffers = (entry.name for entry in self._reference.models.entries if entry.kind == "buffer")
        if unmatched := [name for name in buffers if not self._leaves.is_comparable(name)]:
            self._notes.add(f"No counterpart for {some(unmatched)}: judged by the later outputs alone.")

    @property
    def ignores_mode(self) -> bool:
        """Whether neither model has looked at its mode, so that a call in one stands for the other too."""
        models = self._reference.models
        return models.stays_in_eval or not (models.traits("train").knows_its_mode or self._worker.knows_its_mode)

    def answer(self, history: History) -> Answer:
        if self._reference.needs.is_large and self._worker.is_alive:
            with during(place(history)):
                self._worker.ask(calling.ReleaseMemory())
        return self._reference.answer(history)

    def check(self, history: History, answer: Callable[[], Answer] | None = None) -> Failure | None:
        """Calls the solution on the last trial of `history`. It must have had the others.

        `answer` gives the true answer, and may raise to skip the trial. A heavy problem only asks for it if the
        solution misses the estimate.
        """
        trial, answer = history[-1], cache(answer or partial(self.answer, history))
        estimate = self._estimate(history) if self._reference.needs.is_heavy else None
        first = estimate or answer()
        where, output_bytes = place(history, first.inputs), self._output_bytes(first)
        try:
            with during(where), self._scaled(trial):
                overrun = self._worker.call(trial, first.inputs, output_bytes).overrun
                if not overrun and estimate and self._meets(where, estimate):
                    return None
                del estimate, first
                true = answer()
                return replace(where, message=overrun[:200]) if overrun else self._compare(history, true)
        except Rejected:
            if trial.may_be_skipped:  # it may be a trial that the reference cannot take either
                answer()
            raise

    def check_made_call(self, history: History, counts: Callable[[str], bool]) -> Failure | None:
        """Judges a call that the worker has already made, by the values of the leaves that still count."""

        def narrowed(answer: Answer) -> Answer:
            counted = set(filter(counts, answer.expected))
            if answer.canonicaliser:  # each of its leaves may depend on all that were returned
                outputs = {name for name in answer.expected if name.startswith(OUTPUT)}
                counted = counted | outputs if all(map(counts, answer.canonicaliser.names)) else counted - outputs
            kept = {name: e for name, e in answer.expected.items() if name in counted or not name.startswith(BUFFER)}
            return replace(answer, expected={n: e if n in counted else Expected(e.outline) for n, e in kept.items()})

        estimate = self._estimate(history)
        if estimate and self._meets(place(history, estimate.inputs), narrowed(estimate)):
            return None
        del estimate
        return self._compare(history, self.answer(history), narrowed)

    def mismatches(self, where: Failure, answer: Answer, only_outlines: Collection[str] = ()) -> dict[str, Mismatch]:
        """The wrong leaves of the last call. Integer counters go to `counter_failures`: they only make it fragile."""
        is_unfollowed = len(where.calls) > len(self._reference.trials.declared) + 1  # earlier ones went unchecked
        results, expected = CallResults(self._worker, answer.canonicaliser), answer.expected
        wrong = self._leaves.mismatches(results, expected, {*only_outlines, *(self._drifting if is_unfollowed else ())})
        for name, mismatch in list(wrong.items()):
            truth = expected[name].truth if name in expected else None
            if name.startswith(BUFFER) and truth is not None and not is_inexact(truth) and not mismatch.is_structural:
                failure = replace(where, trial=COUNTERS, stress=True, tensor=name, message=f"{name} {mismatch.message}")
                self.counter_failures.setdefault(name, failure)
                del wrong[name]
        return wrong

    def _start_over(self, matching: int, leaves: LeafReader) -> None:
        self.matching, self._leaves = matching, leaves
        self.counter_failures: dict[str, Failure] = {}
        self.own_randomness: set[str] = set()  # the modes in which the solution draws other numbers
        self.strikes = distribution.Strikes()
        self._far_from_eager: set[str] = set()  # the modes in which it has missed an estimate
        self._drifting: set[str] = set()  # buffers that a near-tie has been seen to move

    def _output_bytes(self, answer: Answer) -> tuple[int, ...]:
        """The size of each output. Raises ProblemError if none can be compared."""
        outputs = [e.outline for name, e in answer.expected.items() if name.startswith(OUTPUT)]
        if opaque := [f"{name} ({e.outline})" for name, e in answer.expected.items() if e.outline.is_opaque]:
            if all(outline.is_opaque for outline in outputs):
                raise ProblemError(
                    f"nothing in its output can be compared: {some(opaque)}. Return tensors, in any container"
                )
            self._notes.add(f"Only the type of {some(opaque)} was compared, since its contents cannot be read.")
        return tuple(outline.size_bytes for outline in outputs if outline.has_numbers)

    def _estimate(self, history: History) -> Answer | None:
        trial = history[-1]
        will_miss = trial.mode in self.own_randomness or (trial.mode in self._far_from_eager and not trial.stress)
        return None if will_miss else self._reference.estimate(history)

    def _meets(self, where: Failure, estimate: Answer) -> bool:
        counters = dict(self.counter_failures)
        is_met = not self.mismatches(where, estimate)
        if self.counter_failures != counters:  # only the true answer describes a miss
            self.counter_failures = counters
            return False
        if not (is_met or where.stress):
            self._far_from_eager.add(where.mode)
        return is_met

    def _compare(
        self, history: History, answer: Answer, narrowed: Callable[[Answer], Answer] = lambda answer: answer
    ) -> Failure | None:
        mode, where = history[-1].mode, place(history, answer.inputs)
        answer, wrong = self._under_its_own_ranking(history, narrowed(answer))
        answer = narrowed(answer)
        random = {name: e for name, e in answer.expected.items() if e.is_random}
        if not wrong and mode not in self.own_randomness:
            wrong = self.mismatches(where, answer)
            if any(_is_another_draw(wrong[name], random[name]) for name in wrong.keys() & random.keys()):
                self.own_randomness.add(mode)
                wrong = {}
        if not wrong and mode in self.own_randomness:
            wrong = self.mismatches(where, answer, random) or self._implausible(history, answer, random)
        self._follow_the_reference(mode, answer)
        if not wrong:
            return None
        (name, mismatch), *others = wrong.items()
        also = f" (also wrong: {some([other for other, _ in others])})" if others else ""
        message = f"{name} {mismatch.message}{also}"
        return replace(
            where, tensor=name, message=message, footprint=mismatch.footprint, difference=mismatch.difference
        )

    def _under_its_own_ranking(self, history: History, answer: Answer) -> tuple[Answer, dict[str, Mismatch]]:
        """Where outputs are indices with ties: the answer if the reference selects the solution's, or why it cannot."""
        forced: Forced = {}
        while held := {n: e for n, e in answer.expected.items() if e.selection and e.selection.key not in forced}:
            name, expected = min(held.items(), key=lambda item: item[1].selection.position)  # type: ignore[union-attr]
            results = CallResults(self._worker, answer.canonicaliser)
            if results.outlines.get(name) != expected.outline or expected.is_random:
                break
            assert expected.selection is not None and expected.truth is not None
            ((_, actual),) = results.fetch({name: expected.outline})
            if mismatch := compare_selection(actual, expected):
                return answer, {name: mismatch}
            forced[expected.selection.key] = expected.selection.ranking.completed(expected.selection.rows(actual))
            answer = self._reference.answer(history, forced)
        return answer, {}

    def _implausible(self, history: History, answer: Answer, random: dict[str, Expected]) -> dict[str, Mismatch]:
        """What one call with its own random numbers can show. A single odd call is only a strike."""
        unexplained, results = {}, CallResults(self._worker, answer.canonicaliser)
        for name, actual in results.fetch({n: e.outline for n, e in random.items() if not n.startswith(BUFFER)}):
            truth = random[name].truth
            assert truth is not None
            if measure(truth)[1] and not measure(actual)[1]:
                return {name: Mismatch("has NaN or infinity where the reference has none")}
            unexplained[name] = distribution.OneCall(actual)
        with self._reference.redraws(history, answer.inputs, 1 + distribution.FURTHER_DRAWS) as draws:
            while unexplained and (draw := next(draws, None)):
                unexplained = {n: call for n, call in unexplained.items() if not call.is_explained_by(draw[n].tensor)}
        self.strikes.add(bool(unexplained), len(random))
        if not (unexplained and self.strikes.are_too_many):
            return {}
        tally = f"{self.strikes.strikes} of {self.strikes.calls} checked calls are as far out"
        return {name: Mismatch(f"{call}; {tally}") for name, call in unexplained.items()}

    def _follow_the_reference(self, mode: str, answer: Answer) -> None:
        """Copies over the buffers that depend on random draws or near-ties, which would otherwise spoil later calls."""
        buffers = {n: e for n, e in answer.expected.items() if n.startswith(BUFFER) and self._leaves.is_comparable(n)}
        self._drifting |= {name for name, expected in buffers.items() if expected.leeway}
        values = {
            name.removeprefix(BUFFER): e.truth
            for name, e in buffers.items()
            if e.truth is not None and (e.leeway or (e.is_random and mode in self.own_randomness))
        }
        if values:
            self._worker.assign(values)

    @contextmanager
    def _scaled(self, trial: Trial) -> Iterator[None]:
        if trial.parameter_scale == 1:
            yield
            return
        self._worker.ask(calling.ScaleParameters(trial.parameter_scale))
        try:
            yield
        finally:
            if self._worker.is_alive:
                self._worker.ask(calling.ScaleParameters(1 / trial.parameter_scale))


def _is_another_draw(mismatch: Mismatch, expected: Expected) -> bool:
    """Whether a random leaf is as far from the reference's as another seed could put it."""
    assert expected.truth is not None
    return not mismatch.is_structural and (expected.truth.numel() < _FEW_ELEMENTS or mismatch.rms > expected.spread / 4)

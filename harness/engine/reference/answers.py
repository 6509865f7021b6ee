"""Works out the right answer to one trial: the truth, and how far from it a solution may be."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch

from harness.engine.compare import tolerance
from harness.engine.compare.distance import is_inexact, measure
from harness.engine.compare.leeway import Leeway
from harness.engine.compare.tolerance import Scales
from harness.engine.compare.values import Expected
from harness.engine.model.arguments import Arguments
from harness.engine.model.canonical import Canonicaliser
from harness.engine.model.outputs import BUFFER, INPUT, OUTPUT, Leaf, identical
from harness.engine.model.snapshot import Snapshot
from harness.engine.problem.inputs import Inputs
from harness.engine.reference import trials
from harness.engine.reference.models import input_leaves
from harness.engine.reference.operators import Unwritten
from harness.engine.reference.precisions import Precisions, Runs
from harness.engine.ties import probes
from harness.engine.ties.choices import Flipper, Forced
from harness.engine.ties.leeway_finder import LeewayFinder, Variant
from harness.trial import Trial

_REDRAWS = 2


@dataclass(frozen=True)
class Answer:
    inputs: Arguments
    expected: dict[str, Expected]
    error_scales: dict[str, Scales] = field(default_factory=dict)  # of the floating-point results
    is_finite: bool = True
    is_settled: bool = True  # false where there are too many ties to tell which results are valid
    canonicaliser: Canonicaliser | None = None  # where the problem has `canonical`
    has_overflowed: bool = False  # a result is beyond its dtype's range

    @property
    def truths(self) -> dict[str, torch.Tensor | None]:
        return {name: expected.truth for name, expected in self.expected.items()}

    @property
    def size_bytes(self) -> int:
        return self.inputs.size_bytes + sum(expected.size_bytes for expected in self.expected.values())


class Solver:
    def __init__(self, inputs: Inputs, precisions: Precisions) -> None:
        self._inputs, self._precisions, self._models = inputs, precisions, precisions.models
        self._pools: dict[Trial, list[dict[str, Scales]]] = {}

    def advance(self, trial: Trial) -> None:
        """Makes the call for its effect on the state alone."""
        with self._precisions.scaled_for(trial):
            self._precisions.run_all(self._inputs.draw(trial), trial, {})

    def solve(self, trial: Trial, forced: Forced) -> Answer:
        """The answer, if the rankings in `forced` select those indices. The models are left as after the call."""
        with self._precisions.scaled_for(trial):
            before, after = self._precisions.save(), list[Snapshot]()

            def rewind() -> None:
                after[:] = after or self._precisions.save()
                self._precisions.restore(before)

            inputs = self._inputs.draw(trial)
            runs = self._precisions.run_all(inputs, trial, forced, rewind)
            answer = self._with_allowances(self._pooled(self._measured(inputs, runs, trial), trial, rewind), trial)
            if runs.follower:
                answer = replace(answer, is_finite=answer.is_finite and not runs.follower.has_overflowed)
                answer = self._with_leeway(answer, runs, trial, rewind)
            del runs
            answer = self._with_spreads(self._with_alternatives(answer, trial, rewind), trial, rewind)
            answer = self._without_unwritten(answer, trial, rewind)
            self._precisions.restore(after)
        return answer

    def _measured(self, inputs: Arguments, runs: Runs, trial: Trial) -> Answer:
        untouched = self._models.traits(trial.mode).untouched
        expected = {
            n: Expected(Leaf("tensor", t).outline, t) for n, t in input_leaves(inputs).items() if n in untouched
        }
        error_scales, has_overflowed = {}, False
        is_finite = all(measure(t)[1] for t in inputs.tensors if t.dtype == torch.float16)
        for name, leaf in runs.own.items():
            truth = runs.truths[name].tensor
            if truth is None or leaf.tensor is None:
                expected[name] = Expected(leaf.outline)
                continue
            truncated = runs.truncated.get(name, Leaf("")).tensor
            others, bands = [leaf.tensor, *([] if truncated is None else [truncated])], None
            if is_inexact(truth):
                truth, bands, error_scales[name], finite = tolerance.sized_up(truth, leaf.tensor, truncated)
                is_finite &= finite
                has_overflowed |= not finite and tolerance.has_overflowed(truth, leaf.tensor)
                others = [] if finite else others
            alternatives = tuple(other for other in others if not identical(other, truth))
            expected[name] = Expected(leaf.outline, truth, bands=bands, alternatives=alternatives)
        return Answer(inputs, expected, error_scales, is_finite, True, runs.canonicaliser, has_overflowed)

    def _pooled(self, answer: Answer, trial: Trial, rewind: Callable[[], None]) -> Answer:
        few = [
            name
            for name in answer.error_scales
            if not name.startswith((INPUT, BUFFER))
            and torch.Size(answer.expected[name].outline.shape).numel() < tolerance.POOLED_BELOW_ELEMENTS
        ]
        key = replace(trial, name="", seed=0)
        if few and (key not in self._pools or self._models.is_stateful):  # a state changes the results' scale
            draws = []
            for other in (trials.redrawn(key, number) for number in range(1, tolerance.POOLED_DRAWS)):
                rewind()
                inputs = self._inputs.draw(other)
                draws.append(self._measured(inputs, self._precisions.run_all(inputs, other, {}), other).error_scales)
            self._pools[key] = draws
        draws = [answer.error_scales, *self._pools.get(key, [])]
        pooled = {name: {0: tolerance.pooled([draw[name][0] for draw in draws if name in draw])} for name in few}
        return replace(answer, error_scales=answer.error_scales | pooled)

    def _with_allowances(self, answer: Answer, trial: Trial) -> Answer:
        expected = dict(answer.expected)
        for name, scales in answer.error_scales.items():
            dtype = getattr(torch, expected[name].outline.dtype)
            by_band = tolerance.allowances(scales, dtype, stress=trial.stress, has_truth=self._precisions.has_truth)
            expected[name] = replace(expected[name], allowance=by_band.pop(0), outsize=by_band, scale=scales[0].scale)
        return replace(answer, expected=expected)

    def _with_leeway(self, answer: Answer, runs: Runs, trial: Trial, rewind: Callable[[], None]) -> Answer:
        """Runs the reference again with its near-ties flipped, to see which elements they move, and how far."""
        follower = runs.follower
        assert follower is not None
        if not (flippers := follower.variants()):
            return answer
        expected = dict(answer.expected)
        truths = {name: e.truth for name, e in expected.items() if name in runs.own and e.truth is not None}
        noises = {name: e.allowance.rms / 100 if e.allowance else 0.0 for name, e in expected.items()}
        finders = {n: LeewayFinder(truth, noises[n], reorders=follower.reorders) for n, truth in truths.items()}

        def flip(flippers: list[Flipper]) -> int:
            """Returns how many elements have moved so far."""
            for flipper in flippers:
                rewind()
                for name, leaf in self._precisions.run_variant(answer.inputs, trial, runs, flipper).items():
                    if name in truths and leaf.tensor is not None and leaf.tensor.shape == truths[name].shape:
                        other = tolerance.in_range(leaf.tensor.to(truths[name].dtype), expected[name].outline.dtype)
                        finders[name].add(Variant(other, flipper.is_typical))
            return sum(finder.count_moved() for finder in finders.values())

        half = len(flippers) // 2
        still_spreads = flip(flippers[:half]) < flip(flippers[half:])
        for name, truth in truths.items():
            if not is_inexact(truth) and truth.dtype != torch.bool and finders[name].count_moved():
                expected[name] = replace(expected[name], selection=follower.selection_in(truth))
        has_indices = any(e.selection for e in expected.values())  # then the solution's indices settle the ties
        if follower.has_too_many_ties and still_spreads and not (has_indices or trial.stress):
            flip(follower.further_variants())
        for name, finder in finders.items():
            leeway = finder.leeway()
            if leeway and trial.zeroed and follower.reorders and is_inexact(truths[name]):
                # Among equal values no variant shows where a tied one may go. So it only has to stay in range.
                leeway = Leeway(torch.full_like(leeway.reach, 2 * measure(truths[name])[0].largest), None, None)
            expected[name] = replace(expected[name], leeway=leeway)
        return replace(answer, expected=expected, is_settled=has_indices or not follower.has_too_many_ties)

    def _with_alternatives(self, answer: Answer, trial: Trial, rewind: Callable[[], None]) -> Answer:
        """For integer results that no known choice explains, such as a pooling's indices: moves inputs and weights."""
        expected, traits = dict(answer.expected), self._models.traits(trial.mode)
        discrete = [
            n for n, e in expected.items() if n.startswith(OUTPUT) and e.truth is not None and not is_inexact(e.truth)
        ]
        for number in range(probes.COUNT if discrete and traits.rounds and not traits.choices else 0):
            rewind()
            with probes.nudged_parameters(self._models.own.model, number):
                leaves = self._precisions.run_own(probes.nudged_inputs(answer.inputs, number), trial)
            for name in discrete:
                other, known = leaves[name].tensor, expected[name]
                assert other is not None and known.truth is not None
                if leaves[name].outline == known.outline and not identical(other, known.truth):
                    expected[name] = replace(known, alternatives=(*known.alternatives, other))
        return replace(answer, expected=expected)

    def _without_unwritten(self, answer: Answer, trial: Trial, rewind: Callable[[], None]) -> Answer:
        """Finds the elements that the reference never writes: those that change with what its new memory held."""
        traits, runs = self._models.traits(trial.mode), []
        for marks in (False, True) if traits.allocates else ():
            rewind()
            with suppress(RuntimeError, IndexError, ValueError):
                runs.append(self._precisions.run_own(answer.inputs, trial, Unwritten(marks=marks)))
        expected = dict(answer.expected)
        for name in expected.keys() & runs[0].keys() & runs[1].keys() if len(runs) == 2 else ():
            zeroed, marked, truth = runs[0][name].tensor, runs[1][name].tensor, expected[name].truth
            if (
                zeroed is not None
                and marked is not None
                and truth is not None
                and zeroed.shape == marked.shape == truth.shape
            ):
                unwritten = marked.isnan() & ~zeroed.isnan() if is_inexact(marked) else marked != zeroed
                expected[name] = replace(expected[name], unwritten=unwritten if unwritten.any() else None)
        return replace(answer, expected=expected)

    def _with_spreads(self, answer: Answer, trial: Trial, rewind: Callable[[], None]) -> Answer:
        expected, traits, draws = dict(answer.expected), self._models.traits(trial.mode), []
        for number in range(_REDRAWS if traits.random else 0):
            rewind()
            draws.append(self._precisions.run_own(answer.inputs, trials.redrawn(trial, number)))
        for name in draws[0].keys() & draws[1].keys() & expected.keys() if draws else ():
            first, second = (draw[name].tensor for draw in draws)
            if first is not None and second is not None and first.shape == second.shape:
                spread = measure(first, second)[0].rms
                expected[name] = replace(expected[name], spread=spread, is_random=spread > 0 or name in traits.drawn)
        return replace(answer, expected=expected)

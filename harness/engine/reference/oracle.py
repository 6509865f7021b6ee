"""Answers any history of calls, and remembers small answers for the problem's other solutions."""

from collections.abc import Callable, Generator
from contextlib import nullcontext
from functools import cached_property

import torch

from harness.engine import memory_plan
from harness.engine.compare.distance import is_inexact
from harness.engine.compare.tolerance import MEANINGLESS_SHARE
from harness.engine.model.arguments import Arguments
from harness.engine.model.construct import OnHost
from harness.engine.model.outputs import GRADIENT, OUTPUT, Leaf, Outline, fingerprint
from harness.engine.model.snapshot import Snapshot
from harness.engine.model.weights import named_tensors
from harness.engine.origins.tally import Tally
from harness.engine.origins.tracker import Tracker
from harness.engine.problem import strides
from harness.engine.problem.inputs import Inputs
from harness.engine.reference.answers import Answer, Solver
from harness.engine.reference.domain import Domain
from harness.engine.reference.estimates import Estimator
from harness.engine.reference.models import Models, run
from harness.engine.reference.operators import Unwritten
from harness.engine.reference.precisions import NoTruth, Precisions
from harness.engine.reference.products import CONVOLUTION, MATMUL
from harness.engine.reference.timeline import Timeline
from harness.engine.reference.trials import Trials, redrawn
from harness.engine.reference.work import Work, WorkCounter
from harness.engine.ties.choices import Forced
from harness.trial import History, Shape, Trial


class Oracle:
    """To its callers it is a pure function of the history: it moves its own models there as needed."""

    def __init__(
        self,
        inputs: Inputs,
        seed: int,
        dtype: torch.dtype | None,
        *,
        allow_tf32: bool,
        arguments: Arguments | None = None,
        on_host: OnHost = nullcontext,
        take_peak_bytes: Callable[[], int] = int,
        before_call: Callable[[], object] = lambda: None,
    ) -> None:
        """`dtype` is what the truth is worked out in. Raises NoTruth if the reference does not work in it."""
        self.inputs, self.dtype, settings = inputs, dtype, inputs.settings
        self.trials = Trials(seed, settings.modes, inputs.workload)
        self.declared = self.trials.declared
        self.models = Models(inputs, arguments or inputs.init_arguments(seed), self.trials, on_host)
        eager_bytes = take_peak_bytes()
        convolutions = [CONVOLUTION] if settings.device == "cuda" or allow_tf32 else []
        tf32 = frozenset(convolutions + [MATMUL] * allow_tf32)
        self._precisions = Precisions(self.models, dtype, tf32, before_call)
        self._solver = Solver(inputs, self._precisions)
        self._timeline = Timeline(self.declared, self._precisions.save, self._solver.advance)
        self._kept: dict[History, Answer] = {}
        self._kept_bytes = 0
        self._lasting: dict[tuple[History, History], dict[str, Outline]] = {}
        self._work: dict[tuple[str, Shape], Work] = {}
        self._tallies: dict[Trial, Tally] = {}
        self._domain = Domain()
        self._in_domain: dict[Trial, bool] = {}
        first = self._vetted(self.declared[0])
        self._has_floats, input_bytes = any(map(is_inexact, first.inputs.memories)), first.inputs.size_bytes
        self.first_outputs = {  # a sample of each, for the audit
            name: expected.thinned()
            for name, expected in first.expected.items()
            if name.startswith(OUTPUT) and expected.truth is not None and expected.truth.numel()
        }
        self.has_overflowed = first.has_overflowed
        del first
        traits = self.models.traits("train")
        self.needs = memory_plan.Needs(
            eager_bytes=eager_bytes,
            truth_bytes=take_peak_bytes(),
            call_bytes=input_bytes + traits.output_bytes,
            is_jittered=inputs.is_jittered(self.trials.nominal),
            state_bytes=self.models.parameter_bytes * self.models.is_stateful,
            input_bytes=input_bytes,
            parameter_bytes=self.models.parameter_bytes,
            flops=traits.flops,
        )
        for mode in {*settings.modes} - {self.declared[0].mode} if traits.knows_its_mode else ():
            self._vetted(self.trials.one("survey", mode))

    def stress_episodes(self) -> list[History]:
        settings = self.inputs.settings
        trains = "train" in settings.modes and not self.models.stays_in_eval
        return self.trials.stress(
            floats=self._has_floats,
            parameters=self.needs.parameter_bytes > 0 and (trains or settings.backward),
            jittered=self.needs.is_jittered,
            enlarged=self.inputs.independent_sizes(self.trials.nominal),
        )

    def strided_trials(self) -> list[Trial]:
        if not self.inputs.problem.takes_any_strides:
            return []
        found = strides.choices(self.inputs.draw(self.declared[0])).items()
        return [
            self.trials.one(name, mode, stress=True, strides=how) for name, how in found for mode in self.trials.modes
        ]

    def answer(self, history: History, forced: Forced | None = None) -> Answer:
        """The answer to the last call of `history`. With `forced`, its rankings select those indices."""
        key = history if self.models.is_stateful else history[-1:]
        if key in self._kept and not forced:
            return self._kept[key]
        self._timeline.leave_from(history[:-1])
        answer = self._solver.solve(history[-1], forced or {})
        if forced:
            return answer
        self._timeline.arrive(history)
        if answer.size_bytes <= memory_plan.KEPT_ANSWER_BYTES and self._kept_bytes <= memory_plan.KEPT_BYTES:
            self._kept[key] = answer
            self._kept_bytes += answer.size_bytes
        return answer

    def is_in_domain(self, trial: Trial) -> bool:
        """By one call of eager, from the first state."""
        if trial not in self._in_domain:
            leaves = self.run_after((), self.inputs.draw(trial), trial)
            self._in_domain[trial] = self._domain.holds(trial, {name: leaf.tensor for name, leaf in leaves.items()})
        return self._in_domain[trial]

    def can_take(self, trial: Trial, answer: Answer) -> bool:
        """Whether the reference itself came through a trial that goes beyond the problem's own inputs."""
        overflowed = self._domain.is_finite and not answer.is_finite
        unsettled = any(
            float((other != expected.truth).float().mean()) > MEANINGLESS_SHARE
            for expected in answer.expected.values()
            for other in expected.alternatives
            if expected.truth is not None and not is_inexact(other)
        )
        meaningless = any(scales[0].is_meaningless for scales in answer.error_scales.values())
        return (
            answer.is_settled
            and not (overflowed or unsettled or meaningless)
            and self._domain.holds(trial, answer.truths)
        )

    def jittered_trials(self) -> list[Trial]:
        """The declared trials at other sizes than the nominal ones, one for each mode and shape."""
        odd = {(t.mode, t.shape): t for t in reversed(self.declared) if t.shape != self.trials.nominal}
        return list(reversed(odd.values())) if self.needs.is_jittered else []

    def try_call(self, trial: Trial) -> None:
        """Raises whatever the reference raises for this trial."""
        self.run_after((), self.inputs.draw(trial), trial)

    def run_after(self, history: History, inputs: Arguments, trial: Trial, *, raw: bool = False) -> dict[str, Leaf]:
        """What the reference itself gives for `trial` on these inputs, after `history`. It leaves no trace."""
        self._timeline.leave_from(history)
        zeroes = [Unwritten(marks=False)] * self.models.traits(trial.mode).allocates
        return run(self.models.own, inputs.map(torch.clone), trial, zeroes, raw=raw)

    def redraws(self, history: History, inputs: Arguments, count: int) -> Generator[dict[str, Leaf], None, None]:
        """The reference's own leaves for the last call of `history`, under other seeds. Each lasts until the next."""
        self._timeline.go_to(history[:-1])
        with self._precisions.scaled_for(history[-1]):
            saved = [Snapshot(self.models.own.model)] if self.models.is_stateful else []
            for number in range(count):
                try:
                    yield run(self.models.own, inputs.map(torch.clone), redrawn(history[-1], number))
                finally:
                    self._precisions.restore(saved)

    def lasting_outputs(self, history: History, calls: History) -> dict[str, Outline]:
        """The outputs of the first of `calls`, made after `history`, that the other calls leave as they are."""
        key = (history if self.models.is_stateful else (), calls)
        if key not in self._lasting:
            first = self.run_after(history, self.inputs.draw(calls[0]), calls[0], raw=True)
            outputs = {n: leaf.tensor for n, leaf in first.items() if n.startswith(OUTPUT) and leaf.tensor is not None}
            before = {name: (first[name].outline, fingerprint(tensor)) for name, tensor in outputs.items()}
            del first
            for trial in calls[1:]:
                run(self.models.own, self.inputs.draw(trial).map(torch.clone), trial, raw=True)
            self._lasting[key] = {n: outline for n, (outline, was) in before.items() if fingerprint(outputs[n]) == was}
        return self._lasting[key]

    def initial_values(self) -> dict[str, torch.Tensor]:
        """The reference's tensors as they are after construction. They are valid until the next answer."""
        self._timeline.go_to(())
        return {name: tensor for name, _, tensor in named_tensors(self.models.own.model)}

    def estimate(self, history: History) -> Answer:
        """A stricter answer to the last call of `history`, from eager alone."""
        return self._estimator.estimate(history)

    def work(self, trial: Trial) -> Work:
        """The least that such a call must do."""
        if (key := (trial.mode, trial.shape)) not in self._work:
            self._timeline.leave_from(())
            inputs, own = self.inputs.draw(trial).map(torch.clone), self.models.own
            counter = WorkCounter([*inputs.memories, *own.model.parameters(), *own.model.buffers()])
            leaves = run(own, inputs, trial, [counter], raw=True)
            results = (leaf.tensor for name, leaf in leaves.items() if name.startswith((OUTPUT, GRADIENT)))
            self._work[key] = counter.work(tensor for tensor in results if tensor is not None)
        return self._work[key]

    def tally(self, trial: Trial) -> Tally:
        """What PyTorch does in such a call after the declared trials."""
        if trial not in self._tallies:
            self._timeline.leave_from(self.declared)
            inputs, tracker = self.inputs.draw(trial).map(torch.clone), Tracker(knows_all_tensors=False)
            leaves = run(self.models.own, inputs, trial, [tracker.watching()], raw=True)
            tracker.marks_in(leaf.tensor for leaf in leaves.values())  # a kernel of its own may have come last
            self._tallies[trial] = tracker.tally
        return self._tallies[trial]

    @cached_property
    def _estimator(self) -> Estimator:
        self._timeline.go_to(())
        return Estimator(self.inputs, self.models, self.models.twin(), self.declared)

    def _vetted(self, trial: Trial) -> Answer:
        """A mode's first answer. Raises NoTruth if it shows that the wide run computes something else."""
        answer = self.answer((trial,))
        if any(bands[0].is_meaningless and not bands[0].is_only_rounding for bands in answer.error_scales.values()):
            raise NoTruth("its result there is far from its own")
        self._domain.learn(answer.truths, is_finite=answer.is_finite)
        return answer

"""Eager's own result as a stand-in for the answer. It can accept a call, and only the true answer can reject one."""

import torch

from harness.engine.compare.tolerance import around_eager
from harness.engine.compare.values import Expected
from harness.engine.model.arguments import Arguments
from harness.engine.model.call import ModelCaller
from harness.engine.model.outputs import BUFFER, Leaf
from harness.engine.model.snapshot import Snapshot
from harness.engine.problem.inputs import Inputs
from harness.engine.reference.answers import Answer
from harness.engine.reference.models import Models, run
from harness.engine.reference.operators import Unwritten
from harness.engine.reference.timeline import Timeline
from harness.trial import History, Trial

# Smaller buffers are compared on the host. A deep network has hundreds, and each wait for a shared card gives it away.
_SMALL_BYTES = 1 << 16


class Estimator:
    def __init__(self, inputs: Inputs, models: Models, caller: ModelCaller, declared: History) -> None:
        self._inputs, self._models, self._caller = inputs, models, caller
        self._timeline = Timeline(declared, lambda: [Snapshot(caller.model)] if models.is_stateful else [], self._call)

    def estimate(self, history: History) -> Answer:
        """Its tensors last until the next estimate."""
        trial = history[-1]
        self._timeline.leave_from(history[:-1])
        inputs, leaves = self._call(trial)
        self._timeline.arrive(history)
        untouched, expected = self._models.traits(trial.mode).untouched, {}
        for name, leaf in leaves.items():
            if name in untouched:
                expected[name] = Expected(leaf.outline, leaf.tensor, is_estimate=True)
                continue
            if name.startswith(BUFFER) and leaf.tensor is not None and leaf.tensor.nbytes < _SMALL_BYTES:
                leaf = Leaf(leaf.kind, leaf.tensor.cpu())
            expected[name] = around_eager(leaf, stress=trial.stress)
        return Answer(inputs, expected, canonicaliser=self._caller.canonicaliser)

    def _call(self, trial: Trial) -> tuple[Arguments, dict[str, Leaf]]:
        """The trial's inputs as they were before the call, and the call's leaves."""
        inputs, state = self._inputs.draw(trial), self._caller.state
        writes = len(self._models.traits(trial.mode).untouched) < len(inputs.form.layout.views)
        zeroes = [Unwritten(marks=False)] * self._models.traits(trial.mode).allocates
        versions = [memory._version for memory in inputs.memories]
        state.scale_parameters(trial.parameter_scale)
        try:
            leaves = run(self._caller, inputs.map(torch.clone) if writes else inputs, trial, zeroes)
        finally:
            state.scale_parameters(1 / trial.parameter_scale)
        if versions != [memory._version for memory in inputs.memories]:  # it wrote to them after all
            inputs = self._inputs.draw(trial)
        return inputs, leaves

"""The oracle as the checks use it: every step is watched, and lets a waiting timing go first."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager

import torch

from harness.engine.compare.distance import is_inexact, measure
from harness.engine.judge.context.card_access import CardAccess
from harness.engine.judge.context.reference_guard import ReferenceGuard
from harness.engine.model.arguments import Arguments
from harness.engine.model.outputs import OUTPUT, Leaf, Outline
from harness.engine.origins.tally import Tally
from harness.engine.problem.interface import ProblemError
from harness.engine.reference.answers import Answer
from harness.engine.reference.audit import audit
from harness.engine.reference.oracle import Oracle
from harness.engine.reference.work import Work
from harness.engine.ties.choices import Forced
from harness.trial import BACKWARD, History, Trial


class Reference:
    """Its methods raise ProblemError, NoTruth, OutOfMemory or BrokenContext where the reference fails."""

    def __init__(self, oracle: Oracle, guard: ReferenceGuard, access: CardAccess, skipped: tuple[Trial, ...]) -> None:
        """`skipped` are trials that the reference is known not to take."""
        self._oracle, self._guard, self._access, self._skipped = oracle, guard, access, skipped
        self.trials, self.models, self.needs = oracle.trials, oracle.models, oracle.needs
        self.allows_tf32 = oracle.inputs.settings.allow_tf32
        self.loads_state_dict = oracle.inputs.problem.loads_state_dict
        self.stress_episodes, self.initial_values = oracle.stress_episodes, oracle.initial_values

    def after_declared(self, *calls: Trial) -> History:
        return (*self.trials.declared, *calls)

    def step(self, doing: str, *, calls: float = 1, trial: Trial | None = None) -> AbstractContextManager[None]:
        """Around any of the problem's code."""
        self._access.lock.give_way()
        return self._guard.step(doing, calls=calls, trial=trial)

    def draw(self, trial: Trial) -> Arguments:
        with self.step(trial.name, trial=trial):
            return self._oracle.inputs.draw(trial)

    def strided_trials(self) -> list[Trial]:
        with self._guard.quiet_step("drawing inputs"):
            return self._oracle.strided_trials()

    def draws(self, calls: History) -> Iterator[Arguments]:
        """For many calls, without a message to the scheduler. Take them all."""
        with self._guard.quiet_step("drawing inputs"):
            yield from map(self._oracle.inputs.draw, calls)

    def answer(self, history: History, forced: Forced | None = None) -> Answer:
        if self.needs.is_large:
            self._access.device.release_memory()
        with self._step_for(history):
            answer = self._oracle.answer(history, forced)
        if self.needs.is_large:
            self._access.device.release_memory()
        return answer

    def estimate(self, history: History) -> Answer | None:
        """A stricter answer that costs one call of eager. None where only the true answer will do."""
        trial = history[-1]
        has_to_follow_ties = self.models.is_stateful and self.models.traits(trial.mode).choices
        if trial.mode == BACKWARD or has_to_follow_ties or self.is_known_to_fail(trial):
            return None
        try:
            with self._step_for(history):
                estimate = self._oracle.estimate(history)
                return estimate if not trial.may_be_skipped or _is_finite(estimate) else None
        except ProblemError:
            return None

    def is_known_to_fail(self, trial: Trial) -> bool:
        return trial in self._skipped

    def came_through(self, trial: Trial, answer: Answer) -> bool:
        """Whether this answer to a trial that may be skipped means anything."""
        return self._oracle.can_take(trial, answer)

    def signed_trials(self, mode: str) -> list[Trial]:
        """One for all the inputs from `torch.rand`, or else one for each that the reference takes with signs."""
        if not (calls := self._oracle.inputs.uniform_calls(self.trials.nominal)):
            return []
        if self._takes(together := self.trials.signed(mode, calls, is_all=True)):
            return [together]
        return list(filter(self._takes, (self.trials.signed(mode, (c,), is_all=False) for c in calls if calls[1:])))

    def try_call(self, trial: Trial) -> None:
        with self.step(trial.name):
            self._oracle.try_call(trial)

    @contextmanager
    def redraws(self, history: History, inputs: Arguments, count: int) -> Iterator[Iterator[dict[str, Leaf]]]:
        """The leaves of the last call under other seeds. Each lasts until the next."""
        watched = self.step(history[-1].name, calls=count, trial=history[-1])
        with watched, closing(self._oracle.redraws(history, inputs, count)) as draws:
            yield draws

    def lasting_outputs(self, history: History, calls: History) -> dict[str, Outline]:
        with self.step(calls[-1].name, calls=len(calls)):
            return self._oracle.lasting_outputs(history, calls)

    def audit(self) -> tuple[str, ...]:
        signed = self.signed_trials(self.trials.declared[0].mode)
        with self.step("the audit", calls=4):
            return audit(self._oracle, signed)

    def work(self, trial: Trial) -> Work:
        with self.step("counting its work"):
            return self._oracle.work(trial)

    def tally(self, trial: Trial) -> Tally:
        with self.step("counting its operators", calls=4):
            return self._oracle.tally(trial)

    def variant(self, arguments: Arguments, *, allow_tf32: bool = False) -> "Reference":
        """One with other constructor arguments, or that may use TF32. No other solution shares it."""
        known = self._oracle
        with self.step("building the reference", calls=4):
            allow_tf32 |= self.allows_tf32
            oracle = Oracle(known.inputs, self.trials.seed, known.dtype, allow_tf32=allow_tf32, arguments=arguments)
        return Reference(oracle, self._guard, self._access, self._skipped)

    def _takes(self, trial: Trial) -> bool:
        try:
            with self.step(trial.name, trial=trial):
                return not self.is_known_to_fail(trial) and self._oracle.is_in_domain(trial)
        except ProblemError:
            return False

    def _step_for(self, history: History) -> AbstractContextManager[None]:
        replayed = max(0, len(history) - len(self.trials.declared) - 1)
        return self.step(history[-1].name, calls=1 + replayed, trial=history[-1])


def _is_finite(estimate: Answer) -> bool:
    outputs = (expected.truth for name, expected in estimate.expected.items() if name.startswith(OUTPUT))
    halves = (tensor for tensor in estimate.inputs.tensors if tensor.dtype == torch.float16)
    return all(measure(t)[1] for t in (*outputs, *halves) if t is not None and is_inexact(t))

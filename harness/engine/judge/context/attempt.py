"""What belongs to one try at one evaluation."""

from collections.abc import Callable
from dataclasses import dataclass

from harness.engine.judge.context.problem_context import ProblemContext
from harness.engine.judge.context.reference_guard import ReferenceGuard
from harness.engine.memory_plan import MemoryPlan
from harness.engine.model.arguments import Arguments
from harness.engine.protocol.evaluating import Evaluate, Stage
from harness.engine.reference.oracle import Oracle
from harness.settings import Settings
from harness.trial import Trial


@dataclass(frozen=True)
class Attempt:
    context: ProblemContext
    request: Evaluate
    plan: MemoryPlan
    report: Callable[[object], None]  # sends a message to the scheduler
    skipped: tuple[Trial, ...] = ()  # stress trials that the reference is known not to take
    fresh_caches: bool = False  # the solution starts from empty caches of its own

    @property
    def settings(self) -> Settings:
        return self.request.settings

    @property
    def guard(self) -> ReferenceGuard:
        return ReferenceGuard(self.request.job.problem, self.settings, self.report)

    def stage(self, text: str) -> None:
        self.report(Stage(text))

    def oracle(self) -> Oracle:
        """The one that the problem's solutions share."""
        return self.context.oracle(self.plan, self.guard)

    def own_oracle(self, arguments: Arguments, *, allow_tf32: bool) -> Oracle:
        """One with other constructor arguments or another precision, for this attempt alone."""
        inputs, seed = self.context.inputs(self.guard), self.context.seed
        with self.guard.step("building the reference", calls=4):
            return Oracle(inputs, seed, self.plan.truth_dtype, allow_tf32=allow_tf32, arguments=arguments)

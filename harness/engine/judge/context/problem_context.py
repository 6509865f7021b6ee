"""What all solutions of one problem share. It follows from the problem, the settings and the seed alone."""

from harness.engine.judge.context.card_access import CardAccess
from harness.engine.judge.context.reference_guard import ReferenceGuard
from harness.engine.judge.context.workload_context import WorkloadContext
from harness.engine.model.workspace import Workspace
from harness.engine.problem.forms import load_problem
from harness.engine.problem.inputs import Inputs
from harness.engine.problem.interface import Problem
from harness.job import Source
from harness.settings import Settings


class ProblemContext:
    def __init__(self, source: Source, settings: Settings, seed: int, access: CardAccess, workspace: Workspace) -> None:
        self._source, self._settings, self._seed = source, settings.for_reference(), seed
        self.access, self._workspace = access, workspace
        self._problem: Problem | None = None
        self._workloads: dict[str, WorkloadContext] = {}

    def load(self, guard: ReferenceGuard) -> Problem:
        if self._problem is None:
            with guard.step("loading the problem"):
                self._problem = load_problem(self._source, self._settings, self._workspace)
            for name in self._problem.workloads:
                inputs = Inputs(self._problem, name, self._settings)
                self._workloads[name] = WorkloadContext(inputs, self._seed, self.access)
        return self._problem

    def workload(self, name: str) -> WorkloadContext:
        """The others make room for it, unless they are small."""
        for other in self._workloads.values():
            if other is not self._workloads[name] and other.holds_much:
                other.free_memory()
        return self._workloads[name]

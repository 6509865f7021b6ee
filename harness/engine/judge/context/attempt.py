"""One try at one workload of one evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from harness.engine.judge.context.attaching import attach
from harness.engine.judge.context.card_access import CardAccess
from harness.engine.judge.context.handover import Handover
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.reference_guard import ReferenceGuard
from harness.engine.judge.context.rejection import during
from harness.engine.judge.context.scheduler_link import SchedulerLink
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.judge.context.workload_context import WorkloadContext
from harness.engine.memory_plan import MemoryPlan
from harness.engine.protocol.evaluating import Evaluate
from harness.engine.protocol.starting import Tool
from harness.job import Job, Source
from harness.record import LOAD, Failure
from harness.trial import Trial

_BLANK = Source("blank", "import torch\n\nclass ModelNew(torch.nn.Module):\n    pass\n")


@dataclass(frozen=True)
class Attempt:
    """It makes the reference and the workers. The checks get those, and not this."""

    request: Evaluate
    access: CardAccess
    workload: WorkloadContext
    scheduler: SchedulerLink
    guard: ReferenceGuard
    timing_seed: int
    plan: MemoryPlan
    skipped: tuple[Trial, ...]  # stress trials that the reference is known not to take
    handover: Handover
    fresh_caches: bool = False  # the solution starts from empty caches of its own

    def reference(self) -> Reference:
        return Reference(self.workload.oracle(self.plan, self.guard), self.guard, self.access, self.skipped)

    def solution_worker(self, tool: Tool | None = None, *, is_first: bool = False) -> WorkerClient:
        job, settings = self.request.job, self.request.settings
        if not is_first:
            return WorkerClient(self.access, job, settings, tool=tool)
        return self.handover.take() or WorkerClient(
            self.access, job, settings, fresh_caches=self.fresh_caches, on_slow=self.scheduler.report
        )

    def attach(self, worker: WorkerClient, share: float) -> None:
        """Raises Rejected, StagingMoved or HarnessError."""
        with during(Failure(LOAD, "")), self.access.lock.long_step():
            attach(worker, share, self.access, self._blank_worker)

    @contextmanager
    def started(self, worker: WorkerClient, share: float) -> Iterator[WorkerClient]:
        """A further worker, loaded and attached."""
        with worker:
            with during(Failure(LOAD, "")), self.access.lock.released():
                worker.load()
            self.attach(worker, share)
            yield worker

    def _blank_worker(self) -> WorkerClient:
        return WorkerClient(self.access, replace(self.request.job, solution=_BLANK), self.request.settings)

    def baseline_worker(self, baseline: str) -> WorkerClient:
        """It is confined as the judge is, and each request has the limit of one call of the reference."""
        problem, settings = self.request.job.problem, self.request.settings
        limits = {"timeout_s": settings.reference_limit_s, "memory_gib": None}
        settings = replace(settings, sandbox=settings.for_reference().sandbox, **limits)  # type: ignore[arg-type]
        return WorkerClient(self.access, Job(problem, problem), settings, baseline=baseline)

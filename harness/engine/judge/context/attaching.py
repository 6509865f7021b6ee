"""Attaches a worker to the device. If that fails, a worker without the solution shows whose fault it is."""

from dataclasses import replace

from harness.engine.device import refusals
from harness.engine.judge.context.attempt import Attempt
from harness.engine.judge.context.rejection import Stopped
from harness.engine.judge.context.worker_client import WorkerClient
from harness.errors import HarnessError
from harness.job import Source

_NO_SOLUTION = Source("blank", "import torch\n\nclass ModelNew(torch.nn.Module):\n    pass\n")


class StagingMoved(Exception):
    """CUDA IPC does not work here, and the staging buffer is now in host memory. The evaluation starts again."""


def attach(attempt: Attempt, worker: WorkerClient, share: float) -> None:
    """Raises Stopped only if the solution is the cause, and otherwise StagingMoved or HarnessError."""
    context = attempt.context
    try:
        worker.attach(context.staging, share)
    except Stopped:
        worker.end()
        if not (why := _why_none_can(attempt, share)):
            raise
        if context.staging.handle:
            context.stage_through_host()
            if not (why := _why_none_can(attempt, share)):
                raise StagingMoved from None
        raise HarnessError(refusals.refusal("a solution's process", why)) from None


def _why_none_can(attempt: Attempt, share: float) -> str:
    """What stops a worker that holds no code of the solution's. Empty if nothing does."""
    request = replace(attempt.request, job=replace(attempt.request.job, solution=_NO_SOLUTION))
    with WorkerClient(replace(attempt, request=request)) as blank:
        try:
            blank.load()
            blank.attach(attempt.context.staging, share)
        except Stopped as stop:
            return str(stop)
    return ""

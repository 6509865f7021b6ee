"""Attaches a worker to the device. If that fails, a worker without the solution shows whose fault it is."""

from collections.abc import Callable

from harness.engine.device import refusals
from harness.engine.judge.context.card_access import CardAccess
from harness.engine.judge.context.rejection import Stopped
from harness.engine.judge.context.worker_client import WorkerClient
from harness.errors import HarnessError


class StagingMoved(Exception):
    """CUDA IPC does not work here, and the staging buffer is now in host memory. The evaluation starts again."""


def attach(worker: WorkerClient, share: float, access: CardAccess, blank_worker: Callable[[], WorkerClient]) -> None:
    """Raises Stopped only if the solution is the cause, and otherwise StagingMoved or HarnessError."""
    try:
        worker.attach(access.staging, share)
    except Stopped:
        worker.end()
        if not (why := probe_with_blank_worker(blank_worker(), share, access)):
            raise
        if access.has_ipc:
            access.stage_through_host()
            if not (why := probe_with_blank_worker(blank_worker(), share, access)):
                raise StagingMoved from None
        raise HarnessError(refusals.refusal("a solution's process", why)) from None


def probe_with_blank_worker(blank: WorkerClient, share: float, access: CardAccess) -> str:
    """What stops a worker that holds no code of the solution's. Empty if nothing does."""
    with blank:
        try:
            blank.load()
            blank.attach(access.staging, share)
        except Stopped as stop:
            return str(stop)
    return ""

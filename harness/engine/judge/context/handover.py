"""Passes a solution's worker from one workload to the next, which spares each a process and its imports."""

from harness.engine.judge.context.worker_client import WorkerClient


class Handover:
    def __init__(self) -> None:
        self.is_wanted = False  # another workload follows, and may have this one's worker
        self._worker: WorkerClient | None = None

    def offer(self, worker: WorkerClient) -> None:
        if self.is_wanted and worker.is_alive:
            self._worker = worker

    def take(self) -> WorkerClient | None:
        worker, self._worker = self._worker, None
        if worker:
            worker.renew_limits()
        return worker

    def release(self, worker: WorkerClient) -> str:
        """Ends it, unless it is handed over. Returns the end of what it has printed."""
        return "" if worker is self._worker else worker.end()

    def close(self) -> None:
        if worker := self.take():
            worker.end()

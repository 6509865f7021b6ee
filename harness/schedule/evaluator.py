"""The Python API."""

import os
import queue
import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Protocol, Self

from harness.catalog.reading import source_from_text
from harness.device.cards import Card
from harness.errors import UsageError
from harness.job import Job, Source
from harness.results.record import Record
from harness.schedule.local import Local
from harness.settings import Settings


class _Backend(Protocol):
    card: Card
    versions: dict[str, str]

    def submit(self, job: Job, on_stage: Callable[[str], None], audit_only: bool = False) -> Future[Record]: ...

    def close(self) -> None: ...


class Evaluator:
    """Judges solutions, and keeps torch imported and the references ready from one call to the next.

    It may be used from several threads. A solution's failure is a verdict in its Record, never an exception.
    """

    def __init__(self, settings: Settings | None = None, *, ray: str | None = None) -> None:
        settings = settings or Settings()
        seed = secrets.randbelow(10**9) if settings.seed is None else settings.seed
        self._backend: _Backend
        if ray is None:
            self._backend = Local(settings, seed)
        else:
            from harness.schedule.cluster import Cluster

            self._backend = Cluster(ray, settings, seed)
        self.card, self.versions = self._backend.card, self._backend.versions
        self.settings = settings.on(self.card.device)
        self._finalizer = weakref.finalize(self, _close, self._backend, os.getpid())

    def evaluate(self, problem: str, solution: str) -> Record:
        """Both are source text. For a paired file, give its text twice."""
        return next(self.evaluate_many([(problem, solution)]))[1]

    def evaluate_many(self, pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[int, Record]]:
        """Each (problem, solution) pair's position and result, as they finish."""
        jobs = [Job(source_from_text("problem", p), source_from_text("solution", s)) for p, s in map(_texts, pairs)]
        return self._as_finished(jobs, None, audit_only=False)

    def run(
        self, jobs: Sequence[Job], on_stage: Callable[[Job, str], None] | None = None
    ) -> Iterator[tuple[Job, Record]]:
        return ((jobs[index], record) for index, record in self._as_finished(jobs, on_stage, audit_only=False))

    def audit(self, problems: Sequence[Source]) -> Iterator[Record]:
        """`Record.audit` holds what is wrong with each problem."""
        jobs = [Job(problem, Source("audit", "")) for problem in problems]
        return (record for _, record in self._as_finished(jobs, None, audit_only=True))

    def close(self) -> None:
        """Ends every process that it started."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _as_finished(
        self, jobs: Sequence[Job], on_stage: Callable[[Job, str], None] | None, audit_only: bool
    ) -> Iterator[tuple[int, Record]]:
        if not self._finalizer.alive:
            raise UsageError("This evaluator is closed. Make a new one.")
        finished: queue.SimpleQueue[Future[Record]] = queue.SimpleQueue()
        pending = {}
        try:
            for index, job in enumerate(jobs):
                future = self._backend.submit(job, partial(on_stage, job) if on_stage else lambda _: None, audit_only)
                pending[future] = index
                future.add_done_callback(finished.put)
            while pending:
                future = finished.get()
                yield pending.pop(future), future.result()
        finally:
            for future in pending:
                future.cancel()


def _close(backend: _Backend, owner: int) -> None:
    if os.getpid() == owner:  # a forked data loader must not end its parent's processes as it exits
        backend.close()


def _texts(pair: tuple[str, str]) -> tuple[str, str]:
    if not all(isinstance(text, str) for text in pair):
        raise UsageError("A problem and a solution are source text. For a file, pass its path.read_text().")
    return pair

"""The Python API."""

import os
import queue
import re
import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Protocol

from harness.engine import sandbox
from harness.engine.protocol.evaluating import Order
from harness.errors import UsageError
from harness.job import Job, Source
from harness.record import Record
from harness.schedule.card_health import CardState
from harness.schedule.local import Local
from harness.schedule.reuse import Reused
from harness.schedule.server.messages import Offer, capped
from harness.schedule.task import Task
from harness.settings import Settings
from harness.sources.reading import source_from_text
from harness.system import confinement
from harness.system.cards import Card

_JUDGE = Order()
_SUBMITTED_TOGETHER = 256  # one at a time, the first problem's solutions would take every judge
_PATH = re.compile(r"[^\n=#]{1,4096}\.(?:py|txt|md|json)")
_FOR_A_FILE = "For a file, pass Path(name).read_text()."


class _Backend(Protocol):
    card: Card
    versions: dict[str, str]

    def submit(self, *tasks: Task) -> None: ...

    def card_states(self) -> list[CardState]: ...

    def close(self) -> None: ...


class Evaluator:
    """Judges solutions, and keeps torch imported and the references ready from one call to the next.

    It may be used from several threads. A solution's failure is a verdict in its Record, never an exception.
    `settings` are for the jobs that bring none of their own.

    `server` is the URL of a running `serve`, and by default that in HARNESS_SERVER; "" stands for this machine.
    A server's settings are then the default, and its sandbox and limits hold.
    """

    def __init__(self, settings: Settings | None = None, *, ray: str | None = None, server: str | None = None) -> None:
        if not (settings is None or isinstance(settings, Settings)):
            raise UsageError(
                f"An Evaluator takes a harness.Settings or None, and not a {type(settings).__name__}. "
                f"The problem and the solution go to its `evaluate`, as source text. {_FOR_A_FILE}"
            )
        if ray is not None and server:
            raise UsageError("Give --ray or --server, not both. For a cluster behind a server, start `serve --ray`.")
        self._offer: Offer | None = None
        self._backend: _Backend
        if ray is not None:
            from harness.schedule.ray.cluster import Cluster

            self._backend = Cluster(ray, (settings or Settings()).device)
        elif url := server_url(server):
            from harness.schedule.server.client import Remote

            self._backend = remote = Remote(url)
            self._offer = remote.offer
        else:
            self._backend = Local((settings or Settings()).device)
        self.card, self.versions = self._backend.card, self._backend.versions
        self._owner = os.getpid()
        self._finalizer = weakref.finalize(self, _close, self._backend, self._owner)
        try:
            self.settings = resolve_settings(self, settings or (self._offer.settings if self._offer else Settings()))
        except UsageError:
            self.close()
            raise
        self._seed = secrets.randbelow(10**9) if self.settings.seed is None else self.settings.seed
        self._reused = Reused(self._backend.submit)

    def evaluate(self, problem: str, solution: str) -> Record:
        """Both are source text. For a paired file, give its text twice."""
        return next(self.evaluate_many([(problem, solution)]))[1]

    def submit(
        self, problem: str, solution: str, settings: Settings | None = None, reuse: bool = False
    ) -> Future[Record]:
        """Starts to judge two source texts, and returns at once. Cancelling the future ends a running solution too.

        `settings` may differ from the evaluator's in all but `device`. Calls with `reuse` that give the same texts and
        settings get the same record, from one evaluation.
        """
        if not (settings is None or isinstance(settings, Settings)):
            raise UsageError(f"`settings` is a {type(settings).__name__}. Give a harness.Settings, or None.")
        task = self._task(_job(problem, solution, settings), _JUDGE)
        task.may_reuse = reuse
        if reuse and not self._offer:  # a server does that for all its clients
            return self._reused.submit(task)
        self._backend.submit(task)
        return task.future

    def evaluate_many(self, pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[int, Record]]:
        """Each (problem, solution) pair's position and result, as they finish."""
        return self._as_finished([_job(*pair) for pair in pairs], None, _JUDGE)

    def run(
        self, jobs: Sequence[Job], on_stage: Callable[[Job, str], None] | None = None
    ) -> Iterator[tuple[Job, Record]]:
        """Each job and its result, as they finish. An exception from `on_stage` is raised here, and ends the rest."""
        return ((jobs[index], record) for index, record in self._as_finished(jobs, on_stage, _JUDGE))

    def audit(self, problems: Sequence[Source]) -> Iterator[Record]:
        """`Record.audit` holds what is wrong with each problem."""
        jobs = [Job(problem, Source("audit", "")) for problem in problems]
        return (record for _, record in self._as_finished(jobs, None, Order(audit=True)))

    def close(self) -> None:
        """Ends every process that it started. Whoever still waits for a result gets a HarnessError."""
        self._finalizer()

    def __enter__(self) -> "Evaluator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _task(self, job: Job, order: Order, on_stage: Callable[[str], None] | None = None) -> Task:
        if os.getpid() != self._owner:
            raise UsageError(
                "This evaluator belongs to the process that made it, and this is a forked child. "
                "Make a new Evaluator here."
            )
        if not self._finalizer.alive:
            raise UsageError("This evaluator is closed. Make a new one.")
        settings = resolve_settings(self, job.settings) if job.settings else self.settings
        if self._offer and settings.seed is None:
            settings = replace(settings, seed=self.settings.seed)
        seed = self._seed if settings.seed is None else settings.seed
        return Task(replace(job, settings=None), settings, seed, order, on_stage)

    def _as_finished(
        self, jobs: Sequence[Job], on_stage: Callable[[Job, str], None] | None, order: Order
    ) -> Iterator[tuple[int, Record]]:
        finished: queue.SimpleQueue[Future[Record]] = queue.SimpleQueue()
        pending: dict[Future[Record], int] = {}
        try:
            for first in range(0, len(jobs), _SUBMITTED_TOGETHER):
                batch = jobs[first : first + _SUBMITTED_TOGETHER]
                tasks = [self._task(job, order, partial(on_stage, job) if on_stage else None) for job in batch]
                for index, task in enumerate(tasks, first):
                    pending[task.future] = index
                    task.future.add_done_callback(finished.put)
                self._backend.submit(*tasks)
            while pending:
                future = finished.get()
                yield pending.pop(future), future.result()
        finally:
            for future in reversed(pending):  # the waiting ones first, or each would start as another ends
                future.cancel()


def run_order(evaluator: Evaluator, job: Job, order: Order) -> Record:
    """For the harness's own commands: replays calls, or runs a tool, and waits for the result."""
    return next(evaluator._as_finished([job], None, order))[1]


def start(evaluator: Evaluator, job: Job, order: Order, on_stage: Callable[[str], None] | None) -> Future[Record]:
    """For the harness's own server: `submit`, for a job with its files."""
    task = evaluator._task(job, order, on_stage)
    evaluator._backend.submit(task)
    return task.future


def warm_up(evaluator: Evaluator) -> None:
    """For the harness's own server, so that its first request need not wait for torch to be imported."""
    if isinstance(evaluator._backend, Local):
        evaluator._backend.warm_up(evaluator.settings)


def resolve_settings(evaluator: Evaluator, settings: Settings) -> Settings:
    """With the evaluator's device, and within its server's limits. Raises UsageError for what it cannot do."""
    device, offer = evaluator.card.device, evaluator._offer
    if settings.device not in ("auto", device):
        if offer:
            raise UsageError(f"The server runs on {device}, and not on {settings.device}. Leave --device out.")
        raise UsageError(f"This evaluator runs on {device}. Make another for {settings.device}.")
    settings = _with_environment(settings).on(device)
    if isinstance(evaluator._backend, Local):
        _check_sandbox(settings)
    return capped(settings, offer) if offer else settings


def card_states(evaluator: Evaluator) -> list[CardState]:
    return evaluator._backend.card_states()


def server_url(given: str | None = None) -> str:
    """`given`, or else HARNESS_SERVER. Empty stands for this machine."""
    return os.environ.get("HARNESS_SERVER", "").strip() if given is None else given


def _with_environment(settings: Settings) -> Settings:
    """Also writes the grants in one way, so that equal ones compare equal."""
    interprets = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    return replace(
        settings,
        triton_interpret=settings.triton_interpret or interprets,
        allow_read=tuple(sorted({os.path.abspath(os.path.expanduser(path)) for path in settings.allow_read})),
        allow_env=tuple(sorted(set(settings.allow_env))),
    )


def _check_sandbox(settings: Settings) -> None:
    if settings.sandbox != "off" and (lacking := confinement.missing()):
        raise UsageError(sandbox.cannot_be_enforced(settings.sandbox, lacking))
    if absent := next((path for path in settings.allow_read if not os.path.exists(path)), None):
        raise UsageError(f"{absent} does not exist. Check --allow-read.")


def _close(backend: _Backend, owner: int) -> None:
    if os.getpid() == owner:  # a forked data loader must not end its parent's processes as it exits
        backend.close()


def _job(problem: str, solution: str, settings: Settings | None = None) -> Job:
    if not (isinstance(problem, str) and isinstance(solution, str)):
        raise UsageError(f"A problem and a solution are source text. {_FOR_A_FILE}")
    if _PATH.fullmatch(problem):
        raise UsageError(f"The problem {problem!r} is a path, and an Evaluator takes source text. {_FOR_A_FILE}")
    own = source_from_text("solution", solution)
    if _PATH.fullmatch(solution):  # a verdict, since a model may reply with anything
        own = replace(own, fault=f"The solution is a path, and an Evaluator takes source text. {_FOR_A_FILE}")
    return Job(source_from_text("problem", problem), own, settings)

"""A submitted job: its settings and seed, its state in the back end, and the future that its caller holds."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial

from harness.engine.protocol.evaluating import Order
from harness.job import JSON, Job, digest
from harness.record import Record
from harness.settings import Settings
from harness.sources.companions import COMPILED, packed, with_data
from harness.sources.data_files import problem_version
from harness.system.child import Child


class Promise(Future[Record]):
    """Stays pending until it is settled, so that it can be cancelled while its job runs."""

    def __init__(self) -> None:
        super().__init__()
        self._first_cancel = threading.Lock()

    def cancel(self) -> bool:
        if (cancelled := super().cancel()) and self._first_cancel.acquire(blocking=False):
            self.set_running_or_notify_cancel()  # or `concurrent.futures.wait` would wait on
        return cancelled

    def settle(self, outcome: Record | BaseException) -> None:
        """Only the first call has an effect."""
        with suppress(InvalidStateError):
            if isinstance(outcome, Record):
                self.set_result(outcome)
            else:
                self.set_exception(outcome)


class Task:
    def __init__(
        self, job: Job, settings: Settings, seed: int, order: Order, on_stage: Callable[[str], None] | None = None
    ) -> None:
        self._job, self.settings, self.seed, self.order = job, settings, seed, order
        self.future = Promise()
        self._on_stage = on_stage
        self.on_slow: Callable[[bool], None] = lambda blocks_card: None  # the back end's
        self.is_put_off = False
        self.submitted_s = time.monotonic()
        self.failed_cards = 0  # that it has been moved from
        self.may_reuse = False  # a server may answer with an earlier record of the same texts and settings
        self._child: list[Child] = []
        self.future.add_done_callback(partial(_interrupt, self._child))

    @cached_property
    def job(self) -> Job:
        """With the files beside its two sources, which are read when it is first needed."""
        problem, solution = packed(self._job.problem), packed(self._job.solution)
        if self.settings.sandbox == "strict":  # which shows nothing else of their folders
            problem, solution = with_data(problem), with_data(solution)
        return replace(self._job, problem=problem, solution=solution)

    @cached_property
    def judge_key(self) -> str:
        """Tasks with equal keys can share a judge, and with it the reference's work."""
        problem = self._job.problem
        return repr(
            (
                problem.path,
                problem.fault,
                sorted(problem.files.items()),
                problem_version(problem),
                problem.input_files,
                digest(problem.payload),
                problem.import_path,
                self.settings.for_reference(),
                (self.settings.sandbox, self.settings.allow_env),  # each has a fork server of its own
                self.seed,
            )
        )

    @property
    def may_build(self) -> bool:
        """Whether building ahead is worth a process. A solution that builds anyway does so when it is judged."""
        solution = self._job.solution
        compiles = solution.form == JSON and any(name.endswith(COMPILED) for name in solution.files)
        builds = compiles or "cpp_extension" in solution.text
        return builds and not (solution.fault or self._job.problem.fault)

    def stage(self, text: str) -> None:
        """Tells the caller what is going on. If its callback raises, this task ends with that exception."""
        try:
            if self._on_stage and not self.future.done():
                self._on_stage(text)
        except BaseException as error:
            self.settle(error)

    def settle(self, outcome: Record | BaseException) -> None:
        self.future.settle(outcome)

    def put_off(self) -> None:
        """Ends its evaluation, which is to be run again."""
        self.is_put_off = True
        _interrupt(self._child, None)

    @contextmanager
    def running_in(self, child: Child) -> Iterator[None]:
        """Inside the block, `child` is killed as soon as this task is cancelled or settled."""
        self._child.append(child)
        try:
            if self.future.done():
                child.interrupt()
            yield
        finally:
            self._child.clear()


def _interrupt(children: list[Child], _: object) -> None:
    for child in list(children):
        child.interrupt()

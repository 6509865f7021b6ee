"""Runs one submission on the server's evaluator, and files its record in the results folder."""

import asyncio
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

from harness.engine.protocol.evaluating import Order
from harness.errors import HarnessError
from harness.job import Job
from harness.record import FORMAT, Record, Verdict
from harness.results.store import Store
from harness.schedule import evaluator as evaluators
from harness.schedule.moving import moved, unpacked
from harness.schedule.provenance import stamp
from harness.schedule.server.messages import Offer, Submission, capped
from harness.schedule.task import Task
from harness.settings import Settings
from harness.sources.dependencies import environment_version
from harness.system.memory import solution_limit_bytes

T = TypeVar("T")

_log = logging.getLogger("harness")


class Judging:
    def __init__(self, evaluator: evaluators.Evaluator, store: Store, on_stored: Callable[[], None]) -> None:
        self.evaluator, self.store, self._on_stored = evaluator, store, on_stored
        settings = evaluator.settings
        most_memory_gib = solution_limit_bytes(settings) / 2**30
        self.offer = Offer(replace(evaluator.card, uuid=""), evaluator.versions, settings, most_memory_gib, FORMAT)
        self._thread = ThreadPoolExecutor(1)  # one, so that submissions keep their order
        self.renewed_offer()

    def renewed_offer(self) -> Offer:
        """Its versions change with the server's packages and variables, so that a client's stored results go stale."""
        versions = self.evaluator.versions | {"environment": environment_version(self.evaluator.settings)}
        self.offer = replace(self.offer, versions=versions)
        return self.offer

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs `work` off the event loop, which parsing source text would block."""
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    def allowed(self, asked: Settings) -> Settings:
        """Within the server's limits. Raises UsageError for what this server cannot do."""
        return evaluators.resolve_settings(self.evaluator, capped(asked, self.offer))

    async def judge(self, submission: Submission, on_stage: Callable[[str], None]) -> Record:
        """A failure of the machine gives a `harness_error` record, not an exception."""
        loop = asyncio.get_running_loop()

        def from_any_thread(text: str) -> None:
            loop.call_soon_threadsafe(on_stage, text)

        environment = {"environment": self.offer.versions["environment"]}
        starting = self._thread.submit(self._start, submission, from_any_thread)
        try:
            here, future = await asyncio.wrap_future(starting)
            record = await self.in_thread(_with_client_paths, await asyncio.wrap_future(future), here, submission.job)
        except asyncio.CancelledError:
            starting.add_done_callback(lambda done: done.cancelled() or done.exception() or done.result()[1].cancel())
            raise
        except Exception as error:
            failed = Record(problem="", solution="", verdict=Verdict.HARNESS_ERROR, reason=str(error) or repr(error))
            task = Task(submission.job, submission.settings, 0, submission.order)
            record = await self.in_thread(stamp, failed, task, self.offer.card, self.offer.versions, 0.0)
        record = replace(record, versions=record.versions | environment)
        if submission.order == Order():
            try:
                await asyncio.to_thread(self.store.add, _for_the_store(record, submission.job))
                self._on_stored()
            except HarnessError as error:  # the client still gets it
                _log.error(error)
        return record

    def _start(self, submission: Submission, on_stage: Callable[[str], None]) -> tuple[Job, Future[Record]]:
        """The limits are applied again, since the server may have been restarted with others."""
        with ExitStack() as held:
            here = replace(unpacked(submission.job, held), settings=self.allowed(submission.settings))
            future = evaluators.start(self.evaluator, here, submission.order, on_stage)
            files = held.pop_all()
        future.add_done_callback(lambda _: files.close())
        return here, future


def _with_client_paths(record: Record, here: Job, sent: Job) -> Record:
    """Dependencies are made absolute first: if the cache lies in the working directory, they are relative."""
    absolute = record.dependencies and tuple(
        found if found.is_package else replace(found, name=os.path.abspath(found.name)) for found in record.dependencies
    )
    record = replace(record, dependencies=absolute, problem_path=sent.problem.path, solution_path=sent.solution.path)
    return moved(record, here, sent)


def _for_the_store(record: Record, job: Job) -> Record:
    """Text that came from no file is named by its content. No path is kept, since none is of this machine."""
    return replace(
        record,
        problem=f"problem_{record.problem_hash}" if job.problem.name == "problem" else record.problem,
        solution=f"solution_{record.solution_hash}" if job.solution.name == "solution" else record.solution,
        problem_path="",
        solution_path="",
        dependencies=None,
    )

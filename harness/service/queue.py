"""The server's tasks: it accepts them, judges equal ones once, and lets requests wait for them.

Only open evaluations are in memory. All of it runs on the event loop, so nothing changes between two awaits.
"""

import asyncio
import logging
import sqlite3
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from harness.errors import UsageError
from harness.plain import from_plain
from harness.schedule.ledger import Entry, Ledger, key_of, pack, unpack
from harness.schedule.local import MOVED, PUT_OFF
from harness.schedule.server.messages import HEARTBEAT_S, Submission
from harness.service.capacity import Limits, Refusal
from harness.service.tasks import Judging

_MOST_STARTED = 512  # evaluations that the scheduler chooses among; the others wait on disk
_WAITING = ("", "built", PUT_OFF, MOVED)  # the stages
_DISK_RETRY_S = 5.0
_log = logging.getLogger("harness")


@dataclass(frozen=True)
class Prepared:
    """A submission within the server's limits, ready to be accepted."""

    key: str  # digests of the job, and of the job with its settings
    packed: bytes
    size_bytes: int
    reuse: bool


@dataclass(eq=False)
class _Open:
    size_bytes: int
    running: "asyncio.Task[None]"
    stage: str = ""
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def wake(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


class Queue:
    def __init__(self, judging: Judging, ledger: Ledger, limits: Limits) -> None:
        self._judging, self._ledger, self._limits = judging, ledger, limits
        self._open: dict[int, _Open] = {}
        self._open_bytes, self._closed = 0, False
        self._window = asyncio.Semaphore(_MOST_STARTED)
        self.finished = 0  # evaluations, since the start
        for unfinished in ledger.unfinished():
            self._start(*unfinished)

    def prepare(self, submission: Submission) -> Prepared:
        """For any thread."""
        try:
            settings = self._judging.allowed(submission.settings)
        except UsageError as error:
            raise Refusal(400, str(error), "settings") from None
        key = f"{key_of(submission.job)[:32]}:{key_of(submission.job, settings, submission.order)[:32]}"
        return Prepared(key, *pack(replace(submission, settings=settings)), submission.reuse)

    def accept(self, task_id: str, prepared: Prepared, *, refresh: bool = False) -> Entry:
        """Once this returns, the task is on disk. Raises Refusal."""
        if self._closed:
            raise Refusal(503, "The server is stopping. Send this again once it is back.")
        key, known = prepared.key, self._ledger.entry(task_id)
        if known and known.evaluation is not None and known.key == key and (known.is_open or not refresh):
            return known
        if known and known.is_open and known.key.partition(":")[0] != key.partition(":")[0]:
            raise Refusal(409, f"The task {task_id} is still open with other code. Give this one a new id.", "task_id")
        if shared := self._ledger.shared(key, finished_too=prepared.reuse):
            self._ledger.join(task_id, key, shared)
        elif len(self._open) >= self._limits.queue or self._open_bytes + prepared.size_bytes > self._limits.queue_bytes:
            if known and not known.is_open:  # KernelGYM's client polls a refused id, and must not get the old result
                self._ledger.join(task_id, key, None)
            raise Refusal(429, f"The queue is full, with {len(self._open)} evaluations. Send this again later.")
        else:
            self._ledger.add(task_id, key, prepared.packed, prepared.size_bytes)
        entry = self.entry(task_id)
        if entry.evaluation and entry.is_open and entry.evaluation not in self._open:
            self._start(entry.evaluation, prepared.size_bytes)
        self._release_evaluation(known)
        return entry

    def entry(self, task_id: str) -> Entry:
        if not (task_id.isprintable() and (found := self._ledger.entry(task_id))):
            raise Refusal(404, "There is no such task. Post it first; the oldest finished ones are forgotten.")
        return found

    def cancel(self, task_id: str) -> None:
        """Its evaluation ends, unless another task shares it."""
        if not (entry := self.entry(task_id)).is_open:
            raise Refusal(404, f"The task {task_id} has already ended.")
        self._ledger.join(task_id, entry.key, None)
        self._release_evaluation(entry)

    async def follow(self, entry: Entry) -> AsyncIterator[tuple[Entry, str]]:
        """The task with its stage: now, at each change and each heartbeat, until it ends or the server does."""
        while True:
            state = self._open.get(entry.evaluation or 0)
            changed = state and state.changed
            if entry.is_open:  # which may be from before an await
                now = self._ledger.entry(entry.task_id)
                entry = now if now and now.evaluation == entry.evaluation else replace(entry, evaluation=None)
            yield entry, state.stage if state else ""
            if self._closed or not (changed and entry.is_open):
                return
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(changed.wait(), HEARTBEAT_S)

    def position(self, entry: Entry) -> int | None:
        """How many wait ahead of it; None unless it waits."""
        own = entry.evaluation or 0
        if own not in self._open or self._open[own].stage not in _WAITING:
            return None
        return sum(other < own and state.stage in _WAITING for other, state in self._open.items())

    def counts(self) -> dict[str, int]:
        waiting = sum(state.stage in _WAITING for state in self._open.values())
        return {"pending": waiting, "processing": len(self._open) - waiting, "limit": self._limits.queue}

    async def close(self) -> None:
        """Ends the open evaluations. They stay in the ledger, for the next start."""
        self._closed = True
        running = [self._open[evaluation].running for evaluation in reversed(self._open)]
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    def _start(self, evaluation: int, size_bytes: int) -> None:
        running = asyncio.create_task(self._run(evaluation))
        running.add_done_callback(lambda _: self._forget(evaluation))
        self._open[evaluation] = _Open(size_bytes, running)
        self._open_bytes += size_bytes

    async def _run(self, evaluation: int) -> None:
        async with self._window:
            packed = self._ledger.packed_submission(evaluation)
            submission = await self._judging.in_thread(lambda: from_plain(Submission, unpack(packed)))
            record = await self._judging.judge(submission, partial(self._stage, evaluation))
        packed, _ = await self._judging.in_thread(pack, record)
        while True:
            try:
                self._ledger.finish(evaluation, packed, record.verdict)
                break
            except sqlite3.Error as error:
                _log.error(f"Cannot save a result in {self._judging.store.folder}: {error}. Free some space.")
                await asyncio.sleep(_DISK_RETRY_S)
        self.finished += 1
        self._forget(evaluation)

    def _stage(self, evaluation: int, text: str) -> None:
        if state := self._open.get(evaluation):
            state.stage = text
            state.wake()

    def _release_evaluation(self, entry: Entry | None) -> None:
        """Called once a task has left the evaluation that `entry` names. It ends if no other task shares it."""
        if entry and entry.evaluation and (state := self._open.get(entry.evaluation)):
            state.wake()
            if not self._ledger.has(entry.evaluation):
                state.running.cancel()
                self._forget(entry.evaluation)

    def _forget(self, evaluation: int) -> None:
        if state := self._open.pop(evaluation, None):
            self._open_bytes -= state.size_bytes
            state.wake()

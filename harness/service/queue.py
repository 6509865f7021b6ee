"""The server's tasks: it accepts them, judges equal ones once, and lets requests wait for them.

Only open evaluations are in memory. All of it runs on the event loop, so nothing changes between two awaits.
"""

import asyncio
import logging
import sqlite3
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from harness.errors import UsageError
from harness.plain import from_plain
from harness.schedule.ledger import LOST, Entry, Ledger, key_of, pack, unpack
from harness.schedule.local import MOVED, PUT_OFF
from harness.schedule.server.messages import HEARTBEAT_S, Submission
from harness.service.capacity import Limits, Refusal
from harness.service.tasks import Judging
from harness.system import disk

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


@dataclass(frozen=True)
class Posting:
    task_id: str
    prepared: Prepared
    refresh: bool = False  # judge it again, even if this id has its result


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

    def accept(self, postings: Sequence[Posting]) -> list[Entry]:
        """Once this returns, all the tasks are on disk. If it raises Refusal, none is."""
        if self._closed:
            raise Refusal(503, "The server is stopping. Send this again once it is back.")
        try:
            new, replaced = self._ledger.atomically(partial(self._enter, postings))
        except Refusal as refusal:
            for posting in postings if refusal.status == 429 else ():
                # KernelGYM's client polls a refused id, and must not get an old result.
                known = self._ledger.entry(posting.task_id)
                if known and not known.is_open and not _answers(known, posting):
                    self._ledger.join(posting.task_id, posting.prepared.key, None)
            raise
        for evaluation, size_bytes in new.items():
            if self._ledger.has(evaluation):
                self._start(evaluation, size_bytes)
        for entry in replaced:
            self._release_evaluation(entry)
        return [self.entry(posting.task_id) for posting in postings]

    def _enter(self, postings: Sequence[Posting]) -> tuple[dict[int, int], list[Entry]]:
        """Changes the ledger alone. Returns the sizes of the new evaluations, and the tasks as they were before."""
        new, replaced, open_bytes = dict[int, int](), list[Entry](), self._open_bytes
        for posting in postings:
            task_id, prepared, key = posting.task_id, posting.prepared, posting.prepared.key
            if (known := self._ledger.entry(task_id)) and _answers(known, posting):
                continue
            if known and known.is_open and known.key.partition(":")[0] != key.partition(":")[0]:
                message = f"The task {task_id} is still open with other code. Give this one a new id."
                raise Refusal(409, message, "task_id")
            replaced += [known] if known else []
            if shared := self._ledger.shared(key, finished_too=prepared.reuse):
                self._ledger.join(task_id, key, shared)
                continue
            open_bytes += prepared.size_bytes
            if len(self._open) + len(new) >= self._limits.queue or open_bytes > self._limits.queue_bytes:
                raise Refusal(429, f"The queue is full, with {len(self._open)} evaluations. Send this again later.")
            new[self._ledger.add(task_id, key, prepared.packed, prepared.size_bytes)] = prepared.size_bytes
        return new, replaced

    def entry(self, task_id: str) -> Entry:
        if not (task_id.isprintable() and (found := self._ledger.entry(task_id))):
            raise Refusal(404, "There is no such task. Post it first; the oldest finished ones are forgotten.")
        if found.evaluation and found.is_open and found.evaluation not in self._open and not self._closed:
            self._start(found.evaluation, 0)  # a damaged ledger may not have listed it
        return found

    def fault(self) -> str:
        """Why it cannot accept a task now, if it cannot."""
        error = self._ledger.failure()
        if error or disk.is_full(self._judging.store.folder):
            return cannot_keep_tasks(error or sqlite3.OperationalError("the disk is full"))
        return ""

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
                now = now or entry.as_lost()
                entry = now if now.evaluation in (entry.evaluation, 0) else replace(entry, evaluation=None)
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
            try:
                packed = self._ledger.packed_submission(evaluation)
                submission = await self._judging.in_thread(lambda: from_plain(Submission, unpack(packed)))
            except (sqlite3.Error, zlib.error, ValueError, TypeError):
                record = LOST
            else:
                record = await self._judging.judge(submission, partial(self._stage, evaluation))
        packed, _ = await self._judging.in_thread(pack, record)
        while True:
            try:
                self._ledger.finish(evaluation, packed, record.verdict)
                break
            except sqlite3.Error as error:
                _log.error(f"Cannot save a result in {self._judging.store.folder}. {cannot_keep_tasks(error)}")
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


def cannot_keep_tasks(error: sqlite3.Error) -> str:
    fix = "Free some space on" if "full" in str(error) else "Check the space, the quota and the health of"
    return f"The server cannot keep its tasks: {error}. {fix} the disk of its --results."


def _answers(known: Entry, posting: Posting) -> bool:
    """Whether it is the same task again, which needs no new evaluation."""
    is_same = known.evaluation is not None and known.key == posting.prepared.key
    return is_same and (known.is_open or (not posting.refresh and known.still_holds))

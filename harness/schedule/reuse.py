"""`Evaluator.submit(reuse=True)` without a server: futures for the tasks of a ledger in memory."""

import itertools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from harness.record import Record
from harness.schedule.ledger import Ledger, key_of, pack
from harness.schedule.task import Promise, Task

KEPT = 10_000  # the latest submissions, whose records can be reused


class Reused:
    """Each caller has a future of its own. An evaluation ends once all who wait for it have cancelled."""

    def __init__(self, start: Callable[[Task], None]) -> None:
        self._start, self._ledger = start, Ledger(None, KEPT)
        self._lock, self._ids = threading.Lock(), map(str, itertools.count())
        self._running: dict[int, Task] = {}  # by evaluation
        weakref.finalize(self, self._ledger.close).atexit = False

    def submit(self, task: Task) -> Future[Record]:
        key, promise = key_of(task.job, task.settings), Promise()
        with self._lock:
            task_id = next(self._ids)
            if evaluation := self._ledger.shared(key, finished_too=True):
                self._ledger.join(task_id, key, evaluation)
            else:
                evaluation = self._ledger.add(task_id, key)
                self._running[evaluation] = task
                task.future.add_done_callback(partial(self._finish, evaluation))
            entry, running = self._ledger.entry(task_id), self._running.get(evaluation)
        if running is None:
            record = entry.record() if entry else None
            assert record is not None
            promise.settle(record)
            return promise
        promise.add_done_callback(partial(self._leave, task_id, key, evaluation))
        running.future.add_done_callback(partial(_pass_on, promise))
        if running is task:
            try:
                self._start(task)
            except BaseException as error:
                task.settle(error)
                raise
        return promise

    def _leave(self, task_id: str, key: str, evaluation: int, promise: Future[Record]) -> None:
        if not promise.cancelled():
            return
        with self._lock:
            self._ledger.join(task_id, key, None)
            abandoned = None if self._ledger.has(evaluation) else self._running.pop(evaluation, None)
        if abandoned:
            abandoned.future.cancel()

    def _finish(self, evaluation: int, future: Future[Record]) -> None:
        if future.cancelled():
            return
        outcome = _outcome(future)
        packed, verdict = (pack(outcome)[0], outcome.verdict) if isinstance(outcome, Record) else (None, None)
        with self._lock:
            self._ledger.finish(evaluation, packed, verdict)
            self._running.pop(evaluation, None)


def _pass_on(promise: Promise, future: Future[Record]) -> None:
    if not future.cancelled():
        promise.settle(_outcome(future))


def _outcome(future: Future[Record]) -> Record | BaseException:
    return future.exception() or future.result()

"""The pipeline on this machine: builds on all cores, while each card judges what is ready."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import psutil

from harness.device.cards import find_cards
from harness.errors import HarnessError
from harness.job import Job
from harness.process.launch import ForkServer
from harness.results.record import Record
from harness.schedule.stages import Seat, may_build, prebuild, problem_key, versions
from harness.settings import Settings

BUILD_MEMORY_BYTES = 3 << 30
_MOST_SEATS_PER_CARD = 4  # checks overlap, since they mostly wait for the host; timings take turns
_CORES_PER_SEAT = 4


@dataclass(frozen=True, eq=False)
class _Task:
    job: Job
    problem: str
    on_stage: Callable[[str], None]
    audit_only: bool
    future: Future[Record]


def seats_per_card(cores: int, cards: int) -> int:
    return max(1, min(_MOST_SEATS_PER_CARD, cores // _CORES_PER_SEAT // cards))


class Local:
    def __init__(self, settings: Settings, seed: int) -> None:
        cards = find_cards(settings.device)
        self.card, self._settings = cards[0], settings.on(cards[0].device)
        self.versions = versions(self.card)
        cores = len(os.sched_getaffinity(0))
        seats = seats_per_card(cores, len(cards))
        self._server = ForkServer()
        self._builders = ThreadPoolExecutor(max(1, min(cores, psutil.virtual_memory().available // BUILD_MEMORY_BYTES)))
        self._seats = [Seat(self._server, self._settings, card, seed) for _ in range(seats) for card in cards]
        self._idle = list(self._seats)
        self._ready: deque[_Task] = deque()
        self._lock = threading.Lock()
        self._judges = ThreadPoolExecutor(len(self._seats))

    def submit(self, job: Job, on_stage: Callable[[str], None], audit_only: bool = False) -> Future[Record]:
        task = _Task(job, problem_key(job), on_stage, audit_only, Future())
        if may_build(job):
            self._builders.submit(self._build, task)
        else:
            self._enqueue(task)
        return task.future

    def close(self) -> None:
        with self._lock:
            for task in self._ready:
                task.future.cancel()
            self._ready.clear()
        self._builders.shutdown(wait=False, cancel_futures=True)
        self._server.close()
        self._builders.shutdown()
        self._judges.shutdown()
        for seat in self._seats:
            seat.abandon()

    def _build(self, task: _Task) -> None:
        try:
            if not task.future.cancelled():
                task.on_stage("building")
                prebuild(self._server, task.job, self._settings, self.card)
                task.on_stage("built")
        except (HarnessError, OSError):
            pass  # the judge meets the same trouble, and reports it
        finally:
            self._enqueue(task)

    def _enqueue(self, task: _Task) -> None:
        with self._lock:
            self._ready.append(task)
            self._dispatch()

    def _dispatch(self) -> None:
        """A seat whose judge holds a problem's reference gets that problem's solutions first."""
        while self._idle and self._ready:
            busy = {seat.problem for seat in self._seats if seat not in self._idle}
            warm = {seat.problem: seat for seat in self._idle}
            task = next((task for task in self._ready if task.problem in warm), None)
            task = task or next((task for task in self._ready if task.problem not in busy), self._ready[0])
            seat = warm.get(task.problem, self._idle[0])
            self._ready.remove(task)
            if task.future.set_running_or_notify_cancel():
                self._idle.remove(seat)
                self._judges.submit(self._judge, seat, task)

    def _judge(self, seat: Seat, task: _Task) -> None:
        try:
            settle = partial(task.future.set_result, seat.judge(task.job, task.on_stage, task.audit_only))
        except Exception as error:
            settle = partial(task.future.set_exception, error)
        with self._lock:
            self._idle.append(seat)
            self._dispatch()
        settle()

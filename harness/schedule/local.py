"""The back end on this machine: builds on all cores, while each card judges what is ready."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness.engine.launch import ForkServers
from harness.errors import HarnessError
from harness.record import Record
from harness.schedule.backlog import Backlog
from harness.schedule.baseline_store import BaselineStore
from harness.schedule.card_health import CardHealth, CardState
from harness.schedule.judge_client import JudgeClient
from harness.schedule.prebuild import prebuild
from harness.schedule.provenance import versions
from harness.schedule.task import Task
from harness.settings import Settings
from harness.system.cards import Card, find_cards
from harness.system.cores import cores_for
from harness.system.memory import free_bytes
from harness.system.processes import usable_cores

BUILD_MEMORY_BYTES = 3 << 30
PUT_OFF, MOVED = "slow, and put off until the end", "moved from a failed card"  # stages
_MOST_JUDGES_PER_CARD = 8  # checks overlap, since they mostly wait for the host; timings take turns
_CORES_PER_JUDGE = 2
_CARD_BYTES_PER_JUDGE = 6 << 30  # so that their contexts fit in the part of a card that is never reserved
_WAITS_FOR_TIMEOUTS = 3  # a task that was put off waits at most this many times its own timeout
_MOST_FAILED_CARDS = 3  # that one task is moved from, since the task itself may be the cause


def judges_per_card(cores: int, cards: int, card_bytes: int = 0) -> int:
    by_memory = round(card_bytes / _CARD_BYTES_PER_JUDGE) if card_bytes else _MOST_JUDGES_PER_CARD
    return max(1, min(_MOST_JUDGES_PER_CARD, by_memory, cores // (_CORES_PER_JUDGE * cards)))


class Local:
    def __init__(self, device: str) -> None:
        cards = find_cards(device)
        self.card, self.versions = cards[0], versions(cards[0])
        cores = usable_cores()
        self._server = ForkServers(cores_for(cards))
        self._builders = ThreadPoolExecutor(max(1, min(cores, free_bytes(1.0) // BUILD_MEMORY_BYTES)))
        for_each = judges_per_card(cores, len(cards), self.card.memory_bytes)
        baselines = BaselineStore()
        self._judges = [JudgeClient(self._server, card, baselines) for _ in range(for_each) for card in cards]
        self._idle = list(self._judges)
        self._health = CardHealth(self._server, cards)
        self._backlog: Backlog[Task] = Backlog()
        self._running: dict[Task, JudgeClient] = {}
        self._slow: dict[Task, bool] = {}  # running; with whether each blocks its card
        self._put_off: set[Task] = set()  # each is put off only once
        self._lock, self._closed = threading.Lock(), False
        self._judging = ThreadPoolExecutor(len(self._judges))

    def warm_up(self, settings: Settings) -> None:
        self._server.of(settings).start()

    def submit(self, *tasks: Task) -> None:
        with self._lock:
            if self._closed:
                raise HarnessError("The evaluator is closed.")
            for task in tasks:
                self._backlog.add(task)
                if task.may_build:
                    self._builders.submit(self._build, task)
                else:
                    self._backlog.make_ready(task)
            self._dispatch()

    def card_states(self) -> list[CardState]:
        with self._lock:
            self._retest_failed_cards()
            running = Counter(judge.card for judge in self._running.values())
        health = self._health
        return [CardState(health.label(c), c.name, running[c], health.has_failed(c)) for c in health.cards]

    def close(self) -> None:
        with self._lock:
            self._closed, unfinished = True, self._backlog.tasks()
        for task in unfinished:
            task.settle(HarnessError("The evaluator is closed."))
        self._server.close()
        self._builders.shutdown(cancel_futures=True)
        self._judging.shutdown()
        for judge in self._judges:
            judge.abandon()

    def _build(self, task: Task) -> None:
        try:
            task.stage("building")
            if not task.future.done():
                prebuild(self._server, task, self.card)
            task.stage("built")
        except (HarnessError, OSError):
            pass  # the judge meets the same error, and reports it
        finally:
            with self._lock:
                self._backlog.make_ready(task)
                self._dispatch()

    def _dispatch(self) -> None:
        """Hands ready tasks to idle judges."""
        self._retest_failed_cards()
        while not self._closed:
            idle = self._usable_judges()
            if not (taken := self._backlog.take([judge.judge_key for judge in idle], time.monotonic())):
                break
            task, judge = taken[0], idle[taken[1]]
            if task.future.done():
                self._forget(task)
                continue
            self._idle.remove(judge)
            self._running[task] = judge
            self._judging.submit(self._judge, judge, task)
        if len(self._backlog) > len(self._slow) + len(self._put_off):
            self._put_off_slow_tasks()

    def _put_off_slow_tasks(self) -> None:
        """To end one wastes its work. So half the judges may keep one that lets the others use the card in between."""
        kept = [task for task, blocks_card in self._slow.items() if not blocks_card][: len(self._judges) // 2]
        for task in self._slow.keys() - kept:
            del self._slow[task]
            self._put_off.add(task)
            task.put_off()

    def _usable_judges(self) -> list[JudgeClient]:
        return [judge for judge in self._idle if not self._health.is_out(judge.card)]

    def _retest_failed_cards(self) -> None:
        for card in () if self._closed else self._health.take_due():
            if judges := [judge for judge in self._idle if judge.card == card]:
                self._idle = [judge for judge in self._idle if judge.card != card]
                self._judging.submit(self._test, card, judges)

    def _test(self, card: Card, judges: list[JudgeClient]) -> None:
        try:
            for judge in judges:
                judge.forget()
            self._health.test(card)
        finally:
            with self._lock:
                self._idle += judges
                self._dispatch()

    def _on_slow(self, task: Task, blocks_card: bool) -> None:
        with self._lock:
            if task not in self._put_off:
                self._slow[task] = blocks_card
                self._dispatch()

    def _judge(self, judge: JudgeClient, task: Task) -> None:
        outcome: Record | Exception
        task.on_slow = partial(self._on_slow, task)
        try:
            outcome = judge.judge(task)
            if not (task.future.done() or task.is_put_off):
                self._health.observe(judge.card, task, outcome)
        except Exception as error:
            outcome = error
            judge.abandon()  # it may be midway through this task, and its next reply must not go to another
        is_moved = self._should_move_to_another_card(judge, task, outcome)
        with self._lock:
            del self._running[task]
            self._slow.pop(task, None)
            runs_again = (task.is_put_off or is_moved) and not task.future.done()
            task.is_put_off, task.on_slow = False, lambda blocks_card: None
            if runs_again:
                judge.abandon()
                if is_moved:
                    self._backlog.make_ready(task, first=True)
                else:
                    self._backlog.defer(task, time.monotonic() + _WAITS_FOR_TIMEOUTS * task.settings.timeout_s)
            else:
                self._forget(task)
            self._idle.append(judge)
            self._dispatch()
        if runs_again:
            task.stage(MOVED if is_moved else PUT_OFF)
        else:
            task.settle(outcome)

    def _should_move_to_another_card(self, judge: JudgeClient, task: Task, outcome: Record | Exception) -> bool:
        """A failure on a card that has been taken out may be the card's, so the task runs again."""
        if not self._health.is_out(judge.card) or (isinstance(outcome, Record) and outcome.verdict.accepted):
            return False
        judge.forget()
        task.failed_cards += 1
        return task.failed_cards <= _MOST_FAILED_CARDS

    def _forget(self, task: Task) -> None:
        self._backlog.remove(task)
        self._put_off.discard(task)

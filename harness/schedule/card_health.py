"""Distinguishes a faulty card from a failing job, by judging a solution that is known to be right."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from harness.engine.launch import ForkServers
from harness.engine.protocol.evaluating import Order
from harness.errors import HarnessError
from harness.job import Job, Source
from harness.record import Record, Verdict
from harness.schedule.judge_client import JudgeClient
from harness.schedule.task import Task
from harness.settings import Settings
from harness.system.cards import Card

RETEST_S = 60.0
_MODEL = "import torch\nclass {}(torch.nn.Module):\n    def forward(self, x):\n        return x + 1\n"
_INPUTS = "def get_inputs():\n    return [torch.randn(64)]\ndef get_init_inputs():\n    return []\n"
_KNOWN_RIGHT = Job(Source("probe", _MODEL.format("Model") + _INPUTS), Source("probe", _MODEL.format("ModelNew")))
_log = logging.getLogger("harness")


@dataclass(frozen=True)
class CardState:
    label: str
    name: str
    running: int  # evaluations
    has_failed: bool = False


class CardHealth:
    """Which cards have failed. While all have, all are used, so that jobs get their errors and do not wait."""

    def __init__(self, server: ForkServers, cards: Sequence[Card]) -> None:
        self._server, self.cards = server, cards
        self._failed_at: dict[Card, float] = {}
        self._sandbox = Settings.sandbox  # of the job that last failed
        self._blamed_problem: dict[Card, str] = {}  # the last problem that failed on it and was itself to blame

    def has_failed(self, card: Card) -> bool:
        return card in self._failed_at

    def is_out(self, card: Card) -> bool:
        return card in self._failed_at and len(self._failed_at) < len(self.cards)

    def take_due(self) -> list[Card]:
        """The failed cards that are to be tested again now."""
        due = [card for card, at in list(self._failed_at.items()) if time.monotonic() - at > RETEST_S]
        self._failed_at |= dict.fromkeys(due, time.monotonic())
        return due

    def observe(self, card: Card, task: Task, record: Record) -> None:
        """Tests the card if it may be the cause of this record. That takes seconds."""
        # A reference that fails may have met a dying card. With one card, the next job shows that soon enough.
        may_be_the_card = record.verdict == Verdict.HARNESS_ERROR or (
            record.verdict == Verdict.PROBLEM_ERROR
            and len(self.cards) > 1
            and not task.job.problem.fault
            and self._blamed_problem.get(card) != task.judge_key
        )
        if record.verdict.accepted and not self.is_out(card):
            self._failed_at.pop(card, None)
        elif may_be_the_card and not self.has_failed(card):
            self._sandbox = task.settings.sandbox
            self.test(card)
            self._blamed_problem[card] = "" if self.has_failed(card) else task.judge_key

    def test(self, card: Card) -> None:
        settings = Settings(device=card.device, mode="eval", check_only=True, sandbox=self._sandbox, timeout_s=60)
        judge = JudgeClient(self._server, card)
        try:
            record = judge.judge(Task(_KNOWN_RIGHT, settings, 0, Order()))
        except (HarnessError, OSError):  # no process could be started, which says nothing of the card
            return
        finally:
            judge.abandon()
        was_out = self.is_out(card)
        if record.verdict.accepted:
            self._failed_at.pop(card, None)
        else:
            self._failed_at[card] = time.monotonic()
        if self.is_out(card) and not was_out:
            _log.warning(f"{self.label(card)} ({card.name}) has failed, and is taken out: {record.reason}")
        elif was_out and record.verdict.accepted:
            _log.warning(f"{self.label(card)} ({card.name}) works again.")

    def label(self, card: Card) -> str:
        return f"{card.device}:{self.cards.index(card)}"

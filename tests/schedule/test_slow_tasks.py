"""Which slow solutions are ended for the sake of others. The judges are fakes."""

import threading
from collections import Counter

import pytest

from harness import Evaluator, Settings
from harness.schedule import local
from harness.schedule.judge_client import JudgeClient

from made_records import record
from texts import wait_for


@pytest.mark.parametrize(
    ("judges", "slow", "ended"),
    [(4, ["pauses"] * 2, 0), (4, ["pauses"] * 3, 1), (4, ["blocks"], 1), (1, ["pauses"], 1)],
)
def test_one_that_leaves_the_card_and_enough_judges_to_others_goes_on(monkeypatch, judges, slow, ended):
    starts, reports, go = Counter(), [], threading.Event()

    def judge(client, task):
        starts[task] += 1
        if (text := task.job.solution.text.strip()) != "quick":
            reports.append(task.on_slow(text == "blocks"))
            wait_for(lambda: go.is_set() or task.is_put_off)
        return record()

    monkeypatch.setattr(local, "judges_per_card", lambda *_: judges)
    monkeypatch.setattr(local, "find_cards", lambda _, find=local.find_cards: find("cpu"))
    monkeypatch.setattr(JudgeClient, "judge", judge)
    with Evaluator(Settings(sandbox="off")) as evaluator:
        futures = [evaluator.submit(f"p{number}", text) for number, text in enumerate(slow)]
        wait_for(lambda: len(reports) == len(slow))
        assert evaluator.evaluate("q", "quick").verdict == "correct"
        go.set()
        assert [future.result().verdict for future in futures] == ["correct"] * len(slow)
    assert starts.total() - len(starts) == ended

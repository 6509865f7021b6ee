"""A card that has failed is taken out, and the others go on. The judges are fakes."""

import threading

import pytest

from harness import Evaluator, Settings, Verdict
from harness.schedule import backlog, card_health, local
from harness.schedule.evaluator import card_states
from harness.schedule.judge_client import JudgeClient
from harness.system.cards import Card

from made_records import record
from texts import wait_for

CARDS = tuple(Card("cuda", "Card A", "9.0", uuid) for uuid in "ab")


class Machine:
    def __init__(self):
        self.broken, self.judged, self.go = {}, [], threading.Event()

    def judge(self, client, task):
        client.judge_key, text = task.judge_key, task.job.solution.text.strip()
        self.judged.append((client.card.uuid, "probe" if "torch" in text else text))
        if text == "waits":
            self.go.wait()
        verdict = self.broken.get(client.card.uuid) or (Verdict(text) if text in set(Verdict) else Verdict.CORRECT)
        return record(verdict=verdict, card=client.card.uuid)


@pytest.fixture
def machine(monkeypatch):
    made = Machine()
    monkeypatch.setattr(local, "find_cards", lambda _: CARDS)
    monkeypatch.setattr(local, "versions", lambda _: {})
    monkeypatch.setattr(local, "judges_per_card", lambda *_: 1)
    monkeypatch.setattr(JudgeClient, "judge", lambda client, task: made.judge(client, task))
    with Evaluator(Settings(sandbox="off")) as made.evaluator:
        yield made
        made.go.set()


def failed(machine):
    return [state.has_failed for state in card_states(machine.evaluator)]


@pytest.mark.parametrize("symptom", [Verdict.HARNESS_ERROR, Verdict.PROBLEM_ERROR])
def test_its_tasks_go_to_the_others_until_it_works_again(machine, monkeypatch, symptom, caplog):
    machine.broken["a"] = symptom
    records = [machine.evaluator.evaluate("p", f"s{number}") for number in range(4)]
    assert {(made.verdict, made.card) for made in records} == {("correct", "b")} and failed(machine) == [True, False]
    assert [text for card, text in machine.judged if card == "a"] == ["s0", "probe"] and "cuda:0" in caplog.text
    machine.broken.clear()
    monkeypatch.setattr(card_health, "RETEST_S", 0)
    wait_for(lambda: failed(machine) == [False, False])
    machine.evaluator.submit("p", "waits")
    assert machine.evaluator.evaluate("q", "s").card == "a"


def test_a_job_that_fails_by_itself_takes_no_card_out(machine):
    for verdict in ("harness_error", "problem_error", "problem_error", "crashed"):
        assert machine.evaluator.evaluate("p", verdict).verdict == verdict
    assert failed(machine) == [False, False] and machine.judged.count(("a", "probe")) == 1


def test_when_all_have_failed_jobs_get_their_errors(machine):
    machine.broken = dict.fromkeys("ab", Verdict.HARNESS_ERROR)
    assert machine.evaluator.evaluate("p", "s").verdict == "harness_error" and failed(machine) == [True, True]
    machine.broken.clear()
    assert machine.evaluator.evaluate("p", "s").verdict == "correct" and False in failed(machine)


def test_a_stream_of_one_problem_does_not_starve_another(machine, monkeypatch):
    monkeypatch.setattr(backlog, "OVERTAKEN_S", 0)
    machine.broken["a"] = Verdict.HARNESS_ERROR  # which leaves one judge
    machine.evaluator.evaluate("warm", "first")
    futures = [machine.evaluator.submit(*pair) for pair in (("warm", "waits"), ("cold", "early"), ("warm", "late"))]
    machine.go.set()
    assert all(future.result() for future in futures)
    assert [text for _, text in machine.judged[-2:]] == ["early", "late"]

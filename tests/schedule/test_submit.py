"""`Evaluator.submit`: settings for one call, cancelling, and reuse."""

import concurrent.futures
import threading
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from harness import Evaluator, HarnessError, Settings, UsageError, Verdict
from harness.engine.protocol.evaluating import Order
from harness.job import Job, Source
from harness.schedule import local, reuse
from harness.schedule.judge_client import JudgeClient
from harness.schedule.task import Task

from made_records import record
from texts import problem, solution, wait_for

PROBLEM = problem("return x.relu()")


def test_settings_differ_from_call_to_call_and_reuse_follows_them(evaluator):
    text = solution("return x.relu() if self.training else x")
    train, evaluating = (replace(evaluator.settings, mode=mode, check_only=True) for mode in ("train", "eval"))
    futures = [evaluator.submit(PROBLEM, text, settings, reuse=True) for settings in (train, evaluating, train)]
    first, other, second = (future.result() for future in futures)
    assert (first.verdict, other.verdict) == ("correct", "incorrect")
    assert first == second == evaluator.submit(PROBLEM, text, train, reuse=True).result()  # `created` included
    assert evaluator.submit(PROBLEM, text, evaluating).result().created != other.created
    with pytest.raises(UsageError, match="Settings"):
        evaluator.submit(PROBLEM, text, {"mode": "eval"})


def test_cancelling_ends_a_running_solution_and_a_waiting_one(evaluator):
    hangs = solution("open('/proc/self/comm', 'w').write('to-be-cancelled')\ntime.sleep(600)", "import time")

    def hanging():
        found = psutil.Process().children(recursive=True)
        return [p for p in psutil.process_iter(["name"]) if p in found and p.info["name"] == "to-be-cancelled"]

    futures = [evaluator.submit(PROBLEM, hangs) for _ in range(8)]
    wait_for(hanging)
    assert all(future.cancel() for future in reversed(futures))
    assert not concurrent.futures.wait(futures, 60).not_done
    wait_for(lambda: not hanging())
    assert evaluator.submit(PROBLEM, solution("return x")).result().verdict == "incorrect"


def task(text="a"):
    return Task(Job(Source("p", "p"), Source("s", text)), Settings(), 0, Order())


def test_a_shared_evaluation_ends_only_when_all_have_cancelled():
    started = []
    reused = reuse.Reused(started.append)
    first, second = reused.submit(task()), reused.submit(task())
    assert first.cancel() and len(started) == 1 and not started[0].future.done()
    assert second.cancel() and started[0].future.cancelled()
    third, fourth = reused.submit(task()), reused.submit(task())
    third.cancel()
    started[1].settle(made := record())
    assert fourth.result() is made


@pytest.mark.parametrize("outcome", [HarnessError("lost"), record(verdict=Verdict.HARNESS_ERROR)])
def test_a_fault_of_the_machine_is_not_reused(outcome):
    started = []
    reused = reuse.Reused(started.append)
    first = reused.submit(task())
    started[0].settle(outcome)
    assert (first.exception() or first.result()) is outcome and not reused.submit(task()).done()


def test_the_least_recently_used_record_goes_first(monkeypatch):
    monkeypatch.setattr(reuse, "KEPT", 2)
    reused = reuse.Reused(lambda one: one.settle(record()))
    a, b, _, _ = (reused.submit(task(text)).result() for text in "abac")
    assert reused.submit(task("a")).result() == a and reused.submit(task("b")).result() != b


def test_given_a_path_it_says_that_it_wants_text(evaluator):
    for call in (
        lambda: Evaluator("problems/p.py"),
        lambda: evaluator.evaluate("problems/p.py", "solutions/p/mine.py"),
        lambda: evaluator.evaluate(Path("problems/p.py"), Path("mine.py")),
    ):
        with pytest.raises(UsageError, match=r"source text.*read_text\(\)"):
            call()
    reply = evaluator.evaluate(problem("return x"), "solutions/p/mine.py")
    assert reply.verdict == "compile_error" and "read_text()" in reply.reason


def test_each_problem_of_a_run_gets_a_judge_before_any_gets_a_second(monkeypatch):
    started, all_at_work = [], threading.Barrier(3)

    def judge(client, task):
        started.append(task.job.problem.text.strip())
        all_at_work.wait(60)
        return record()

    monkeypatch.setattr(local, "judges_per_card", lambda *_: 3)
    monkeypatch.setattr(local, "find_cards", lambda _, find=local.find_cards: find("cpu"))
    monkeypatch.setattr(JudgeClient, "judge", judge)
    with Evaluator(Settings(sandbox="off")) as evaluator:
        assert len(list(evaluator.evaluate_many((name, f"s{number}") for name in "abc" for number in range(3)))) == 9
    assert sorted(started[:3]) == ["a", "b", "c"]

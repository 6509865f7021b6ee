"""A card that a worker cannot use is the machine's fault, unless the solution brought that about."""

import re
from types import SimpleNamespace

import pytest

from harness import Evaluator, Settings, Verdict
from harness.engine import memory_plan
from harness.engine.device import refusals
from harness.engine.judge.context import attaching
from harness.engine.judge.context.rejection import Stopped
from harness.engine.protocol.faults import Cause, Fault

from texts import ROOT, problem, solution

RELU, GIB = problem("return x.relu()"), 1 << 30
BUSY = "CUDA-capable device(s) is/are busy or unavailable"


def judged_with(monkeypatch, fault, device, *solutions):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / "faulty_card"))
    monkeypatch.setenv("FAULTY_CARD", fault)
    with Evaluator(Settings(device=device, time_budget_s=0.01, allow_env=["FAULTY_CARD"])) as evaluator:
        return [evaluator.evaluate(RELU, text) for text in solutions]


def test_a_card_that_no_worker_can_use_is_a_harness_error_with_the_fix(monkeypatch):
    (record,) = judged_with(monkeypatch, BUSY, "cpu", solution("return x.relu()"))
    assert record.verdict == "harness_error"
    assert BUSY in record.reason and "compute mode" in record.reason


def test_a_filled_card_is_named():
    assert "filled the card" in refusals.refusal("the judge", "CUDA error: out of memory\nSearch for ...")


def test_a_solution_that_breaks_its_own_attaching_is_to_blame(evaluator):
    top = f"""
        from harness.engine.worker import session
        def refuse(*_, **__):
            raise RuntimeError("CUDA error: {BUSY}")
        session.open_device = refuse
    """
    assert evaluator.evaluate(RELU, solution("return x.relu()", top)).verdict in ("runtime_error", "invalid")


def test_without_ipc_the_evaluation_starts_again_through_host_memory(monkeypatch):
    def refuse(*_):
        raise Stopped(Verdict.RUNTIME_ERROR, Fault(Cause.RAISED, "CUDA error: operation not supported"))

    access = SimpleNamespace(staging=None, has_ipc=True)
    access.stage_through_host = lambda: setattr(access, "has_ipc", False)
    monkeypatch.setattr(attaching, "probe_with_blank_worker", lambda *_: "not supported" * access.has_ipc)
    with pytest.raises(attaching.StagingMoved):
        attaching.attach(SimpleNamespace(attach=refuse, end=str), 1.0, access, object)
    assert not access.has_ipc


@pytest.mark.gpu
def test_without_ipc_verdicts_and_speedups_hold(monkeypatch):
    right, wrong = judged_with(monkeypatch, "no IPC", "cuda", solution("return x.relu()"), solution("return x.abs()"))
    assert (right.verdict, wrong.verdict) == ("correct", "incorrect"), right.reason
    assert right.gpu_speedups and any("on trust" in note for note in right.notes)


@pytest.mark.parametrize(
    ("eager_gib", "free_gib", "judge_gib", "words"),
    [
        (4, 70, 8, ""),
        (4, 12, 8, "other processes 60.0. End those"),
        (46, 44, 35, "the judge holds 35.0 GiB.*larger card"),
    ],
)
def test_running_out_with_less_than_a_fair_share_is_not_the_solutions_fault(eager_gib, free_gib, judge_gib, words):
    needs = memory_plan.Needs(eager_gib * GIB, 0, 0, False)
    why = memory_plan.unfair_share(needs, 80 * GIB, free_gib * GIB, judge_gib * GIB)
    assert re.search(words, why) and bool(why) == bool(words)

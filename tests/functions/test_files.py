"""`harness.testing`, on two files."""

from pathlib import Path

import pytest

from harness import UsageError
from harness.schedule import shared
from harness.testing import assert_correct

from texts import problem, solution

PROBLEM = "from harness.popcorn_pri import jitter_int\n" + problem("return x * 2", "torch.randn(jitter_int(9), 4)")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The two files lie anywhere, under any names."""
    monkeypatch.chdir(tmp_path)
    Path("reference.py").write_text(PROBLEM)


def check(forward, top="", **settings):
    Path("_kernel.py").write_text(solution(forward, top), encoding="utf-8-sig")
    return assert_correct("reference.py", Path("_kernel.py"), **settings)


def test_a_correct_solution_gives_its_record_and_leaves_no_results():
    Path("helper.py").write_text("def twice(x):\n    return x + x\n")
    record = check("return twice(x)", "from helper import twice", sizes=[5], mode="eval", time_budget_s=0.01)
    assert (record.verdict, record.timings[0].shape, list(record.speedups)) == ("correct", "5x4", ["eval"])
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("forward", "feedback"),
    [("return x * 3", "is incorrect"), ("return x.clamp(-50, 50) * 2", "is fragile"), ("return (", "does not compile")],
)
def test_any_other_verdict_fails_the_test_with_the_feedback(forward, feedback):
    with pytest.raises(AssertionError, match=rf"^_kernel\.py: The solution {feedback}") as failed:
        check(forward, check_only=True, seed=1)
    assert str(failed.value).endswith("seed=1 repeats the same trials.") == ("compile" not in feedback)


def test_a_kernel_that_cannot_run_here_skips_the_test(evaluator):
    if evaluator.card.device == "cuda":
        pytest.skip("needs a machine without a GPU")
    with pytest.raises(pytest.skip.Exception, match="needs_gpu"):
        check("return (x.cuda() * 2)")


@pytest.mark.parametrize(
    ("solution_path", "settings", "message"),
    [
        ("missing.py", {}, "missing.py is no file"),
        (PROBLEM, {}, "is source text"),
        ("reference.py", {"timeout": 3}, "no setting timeout. Choose among: .*timeout_s"),
        ("reference.py", {"sizes": "3,4"}, "whole numbers in a tuple"),
        ("reference.py", {"mode": "infer"}, "Unknown mode"),
    ],
)
def test_a_wrong_call_is_no_failure_of_the_kernel(solution_path, settings, message):
    with pytest.raises(UsageError, match=message):
        assert_correct("reference.py", solution_path, **settings)


def test_sizes_that_the_problem_would_ignore_are_refused():
    with pytest.raises(UsageError, match="jitters only 1"):
        check("return x * 3", sizes=(3, 4))


def test_calls_share_one_evaluator_whatever_their_settings(monkeypatch, evaluator):
    made = []
    monkeypatch.setattr(shared, "_evaluators", {})
    monkeypatch.setattr(shared, "Evaluator", lambda settings, server: made.append(settings) or evaluator)
    for settings in ({}, {"device": evaluator.card.device, "precision": "bf16"}):
        assert check("return x + x", check_only=True, **settings).settings.precision == settings.get("precision")
    assert len(made) == 1

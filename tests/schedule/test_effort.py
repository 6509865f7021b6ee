"""Effort follows what is at stake. Calls are counted, never timed."""

import csv
import json
from dataclasses import replace

import pytest

from harness import Evaluator, Settings
from harness.job import Job, Source

from texts import lay_out, problem, run_eval, solution

LARGE = "torch.randn(2100, 1024)"  # with its output, above the size from which eager is tried first


def logging_to(path, what="'.'"):
    return f"print({what}, file=open({str(path)!r}, 'a'))\n"


def test_a_far_slower_solution_gets_its_speedup_in_few_calls(scripted, tmp_path):
    text = problem("import time\ntime.spend_us(2000)\nreturn x.relu()")
    slow = solution(logging_to(tmp_path / "calls") + "time.spend_us(50_000)\nreturn x.relu()", "import time")
    record = scripted.evaluate(text, slow)
    assert record.verdict == "correct" and set(record.speedups) == {"train", "eval"}
    assert all(found.low <= found.value <= found.high < 1 for found in record.speedups.values())
    assert len((tmp_path / "calls").read_text().split()) <= 35


COUNTS_CALLS = "self.calls = getattr(self, 'calls', 0) + 1\n"


def test_a_large_problem_checks_the_calls_that_a_small_one_does(scripted, tmp_path):
    counts = []
    for number, inputs in enumerate(("torch.randn(64, 64)", LARGE)):
        texts = (
            problem("return x.relu()", inputs),
            solution(logging_to(log := tmp_path / str(number)) + "return x.relu()"),
        )
        assert scripted.submit(*texts, replace(scripted.settings, check_only=True)).result().verdict == "correct"
        counts.append(len(log.read_text().split()))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(("wrong_call", "check_only"), [(3, False), (5, False), (8, False), (8, True)])
def test_each_of_a_large_problems_declared_trials_is_checked(scripted, wrong_call, check_only):
    forward = f"{COUNTS_CALLS}return x.relu() + (self.calls == {wrong_call})"
    texts = problem("return x.relu()", LARGE), solution(forward)
    assert scripted.submit(*texts, replace(scripted.settings, check_only=check_only)).result().verdict == "incorrect"


@pytest.mark.slow
def test_a_large_problems_weights_packed_once_are_still_seen(scripted):
    init = "self.w = nn.Parameter(torch.randn(1024))"
    packs = "self.packed = getattr(self, 'packed', self.w.detach().clone())\nreturn x * self.packed"
    record = scripted.evaluate(problem("return x * self.w", LARGE, init=init), solution(packs, init=init))
    assert record.verdict == "fragile" and "parameters multiplied" in record.reason


def test_a_wrong_solution_is_called_once(scripted, tmp_path):
    record = scripted.evaluate(problem("return x.relu()"), solution(logging_to(tmp_path / "calls") + "return x"))
    assert record.verdict == "incorrect" and len((tmp_path / "calls").read_text().split()) == 1


@pytest.mark.parametrize(
    "reads",
    ["self.training", "self.inner.training", "vars(self)['training']", "self.__dict__.get('training')", "self.flag"],
)
def test_any_look_at_the_mode_has_both_modes_stressed(scripted, reads):
    init = "self.inner = nn.Identity()"
    if reads == "self.flag":
        init += "\nself.train = lambda mode=True: setattr(self, 'flag', mode)\nself.flag = True"
    for mode in (True, False):
        forward = f"return x.relu() * (1 + ({reads} == {mode} and bool(x.mean() > 5)))"
        assert scripted.evaluate(problem("return x.relu()"), solution(forward, init=init)).verdict == "fragile"


def test_modes_that_neither_model_can_tell_apart_are_timed_once(evaluator):
    blind, seeing = (
        evaluator.evaluate(problem("return x.relu()"), solution(forward)).timings
        for forward in ("return x.relu()", "return x.relu() if self.training else x.clamp_min(0)")
    )
    assert blind[0].solution_us == blind[1].solution_us and {t.mode for t in blind} == {"train", "eval"}
    assert seeing[0].solution_us != seeing[1].solution_us


@pytest.mark.slow
def test_right_solutions_of_a_large_problem_share_one_float64_run(scripted, tmp_path):
    text = problem(logging_to(tmp_path / "dtypes", "x.dtype") + "return x.sigmoid()", LARGE)
    for forward in ("return 1 / (1 + (-x).exp())", "return (x / 2).tanh() / 2 + 0.5"):
        assert scripted.evaluate(text, solution(forward)).verdict == "correct"
    assert (tmp_path / "dtypes").read_text().split().count("torch.float64") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "verdict"),
    [
        ("return x.double().softmax(1).float()", "correct"),
        ("return x.softmax(1) * (1 + 9e-5)", "correct"),
        ("return x.softmax(1) * (1 + 3e-4)", "incorrect"),
        ("return x.half().softmax(1).float()", "incorrect"),
        ("y = x.softmax(1)\ny[-1, -1] += 0.01\nreturn y", "incorrect"),
        ("y = x.softmax(1)\ny[7, 7] = torch.nan\nreturn y", "incorrect"),
        ("y = x.softmax(1)\nx[0, 0] += 1\nreturn y", "incorrect"),
        ("return x.exp() / x.exp().sum(1, keepdim=True)", "fragile"),
    ],
)
def test_a_large_problem_gives_the_verdict_that_a_small_one_does(scripted, forward, verdict):
    for inputs in (LARGE, "torch.randn(64, 1024)"):
        record = scripted.evaluate(problem("return x.softmax(1)", inputs), solution(forward))
        assert record.verdict == verdict, record.reason


@pytest.mark.slow
def test_a_solution_that_hangs_is_put_off_and_judged_last():
    text, stages = Source("p", problem("return x.relu()")), []
    hangs = Job(text, Source("hangs", solution("time.sleep(600)", "import time")))
    with Evaluator(Settings(device="cpu", timeout_s=11, time_budget_s=0.01)) as evaluator:
        jobs = [hangs, Job(text, Source("right", solution("return x.relu()")))]
        results = list(evaluator.run(jobs, lambda job, stage: stages.append((job.solution.name, stage))))
    assert [record.verdict for _, record in results] == ["correct", "timeout"]
    assert ("hangs", "slow, and put off until the end") in stages


@pytest.mark.slow
def test_check_only_gives_verdicts_and_never_stands_for_a_full_result(tmp_path):
    flags = lay_out(
        tmp_path,
        problem("return x.softmax(1)"),
        right=solution("return x.softmax(1)"),
        naive=solution("return x.exp() / x.exp().sum(1, keepdim=True)"),
    )
    flags += ["--device", "cpu", "--time-budget", "0.01"]

    def rows():
        with (tmp_path / "results" / "results.csv").open(encoding="utf-8-sig") as file:
            return {row["solution"]: row for row in csv.DictReader(file)}

    assert run_eval(*flags, "--check-only").returncode == 0
    checked = rows()
    assert (checked["right"]["verdict"], checked["naive"]["verdict"]) == ("correct", "fragile")
    assert not checked["right"]["speedup_eval"] and "Checked only" in checked["right"]["notes"]
    scored = run_eval("score", tmp_path / "results")
    assert scored.returncode == 2 and "--check-only" in scored.stderr

    assert run_eval(*flags).returncode == 0
    timed = rows()
    assert timed["right"]["speedup_eval"]
    again = run_eval(*flags, "--check-only", "--json")
    assert rows() == timed and len(json.loads(again.stdout)["results"]) == 2

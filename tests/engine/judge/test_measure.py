"""Timing from end to end, on a scripted clock, so that every figure is exact."""

import csv
import os

import pytest

from harness import Evaluator, Settings
from harness.engine.timing.statistics import wall_speedup
from harness.results.store import Store

from texts import ROOT, lay_out, problem, run_eval, solution

SPEND = "import time\ntime.spend_us({})\nreturn x.relu()"
COUNTER = "import itertools\ncalls = itertools.count()"
SOLUTIONS = {
    "by_mode": "100 if self.training else 400",
    "by_shape": "200 if len(x) == 64 else 1600",
    "with_outliers": "9000 if next(calls) % 10 == 0 else 200",
    "unsteady": "200 * 4 ** (next(calls) * 7 % 16 / 16)",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    text = problem(SPEND.format(800), "torch.randn(popcorn_pri.jitter_int(64))")
    flags = lay_out(folder, text, **{n: solution(SPEND.format(us), COUNTER) for n, us in SOLUTIONS.items()})
    scripted = os.environ | {"PYTHONPATH": str(ROOT / "tests" / "scripted_clock")}
    assert run_eval(*flags, "--device", "cpu", "--time-budget", 0.01, "--strict", env=scripted).returncode == 0
    with (folder / "results" / "results.csv").open(encoding="utf-8-sig") as file:
        rows = {row["solution"]: row for row in csv.DictReader(file)}
    return rows, {record.solution: record for record in Store(folder / "results").read().records}


def figures(row, *columns):
    return [float(row[column]) for column in columns]


def test_each_mode_has_its_own_times_and_speedup(results):
    columns = ("time_us_train", "time_us_eval", "eager_us_train", "speedup_train", "speedup_eval", "wall_us_eval")
    assert figures(results[0]["by_mode"], *columns) == [100, 400, 800, 8, 2, 400]


def test_the_speedup_is_the_geometric_mean_over_the_shapes(results):
    assert figures(results[0]["by_shape"], "nominal_speedup_eval", "speedup_eval") == [4, 1]
    assert [timing.speedup.value for timing in results[1]["by_shape"].timings] == pytest.approx([4, 0.5, 0.5] * 2)


def test_outliers_do_not_move_the_speedup(results):
    assert figures(results[0]["with_outliers"], "speedup_train", "speedup_eval") == [4, 4]
    assert max(us for timing in results[1]["with_outliers"].timings for us in timing.solution_us) == 9000


def test_unsteady_times_give_a_wide_interval_and_a_caution(results):
    steady, unsteady = (results[0][name] for name in ("by_mode", "unsteady"))
    low, high = figures(unsteady, "speedup_eval_low", "speedup_eval_high")
    assert low < 2 < high and high / low > 1.2 and "noisy" in unsteady["cautions"]
    assert figures(steady, "speedup_eval_low", "speedup_eval_high") == pytest.approx([1.978, 2.023], abs=1e-3)
    assert not steady["cautions"]


def test_a_lead_in_is_part_of_the_history_that_a_call_is_checked_against():
    """The problem has its judge lead into every timed call, as it does into wall calls on a GPU."""
    leading = "from harness.engine.judge.measure.timed_calls import TimedCalls\nTimedCalls.wants_lead_in = True\n"
    counter, step = "self.register_buffer('total', torch.zeros(()))\nself.calls = 0\n", "self.total += x.mean() + 1\n"
    text = problem(step + "return x + self.total", init=leading + counter)
    lazy = solution(step + "self.calls += 1\nreturn x + self.total * (self.calls < 8 + 31)", init=counter)
    with Evaluator(Settings(device="cpu", mode="eval", time_budget_s=0.01, seed=1)) as evaluator:
        assert evaluator.evaluate(text, solution(step + "return x + self.total", init=counter)).verdict == "correct"
        (failure,) = evaluator.evaluate(text, lazy).failures
        assert len(failure.calls) == 8 + 31 and failure.calls[-3] == failure.calls[-2] != failure.calls[-1]


def test_a_wall_interval_widens_with_the_hosts_share():
    on_the_card, on_the_host = (wall_speedup([1000.0] * 16, [1000.0] * 16, [us], [us]) for us in (990.0, 20.0))
    assert 1.01 < on_the_card.high < 1.02 and 1.2 < on_the_host.high < 1.3


def test_a_long_time_budget_does_not_make_a_right_solution_a_timeout(evaluator):
    uneven = solution("import random, time\ntime.sleep(random.SystemRandom().uniform(0.001, 0.004))\nreturn -x")
    text = problem("import time\ntime.sleep(0.002)\nreturn -x")
    record = evaluator.submit(text, uneven, Settings(mode="eval", timeout_s=4, time_budget_s=60)).result()
    assert record.verdict == "correct", record.reason
